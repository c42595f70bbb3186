"""Server startup.

This module is importable without the `explore` extra, so that it can report a missing dependency.
"""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from cabkgc_hf.errors import CabKgcError

if TYPE_CHECKING:
    from cabkgc_hf.server.listener import Server

LOOPBACK_HOST = "127.0.0.1"


def explore(
    model: Any,
    *,
    port: int = 0,
    host: str = LOOPBACK_HOST,
    allowed_hosts: Iterable[str] = (),
    verdicts: str | os.PathLike[str] | None = None,
    block: bool = True,
    **options: Any,
) -> "Server":
    """Serve the explorer's HTML pages and the JSON API.

    Args:
        model: A model, or anything that `load` accepts.
        port: The TCP port. 0 selects the model's last port, or else any free port.
        host: The bind address.
        allowed_hosts: Additional hostnames that requests may use for this machine.
        verdicts: The CSV file for the verdicts. The default is in the user data directory.
        block: Whether to print the URL and run until SIGINT or SIGTERM, or to return immediately.
        **options: Options for loading `model`.

    Returns:
        The server, which has `url`, `token` and `close()`, and is a context manager.
    """
    return _start_server(
        model, options, host, port, allowed_hosts, block, has_pages=True, verdicts=verdicts
    )


def serve(
    model: Any,
    *,
    port: int = 8000,
    host: str = LOOPBACK_HOST,
    allowed_hosts: Iterable[str] = (),
    block: bool = True,
    **options: Any,
) -> "Server":
    """Serve only the JSON API.

    The parameters and the result are those of `explore`, except that `port=0` selects any free
    port.
    """
    return _start_server(model, options, host, port, allowed_hosts, block, has_pages=False)


def _start_server(
    model: Any,
    options: dict[str, Any],
    host: str,
    port: int,
    allowed_hosts: Iterable[str],
    block: bool,
    has_pages: bool,
    verdicts: str | os.PathLike[str] | None = None,
) -> "Server":
    if missing_packages := [
        name for name in ("fastapi", "platformdirs", "uvicorn") if not find_spec(name)
    ]:
        raise CabKgcError(
            f'This needs {missing_packages[0]}. Install it with: pip install "cabkgc-hf[explore]"'
        )
    from cabkgc_hf.server.access import AccessControlMiddleware
    from cabkgc_hf.server.application import build_application
    from cabkgc_hf.server.listener import Server, create_listener
    from cabkgc_hf.server.reviewing import VerdictManager
    from cabkgc_hf.server.state import ApplicationState
    from cabkgc_hf.server.user_data import UserDataDirectory
    from cabkgc_hf.tasks.model_input import resolve_model

    with ExitStack() as failure_cleanup:
        # Bind first, so that a busy port fails before the model loads.
        listener = failure_cleanup.enter_context(create_listener(host, port)) if port else None
        checkpoint = resolve_model(model, options)
        user_data = UserDataDirectory(model, checkpoint)
        listener = listener or failure_cleanup.enter_context(
            create_listener(host, 0, user_data.read_last_port() if has_pages else 0)
        )
        review = None
        if has_pages:
            verdict_path = user_data.resolve_verdict_path(verdicts)
            review = VerdictManager(
                checkpoint.graph, verdict_path, user_data.get_history_path(verdict_path)
            )
            user_data.save_port(listener.getsockname()[1])
        app_state = ApplicationState(checkpoint, review, (user_data.model_source, options))
        token = user_data.get_or_create_token()
        application = AccessControlMiddleware(
            build_application(app_state, token), token, host, allowed_hosts
        )
        server = Server(application, listener, app_state, token)
        failure_cleanup.pop_all()
    if block:
        server.run_until_stopped(server.startup_message)
    return server
