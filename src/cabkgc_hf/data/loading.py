"""`load_data`, which resolves any supported data source to a `GraphData`."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from cabkgc_hf.data.assembly import (
    SPLIT_ALIASES,
    UNSPLIT,
    assemble_graph_data,
    find_unicode_variants,
    match_split_names,
    normalize_ids,
)
from cabkgc_hf.data.attribute_files import (
    exclude_attributes,
    find_attribute_source,
    merge_attribute_source,
    read_attribute_source,
)
from cabkgc_hf.data.attributes import concat_attribute_tables
from cabkgc_hf.data.axioms import extract_axioms
from cabkgc_hf.data.benchmarks.countries import build_countries
from cabkgc_hf.data.benchmarks.downloads import Mirror
from cabkgc_hf.data.benchmarks.loading import BENCHMARKS, read_benchmark, read_benchmark_negatives
from cabkgc_hf.data.files import extract_rdf_types, read_types
from cabkgc_hf.data.graph_data import GraphData
from cabkgc_hf.data.mapping import parse_mapping
from cabkgc_hf.data.provenance import MappedTable
from cabkgc_hf.data.readers.databases import MODEL_GRAPH_FILENAME, read_any_tables
from cabkgc_hf.data.readers.directories import describe_sibling_nodes_file, read_directory
from cabkgc_hf.data.readers.file_access import FORMAT_BY_SUFFIX
from cabkgc_hf.data.readers.json_shapes import list_nested_tables
from cabkgc_hf.data.readers.nodes import group_types, zip_columns
from cabkgc_hf.data.readers.repositories import download_dataset
from cabkgc_hf.data.readers.roles import DatasetReader, ReadOptions, read_sources
from cabkgc_hf.data.readers.table_schemas import TYPES_SCHEMA, ColumnSpec
from cabkgc_hf.data.readers.tables import is_instance, select_columns
from cabkgc_hf.data.splitting import drop_duplicates
from cabkgc_hf.data.value_relations import collect_attributes
from cabkgc_hf.errors import CabKgcError, format_count

_HUB_NAME_PATTERN = re.compile(
    r"(?P<prefix>hf://datasets/)?(?P<repo>(?P<owner>\w[\w.-]*)/[\w.-]+)(@(?P<revision>.+))?"
)
_FILE_SUFFIXES = (*FORMAT_BY_SUFFIX, ".gz")


def load_data(
    source: Any,
    *,
    descriptions: bool = False,
    mirror: Mirror = None,
    columns: ColumnSpec = None,
    entity_types: Any = None,
    false_facts: Any = None,
    nodes: Any = None,
    encoding: str | None = None,
    time_column: str | int | None = None,
    attributes: Any = None,
    mapping: Any = None,
) -> GraphData:
    """Load a dataset and its train, validation and test splits.

    Args:
        source: A file, a directory, "countries", a benchmark name, a Hub dataset, a dict of splits
            or a table. An existing local path takes precedence over a name.
        descriptions: Whether to load entity descriptions.
        mirror: A directory or URL that replaces the base of the benchmarks' URLs. The default is
            the environment variable CABKGC_MIRROR.
        columns: The head, relation and tail columns (or the head and tail of pairs) in each of the
            user's files and tables of triples, including `false_facts`.
        entity_types: A path, or a mapping from id to type or types. Replaces the source's types.
        false_facts: A path or a table of labeled negative triples. Replaces those of the source.
        nodes: A path or a table with entity names, types and descriptions.
        encoding: The encoding of the user's text files, if it is not UTF-8, UTF-16 or Windows-1252.
        time_column: The column to read into `GraphData.times`: a name, a position, or "" to detect
            it.
        attributes: A path or a table of entity, attribute and value, or a directory or dict of
            their splits. Replaces a directory's `attributes`. False keeps no attribute values.
        mapping: The role of each column: the path of a YAML file as `inspect` writes it, or the
            dict that such a file holds. The default is inferred.
    """
    return _load_data(
        source,
        ReadOptions(columns, encoding, descriptions),
        mirror=mirror,
        entity_types=entity_types,
        false_facts=false_facts,
        nodes=nodes,
        time_column=time_column,
        attributes=attributes,
        mapping=mapping,
    )


def trace_data(
    source: Any,
    *,
    tracks_rows: bool = True,
    columns: ColumnSpec = None,
    encoding: str | None = None,
    descriptions: bool = False,
    **keywords: Any,
) -> tuple[GraphData, list[MappedTable]]:
    """Like `load_data`, but also return each table that was read, with its mapping.

    Args:
        source: The data, in any form that `load_data` accepts.
        tracks_rows: Whether to fill in the `triples`, `keys` and `cells` of each table.
        columns, encoding, descriptions, **keywords: The keywords of `load_data`.
    """
    tables: list[MappedTable] = []
    options = ReadOptions(columns, encoding, descriptions, tables=tables, tracks_rows=tracks_rows)
    data = _load_data(source, options, **keywords)
    traced = [table for table in tables if table.triples is not None]
    if normalized_ids := find_unicode_variants(table.triples for table in traced):
        for table in traced:
            table.triples = normalize_ids(table.triples, normalized_ids)
    return data, tables


def _load_data(
    source: Any,
    options: ReadOptions,
    *,
    mirror: Mirror = None,
    entity_types: Any = None,
    false_facts: Any = None,
    nodes: Any = None,
    time_column: str | int | None = None,
    attributes: Any = None,
    mapping: Any = None,
) -> GraphData:
    if mapping is not None and options.columns:
        raise CabKgcError("--columns and --mapping both choose the columns. Leave one out.")
    overrides = {"false_facts": false_facts, "nodes": nodes, "attributes": attributes}
    replaced_roles = tuple(role for role, value in overrides.items() if value is not None)
    encoding, descriptions = options.encoding, options.descriptions
    options = replace(
        options,
        replaced_roles=replaced_roles,
        time_column=None if time_column is None else str(time_column),
        mapping=None if mapping is None else parse_mapping(mapping),
    )
    # Read these first to fail early, since loading the source may be slow.
    types = None if entity_types is None else _read_entity_types(entity_types, encoding)
    negatives = None if false_facts is None else _read_negative_triples(false_facts, options)
    has_values = attributes is not None and attributes is not False
    given_values = read_attribute_source(attributes, encoding) if has_values else None
    data = extract_axioms(_load_source(source, options, mirror))
    if nodes is not None:
        data = _merge_node_attributes(data, nodes, options)
    if negatives:
        # Rows that the source itself labels false remain negatives.
        kept_negatives = data.rejected_facts if isinstance(source, GraphData) else data.false_facts
        data = replace(
            data,
            false_facts=drop_duplicates(pa.concat_tables([kept_negatives, *negatives.negatives])),
            rejected_facts=drop_duplicates(
                pa.concat_tables([data.rejected_facts, *negatives.rejected_triples])
            ),
            notes=(*data.notes, *negatives.notes),
        )
    if types is None and not data.entity_types:
        type_source_tables = data.splits.values() if data.split_by_hash else [data["train"]]
        types = extract_rdf_types(pa.concat_tables(type_source_tables)) or None
    if types is not None:
        data = replace(data, entity_types=types)
    if not isinstance(source, GraphData):
        data = collect_attributes(data)
    if attributes is not None:
        data = (
            merge_attribute_source(data, given_values) if given_values else exclude_attributes(data)
        )
    if descriptions and not data.descriptions:
        raise CabKgcError(
            f"{data.source} has no entity descriptions. Leave out --descriptions, or give a nodes "
            "file with a description column, or a folder with entity_descriptions.tsv (id, text)."
        )
    if descriptions or not data.descriptions or (isinstance(source, GraphData) and nodes is None):
        return data
    count_text = format_count(len(data.descriptions), "entity has", "entities have")
    note = f"{count_text} a description. To use them, give --descriptions."
    return replace(data, descriptions={}, notes=(*data.notes, note))


def _read_entity_types(source: Any, encoding: str | None) -> dict[str, list[str]]:
    if _is_path(source):
        return read_types(source, encoding)
    table = select_columns(source, TYPES_SCHEMA, "the types").table
    return group_types(zip_columns(table["id"], table["type"]))


def _read_negative_triples(source: Any, options: ReadOptions) -> DatasetReader:
    """Read labeled negatives that have the columns of the data or of a `complete` export."""

    def read_negatives(options: ReadOptions) -> DatasetReader:
        reader = DatasetReader(options)
        reader.read_negatives(_to_path_or_table(source))
        return reader

    try:
        return read_negatives(options)
    except CabKgcError:
        with suppress(CabKgcError):
            return read_negatives(replace(options, columns=None, mapping=None))
        raise


def _merge_node_attributes(data: GraphData, nodes: Any, options: ReadOptions) -> GraphData:
    reader = DatasetReader(options)
    reader.read_nodes([_to_path_or_table(nodes)], data.splits)
    labels, existing_names = reader.labels, data.entity_names
    names = {key: name or existing_names.get(key, key) for key, name in labels.entity_names.items()}
    return replace(
        data,
        entity_names=existing_names | names,
        entity_types=data.entity_types | labels.entity_types,
        descriptions=data.descriptions | labels.entity_descriptions,
        attributes=concat_attribute_tables([data.attributes, *labels.attributes]),
        notes=(*data.notes, *reader.notes),
    )


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _to_path_or_table(value: Any) -> Any:
    return Path(value) if _is_path(value) else value


def _load_source(source: Any, options: ReadOptions, mirror: Mirror) -> GraphData:
    if isinstance(source, GraphData):
        return source
    if _is_path(source):
        return _load_path_or_name(os.fspath(source), options, mirror)
    if is_instance(source, "pykeen.datasets", "Dataset"):
        source = source.factory_dict
    source = list(source) if isinstance(source, Iterator) else source
    tables = {UNSPLIT: [source]}
    splits = (
        [SPLIT_ALIASES.get(str(key).lower()) for key in source]
        if isinstance(source, Mapping)
        else []
    )
    # A database may have a table named test.
    if any(splits) and ("train" in splits or all(splits) or len(list_nested_tables(source)) < 2):
        names = match_split_names(list(source), "the data")
        tables = {split: [source[name]] for split, name in names.items()}
    return assemble_graph_data(
        "table", read_any_tables(source, options, partial(read_sources, tables))
    )


def is_data_source_name(name: str) -> bool:
    """Return whether `name`, which is not an existing path, refers to a data source.

    That is a built-in dataset, a Hub dataset, or a (mistyped) path with a data file's suffix.
    """
    is_built_in = name.lower().replace("_", "-") in ("countries", *BENCHMARKS)
    return is_built_in or name.startswith("hf://datasets/") or name.lower().endswith(_FILE_SUFFIXES)


def _assemble_directory(label: str, path: Path, name: str, options: ReadOptions) -> GraphData:
    options = replace(options, directory=path)
    raw_data = read_any_tables(path, options, partial(read_directory, path, name))
    data = assemble_graph_data(label, raw_data)
    if "attributes" in options.replaced_roles or not (source := find_attribute_source(path)):
        return data
    return merge_attribute_source(data, read_attribute_source(source, options.encoding))


def _load_directory(path: Path, name: str, options: ReadOptions) -> GraphData:
    try:
        return _assemble_directory(path.resolve().name, path, name, options)
    except CabKgcError as error:
        if not (path / MODEL_GRAPH_FILENAME).exists():
            raise
        raise CabKgcError(
            f"{name} holds a model, but data is expected. Give a file or a directory of triples. "
            "To train a model further, name it with --from."
        ) from error


def _load_path_or_name(name: str, options: ReadOptions, mirror: Mirror) -> GraphData:
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises for an unknown user)
    if name and _path_exists(path):
        if path.is_dir():
            return _load_directory(path, name, options)
        raw_data = read_any_tables(path, options, partial(read_sources, {UNSPLIT: [path]}))
        if "nodes" not in options.replaced_roles:
            raw_data = replace(
                raw_data, notes=(*raw_data.notes, *describe_sibling_nodes_file(path))
            )
        return assemble_graph_data(path.name, raw_data)
    builtin_name = name.lower().replace("_", "-")
    if builtin_name == "countries":
        return build_countries()
    if builtin_name in BENCHMARKS:
        raw_data = read_benchmark(builtin_name, options.descriptions, mirror)
        if "false_facts" not in options.replaced_roles:
            raw_data = replace(raw_data, false_facts=read_benchmark_negatives(builtin_name, mirror))
        return assemble_graph_data(builtin_name, raw_data)
    hub_match = _HUB_NAME_PATTERN.fullmatch(name)
    if hub_match and (hub_match["prefix"] or not _is_path_like(name, hub_match["owner"])):
        directory = download_dataset(hub_match["repo"], hub_match["revision"], options.descriptions)
        return _assemble_directory(hub_match["repo"], directory, hub_match["repo"], options)
    raise _make_not_found_error(name, path)


def _path_exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError as error:
        raise CabKgcError(f"Cannot read {path}: {error.strerror}.") from error


def _is_path_like(name: str, first_component: str) -> bool:
    """Return whether `name` looks like a path, so that a typo fails without a Hub request."""
    return name.lower().endswith(_FILE_SUFFIXES) or Path(first_component).is_dir()


def _make_not_found_error(name: str, path: Path) -> CabKgcError:
    names = ("countries", *BENCHMARKS)
    sibling_names = [entry.name for entry in path.parent.glob("*")]
    suggestions = [
        str(path.parent / match) for match in get_close_matches(path.name, sibling_names)
    ]
    suggestions += get_close_matches(name.lower(), names)
    hint = f" Did you mean {' or '.join(suggestions)}?" if suggestions else ""
    return CabKgcError(
        f"The file or folder {name!r} does not exist.{hint} Give a path, a Hub data set "
        f"(hf://datasets/OWNER/NAME) or one of {', '.join(names)}."
    )
