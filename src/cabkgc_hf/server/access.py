"""Token authentication, host and origin checks, and the request size limit.

Every link carries the token as a query parameter. Cookies are not isolated by port, so a cookie
would also be sent to other users' servers on this machine.
"""

import ipaddress
import secrets
import socket
from collections.abc import Iterable

from starlette.datastructures import Headers, QueryParams
from starlette.exceptions import HTTPException
from starlette.responses import HTMLResponse, JSONResponse, PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cabkgc_hf.graph.vocabulary import to_string_list

MAX_REQUEST_BYTES = 4 * 2**20
_REQUEST_TOO_LARGE_MESSAGE = (
    f"A request may have up to {MAX_REQUEST_BYTES:,} bytes. Send fewer rows at a time."
)
_TOKEN_FORM_HTML = (
    '<!doctype html><html lang="en"><meta name="viewport" content="width=device-width">'
    "<title>Token needed</title><p>The token is missing or wrong. Open the address that the "
    "command printed, or enter the value of CABKGC_TOKEN.</p>"
    '<form><label>Token <input type="password" name="token" autofocus></label> '
    "<button>Open</button></form>"
)
_SECURITY_HEADERS = [
    (
        b"content-security-policy",
        b"default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; "
        b"img-src data:; form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    ),
    (b"referrer-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-store"),  # a verdict changes the content of a URL
]


class AccessControlMiddleware:
    """ASGI middleware that rejects unauthorized or oversized requests and adds security headers.

    Args:
        application: The wrapped application.
        token: The secret that each request sends as a bearer token or a `token` query parameter.
        host: The bind address. A wildcard address also allows this machine's hostname and any IP
            address in the Host header.
        allowed_hosts: Hostnames to allow in addition to `host` and the loopback names.
    """

    def __init__(
        self, application: ASGIApp, token: str, host: str, allowed_hosts: Iterable[str]
    ) -> None:
        self._application, self._token = application, token.encode()
        self._is_wildcard_bind = host in ("0.0.0.0", "::")
        hostnames = ["localhost", "127.0.0.1", "::1", host, *to_string_list(allowed_hosts)]
        if self._is_wildcard_bind:
            hostnames.append(socket.gethostname())
        self._allowed_hostnames = {hostname.lower() for hostname in hostnames}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received_bytes = 0

        async def receive_within_limit() -> Message:
            nonlocal received_bytes
            message = await receive()
            if (
                received_bytes := received_bytes + len(message.get("body", b""))
            ) > MAX_REQUEST_BYTES:
                raise HTTPException(413, _REQUEST_TOO_LARGE_MESSAGE)
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_SECURITY_HEADERS]
            await send(message)

        handler: ASGIApp = self._application
        if rejection := self._check_request(scope):
            status, error_message = rejection
            headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
            handler = JSONResponse({"error": error_message}, status, headers)
            if "text/html" in Headers(scope=scope).get("accept", ""):
                handler = (
                    HTMLResponse(_TOKEN_FORM_HTML, status, headers)
                    if status == 401
                    else PlainTextResponse(error_message, status, headers)
                )
        await handler(scope, receive_within_limit, send_with_headers)

    def _check_request(self, scope: Scope) -> tuple[int, str] | None:
        """Return the HTTP status and error message if the request is rejected, otherwise None."""
        headers = Headers(scope=scope)
        # Prevent DNS rebinding: another site could resolve its hostname to this address.
        if not self._is_allowed_host(host := headers.get("host", "")):
            return 400, "The Host header names another server. To allow a name, give --allow-host."
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            token = QueryParams(scope["query_string"]).get("token", "")
        if not secrets.compare_digest(token.strip().encode(), self._token):
            return 401, (
                "The token is missing or wrong. Open the address that the command printed, or "
                "send the header Authorization: Bearer TOKEN."
            )
        is_cross_origin = headers.get("origin", f"http://{host}").partition("://")[2] != host
        is_cross_origin |= headers.get("sec-fetch-site", "none") not in ("same-origin", "none")
        if is_cross_origin and scope["method"] not in ("GET", "HEAD"):
            return 403, "This request comes from another site's page, so it is refused."
        return (
            (413, _REQUEST_TOO_LARGE_MESSAGE)
            if int(headers.get("content-length", 0)) > MAX_REQUEST_BYTES
            else None
        )

    def _is_allowed_host(self, host_header: str) -> bool:
        hostname, colon, port = host_header.rpartition(":")
        hostname = (hostname if colon and port.isdecimal() else host_header).strip("[]").lower()
        if hostname in self._allowed_hostnames:
            return True
        try:
            return self._is_wildcard_bind and ipaddress.ip_address(hostname) is not None
        except ValueError:
            return False
