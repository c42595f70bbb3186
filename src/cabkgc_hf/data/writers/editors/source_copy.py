"""A corrected copy of a user's file or directory, in which only the changed files are rewritten."""

import shutil
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from cabkgc_hf.data.provenance import MappedTable
from cabkgc_hf.data.readers import file_access as formats
from cabkgc_hf.data.readers.file_access import InputFile, detect_file_format
from cabkgc_hf.data.readers.json_files import read_json_document
from cabkgc_hf.data.readers.json_shapes import list_sparql_statements
from cabkgc_hf.data.readers.rdf import _detect_syntax
from cabkgc_hf.data.writers.editors.base import (
    RowEdit,
    TableEditor,
    UnexpressibleError,
    open_output,
)
from cabkgc_hf.data.writers.editors.delimited import DelimitedEditor
from cabkgc_hf.data.writers.editors.graphml import GraphMlEditor
from cabkgc_hf.data.writers.editors.json_records import select_json_editor
from cabkgc_hf.data.writers.editors.obo import edit_obo
from cabkgc_hf.data.writers.editors.parquet import ParquetEditor
from cabkgc_hf.data.writers.editors.planning import plan_edits
from cabkgc_hf.data.writers.editors.rdf_documents import edit_rdf_document
from cabkgc_hf.data.writers.editors.sqlite import SqliteEditor, copy_database
from cabkgc_hf.data.writers.editors.turtle import edit_turtle
from cabkgc_hf.data.writers.editors.workbook import WorkbookEditor
from cabkgc_hf.data.writers.graph_tables import ExportReport, GraphChanges
from cabkgc_hf.errors import CabKgcError

_EDITORS: dict[str, type[TableEditor]] = {
    formats.TEXT: DelimitedEditor,
    formats.PARQUET: ParquetEditor,
    formats.EXCEL: WorkbookEditor,
    formats.SQLITE: SqliteEditor,
    formats.GRAPHML: GraphMlEditor,
    formats.XML: GraphMlEditor,
}


def list_copied_entries(directory: Path) -> list[str]:
    """Return the names in `directory` that its copy has: all but hidden ones, such as .git."""
    return sorted(path.name for path in directory.iterdir() if not path.name.startswith("."))


def write_source_copy(
    source: Path,
    output: Path,
    tables: Sequence[MappedTable],
    changes: GraphChanges,
    encoding: str | None,
    report: ExportReport,
    copied_paths: Sequence[Path] | None = None,
) -> None:
    """Copy `source` to `output`, with `changes`.

    Args:
        source: The file or directory that was read.
        output: A path that does not exist, or an empty directory if `source` is a directory.
        tables: The tables that `trace_data` returned for `source`.
        changes: The triples to add and to remove.
        encoding: The encoding that the user gave, if any.
        report: Receives the changes that the copy cannot hold.
        copied_paths: The files and subdirectories of a directory to copy. The default is all.
    """
    own_tables = [table for table in tables if _is_part_of(table.location.path, source)]
    if source.is_dir():
        for path in [source] if copied_paths is None else copied_paths:
            if _is_part_of(path, source):
                _copy_path(path, output / path.relative_to(source))
    elif detect_file_format(source) == formats.SQLITE:
        copy_database(source, output)
    else:  # either name may end in .gz
        with InputFile(source).open_bytes() as original, open_output(output) as copy:
            shutil.copyfileobj(original, copy)
    if not changes.added and not changes.removed:
        return
    if any(table.triples is not None for table in own_tables):
        _edit_tables(source, output, tables, own_tables, changes, encoding, report)
    else:
        _edit_document(source, output, changes, encoding, report)


def _copy_path(path: Path, target: Path) -> None:
    """Copy a file or a directory. Links are followed, so that no edit can reach the source."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir():
        shutil.copytree(
            path,
            target,
            ignore=shutil.ignore_patterns(".*"),
            copy_function=shutil.copyfile,
            dirs_exist_ok=True,
        )
    else:
        shutil.copyfile(path, target)


def _is_part_of(path: Path | None, source: Path) -> bool:
    """Return whether `path` is `source` or below it, unlike a file that an option names."""
    if path is None or not (path := path.expanduser()).is_relative_to(source):
        return False
    return ".." not in path.relative_to(source).parts


def _edit_tables(
    source: Path,
    output: Path,
    tables: Sequence[MappedTable],
    own_tables: Sequence[MappedTable],
    changes: GraphChanges,
    encoding: str | None,
    report: ExportReport,
) -> None:
    editors: dict[Path, TableEditor] = {}
    edited: dict[TableEditor, None] = {}

    def get_editor(table: MappedTable) -> TableEditor:
        assert table.location.path is not None
        if (path := table.location.path) not in editors:
            file = path.expanduser()
            file_encoding = table.location.encoding or encoding
            editor = _select_editor(file, file_encoding, table.location.is_flattened)(
                file, output / file.relative_to(source), file_encoding
            )
            editors[path] = stack.enter_context(closing(editor))
        return editors[path]

    def apply_edits(edits: list[RowEdit]) -> list[tuple[RowEdit, str]]:
        failures = []
        for edit in edits:
            try:
                (editor := get_editor(edit.table)).apply_edit(edit)
                edited[editor] = None
            except UnexpressibleError as error:
                failures.append((edit, str(error)))
        return failures

    with ExitStack() as stack:
        failures = apply_edits(plan_edits(tables, own_tables, changes, get_editor, report))
        # A later edit may have freed a value of a unique column.
        for edit, cause in apply_edits([edit for edit, _ in failures]):
            report.add_unexpressed(edit.removed, "remove", cause)
            report.add_unexpressed(edit.added, "add", cause)
        for editor in edited:
            editor.save()
            report.notes += editor.notes


def _select_editor(path: Path, encoding: str | None, is_flattened: bool) -> type[TableEditor]:
    if (format_name := detect_file_format(path)) != formats.JSON:
        return _EDITORS[format_name]
    return select_json_editor(InputFile(path, encoding), is_flattened)


def _edit_document(
    source: Path, output: Path, changes: GraphChanges, encoding: str | None, report: ExportReport
) -> None:
    if source.is_dir():
        raise CabKgcError(
            f"The facts of {source} are not in tables, so it cannot be copied with corrections. "
            "Export each of its files, or end the output's name in .ttl or .ru."
        )
    if detect_file_format(source) == formats.OBO:
        edit_obo(source, output, encoding, changes, report)
        return
    file = InputFile(source, encoding)
    if detect_file_format(source) == formats.JSON and list_sparql_statements(
        read_json_document(file)
    ):
        raise CabKgcError(
            f"{source} holds the results of a query for RDF statements, which are not edited. "
            "Write .ru to correct their store, or .ttl for the whole graph."
        )
    syntax = _detect_syntax(file)
    if syntax.file_extension in ("rdf", "jsonld"):
        edit_rdf_document(source, output, encoding, changes, report, syntax)
    else:
        edit_turtle(source, output, encoding, changes, report)
