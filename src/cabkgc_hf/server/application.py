"""Application setup: registers the routes and maps exceptions to error responses."""

import re
from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.server.api import create_api_router, create_json_response
from cabkgc_hf.server.pages import entity, export, quality, review, rules, triples
from cabkgc_hf.server.pages.rendering import PageRenderer
from cabkgc_hf.server.state import ApplicationState, JobPendingError

_NO_TELEMETRY: Any = dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)


def build_application(app_state: ApplicationState, token: str) -> FastAPI:
    """Build the FastAPI application, with HTML pages only if `app_state.review` is set."""
    application = FastAPI(
        title="cabkgc",
        version=version("cabkgc-hf"),
        docs_url=None,  # both load scripts from another host
        redoc_url=None,
        redirect_slashes=False,
        strict_content_type=False,  # CSRF is already prevented by the token
        telemetry=_NO_TELEMETRY,
    )
    # The middleware checks the token. This dependency only declares it in the OpenAPI schema.
    application.include_router(
        create_api_router(app_state), dependencies=[Depends(HTTPBearer(auto_error=False))]
    )
    renderer = PageRenderer(app_state, token) if app_state.review else None
    if renderer:
        _register_pages(application, renderer)

    def handle_error(request: Request, error: Exception) -> Response:
        status, message = 422, str(error)
        if isinstance(error, HTTPException):
            status, message = error.status_code, error.detail
        elif isinstance(error, RequestValidationError):
            message = _format_validation_error(error)
        elif isinstance(error, OSError):
            status = 500
        if renderer and not request.url.path.startswith("/api/"):
            return renderer.render_page("error", status, cause=message)
        response = create_json_response({"error": message}, status)
        response.headers.update(getattr(error, "headers", None) or {})
        return response

    for exception_type in (CabKgcError, HTTPException, RequestValidationError, OSError):
        application.add_exception_handler(exception_type, handle_error)
    return application


def _register_pages(application: FastAPI, renderer: PageRenderer) -> None:
    """Add the page routes, the static files, and the progress page for unfinished jobs."""
    for module in (entity, triples, review, export, rules, quality):
        application.include_router(module.create_router(renderer), include_in_schema=False)
    application.mount("/static", StaticFiles(packages=[("cabkgc_hf.server", "static")]))

    @application.exception_handler(JobPendingError)
    def show_progress(request: Request, error: JobPendingError) -> Response:
        return renderer.render_page(
            "waiting", 202, tab=request.url.path.split("/")[1], progress=str(error)
        )


def _format_validation_error(error: RequestValidationError) -> str:
    """Format the first validation error as a message that names the field and its value."""
    first_error = error.errors()[0]
    # For a union, Pydantic adds the name of the attempted type to `loc`. Filter it out.
    field_path = [
        str(part)
        for part in first_error["loc"][1:]
        if isinstance(part, int) or re.fullmatch("[a-z_]+", part)
    ]
    if first_error["type"] == "json_invalid":
        return f"The request is not valid JSON: {first_error['ctx']['error']}."
    input_note = (
        "" if first_error["type"] == "missing" else f" It was {first_error.get('input')!r:.100}."
    )
    return f"{'.'.join(field_path) or first_error['loc'][-1]}: {first_error['msg']}.{input_note}"
