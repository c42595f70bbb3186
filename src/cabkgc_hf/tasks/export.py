"""`export`: write the corrected graph. For a data source, this imports no torch."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cabkgc_hf.data.attribute_files import find_attribute_source
from cabkgc_hf.data.axioms import SYMMETRIC
from cabkgc_hf.data.graph_data import GraphData
from cabkgc_hf.data.loading import load_data, trace_data
from cabkgc_hf.data.provenance import MappedTable
from cabkgc_hf.data.readers.file_access import (
    FORMAT_BY_SUFFIX,
    RDF,
    list_parquet_shards,
    normalize_filename,
)
from cabkgc_hf.data.readers.table_schemas import TRIPLE_COLUMNS
from cabkgc_hf.data.writers import graph_files as formats
from cabkgc_hf.data.writers.change_scripts import write_cypher, write_sparql_update
from cabkgc_hf.data.writers.editors.source_copy import write_source_copy
from cabkgc_hf.data.writers.graph_as_rdf import write_graph_rdf
from cabkgc_hf.data.writers.graph_tables import (
    ExportReport,
    build_networkx_graph,
    build_triple_table,
    decode_table,
)
from cabkgc_hf.data.writers.prefixes import IriEncoder, check_prefixes
from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.graph.construction import build_graph
from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.merging import add_context_triples
from cabkgc_hf.graph.tabulation import tabulate_changes, tabulate_graph
from cabkgc_hf.graph.triples import (
    create_empty_triples,
    intersect_triples,
    is_triple_in,
    subtract_triples,
    to_directed_relation,
    union_triples,
)
from cabkgc_hf.graph.verdicts import VerdictEffects
from cabkgc_hf.tasks.data_input import READ_OPTIONS, is_data_source, log_data_summary
from cabkgc_hf.tasks.review import check_review_list, log_added_data, report_verdict_effects

logger = logging.getLogger(__name__)

_FILE_OPTIONS = ("nodes", "entity_types", "false_facts", "attributes", "mapping")
_TRACED_FORMATS = formats.OWN_FORMAT, formats.CYPHER  # their changes are to the source's rows
_IRI_FORMATS = (*formats.RDF_FORMATS, formats.SPARQL_UPDATE)
_MAX_LOGGED_CHANGES = 20


class _Source(NamedTuple):
    """A source's graph. `data` is None for a model, and `tables` is empty unless it was traced."""

    graph: KnowledgeGraph
    data: GraphData | None = None
    tables: Sequence[MappedTable] = ()

    def list_types(self) -> set[str]:
        """Return the entity types, among which are the id spaces of a database's tables."""
        return set().union(*self.data.entity_types.values()) if self.data else set(self.graph.types)


def export(
    source: Any,
    output: str | os.PathLike[str],
    *,
    verdicts: Any = (),
    accept_all: bool = False,
    prefixes: Mapping[str, str] | None = None,
    id_property: str | None = None,
    overwrite: bool = False,
    copy_unread_files: bool = True,
    **options: Any,
) -> dict[str, Any]:
    """Write a graph without its rejected triples and with its accepted ones.

    Args:
        source: A data source or a model, in any form that `load` accepts.
        output: The file or directory to write. If it is named like `source`, it is a corrected copy
            in the same format. Otherwise its suffix selects the format.
        verdicts: A review list, in any form that `load_data` accepts, or a list of them. They apply
            in order, each as in `add`.
        accept_all: Add every row of a review list that has no verdicts.
        prefixes: For RDF and SPARQL, the namespace of each prefix of the ids. That of "" holds the
            ids without a known prefix.
        id_property: For Cypher, the node property that holds the ids.
        overwrite: Replace an existing `output`. An input is never replaced.
        copy_unread_files: Whether the copy of a directory also has the files that were not read.
        **options: `revision` for a Hub model, or the keywords of `load_data` for a data source.

    Returns:
        What `cabkgc export --json` prints: `output`; its `format`; the counts `facts`,
        `facts_added` and `facts_removed`; the changes that the format cannot hold, under
        `unexpressed`; `notes`; and the three lists of indirectly affected triples that `add` gives.
    """
    output, verdict_sources = Path(output).expanduser(), _list_verdict_sources(verdicts)
    is_data = is_data_source(source)
    source_path = _find_path(source) if is_data else None
    output_format = formats.select_output_format(source_path, output)
    is_copy = output_format == formats.OWN_FORMAT
    _check_format_options(output_format, output, prefixes, id_property)
    inputs = (source, *verdict_sources, *(options.get(name) for name in _FILE_OPTIONS))
    formats.check_distinct_from_inputs(output, filter(None, map(_find_path, inputs)))
    is_directory = is_copy and source_path and source_path.is_dir()
    staging = formats.stage_output(output, overwrite, source_path if is_directory else None)

    reviews = [_read_verdicts(item, accept_all, options) for item in verdict_sources]
    old = (
        _read_data_source(source, options, output_format, reviews)
        if is_data
        else _read_model(source, options)
    )
    graph, effects = _apply_reviews(old.graph, reviews)
    added = subtract_triples(graph.known_triples, old.graph.known_triples)
    removed = subtract_triples(old.graph.known_triples, graph.known_triples)
    if not is_data and output_format in formats.CHANGE_FORMATS:  # with the verdicts that it holds
        recorded = union_triples(old.graph.added_triples, old.graph.confirmed_triples)
        added = union_triples(added, intersect_triples(recorded, graph.known_triples))
        removed = union_triples(removed, graph.rejected_triples)
    is_rdf = (
        source_path is not None
        and FORMAT_BY_SUFFIX.get(normalize_filename(source_path).suffix) == RDF
    )
    if output_format in _TRACED_FORMATS and not is_rdf:
        added = _drop_implied_reverses(old.graph, added, effects.equivalents_added)
    changes, report = (
        tabulate_changes(graph, added, removed, len(old.graph.entities)),
        ExportReport(),
    )
    encoder = IriEncoder(
        prefixes or {}, old.list_types() if output_format in _IRI_FORMATS else (), is_rdf
    )

    with staging as path:
        if source_path and is_copy:
            is_filtered = is_directory and not copy_unread_files
            copied = _list_read_paths(source_path, old, options) if is_filtered else None
            write_source_copy(
                source_path, path, old.tables, changes, options.get("encoding"), report, copied
            )
        elif output_format == formats.SPARQL_UPDATE:
            write_sparql_update(path, changes, report, encoder)
        elif output_format == formats.CYPHER:
            write_cypher(path, changes, report, old.tables, id_property)
        else:
            tables = tabulate_graph(graph, old.data.descriptions if old.data else None)
            if output_format in formats.RDF_FORMATS:
                write_graph_rdf(path, tables, report, encoder, output_format == formats.TURTLE)
            else:
                formats.GRAPH_WRITERS[output_format](path, tables, report)
    _log_report(report)
    added_count = len(added) - report.count_unexpressed("add")
    removed_count = len(removed) - report.count_unexpressed("remove")
    return {
        "output": str(output),
        "format": output_format,
        "facts": len(old.graph.known_triples) + added_count - removed_count
        if is_copy
        else len(graph.known_triples),
        "facts_added": added_count,
        "facts_removed": removed_count,
        "unexpressed": [
            dict(zip(TRIPLE_COLUMNS, triple, strict=True), change=change, cause=cause)
            for (change, triple), cause in report.unexpressed.items()
        ],
        "notes": report.notes,
    } | {
        key: list(map(graph.get_triple_ids, triples)) for key, triples in effects._asdict().items()
    }


def to_pandas(model: Any) -> Any:
    """Return a loaded model's triples as a `pandas.DataFrame`, with an exported table's columns."""
    return decode_table(build_triple_table(tabulate_graph(model.graph))).to_pandas()


def to_dataset(model: Any) -> Any:
    """Return a loaded model's triples as a `datasets.Dataset`, with an exported table's columns."""
    from datasets import Dataset

    return Dataset(decode_table(build_triple_table(tabulate_graph(model.graph))))


def to_networkx(model: Any) -> Any:
    """Return a loaded model's graph as a `networkx.MultiDiGraph`, keyed by relation id.

    A node has its `name`, and any `type` and attributes. An edge has `relation` and
    `relation_name`.
    """
    return build_networkx_graph(tabulate_graph(model.graph))


def _log_report(report: ExportReport) -> None:
    for note in report.notes:
        logger.info("%s", note)
    if count := len(report.unexpressed):
        lines = [
            f"\n  {change} {triple!r}: {cause}."
            for (change, triple), cause in islice(report.unexpressed.items(), _MAX_LOGGED_CHANGES)
        ]
        lines += ["\n  --json lists all of them."] * (count > _MAX_LOGGED_CHANGES)
        logger.warning("Changes that are not in the output (%d):%s", count, "".join(lines))


def _find_path(value: Any) -> Path | None:
    """Return `value` as a path, if it names an existing file or directory."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        return None
    name = os.path.expanduser(value)  # noqa: PTH111 (Path's raises for an unknown user)
    return Path(name) if os.path.exists(name) else None  # noqa: PTH110 (raises for a long name)


def _list_read_paths(directory: Path, source: _Source, options: Mapping[str, Any]) -> list[Path]:
    """List the files that `load_data` reads for `directory` and `options`."""
    assert source.data is not None
    paths = [*source.data.read_paths, *(_find_path(options.get(name)) for name in _FILE_OPTIONS)]
    if options.get("attributes") is None:
        paths.append(find_attribute_source(directory))
    return [file for path in filter(None, paths) for file in list_parquet_shards(path) or [path]]


def _list_verdict_sources(verdicts: Any) -> list[Any]:
    """Return `verdicts` as a list of sources. A list of rows is one source."""
    if verdicts is None:
        return []
    if not isinstance(verdicts, list | tuple):
        return [verdicts]
    first = next(iter(verdicts), None)
    cells = (
        first.values()
        if isinstance(first, Mapping)
        else first
        if isinstance(first, list | tuple)
        else ()
    )
    return [verdicts] if any(isinstance(cell, str | int) for cell in cells) else list(verdicts)


def _check_format_options(
    output_format: str, output: Path, prefixes: Mapping[str, str] | None, id_property: str | None
) -> None:
    check_prefixes(prefixes or {})
    if prefixes and output_format not in _IRI_FORMATS:
        raise CabKgcError(
            f"--prefix applies to a conversion to .ttl, .nt or .ru, and not to {output}. "
            "Leave it out."
        )
    if id_property is not None and (output_format != formats.CYPHER or not id_property):
        raise CabKgcError(
            f"--id-property takes a property name, for a .cypher output. "
            f"It is {id_property!r}, for {output}."
        )


def _read_verdicts(source: Any, accept_all: bool, options: Mapping[str, Any]) -> GraphData:
    """Read a review list as it was written, and any other table with the options of the source."""
    own_options = {name: options[name] for name in ("columns", "encoding") if options.get(name)}
    data = None
    try:
        data = load_data(source)
    except CabKgcError:
        if not own_options:
            raise
    if data is None:
        data = load_data(source, **own_options)
    elif own_options and not data.is_review_list:
        with suppress(CabKgcError):
            data = load_data(source, **own_options)
    check_review_list(data, replace=False, accept_all=accept_all)
    return data


def _read_data_source(
    source: Any, options: dict[str, Any], output_format: str, reviews: Sequence[GraphData]
) -> _Source:
    if options.get("revision"):
        raise CabKgcError("Only a model on the Hub has a revision. Leave --revision out.")
    if unknown := options.keys() - {"revision", *READ_OPTIONS}:
        raise TypeError(f"Unknown option {unknown.pop()!r}.")
    read_options = {name: value for name, value in options.items() if name != "revision"}
    if is_partial := output_format in (formats.OWN_FORMAT, *formats.CHANGE_FORMATS):
        read_options["attributes"] = False
    if output_format in _TRACED_FORMATS:
        data, tables = trace_data(source, **read_options)
    else:
        data, tables = load_data(source, **read_options), []
    log_data_summary(data)
    return _Source(
        build_graph(_drop_unused_labels(data, reviews) if is_partial else data), data, tables
    )


def _drop_unused_labels(data: GraphData, reviews: Sequence[GraphData]) -> GraphData:
    """Drop the names, types and negatives that no change depends on, which are slow to encode."""
    texts = {text for review in reviews for text in review.entity_types}
    for review in reviews:
        for table in (*review.splits.values(), review.false_facts):
            texts.update(table["head"].to_pylist(), table["tail"].to_pylist())
    names = {key: name for key, name in data.entity_names.items() if key in texts or name in texts}
    return replace(data, entity_names=names, entity_types={}, false_facts=data.rejected_facts)


def _read_model(model: Any, options: dict[str, Any]) -> _Source:
    from cabkgc_hf.tasks.model_input import resolve_model

    return _Source(resolve_model(model, options, task_options=("columns", "encoding")).graph)


def _apply_reviews(
    graph: KnowledgeGraph, reviews: Sequence[GraphData]
) -> tuple[KnowledgeGraph, VerdictEffects]:
    """Apply each review as `add` does. Return the graph, and the effects that still hold in it."""
    all_effects = [VerdictEffects(*(create_empty_triples() for _ in VerdictEffects._fields))]
    for review in reviews:
        log_added_data(review)
        previous, graph = graph, add_context_triples(graph, review, replace=False)
        all_effects.append(report_verdict_effects(previous, graph, review))
    added, removed, still_rejected = (
        union_triples(*arrays) for arrays in zip(*all_effects, strict=True)
    )
    rejected = graph.rejected_triples
    return graph, VerdictEffects(
        subtract_triples(added, rejected),
        intersect_triples(removed, rejected),
        intersect_triples(still_rejected, rejected),
    )


def _drop_implied_reverses(
    graph: KnowledgeGraph, added: np.ndarray, equivalents: np.ndarray
) -> np.ndarray:
    """Keep one direction of each undirected edge, whose single row stands for both.

    Args:
        graph: The source's graph. A relation is undirected if it is declared symmetric, and most of
            its triples lack their reverse.
        added: The triples to add.
        equivalents: Those of `added` that no verdict lists.
    """
    symmetric = [subject for subject, axiom_type, _ in graph.axioms if axiom_type == SYMMETRIC]
    indices = graph.relations.get_indices(symmetric)
    for relation in np.intersect1d(to_directed_relation(indices), added[:, 1]):
        stated = graph.known_triples[graph.known_triples[:, 1] == relation]
        if 2 * is_triple_in(stated[:, ::-1], stated).sum() > len(stated):
            continue
        candidates = added[(added[:, 1] == relation) & (added[:, 0] != added[:, 2])]
        is_unlisted = is_triple_in(candidates, equivalents)
        is_both_listed = ~is_unlisted & is_triple_in(candidates[:, ::-1], candidates[~is_unlisted])
        is_implied = is_unlisted | is_triple_in(candidates[:, ::-1], stated)
        is_implied |= is_both_listed & (candidates[:, 0] > candidates[:, 2])
        added = subtract_triples(added, candidates[is_implied])
    return added
