"""Assembly of a `GraphData`, the last step of loading any source.

It merges ids that differ only in Unicode normalization or no-break spaces (as when a cell was
pasted from a web page), removes duplicate triples, creates all three splits, and checks that the
training split is not empty.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from cabkgc_hf.data.attributes import ATTRIBUTE_SCHEMA
from cabkgc_hf.data.graph_data import GraphData
from cabkgc_hf.data.readers.tables import TRIPLE_ARROW_SCHEMA
from cabkgc_hf.data.splitting import SPLITS, drop_duplicates, split_triples_by_hash
from cabkgc_hf.errors import CabKgcError

_NO_BREAK_SPACE_TRANSLATION = dict.fromkeys(map(ord, "\u00a0\u2007\u202f"), " ")


SPLIT_ALIASES = {
    "train": "train",
    "training": "train",
    "valid": "validation",
    "validation": "validation",
    "val": "validation",
    "dev": "validation",
    "test": "test",
    "testing": "test",
}
UNSPLIT = "unsplit"  # the split key of a source whose triples are in a single table
TEXT_FIELDS = ("entity_names", "relation_names", "entity_descriptions")


def find_unicode_variants(tables: Iterable[pa.Table]) -> dict[str, str]:
    """Return a map from each Unicode variant of an id in `tables` to its normalized form.

    The normalized form is NFC, with ordinary spaces for no-break spaces. An id that occurs in only
    one form is not mapped.
    """
    columns = [table[name] for table in tables for name in TRIPLE_ARROW_SCHEMA.names]
    ids = pa.chunked_array([chunk for column in columns for chunk in column.chunks], pa.string())
    variants_by_id = defaultdict(list)
    for variant in ids.filter(pc.invert(pc.string_is_ascii(ids))).unique().to_pylist():
        normalized = unicodedata.normalize("NFC", variant).translate(_NO_BREAK_SPACE_TRANSLATION)
        if normalized != variant:
            variants_by_id[normalized].append(variant)
    if not variants_by_id:
        return {}
    used_normalized_ids = set(
        ids.filter(pc.is_in(ids, pa.array(variants_by_id))).unique().to_pylist()
    )
    return {
        variant: normalized
        for normalized, variants in variants_by_id.items()
        if normalized in used_normalized_ids or len(variants) > 1
        for variant in variants
    }


def normalize_ids(table: pa.Table, normalized_ids: Mapping[str, str]) -> pa.Table:
    """Replace the ids of triples or attribute values that are keys of `normalized_ids`."""
    variants, normalized = pa.array(list(normalized_ids)), pa.array(list(normalized_ids.values()))
    for name in {*TRIPLE_ARROW_SCHEMA.names, "entity"}.intersection(table.column_names):
        column = pc.coalesce(normalized.take(pc.index_in(table[name], variants)), table[name])
        table = table.set_column(table.column_names.index(name), name, column)
    return table


@dataclass(frozen=True)
class RawGraphData:
    """The contents of a source as read: rows in their original order, including duplicates.

    The attributes that are not listed here correspond to those of `GraphData`.

    Attributes:
        splits: The triples, keyed by the `SPLITS` that the source has, or by `UNSPLIT`.
        texts: A map from id to text for each of the `TEXT_FIELDS` that the source has.
        has_false_rows: Whether the tables of triples have rows labeled false, in which case a
            source without any true triple is valid.
    """

    splits: Mapping[str, pa.Table]
    texts: Mapping[str, dict[str, str]] = field(default_factory=dict)
    entity_types: dict[str, list[str]] = field(default_factory=dict)
    false_facts: pa.Table = field(default_factory=TRIPLE_ARROW_SCHEMA.empty_table)
    literals_skipped: int = 0
    rejected_facts: pa.Table = field(default_factory=TRIPLE_ARROW_SCHEMA.empty_table)
    has_false_rows: bool = False
    notes: tuple[str, ...] = ()
    accepted_facts: pa.Table = field(default_factory=TRIPLE_ARROW_SCHEMA.empty_table)
    times: pa.Table | None = None
    is_review_list: bool = False
    axioms: tuple[tuple[str, str, str], ...] = ()
    attributes: pa.Table = field(default_factory=ATTRIBUTE_SCHEMA.empty_table)
    read_paths: tuple[Path, ...] = ()


def list_used_ids(text_field: str, splits: Mapping[str, pa.Table]) -> list[str]:
    """Return the sorted relation ids of `splits` for "relation_names", else the entity ids."""
    columns = ["relation"] if text_field == "relation_names" else ["head", "tail"]
    chunks = [
        chunk for triples in splits.values() for name in columns for chunk in triples[name].chunks
    ]
    return pa.chunked_array(chunks, pa.string()).unique().sort().to_pylist()


def match_split_names(names: list[str], location: str) -> dict[str, str]:
    """Return a map from "train", "validation" and "test" to the source's names for those splits.

    Args:
        names: The source's split names. The training split is required.
        location: A description of the source, for error messages.
    """
    matches: dict[str, str] = {}
    for name in names:
        split = SPLIT_ALIASES.get(str(name).lower())
        if split is None:
            raise CabKgcError(
                f"Unknown split name {name!r} in {location}. Expected the splits train, validation "
                "and test, or the columns head, relation and tail."
            )
        if matches.setdefault(split, name) != name:
            raise CabKgcError(f"Both {matches[split]!r} and {name!r} are in {location}. Keep one.")
    if "train" not in matches:
        raise CabKgcError(f"There is no train split in {location}, only {names}. Add one.")
    return matches


def assemble_graph_data(source: str, raw_data: RawGraphData) -> GraphData:
    """Build a `GraphData` labeled `source`, with a hash split if `raw_data` is unsplit."""
    if normalized_ids := find_unicode_variants(raw_data.splits.values()):
        raw_data = _normalize_raw_data(raw_data, normalized_ids)
    if UNSPLIT in raw_data.splits:
        return split_and_assemble(source, raw_data.splits[UNSPLIT], raw_data)
    return assemble_splits(source, raw_data)


def _normalize_raw_data(raw_data: RawGraphData, normalized_ids: dict[str, str]) -> RawGraphData:
    def normalize_keys(by_id: dict[str, Any]) -> dict[str, Any]:
        return {normalized_ids.get(key, key): value for key, value in by_id.items()}

    return replace(
        raw_data,
        splits={
            split: normalize_ids(triples, normalized_ids)
            for split, triples in raw_data.splits.items()
        },
        texts={text_field: normalize_keys(texts) for text_field, texts in raw_data.texts.items()},
        entity_types=normalize_keys(raw_data.entity_types),
        false_facts=normalize_ids(raw_data.false_facts, normalized_ids),
        rejected_facts=normalize_ids(raw_data.rejected_facts, normalized_ids),
        accepted_facts=normalize_ids(raw_data.accepted_facts, normalized_ids),
        attributes=normalize_ids(raw_data.attributes, normalized_ids),
        times=None if raw_data.times is None else normalize_ids(raw_data.times, normalized_ids),
    )


def assemble_splits(source: str, raw_data: RawGraphData) -> GraphData:
    """Build a `GraphData` with the source's splits, removing duplicates within each split."""
    empty = TRIPLE_ARROW_SCHEMA.empty_table()
    splits = {split: drop_duplicates(raw_data.splits.get(split, empty)) for split in SPLITS}
    return _build_graph_data(source, splits, raw_data)


def split_and_assemble(
    source: str, table: pa.Table, raw_data: RawGraphData | None = None
) -> GraphData:
    """Build a `GraphData` from a hash split of `table`.

    Args:
        source: The label of the dataset.
        table: All triples.
        raw_data: The accompanying data, such as names. Its `splits` are ignored.
    """
    raw_data = replace(raw_data or RawGraphData({}), splits={UNSPLIT: table})
    return replace(
        _build_graph_data(source, split_triples_by_hash(table), raw_data), split_by_hash=True
    )


def _build_graph_data(
    source: str, splits: dict[str, pa.Table], raw_data: RawGraphData
) -> GraphData:
    """Build a `GraphData` from `raw_data` and `splits`, its deduplicated triples."""
    if len(splits["train"]) == 0 and not raw_data.has_false_rows:
        raise CabKgcError(f"There are no training facts in {source}. Give at least one.")
    entity_names, relation_names, descriptions = (
        raw_data.texts.get(text_field, {}) for text_field in TEXT_FIELDS
    )
    return GraphData(
        source,
        splits,
        # An id with an empty name is still an entity of the graph.
        entity_names={key: name or key for key, name in entity_names.items()},
        relation_names={key: name or key for key, name in relation_names.items()},
        descriptions={key: text for key, text in descriptions.items() if text},
        repeats_dropped=sum(map(len, raw_data.splits.values())) - sum(map(len, splits.values())),
        literals_skipped=raw_data.literals_skipped,
        entity_types=raw_data.entity_types,
        false_facts=drop_duplicates(raw_data.false_facts),
        rejected_facts=drop_duplicates(raw_data.rejected_facts),
        accepted_facts=raw_data.accepted_facts,
        axioms=raw_data.axioms,
        times=raw_data.times,
        is_review_list=raw_data.is_review_list,
        notes=raw_data.notes,
        attributes=raw_data.attributes,
        read_paths=raw_data.read_paths,
    )
