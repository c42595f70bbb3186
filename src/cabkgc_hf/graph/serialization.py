"""Serialization of a knowledge graph and its CSR graphs to arrays, with validation on loading."""

from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from cabkgc_hf.data.attributes import VALUE_TYPES
from cabkgc_hf.graph.attributes import AttributeValues
from cabkgc_hf.graph.csr import CsrGraph
from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.splits import SPLIT_STRATEGIES
from cabkgc_hf.graph.triples import create_empty_triples, is_inverse, to_directed_relation
from cabkgc_hf.graph.vocabulary import StringArray, Vocabulary
from cabkgc_hf.runtime.arrays import Arrays, add_prefix, check_array, require, select_by_prefix
from cabkgc_hf.runtime.kernels import kernel
from cabkgc_hf.runtime.limits import check_limits

SPLIT_NAMES = ("train", "validation", "test")
# Each table maps the keys of saved arrays to fields, so that renaming a field changes no file.
REQUIRED_TRIPLE_FIELDS = {
    "added": "added_triples",
    "dropped": "dropped_triples",
    "false_facts": "labeled_negatives",
}
# The fields of the next two tables are stored only if they are not empty.
OPTIONAL_TRIPLE_FIELDS = {
    "latest": "latest_triples",
    "confirmed": "confirmed_triples",
    "rejected": "rejected_triples",
}
STRING_TRIPLE_FIELDS = {"axioms": "axioms", "dormant_rejections": "inactive_rejections"}
TRIPLE_FIELDS = REQUIRED_TRIPLE_FIELDS | OPTIONAL_TRIPLE_FIELDS
# Attribute values are stored only if there are any, so a graph without them keeps its fingerprint.
ATTRIBUTE_FIELDS = {
    "types": "types",
    "entity_indices": "entity_indices",
    "attribute_indices": "attribute_indices",
    "text_indices": "text_indices",
    "splits": "splits",
}
CSR_FIELDS = {
    "first_group": "group_indptr",
    "relation": "group_relations",
    "first_edge": "indptr",
    "neighbour": "indices",
    "mirror": "reverse_groups",
}


def serialize_graph(graph: KnowledgeGraph) -> Arrays:
    """Return the vocabularies, triples, types, axioms and attributes of `graph` as named arrays."""
    triples_by_key = {
        key: getattr(graph, field)
        for key, field in TRIPLE_FIELDS.items()
        if key in REQUIRED_TRIPLE_FIELDS or len(getattr(graph, field))
    }
    arrays = (
        add_prefix("entities", graph.entities.to_arrays())
        | add_prefix("relations", graph.relations.to_arrays())
        | add_prefix("facts", graph.splits | triples_by_key)
        | serialize_types(graph.types)
    )
    for key, field in STRING_TRIPLE_FIELDS.items():
        if triples := getattr(graph, field):
            arrays |= add_prefix(key, StringArray(list(chain.from_iterable(triples))).to_arrays())
    if len(graph.attributes):
        arrays |= add_prefix("attributes", _serialize_attributes(graph.attributes))
    return arrays


def _serialize_attributes(values: AttributeValues) -> Arrays:
    return (
        add_prefix("vocabulary", values.vocabulary.to_arrays())
        | add_prefix("texts", values.texts.to_arrays())
        | {key: getattr(values, field) for key, field in ATTRIBUTE_FIELDS.items()}
    )


def _deserialize_attributes(arrays: Arrays, num_entities: int) -> AttributeValues:
    if not arrays:
        return AttributeValues()
    values = AttributeValues(
        vocabulary=Vocabulary.from_arrays("attribute", select_by_prefix("vocabulary", arrays)),
        texts=StringArray.from_arrays(select_by_prefix("texts", arrays)),
        **{field: arrays[key] for key, field in ATTRIBUTE_FIELDS.items()},
    )
    attribute_count = len(values.vocabulary)
    check_array(
        "an attribute's type", values.types, np.int8, (attribute_count,), 0, len(VALUE_TYPES)
    )
    shape = check_array("a value's split", values.splits, np.int8, (None,), 0, len(SPLIT_NAMES))
    for name, indices, count in (
        ("entity", values.entity_indices, num_entities),
        ("attribute", values.attribute_indices, attribute_count),
        ("text", values.text_indices, len(values.texts)),
    ):
        check_array(f"a value's {name}", indices, np.int32, shape, 0, count)
    keys = values.entity_indices.astype(np.int64) * attribute_count + values.attribute_indices
    require((keys[:-1] <= keys[1:]).all(), "the attribute values are out of order")
    return values


def serialize_types(types: dict[str, list[int]]) -> Arrays:
    """Return the type names, the member counts and the concatenated members as named arrays."""
    return add_prefix("types.names", StringArray(list(types)).to_arrays()) | {
        "types.sizes": np.array(list(map(len, types.values())), np.int64),
        "types.members": pa.array(chain.from_iterable(types.values()), pa.int32()).to_numpy(
            zero_copy_only=False, writable=True
        ),
    }


def get_graph_metadata(graph: KnowledgeGraph) -> dict[str, Any]:
    """Return the JSON-serializable fields that `serialize_graph` omits."""
    return {
        "source": graph.source,
        "split_by_hash": graph.split_by_hash,
        "target_relation": graph.target_relation,
        "split_by": graph.split_by,
    }


def deserialize_graph(arrays: Arrays, metadata: dict[str, Any]) -> KnowledgeGraph:
    """Validate and load the outputs of `serialize_graph` and `get_graph_metadata`."""
    entities = Vocabulary.from_arrays("entity", select_by_prefix("entities", arrays))
    relations = Vocabulary.from_arrays("relation", select_by_prefix("relations", arrays))
    check_limits(entities=len(entities), relations=len(relations))
    num_directed_relations = to_directed_relation(len(relations))
    triples_by_key = {
        key: arrays[f"facts.{key}"] for key in (*SPLIT_NAMES, *REQUIRED_TRIPLE_FIELDS)
    }
    triples_by_key |= {
        key: arrays.get(f"facts.{key}", create_empty_triples()) for key in OPTIONAL_TRIPLE_FIELDS
    }
    for key, triples in triples_by_key.items():
        validate_triples(f"the {key} facts", triples, len(entities), num_directed_relations)
    target = metadata["target_relation"]
    require(
        target is None or target in range(0, num_directed_relations, 2),
        "the target relation is unknown",
    )
    require(
        (split_by := metadata.get("split_by", "fact")) in SPLIT_STRATEGIES, "the split is unknown"
    )
    triple_fields: dict[str, Any] = {
        field: triples_by_key[key] for key, field in TRIPLE_FIELDS.items()
    }
    for key, field in STRING_TRIPLE_FIELDS.items():
        triple_fields[field] = _deserialize_string_triples(select_by_prefix(key, arrays))
    return KnowledgeGraph(
        entities,
        relations,
        {split: triples_by_key[split] for split in SPLIT_NAMES},
        bool(metadata["split_by_hash"]),
        str(metadata["source"]),
        types=_deserialize_types(arrays, len(entities)),
        target_relation=target,
        split_by=split_by,
        attributes=_deserialize_attributes(select_by_prefix("attributes", arrays), len(entities)),
        **triple_fields,
    )


def _deserialize_string_triples(arrays: Arrays) -> tuple[tuple[str, str, str], ...]:
    strings = iter(StringArray.from_arrays(arrays) if arrays else ())
    return tuple(zip(strings, strings, strings, strict=True))


def _deserialize_types(arrays: Arrays, num_entities: int) -> dict[str, list[int]]:
    names = StringArray.from_arrays(select_by_prefix("types.names", arrays))
    sizes, members = arrays["types.sizes"], arrays["types.members"]
    check_array("the types' sizes", sizes, np.int64, (len(names),), 1, num_entities + 1)
    check_array("a type", members, np.int32, (sizes.sum(),), 0, num_entities)
    chunks = np.split(members, sizes.cumsum())
    return {name: chunk.tolist() for name, chunk in zip(names, chunks, strict=False)}


def validate_triples(
    name: str, triples: np.ndarray, num_entities: int, num_directed_relations: int
) -> None:
    """Raise `ValueError`, citing `name`, unless `triples` are in-range forward int32 triples."""
    check_array(name, triples, np.int32, (None, 3))
    require(
        _are_in_range(triples, num_entities, num_directed_relations),
        f"{name} have a value out of range",
    )


def serialize_csr_graph(adjacency: CsrGraph) -> Arrays:
    """Return the arrays of `adjacency` under their saved keys."""
    return {key: getattr(adjacency, field) for key, field in CSR_FIELDS.items()}


def deserialize_csr_graph(
    arrays: Arrays, num_entities: int, num_directed_relations: int
) -> CsrGraph:
    """Validate and load a `CsrGraph` from the output of `serialize_csr_graph`."""
    adjacency = CsrGraph(**{field: arrays[key] for key, field in CSR_FIELDS.items()})
    (group_count,) = check_array(
        "an index", adjacency.group_relations, np.int32, (None,), 0, num_directed_relations
    )
    (edge_count,) = check_array("an index", adjacency.indices, np.int32, (None,), 0, num_entities)
    check_array("an index", adjacency.reverse_groups, np.int32, (edge_count,), 0, group_count)
    check_array("an index", adjacency.group_indptr, np.int32, (num_entities + 1,))
    check_array("an index", adjacency.indptr, np.int32, (group_count + 1,))
    for indptr, min_step, end in (
        (adjacency.group_indptr, 0, group_count),
        (adjacency.indptr, 1, edge_count),
    ):
        spans_all = indptr[0] == 0 and indptr[-1] == end
        require(spans_all and _is_increasing(indptr, min_step), "an index is out of order")
    require(_has_sorted_groups(adjacency), "an index is out of order")
    return adjacency


@kernel
def _are_in_range(triples: np.ndarray, num_entities: int, num_directed_relations: int) -> bool:
    error_count = 0
    for i in range(len(triples)):
        head, relation, tail = triples[i, 0], triples[i, 1], triples[i, 2]
        error_count += (min(head, relation, tail) < 0) | (max(head, tail) >= num_entities)
        error_count += (relation >= num_directed_relations) | is_inverse(relation)
    return error_count == 0


@kernel
def _is_increasing(values: np.ndarray, min_step: int) -> bool:
    error_count = 0
    for i in range(len(values) - 1):
        error_count += np.int64(values[i + 1]) - values[i] < min_step
    return error_count == 0


@kernel
def _has_sorted_groups(adjacency: CsrGraph) -> bool:
    """Return whether the relations strictly increase within each entity.

    The first pass counts all descents without branching, and the second subtracts those at entity
    boundaries.
    """
    group_relations = adjacency.group_relations
    group_indptr = adjacency.group_indptr
    descent_count = 0
    for group in range(len(group_relations) - 1):
        descent_count += group_relations[group + 1] <= group_relations[group]
    for entity in range(1, len(group_indptr) - 1):
        start = group_indptr[entity]
        if group_indptr[entity - 1] < start < len(group_relations):
            descent_count -= group_relations[start] <= group_relations[start - 1]
    return descent_count == 0
