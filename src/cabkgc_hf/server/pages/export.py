"""The download of the corrected graph."""

import shutil
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from fastapi import APIRouter, Response
from fastapi.responses import FileResponse
from starlette.background import BackgroundTask

from cabkgc_hf.data.list_format import ID_AND_NAME_COLUMNS, VERDICT_COLUMN
from cabkgc_hf.server.pages.rendering import PageRenderer
from cabkgc_hf.tasks.data_input import READ_OPTIONS, is_data_source, select_options
from cabkgc_hf.tasks.export import export


def create_router(renderer: PageRenderer) -> APIRouter:
    """Create the router for `/export`."""
    router, app_state = APIRouter(), renderer.app_state
    review, (source, load_options) = app_state.review, app_state.load_arguments
    assert review is not None

    @router.get("/export")
    def download_corrected_graph(incomplete: bool = False) -> Response:
        """Send the user's own file, a ZIP of the files that were read, or else a CSV table.

        If the format cannot hold some changes, list them instead, unless `incomplete` is true.
        """
        snapshot = review.file.read()
        rows = [
            {name: snapshot.rows[triple][name] for name in (*ID_AND_NAME_COLUMNS, VERDICT_COLUMN)}
            for triple in snapshot.verdicts
        ]
        with ExitStack() as cleanup:
            directory = Path(cleanup.enter_context(TemporaryDirectory(prefix="cabkgc-")))
            if source and Path(source).exists() and is_data_source(source):
                output = directory / f"corrected-{Path(source).absolute().name}"
                options = select_options(load_options, READ_OPTIONS)
                result = export(source, output, verdicts=rows, copy_unread_files=False, **options)
            else:
                output = directory / "corrected.csv"
                result = export(app_state.base_checkpoint, output, verdicts=rows)
            if result["unexpressed"] and not incomplete:
                return renderer.render_page("unexpressed", changes=result["unexpressed"])
            if output.is_dir():
                output = Path(shutil.make_archive(str(output), "zip", directory, output.name))
            return FileResponse(
                output, filename=output.name, background=BackgroundTask(cleanup.pop_all().close)
            )

    return router
