"""Read the files of one dataset by role: a split, nodes, names, types or labeled negatives."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from cabkgc_hf.data.assembly import TEXT_FIELDS, UNSPLIT, RawGraphData, list_used_ids
from cabkgc_hf.data.attributes import concat_attribute_tables
from cabkgc_hf.data.axioms import RESTRICTED_CLASS, SYMMETRIC
from cabkgc_hf.data.files import read_texts, read_types
from cabkgc_hf.data.mapping import SourceMapping, TableMapping
from cabkgc_hf.data.provenance import MappedTable
from cabkgc_hf.data.readers.columns import UnknownColumnsError
from cabkgc_hf.data.readers.delimited import get_shard_base_name
from cabkgc_hf.data.readers.edges import check_relation_column
from cabkgc_hf.data.readers.file_access import (
    RDF,
    InputFile,
    detect_file_format,
    normalize_filename,
)
from cabkgc_hf.data.readers.graph_files import read_graph_file, read_graph_table, read_table_file
from cabkgc_hf.data.readers.layouts import KG_BERT_TEXT_FILES
from cabkgc_hf.data.readers.nodes import (
    check_duplicate_names,
    check_label_overlap,
    read_nodes,
)
from cabkgc_hf.data.readers.presets import build_mapped_schema
from cabkgc_hf.data.readers.profiles import Table
from cabkgc_hf.data.readers.rdf import RdfReader
from cabkgc_hf.data.readers.table_schemas import (
    NODES_SCHEMA,
    WHOLE_TABLE_SCHEMA,
    ColumnSpec,
    Labels,
    ParsedContents,
    SelectedColumns,
    TableSchema,
    build_triple_schema,
)
from cabkgc_hf.data.readers.tables import TRIPLE_ARROW_SCHEMA, select_columns
from cabkgc_hf.data.readers.timestamps import TIME_ROLE, parse_timestamps
from cabkgc_hf.data.readers.truth_values import TruthPartition, partition_by_truth
from cabkgc_hf.data.readers.wide_tables import has_header
from cabkgc_hf.data.splitting import SPLITS
from cabkgc_hf.errors import CabKgcError, format_count

IN_MEMORY_TABLE_NAME = "table"
OPTIONAL_NODES = "optional nodes"  # the role of files that are read only if they prove to be nodes
_MAX_OPTIONAL_NODE_COLUMNS = 50  # a wider table holds embeddings
# Paths, in-memory tables or `ParsedContents`, keyed by SPLITS, UNSPLIT, "nodes" and the values of
# `get_auxiliary_roles`.
SourcesByRole = Mapping[str, Sequence[Any]]


@dataclass(frozen=True)
class ReadOptions:
    """The options for reading the files of a dataset.

    Attributes:
        columns: The columns that the user chose, or None to detect them.
        encoding: The text encoding, or None to detect it.
        descriptions: Whether to read entity description files.
        replaced_roles: The roles for which the user gave other files.
        time_column: The timestamp column, as `add_time_column` takes it.
        mapping: The user's mapping, or None to infer one.
        directory: The dataset's directory, to which the table names in a mapping are relative.
        tables: A list to which each table is appended as it is read, or None.
        tracks_rows: Whether `tables` get the row of each triple and key.
    """

    columns: ColumnSpec = None
    encoding: str | None = None
    descriptions: bool = False
    replaced_roles: tuple[str, ...] = ()
    time_column: str | None = None
    mapping: SourceMapping | None = None
    directory: Path | None = None
    tables: list[MappedTable] | None = None
    tracks_rows: bool = False

    def build_schema(self, mapping: TableMapping | None = None) -> TableSchema:
        """Build the schema of a table of the dataset's triples, by its `mapping` or `columns`."""
        schema = build_mapped_schema(mapping) if mapping else build_triple_schema(self.columns)
        return replace(
            schema,
            time_column=self.time_column,
            skips_incomplete_rows=True,
            tracks_rows=self.tracks_rows,
        )

    def get_table_name(self, source: Any) -> str:
        """Return the key of a file or an in-memory table in a mapping."""
        if not isinstance(source, Path):
            return IN_MEMORY_TABLE_NAME
        if self.directory and self.directory in source.parents:
            return source.relative_to(self.directory).as_posix()
        return source.name

    def find_table_mapping(self, source: Any, role: str) -> TableMapping | None:
        """Return the user's mapping for `source`, which must have a column with `role`.

        That is the table of its name, or else the first with `role`, so that a mapping also serves
        other files of the same shape.
        """
        tables = {
            key: table for key, table in (self.mapping or {}).items() if table.list_labels(role)
        }
        return tables.get(self.get_table_name(source), next(iter(tables.values()), None))


def get_auxiliary_roles(descriptions: bool) -> dict[str, str]:
    """Map each file stem or config name that is not a split to its role.

    test_negatives is excluded, because labeled negatives are used for calibration. Entity
    descriptions are included only if `descriptions` is true.
    """
    text_roles = [
        text_role for text_role in TEXT_FIELDS if descriptions or text_role != "entity_descriptions"
    ]
    roles = {role: role for role in (*text_roles, "entity_types", "false_facts")}
    negatives = (f"{split}_negatives" for split in ("valid", "validation", "val", "dev"))
    return roles | dict.fromkeys(negatives, "false_facts")


def read_sources(sources: SourcesByRole, options: ReadOptions) -> RawGraphData:
    """Read all `sources` of a dataset with a new `DatasetReader`."""
    return DatasetReader(options).read_all(sources)


class DatasetReader:
    """Accumulates the contents of a dataset's files, and notes on how each was read."""

    def __init__(self, options: ReadOptions) -> None:
        self.options = options
        self.labels = Labels()
        self.notes: list[str] = []
        self.negatives = [TRIPLE_ARROW_SCHEMA.empty_table()]
        self.rejected_triples = [TRIPLE_ARROW_SCHEMA.empty_table()]
        self.optional_node_paths: list[Path] = []
        self._accepted_triples = [TRIPLE_ARROW_SCHEMA.empty_table()]
        self._timestamped_tables: list[pa.Table] = []
        self._skipped_literal_count = 0
        self._is_review_list = False
        self._class_ids: set[str] = set()
        self._rdf_reader = RdfReader()

    def read_all(self, sources: SourcesByRole) -> RawGraphData:
        """Read the splits, and then the negatives, nodes, texts and types."""
        splits = {
            split: pa.concat_tables(
                self._read_split(source, split, is_only_source=len(sources[split]) == 1)
                for source in sources[split]
            )
            for split in (UNSPLIT, *SPLITS)
            if split in sources
        }
        has_labeled_rows = any(map(len, self.negatives))
        try:
            self._read_auxiliary_files(sources, splits)
        except UnknownColumnsError as error:  # the triples were found, so no other mapping applies
            raise CabKgcError(str(error)) from error
        return RawGraphData(
            splits,
            {text_role: getattr(self.labels, text_role) for text_role in TEXT_FIELDS},
            self.labels.entity_types,
            pa.concat_tables(self.negatives),
            self._skipped_literal_count,
            pa.concat_tables(self.rejected_triples),
            has_labeled_rows,
            tuple(self.notes),
            pa.concat_tables(self._accepted_triples),
            self._build_timestamp_table(),
            self._is_review_list,
            (
                *((key, RESTRICTED_CLASS, "") for key in sorted(self._class_ids)),
                *((key, SYMMETRIC, "") for key in sorted(self.labels.symmetric_relations)),
            ),
            concat_attribute_tables(self.labels.attributes),
        )

    def _read_auxiliary_files(self, sources: SourcesByRole, splits: Mapping[str, pa.Table]) -> None:
        for source in sources.get("false_facts", ()):
            self.read_negatives(source)
        self._collect_rdf_texts(sources, splits)
        self.read_nodes(sources.get("nodes", ()), splits)
        self._read_optional_nodes(sources.get(OPTIONAL_NODES, ()), splits)
        for text_role in TEXT_FIELDS:
            self._read_texts(text_role, sources.get(text_role, ()), splits)
        for path in sources.get("entity_types", ()):
            self.labels.update(Labels(entity_types=read_types(path, self.options.encoding)))

    def _read_optional_nodes(self, paths: Sequence[Path], splits: Mapping[str, pa.Table]) -> None:
        """Read those files that have columns named id and name, and whose ids the triples use."""
        named = []
        for path in paths:
            with suppress(CabKgcError):
                selection = read_table_file(InputFile(path, self.options.encoding), NODES_SCHEMA)
                is_named = selection.names and "name" in selection.mapping.positions
                if is_named and len(selection.names) <= _MAX_OPTIONAL_NODE_COLUMNS:
                    named.append((path, pc.all(pc.utf8_is_digit(selection.table["id"])).as_py()))
        for path, has_integer_ids in named:
            # The integers of several tables overlap, so it is unknown which the triples mean.
            if not has_integer_ids or len(named) == 1:
                with suppress(CabKgcError):
                    self.read_nodes([path], splits)
                    self.optional_node_paths.append(path)

    def _build_timestamp_table(self) -> pa.Table | None:
        """Parse the timestamps of all files together, so that they share one date format."""
        if not self._timestamped_tables:
            return None
        table = pa.concat_tables(self._timestamped_tables)
        return table.add_column(
            3, "moment", pa.array(parse_timestamps(table[TIME_ROLE], "the data"))
        )

    def read_negatives(self, source: Any) -> None:
        """Add the rows labeled false as negatives, or all rows if `source` has no truth values."""
        contents = self._read_source(source, replace(self.options, time_column=None))
        partition = self._partition_rows(contents, source)
        if partition.is_labeled and not len(partition.negatives):
            raise CabKgcError(
                f"{_get_source_name(source)} should hold false facts, but marks none of its rows "
                "as false. Mark them, or remove the column of labels or verdicts if all its rows "
                "are false."
            )
        self.negatives.append(partition.negatives if partition.is_labeled else partition.positives)
        self.rejected_triples.append(partition.rejected_triples)

    def read_nodes(self, sources: Sequence[Any], splits: Mapping[str, pa.Table]) -> None:
        """Add the labels of nodes files, which must cover at least one entity of `splits`."""
        labels, results = Labels(), []
        for source in sources:
            name = self.options.get_table_name(source)
            mapping = self.options.find_table_mapping(source, "key")
            contents = read_nodes(
                self._select_node_columns(source),
                _get_source_name(source),
                splits.values(),
                mapping if name in (self.options.mapping or ()) else None,
            )
            labels.update(contents.labels)
            results.append((source, contents))
        check_label_overlap(labels, splits.values(), " with ".join(map(_get_source_name, sources)))
        self.labels.update(labels)
        for source, contents in results:
            self._add_notes(source, *contents.notes)
            self._record_table(contents, source, "")

    def _read_split(self, source: Any, split: str, is_only_source: bool) -> pa.Table:
        # Neo4j import takes each file's relation on its command line, so use the file name instead.
        is_multi_file = split == UNSPLIT and not is_only_source
        is_multi_file &= isinstance(source, Path)
        relation = get_shard_base_name(source).partition(".")[0] if is_multi_file else ""
        contents = self._read_source(source, self.options, relation)
        self._record_table(contents, source, "" if split == UNSPLIT else split)
        if contents.times is not None:
            self._timestamped_tables.append(
                contents.triples.append_column(TIME_ROLE, contents.times)
            )
        if split in (UNSPLIT, "train"):  # the other splits may be too small for this check
            check_relation_column(contents, _get_source_name(source))
        self.labels.update(contents.labels)
        self._is_review_list |= contents.is_review_list
        self._class_ids |= contents.class_ids
        partition = self._partition_rows(contents, source)
        if split != "test":  # negatives are used for calibration, so test negatives must not leak
            self.negatives.append(partition.negatives)
            self.rejected_triples.append(partition.rejected_triples)
        elif len(partition.negatives):
            self._add_notes(
                source, f"{format_count(len(partition.negatives), 'false row')} passed over."
            )
        if partition.has_verdicts:
            self._accepted_triples.append(partition.positives)
        return partition.positives

    def _select_node_columns(self, source: Any) -> SelectedColumns:
        """Read all columns of a table of nodes, also if no column has the name of an id."""

        def select_by_schema(schema: TableSchema) -> SelectedColumns:
            schema = replace(schema, tracks_rows=self.options.tracks_rows)
            if not isinstance(source, Path):
                return select_columns(source, schema, "the nodes")
            file = InputFile(source, self.options.encoding)
            selection = read_table_file(file, schema)
            self.notes += file.describe_encoding()
            return selection

        try:
            return select_by_schema(NODES_SCHEMA)
        except UnknownColumnsError as error:
            with suppress(CabKgcError):
                if not isinstance(source, Path) or source.is_file():  # a pipe is read only once
                    selection = select_by_schema(WHOLE_TABLE_SCHEMA)
                    table = Table.from_selection(selection, "", "")
                    if selection.names and has_header(table, is_expected=False):
                        return selection
            raise CabKgcError(str(error)) from error

    def _record_table(self, contents: ParsedContents, source: Any, split: str) -> None:
        if (table := contents.source_table) and self.options.tables is not None:
            if table.triples is not None and len(table.triples) == len(contents.rows):
                # OpenKE's numbers and the positions of node-link JSON have since been resolved.
                for index, column in enumerate(contents.triples.columns):
                    table.triples = table.triples.set_column(
                        index, table.triples.field(index), column
                    )
            if source is not contents:
                table.name = self.options.get_table_name(source)
                table.mapping = replace(table.mapping, split=split)
                table.location = replace(
                    table.location, path=source if isinstance(source, Path) else None
                )
            self.options.tables.append(table)

    def _read_source(
        self, source: Any, options: ReadOptions, pair_relation: str = ""
    ) -> ParsedContents:
        schema = options.build_schema(options.find_table_mapping(source, "tail"))
        if isinstance(source, ParsedContents):
            contents = source
        elif isinstance(source, Path):
            file = InputFile(source, options.encoding)
            contents = read_graph_file(
                file, options.columns, self._rdf_reader, pair_relation, schema
            )
            self.notes += file.describe_encoding()
        else:
            contents = read_graph_table(source, options.columns, self._rdf_reader, schema)
        self._add_notes(source, *contents.notes)
        self._skipped_literal_count += contents.skipped_literal_count
        return contents

    def _partition_rows(self, contents: ParsedContents, source: Any) -> TruthPartition:
        partition = partition_by_truth(contents.rows, _get_source_name(source))
        if contents.misnamed_verdict_column and not partition.has_verdicts:
            raise CabKgcError(
                f"{_get_source_name(source)} has verdicts in {contents.misnamed_verdict_column}, "
                "but only the column `verdict` is read. Rename that column to `verdict` (in place "
                "of an empty one) and use accept or reject. If it holds no verdicts, delete it."
            )
        if partition.undecided_count:
            self._add_notes(
                source,
                f"{format_count(partition.undecided_count, 'row')} without a verdict left alone.",
            )
        return partition

    def _collect_rdf_texts(self, sources: SourcesByRole, splits: Mapping[str, pa.Table]) -> None:
        """Add RDF texts only for ids in `splits`: any other named id would become an entity."""
        rdf_reader = self._rdf_reader
        for text_role in TEXT_FIELDS[:2]:
            for path in filter(_is_rdf, sources.get(text_role, ())):
                self._read_source(path, self.options)
        has_names = rdf_reader.has_read
        for path in filter(_is_rdf, sources.get("entity_descriptions", ())):
            self._read_source(path, self.options)
        if rdf_reader.has_read:
            entities = list_used_ids("entity_names", splits)
            labels = Labels(entity_descriptions=rdf_reader.get_descriptions(entities))
            if has_names:
                labels.entity_names = {key: rdf_reader.get_name(key) for key in entities}
                relations = list_used_ids("relation_names", splits)
                labels.relation_names = {key: rdf_reader.get_name(key) for key in relations}
            self.labels.update(labels)

    def _read_texts(
        self, text_role: str, paths: Sequence[Path], splits: Mapping[str, pa.Table]
    ) -> None:
        texts: dict[str, str] = {}
        table_paths = [path for path in paths if not _is_rdf(path)]
        for path in table_paths:
            file = InputFile(path, self.options.encoding)
            texts |= read_texts(file)
            self.notes += file.describe_encoding()
            self._add_notes(path, f"{text_role.replace('_', ' ')}.")
        source_name = " with ".join(map(str, table_paths))
        if text_role == "entity_names":
            check_label_overlap(Labels(texts), splits.values(), source_name)
            check_duplicate_names(texts, source_name)
        if any(normalize_filename(path).stem in KG_BERT_TEXT_FILES for path in table_paths):
            # KG-BERT's files cover larger graphs, and every named id would become an entity.
            texts = {key: texts[key] for key in list_used_ids(text_role, splits) if key in texts}
        getattr(self.labels, text_role).update(texts)

    def _add_notes(self, source: Any, *notes: str) -> None:
        name = source.name if isinstance(source, Path) else "The table"
        if isinstance(source, ParsedContents):
            name = _get_source_name(source)
        self.notes += [f"{name}: {note}" for note in notes]


def _get_source_name(source: Any) -> str:
    if isinstance(source, ParsedContents) and source.source_table:
        return source.source_table.name
    return str(source) if isinstance(source, Path) else "the table"


def _is_rdf(path: Path) -> bool:
    return detect_file_format(path) == RDF
