"""Conversion of relations whose tails are values, such as `has_population`, to attributes."""

from collections.abc import Collection
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from cabkgc_hf.data.attributes import (
    DATE,
    NUMBER,
    QUANTITY_OR_DATE_PATTERN,
    concat_attribute_tables,
    infer_value_type,
    iter_groups,
    type_attribute_rows,
)
from cabkgc_hf.data.deduplication import find_first_occurrences
from cabkgc_hf.data.graph_data import GraphData
from cabkgc_hf.errors import format_count

# In the kggen-wiki graph, six rare relations have one number as their only tail. That is too
# little evidence to remove their triples.
_MIN_DISTINCT_VALUES = 3


def collect_attributes(data: GraphData) -> GraphData:
    """Convert the value relations of freshly read `data`, and separate its attributes' names.

    Readers list the names of attributes among `relation_names`.
    """
    if relations := _find_value_relations(data):
        note = (
            f"{format_count(len(relations), 'relation')} with numbers or dates as tails, such as "
            f"{relations[0]!r}, read as attributes. To keep such tails as entities, give them a "
            "type with --entity-types."
        )
        data = replace(convert_to_attributes(data, relations), notes=(*data.notes, note))
    if not len(attributes := data.attributes):
        return data
    if not data.split_by_hash:  # each split may repeat the nodes
        data = replace(data, attributes=attributes.take(find_first_occurrences(attributes)))
    if not (names := data.relation_names):
        return data
    attribute_ids = names.keys() & attributes["attribute"].unique().to_pylist()
    other_ids = attribute_ids.difference(list_relations(data.splits))
    return replace(
        data,
        attribute_names={key: names[key] for key in sorted(attribute_ids)} | data.attribute_names,
        relation_names={key: name for key, name in names.items() if key not in other_ids},
    )


def _find_value_relations(data: GraphData) -> list[str]:
    """Return the relations of `data` whose tails are values and not entities.

    All tails of such a relation are quantities or dates, and none is a head, has a name or has a
    type. Its heads are not mostly bare numbers, as in a graph of integer ids. Triples that the user
    has split, reviewed or labeled need more evidence, since their counts should not change.
    """
    triples = pa.concat_tables(data.splits.values())
    if data.is_review_list or not len(candidates := _find_candidate_relations(triples)):
        return []
    names = (key for key, name in data.entity_names.items() if name)
    described_ids = pa.array([*names, *data.entity_types], pa.string())
    entity_ids = pa.chunked_array([*triples["head"].chunks, described_ids])
    rows = triples.filter(pc.is_in(triples["relation"], candidates))
    excluded = {
        *rows["relation"].filter(pc.is_in(rows["tail"], entity_ids)).unique().to_pylist(),
        *data.false_facts["relation"].unique().to_pylist(),
    }
    has_user_splits = not data.split_by_hash and len(triples) > len(data["train"])
    groups = {
        relation: group
        for relation, group in iter_groups(rows, "relation")
        if infer_value_type(group["tail"]) in (NUMBER, DATE)
    }
    training_relations = (data["train"] if has_user_splits else triples)["relation"].unique()
    if groups.keys() >= set(training_relations.to_pylist()):
        return []  # there is no other graph, as in a table of users and item numbers
    return [
        relation
        for relation, group in groups.items()
        if relation not in excluded and _has_value_statistics(group, has_user_splits)
    ]


def convert_to_attributes(data: GraphData, relations: Collection[str]) -> GraphData:
    """Move the triples of `relations` from the splits of `data` to its attributes.

    A head that is in no other triple remains an entity. Values of a user's held-out splits remain
    held out.
    """
    if not relations:
        return data
    splits, moved = _partition_splits(data.splits, relations)
    rows = pa.concat_tables(moved.values())
    remaining = pa.concat_tables(splits.values())
    endpoints = pa.chunked_array(remaining["head"].chunks + remaining["tail"].chunks, pa.string())
    heads = rows["head"].unique()
    isolated_ids = heads.filter(pc.invert(pc.is_in(heads, endpoints))).to_pylist()
    data = replace(
        data.with_splits(splits),
        attributes=concat_attribute_tables([data.attributes, type_attribute_rows(rows)]),
        entity_names={key: key for key in isolated_ids} | data.entity_names,
        value_triples={
            split: pa.concat_tables([data.value_triples.get(split, table[:0]), table])
            for split, table in moved.items()
        },
    )
    if data.split_by_hash or len(rows) == len(moved["train"]):
        return data
    return data.with_attribute_splits(moved)


def restore_relations(data: GraphData, relations: Collection[str]) -> GraphData:
    """Undo `convert_to_attributes` for `relations`."""
    if not relations:
        return data
    value_triples, restored = _partition_splits(data.value_triples, relations)
    return replace(
        data,
        splits={split: pa.concat_tables([data[split], restored[split]]) for split in data.splits},
        attributes=data.attributes.filter(~pc.field("attribute").isin(list(relations))),
        value_triples=value_triples,
    )


def list_relations(splits: dict[str, pa.Table]) -> list[str]:
    """Return the sorted distinct relations of all `splits`."""
    return sorted(
        {key for table in splits.values() for key in table["relation"].unique().to_pylist()}
    )


def _partition_splits(
    splits: dict[str, pa.Table], relations: Collection[str]
) -> tuple[dict[str, pa.Table], dict[str, pa.Table]]:
    """Return the triples of other relations, and those of `relations`, each by split."""
    has_relation = pc.field("relation").isin(list(relations))
    return (
        {split: table.filter(~has_relation) for split, table in splits.items()},
        {split: table.filter(has_relation) for split, table in splits.items()},
    )


def _find_candidate_relations(triples: pa.Table) -> pa.Array:
    """Return the relations with a quantity or a date as the tail of a head that is no number."""
    # Testing bytes is much faster than the pattern. Only a date such as May 1, 2024 starts with a
    # letter, and it has a space before its year.
    tails = triples["tail"].cast(pa.binary())
    initials = pa.array([character.encode() for character in "0123456789+-."])
    may_be_value = pc.or_(
        pc.is_in(pc.binary_slice(tails, 0, 1), initials),
        pc.is_in(pc.binary_slice(tails, -5, -3), pa.array([b" 1", b" 2"])),
    )
    rows = triples.filter(pc.and_not(may_be_value, pc.utf8_is_digit(triples["head"])))
    if not len(rows):  # pyarrow 18 reserves gigabytes to group an empty table
        return pa.array([], pa.string())
    samples = rows.group_by("relation").aggregate([("tail", "max")])
    is_value = pc.match_substring_regex(samples["tail_max"], QUANTITY_OR_DATE_PATTERN)
    return samples["relation"].filter(is_value).combine_chunks()


def _has_value_statistics(triples: pa.Table, has_user_splits: bool) -> bool:
    if 2 * pc.sum(pc.utf8_is_digit(triples["head"])).as_py() >= len(triples):
        return False
    distinct_count = len(triples["tail"].unique())
    # NELL's benchmarks rank the few ages of `persondiedatage` as entities.
    return distinct_count >= _MIN_DISTINCT_VALUES and not (
        has_user_splits and 2 * distinct_count <= len(triples)
    )
