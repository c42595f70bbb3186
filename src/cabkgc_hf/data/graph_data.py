"""A loaded dataset: its splits and the metadata of its entities and relations."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from cabkgc_hf.data.attributes import (
    ATTRIBUTE_SCHEMA,
    ATTRIBUTE_SPLIT_SCHEMA,
    build_value_keys,
)
from cabkgc_hf.data.readers.tables import TRIPLE_ARROW_SCHEMA
from cabkgc_hf.errors import CabKgcError


@dataclass(frozen=True)
class GraphData:
    """A loaded dataset, indexed by split name.

    `data["train"]` is a table of distinct triples, with the string columns head, relation and tail.

    Attributes:
        source: A short label for reports and cards: a dataset name or a file name, never a path.
        splits: The tables "train", "validation" and "test". The last two may be empty.
        entity_names: A map from entity id to name.
        relation_names: A map from relation id to name.
        descriptions: A map from entity id to description.
        split_by_hash: Whether the source was a single table, which was split by hash.
        repeats_dropped: The number of duplicate triples removed.
        literals_skipped: The number of RDF statements with a literal object, excluding labels.
            They are no triples, and all but descriptions are in `attributes`.
        entity_types: A map from entity id to types.
        false_facts: The labeled negative triples.
        rejected_facts: The subset of `false_facts` that a verdict rejects. These triples are also
            removed from a graph that contains them.
        accepted_facts: The triples that a verdict accepts.
        axioms: The ontology axioms, as (subject, axiom type, object). See `data/axioms.py`.
        times: For a temporal split, each row's triple, a numeric sort key for its time, and the
            original time cell.
        is_review_list: Whether the rows were exported by `complete`, `audit` or the explorer, or
            have a `verdict` column.
        notes: Messages about how the source was read: layouts, encodings, and the columns and files
            that were used or skipped.
        attributes: The attribute values of all splits: entity, attribute, value (as text) and type.
        attribute_splits: The entity, attribute and split of the values whose split the source
            gives. The other values are split by hash.
        attribute_names: A map from attribute id to name.
        attribute_source: The label of the file or table of attribute values that the user gave.
        excludes_attributes: Whether the user wants no attribute values, in a model's graph either.
        value_triples: By split, the rows that were written as triples but read as attribute values.
        read_paths: For a directory, the files and the directories of Parquet shards that were read,
            other than its `attributes`.
    """

    source: str
    splits: dict[str, pa.Table]
    entity_names: dict[str, str] = field(default_factory=dict)
    relation_names: dict[str, str] = field(default_factory=dict)
    descriptions: dict[str, str] = field(default_factory=dict)
    split_by_hash: bool = False
    repeats_dropped: int = 0
    literals_skipped: int = 0
    entity_types: dict[str, list[str]] = field(default_factory=dict)
    false_facts: pa.Table = field(default_factory=TRIPLE_ARROW_SCHEMA.empty_table)
    rejected_facts: pa.Table = field(default_factory=TRIPLE_ARROW_SCHEMA.empty_table)
    accepted_facts: pa.Table = field(default_factory=TRIPLE_ARROW_SCHEMA.empty_table)
    axioms: tuple[tuple[str, str, str], ...] = ()
    times: pa.Table | None = None
    is_review_list: bool = False
    notes: tuple[str, ...] = field(default=(), compare=False)
    attributes: pa.Table = field(default_factory=ATTRIBUTE_SCHEMA.empty_table)
    attribute_splits: pa.Table = field(default_factory=ATTRIBUTE_SPLIT_SCHEMA.empty_table)
    attribute_names: dict[str, str] = field(default_factory=dict)
    attribute_source: str | None = None
    excludes_attributes: bool = False
    value_triples: dict[str, pa.Table] = field(default_factory=dict)
    read_paths: tuple[Path, ...] = field(default=(), compare=False)

    def __getitem__(self, split: str) -> pa.Table:
        if split not in self.splits:
            raise CabKgcError(f"There is no split {split!r}. Choose from {', '.join(self.splits)}.")
        return self.splits[split]

    def with_splits(self, splits: dict[str, pa.Table]) -> "GraphData":
        """Return a copy with `splits`. A hash split without training triples puts all there."""
        if self.split_by_hash and not len(splits["train"]):
            all_triples = pa.concat_tables(splits.values())
            splits = dict.fromkeys(splits, all_triples[:0]) | {"train": all_triples}
        return replace(self, splits=splits)

    def with_attribute_splits(self, tables: dict[str, pa.Table]) -> "GraphData":
        """Return a copy in which the values in `tables` have the splits that are their keys.

        Args:
            tables: Tables whose first two columns are an entity and an attribute.
        """
        labeled = (
            pa.table(
                [*table.columns[:2], pa.repeat(split, len(table))], ATTRIBUTE_SPLIT_SCHEMA.names
            )
            for split, table in tables.items()
        )
        return replace(self, attribute_splits=pa.concat_tables([self.attribute_splits, *labeled]))

    def get_attributes_with_splits(self) -> pa.Table:
        """Return `attributes` with the column split, which is null where the source gives none.

        If several splits have values of one entity and attribute, all are in the last of them.
        """
        given = self.attribute_splits[::-1]
        splits = pa.nulls(len(self.attributes), pa.string())
        if len(given):
            splits = given["split"].take(
                pc.index_in(build_value_keys(self.attributes), build_value_keys(given))
            )
        return self.attributes.append_column("split", splits)
