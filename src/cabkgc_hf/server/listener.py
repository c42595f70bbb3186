"""The listening socket and the thread that serves requests on it."""

import os
import signal
import socket
import threading
from contextlib import ExitStack, suppress
from typing import Self
from urllib.parse import urlencode

import uvicorn
from starlette.types import ASGIApp

from cabkgc_hf.errors import CabKgcError, format_count
from cabkgc_hf.server.state import ApplicationState
from cabkgc_hf.server.user_data import TOKEN_VARIABLE

_LOOPBACK_BY_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_SHUTDOWN_TIMEOUT_SECONDS = 10  # for the requests in flight


def create_listener(host: str, port: int, preferred_port: int = 0) -> socket.socket:
    """Create a listening TCP socket on `host` and `port`.

    With `port=0`, use `preferred_port` if it is free, and otherwise any free port.
    """
    if not isinstance(port, int) or not 0 <= port <= 65535:
        raise CabKgcError(f"A port is a whole number up to 65535, not {port!r}.")
    if not host:
        raise CabKgcError(
            "The host is empty. Give an address of this machine, or leave --host out."
        )
    if preferred_port:
        with suppress(CabKgcError):
            return create_listener(host, preferred_port)
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise CabKgcError(
            f"Cannot use port {port} of {host}: {str(error.strerror).partition(' (')[0]}. Choose "
            "another --port or --host."
        ) from error
    # Connections inherit TCP_NODELAY. Without it, a response's second packet is delayed by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class Server:
    """An HTTP server that runs in a background thread until it is closed.

    Attributes:
        url: The base URL. The explorer's URL includes the token.
        token: The access token.
        printable_url: `url`, without a token that came from the environment.
        printable_token: `token`, or None if it came from the environment.
        startup_message: The text that tells the user how to connect.
    """

    def __init__(
        self, application: ASGIApp, listener: socket.socket, app_state: ApplicationState, token: str
    ) -> None:
        host, port = listener.getsockname()[:2]
        host = _LOOPBACK_BY_WILDCARD.get(host, host)
        origin = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        query = f"?{urlencode({'token': token})}"
        self.token, self._app_state = token, app_state
        self.url = f"{origin}/{query}" if app_state.review else origin
        # Standard output ends up in logs, so a secret from the environment is never printed.
        is_secret = token == os.environ.get(TOKEN_VARIABLE)
        self.printable_url = self.url.removesuffix(query) if is_secret else self.url
        self.printable_token = None if is_secret else token
        if app_state.review:
            lines = [f"The explorer is at {self.printable_url} (Ctrl+C stops it)."]
            lines.append(f"Verdicts go to {app_state.review.file.path}")
            if conflict_count := app_state.review.file.last_snapshot.conflict_count:
                lines.append(
                    f"{format_count(conflict_count, 'verdict')} in conflict with the graph: "
                    "see the Review page."
                )
        else:
            schema_url = f"{origin}/openapi.json{'' if is_secret else query}"
            lines = [f"The interface is described at {schema_url} (Ctrl+C stops it)."]
        if is_secret:
            lines.append(f"The token is the value of {TOKEN_VARIABLE}.")
        self.startup_message = "\n".join(lines)
        config = uvicorn.Config(
            application,
            log_config=None,
            access_log=False,  # URLs contain the token
            lifespan="off",
            ws="none",
            proxy_headers=False,
            timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
        )
        self._server = uvicorn.Server(config)
        # Not `Thread.join`, which reports the thread as finished once Ctrl-C has interrupted it.
        self._stopped_event = threading.Event()
        threading.Thread(target=self._run, args=(listener,), daemon=True).start()

    def _run(self, listener: socket.socket) -> None:
        try:
            self._server.run([listener])
        finally:
            listener.close()  # uvicorn 0.30 leaves it open if it is stopped while starting
            self._stopped_event.set()

    def run_until_stopped(self, startup_message: str) -> None:
        """Print `startup_message`, and block until SIGINT or SIGTERM.

        Either signal takes its usual effect once the requests in flight have been answered.
        """
        received_signals = []

        def begin_shutdown(signal_number: int, _frame: object) -> None:
            received_signals.append(signal_number)
            self._server.should_exit = True

        with ExitStack() as stack:
            # Only the main thread can set a signal handler.
            if threading.current_thread() is threading.main_thread():
                previous_handler = signal.signal(signal.SIGTERM, begin_shutdown)
                stack.callback(signal.signal, signal.SIGTERM, previous_handler)
            stack.enter_context(self)
            print(startup_message, flush=True)  # a parent process may be waiting for the URL
            self.wait()
        if received_signals:
            signal.raise_signal(signal.SIGTERM)

    def wait(self) -> None:
        """Block until the server thread has stopped."""
        # Windows cannot interrupt a wait without a timeout.
        while not self._stopped_event.wait(0.5):
            pass

    def close(self) -> None:
        """Stop the server after the requests in flight have been answered."""
        self._server.should_exit = True
        self._stopped_event.wait()
        self._app_state.jobs.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
