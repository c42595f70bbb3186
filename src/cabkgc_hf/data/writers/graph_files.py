"""The output of `export`: its format, chosen by suffix, and the checks that protect the inputs."""

import glob
import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from cabkgc_hf.data.readers.file_access import FORMAT_BY_SUFFIX, SQLITE
from cabkgc_hf.data.writers.editors.source_copy import list_copied_entries
from cabkgc_hf.data.writers.graph_as_table import (
    write_graph_delimited,
    write_graph_json,
    write_graph_parquet,
    write_graph_workbook,
)
from cabkgc_hf.data.writers.graph_tables import ExportReport, GraphTables
from cabkgc_hf.data.writers.graphml import write_graphml
from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.runtime.atomic_write import (
    check_output_directory,
    check_output_file,
    write_directory_atomically,
    write_file_atomically,
)

OWN_FORMAT = "source"
GRAPH_WRITERS: dict[str, Callable[[Path, GraphTables, ExportReport], None]] = {
    "csv": partial(write_graph_delimited, separator=","),
    "tsv": partial(write_graph_delimited, separator="\t"),
    "parquet": write_graph_parquet,
    "xlsx": write_graph_workbook,
    "json": partial(write_graph_json, is_array=True),
    "jsonl": partial(write_graph_json, is_array=False),
    "graphml": write_graphml,
}
RDF_FORMATS = TURTLE, N_TRIPLES = "ttl", "nt"
CHANGE_FORMATS = SPARQL_UPDATE, CYPHER = "ru", "cypher"
FORMATS = (*GRAPH_WRITERS, *RDF_FORMATS, *CHANGE_FORMATS)


def has_file_suffix(path: Path) -> bool:
    """Return whether the suffix of `path` is that of a format which is read or written."""
    suffix = path.suffix.lower()
    return suffix in (*FORMAT_BY_SUFFIX, ".gz") or suffix[1:] in FORMATS


def select_output_format(source: Path | None, output: Path) -> str:
    """Return `OWN_FORMAT` if `output` is named like `source`, or else the one of `FORMATS`.

    Args:
        source: The user's file or directory of facts, or None for any other source.
        output: The output path.
    """
    suffix = output.suffix.lower()
    own_advice = ""
    if source and source.is_dir():
        # A directory's name may end in a version, such as .v2, or like a Parquet directory's.
        if not (has_file_suffix(output) or suffix[1:].isalpha()) or suffix == source.suffix.lower():
            return OWN_FORMAT
        own_advice = f" For a corrected copy of {source}, give a name without a suffix."
    elif source:
        own_suffix, output_suffix = (
            Path(path.name.lower().removesuffix(".gz")).suffix for path in (source, output)
        )
        is_database = all(
            FORMAT_BY_SUFFIX.get(text) == SQLITE for text in (own_suffix, output_suffix)
        )
        if is_database or own_suffix == output_suffix:
            return OWN_FORMAT
        own_advice = f" For a corrected copy of {source}, give it the same suffix."
    if suffix[1:] not in FORMATS:
        suffixes = ", ".join(f".{name}" for name in FORMATS)
        raise CabKgcError(
            f"Cannot tell the format of the output {output}. End its name in "
            f"{suffixes}.{own_advice}"
        )
    return suffix[1:]


def check_distinct_from_inputs(output: Path, inputs: Iterable[Path]) -> None:
    """Raise `CabKgcError` if writing `output` would replace or change any of `inputs`."""
    target = Path(os.path.realpath(output))
    for path in inputs:
        # `samefile` also sees through hard links and a file system that ignores case.
        if any(other.exists() and other.samefile(path) for other in (target, *target.parents)):
            relation = "is" if target.exists() and target.samefile(path) else "is inside"
        elif target.is_dir() and any(map(target.samefile, path.resolve().parents)):
            relation = "contains"
        elif (
            target.is_file()
            and path.is_dir()
            and any(file.exists() and target.samefile(file) for file in path.iterdir())
        ):
            relation = "is linked from"
        else:
            continue
        raise CabKgcError(
            f"The output {output} {relation} the input {path}, which export never changes, even "
            "with --overwrite. Choose another output."
        )


def stage_output(
    output: Path, overwrite: bool, copied_directory: Path | None
) -> AbstractContextManager[Path]:
    """Check `output` now, and return a context that yields its staging path and then renames that.

    Args:
        output: The output file or directory.
        overwrite: Whether it may be replaced. A directory must have no entry that its copy lacks.
        copied_directory: The directory of which `output` is a copy, or None for a file.
    """
    if copied_directory is None:
        check_output_file(output, overwrite)
        return write_file_atomically(output, overwrite)
    names = list_copied_entries(copied_directory)
    files = (
        path.relative_to(copied_directory)
        for name in names
        for path in (copied_directory / name, *(copied_directory / name).rglob("*"))
        if path.is_file()
    )
    patterns = [path.as_posix() for path in files]
    arguments = output, overwrite, next(iter(patterns), ""), list(map(glob.escape, patterns))
    check_output_directory(*arguments)
    return write_directory_atomically(*arguments)
