"""The input and the report of the graph writers, and conversion to in-memory objects."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cabkgc_hf.data.attributes import CATEGORY, NUMBER, TEXT
from cabkgc_hf.data.axioms import Axiom
from cabkgc_hf.data.list_format import GRAPH_TABLE_COLUMNS
from cabkgc_hf.data.writers.text_columns import concat_texts, to_text_array

Triple = tuple[str, str, str]
ChangeType = Literal["add", "remove"]
ITEM_SEPARATOR = "|"  # between several types or values in one cell, as the readers split them
_RESERVED_NODE_KEYS = ("id", "name", "type", "description")


@dataclass
class ExportReport:
    """What a writer has to tell the user.

    Attributes:
        unexpressed: The cause of each change that is not in the output.
        notes: Messages about everything else that the output lacks or spells differently.
    """

    unexpressed: dict[tuple[ChangeType, Triple], str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add_unexpressed(self, triples: Iterable[Triple], change: ChangeType, cause: str) -> None:
        """Record that the `change` of each of `triples` is not in the output."""
        for triple in triples:
            self.unexpressed.setdefault((change, triple), cause)

    def count_unexpressed(self, change_type: ChangeType) -> int:
        """Return the number of additions or of removals that are not in the output."""
        return sum(change == change_type for change, _ in self.unexpressed)


class GraphChanges(NamedTuple):
    """The difference between a source and its corrected graph, in string ids.

    Attributes:
        added: The triples to add.
        removed: The triples to remove.
        entity_names: The name of each entity of `added`.
        new_entities: The entities of `added` that the source lacks.
    """

    added: list[Triple]
    removed: list[Triple]
    entity_names: dict[str, str]
    new_entities: list[str]


@dataclass(frozen=True)
class GraphTables:
    """A whole graph in columnar form.

    Attributes:
        entities: The columns `id` and `name`.
        relations: The columns `id` and `name`.
        triples: Row indices into `entities`, `relations` and `entities`, of shape (n, 3).
        splits: The split name of each triple, or None unless the user's own splits hold some out.
        types: The row indices of the entities of each type.
        attributes: The columns `id`, `name` and `type`.
        values: The columns `entity` and `attribute`, which are row indices, and `value`.
        descriptions: A map from entity id to description.
        axioms: The statements of the ontology.
    """

    entities: pa.Table
    relations: pa.Table
    triples: np.ndarray
    splits: pa.Array | None
    types: Mapping[str, list[int]]
    attributes: pa.Table
    values: pa.Table
    descriptions: Mapping[str, str]
    axioms: tuple[Axiom, ...]

    def describe_omitted_axioms(self) -> list[str]:
        """Return a note for a format that holds no axioms, if there are any."""
        note = f"This format holds no axioms ({len(self.axioms):,}), such as symmetry. RDF does."
        return [note] * bool(self.axioms)

    def build_type_table(self) -> pa.Table:
        """Return a row of `entity` (a row index) and `value` for each type of each entity."""
        members = [np.array(indices, np.int32) for indices in self.types.values()]
        type_indices = np.repeat(np.arange(len(members)), list(map(len, members)))
        return pa.table(
            {
                "entity": np.concatenate([np.empty(0, np.int32), *members]),
                "value": to_text_array(list(self.types)).take(type_indices),
            }
        )

    def build_description_table(self) -> pa.Table:
        """Return a row of `entity` (a row index) and `value` for each description."""
        indices = pc.index_in(to_text_array(list(self.descriptions)), self.entities["id"])
        values = to_text_array(list(self.descriptions.values()))
        return pa.table({"entity": indices, "value": values}).drop_null()

    def build_property_table(self) -> pa.Table:
        """Return the names, types, descriptions and attributes as the properties of nodes.

        Returns:
            The columns `entity` (a row index), `key`, `value` and `type`. An attribute that is
            called like one of the other properties gets the suffix `_attribute`.
        """
        names = pa.table(
            {
                "entity": np.arange(len(self.entities), dtype=np.int32),
                "value": to_text_array(self.entities["name"]),
            }
        )
        tables = [
            table.append_column("key", to_text_array(pa.repeat(key, len(table)))).append_column(
                "type", to_text_array(pa.repeat(value_type, len(table)))
            )
            for key, value_type, table in (
                ("name", TEXT, names),
                ("type", CATEGORY, self.build_type_table()),
                ("description", TEXT, self.build_description_table()),
            )
        ]
        keys = to_text_array(self.attributes["id"])
        is_reserved = pc.is_in(keys, to_text_array(_RESERVED_NODE_KEYS))
        keys = pc.if_else(is_reserved, concat_texts(keys, "_attribute"), keys)
        attributes = {
            "entity": self.values["entity"],
            "value": self.values["value"],
            "key": keys.take(self.values["attribute"]),
            "type": to_text_array(self.attributes["type"]).take(self.values["attribute"]),
        }
        return pa.concat_tables([*tables, pa.table(attributes)])


def join_values(table: pa.Table, keys: list[str]) -> pa.Table:
    """Return a row for each distinct `keys` of `table`, with its `value` cells joined in order."""
    if not len(table):  # pyarrow 18 reserves gigabytes to group an empty table
        return table.select([*keys, "value"])
    groups = table.group_by(keys, use_threads=False).aggregate([("value", "list")])
    separator = pa.scalar(ITEM_SEPARATOR, pa.large_string())
    return groups.select(keys).append_column(
        "value", pc.binary_join(groups["value_list"], separator)
    )


def build_triple_table(graph: GraphTables) -> pa.Table:
    """Return `GRAPH_TABLE_COLUMNS`, and `split` if there are splits, as dictionary arrays."""
    joined_types = join_values(graph.build_type_table(), ["entity"])
    positions = pc.index_in(np.arange(len(graph.entities), dtype=np.int32), joined_types["entity"])
    types = joined_types["value"].take(positions).fill_null("")
    heads, relations, tails = graph.triples.T
    columns = [
        *(
            (indices, table[name])
            for name in ("id", "name")
            for indices, table in (
                (heads, graph.entities),
                (relations, graph.relations),
                (tails, graph.entities),
            )
        ),
        (heads, types),
        (tails, types),
    ]
    table = pa.table(
        [
            pa.DictionaryArray.from_arrays(indices, to_text_array(texts))
            for indices, texts in columns
        ],
        GRAPH_TABLE_COLUMNS,
    )
    if graph.splits is None:
        return table
    return table.append_column("split", graph.splits.dictionary_encode())


def decode_table(table: pa.Table) -> pa.Table:
    """Convert the dictionary arrays of `build_triple_table` to plain strings."""
    columns = [
        pa.chunked_array(
            [chunk.dictionary_decode().cast(pa.string()) for chunk in column.chunks], pa.string()
        )
        for column in table.columns
    ]
    return pa.table(columns, table.column_names)


def iter_table_rows(table: pa.Table) -> Iterator[tuple[Any, ...]]:
    """Yield the rows of `table` as tuples of Python values."""
    return zip(*(column.to_pylist() for column in table.columns), strict=True)


def build_networkx_graph(graph: GraphTables) -> Any:
    """Return a `networkx.MultiDiGraph` whose edge keys are relation ids.

    A node has its `name`, and any `type`, `description` and attributes. Numbers are `int` or
    `float`. A property with several values is a list. An edge has `relation` and `relation_name`.
    """
    from networkx import MultiDiGraph

    ids = graph.entities["id"].to_pylist()
    properties: list[dict[str, list[Any]]] = [{} for _ in ids]
    rows = graph.build_property_table().select(["entity", "key", "value", "type"])
    for entity, key, value, value_type in iter_table_rows(rows):
        if value_type == NUMBER:
            value = int(value) if value.lstrip("+-").isdecimal() else float(value)
        properties[entity].setdefault(key, []).append(value)
    result = MultiDiGraph()
    result.add_nodes_from(
        (entity_id, {key: items if len(items) > 1 else items[0] for key, items in values.items()})
        for entity_id, values in zip(ids, properties, strict=True)
    )
    edge_data = graph.relations.rename_columns(["relation", "relation_name"]).to_pylist()
    result.add_edges_from(
        (ids[head], ids[tail], edge_data[relation]["relation"], edge_data[relation])
        for head, relation, tail in graph.triples.tolist()
    )
    return result
