"""Column name normalization, and the column layouts and file names that graph tools export.

A name that starts with `:`, `~` or `_` is matched verbatim. Other names are matched ignoring case,
spaces and punctuation, so `x_index` is written `xindex` here.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

# Matches personId:ID(Person) or :START_ID. After a prefix the field must be upper case, so that
# rdf:type does not match.
_NEO4J_FIELD = re.compile(
    r"(?P<prefix>.*?):(?P<field>(?<!.:)(?i:ID|START_ID|END_ID|TYPE|LABEL)"
    r"|ID|START_ID|END_ID|TYPE|LABEL|IGNORE)(\((?P<space>[^()]*)\))?(?P<options>\{.*\})?"
)
# The type that Neo4j, Gremlin and RecBole append to a column name, as in berths:int.
_DATA_TYPE = re.compile(
    r":(string|char|byte|short|int|long|float|double|bool(ean)?|(local)?(date|time|datetime)"
    r"|point|duration|token)(_seq)?(\(\w+\))?(\[\])?(\{.*\})?$",
    re.IGNORECASE,
)
_WORD = re.compile(r"[A-Z]{2,}s(?![a-z])|[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|\d+")


_PRIMEKG_ENDPOINT_COLUMNS = {
    "head_name": "xname",
    "head_type": "xtype",
    "tail_name": "yname",
    "tail_type": "ytype",
}
_KGX_INDICATOR_COLUMNS = (
    *("relation", "category", "negated", "providedby"),
    *("knowledgesource", "primaryknowledgesource", "knowledgelevel"),
)
_KGTK_NAME_COLUMNS = {"head_name": "node1label", "tail_name": "node2label"}
# Values of the role "direction".
DIRECTIONS = frozenset(("directed", "undirected", "mutual", "mixed"))

# Biolink's qualifiers that change what a predicate states, as opposed to where or when it holds.
QUALIFIER_COLUMNS = {
    name: (name.replace("_", ""),)
    for name in (
        *("qualified_predicate", "causal_mechanism_qualifier"),
        *("subject_direction_qualifier", "subject_aspect_qualifier"),
        *("object_direction_qualifier", "object_aspect_qualifier"),
    )
}
# Values of `type` that denote a row's record type. 2300 is ArangoDB's code for a document.
RECORD_TYPES = frozenset(("2300", "edge", "link", "relation", "relationship"))

# The column names of a nodes file, in priority order. Roles are assigned in this order, each to a
# different column.
NODE_COLUMNS = {
    "id": (
        *(":id", "~id", "_id", "nodeindex", "id", "nodeid", "entityid", "identifier", "curie"),
        *("iri", "uri", "key", "node", "entity", "name"),
    ),
    "type": (
        *(":label", "~label", "_labels", "labels", "labelv", "category", "categories"),
        *("nodetype", "entitytype", "type", "types", "kind", "class", "rdftype"),
    ),
    "name": (
        *("name", "nodename", "entityname", "displayname", "label", "rdfslabel", "preflabel"),
        *("fullname", "preferredname", "caption", "title"),
    ),
    "title": ("title",),  # fallback for a blank name: persons have names, films have titles
    "description": ("description", "definition", "comment", "rdfscomment", "summary", "abstract"),
}

# File roles by stem. They apply only if no file with this package's own naming has the role.
OPENKE_SPLITS = {"train2id": "train", "valid2id": "validation", "test2id": "test"}
OPENKE_ID_MAPS = {"entity2id": ("head", "tail"), "relation2id": ("relation",)}
ATTRIBUTES_STEM = "attributes"
# ILPC's graph of unseen entities, in which its held-out triples are asked.
INFERENCE_GRAPH_STEM = "inference"
KG_BERT_TEXT_FILES = {
    "entity2text": "entity_names",
    "relation2text": "relation_names",
    "entity2textlong": "entity_descriptions",
}
# The last word of a stem, as in graph_edges.tsv.
NODE_WORDS = ("nodes", "node", "nodelist", "vertices", "vertex")
EDGE_WORDS = ("edges", "edge", "edgelist", "relationships", "rels", "links")
# Fallback for a directory without such files or splits: a word anywhere in the stem, as in
# edges_v2.tsv.
LOOSE_NODE_WORDS = ("nodes", "vertices", "entities")
LOOSE_EDGE_WORDS = ("edges", "relationships", "triples", "facts")


def parse_id_space(name: str) -> str:
    """Return the Neo4j id space of a column name: "Person" for :START_ID(Person), or "".

    Ids are unique only within their id space.
    """
    field = _NEO4J_FIELD.fullmatch(name.strip('"'))
    return (field["space"] or "") if field else ""


def parse_id_label(name: str) -> str:
    """Return the type that a Neo4j id column gives its nodes: "Person" for :ID{label:Person}."""
    field = _NEO4J_FIELD.fullmatch(name.strip('"'))
    label = re.search(r"\blabel\s*:([^,}]*)", field["options"] or "") if field else None
    return label[1].strip(" '\"") if label else ""


def strip_data_type(name: str) -> str:
    """Return a column name without its declared type: "berths" for berths:int."""
    return _DATA_TYPE.sub("", name) or name


def split_words(name: str) -> list[str]:
    """Split a column or table name into lower-case words: support, rep, id for SupportRepId."""
    return [word.lower() for word in _WORD.findall(strip_data_type(name))]


def normalize_column_name(name: str) -> str:
    """Casefold `name` and remove all characters except letters and digits."""
    return re.sub(r"[\W_]+", "", name.casefold())


def find_column_indices(keys: Iterable[str], names: Sequence[str]) -> list[int]:
    """Return the indices of the `names` that match any of `keys`, in the order of `keys`."""
    indices_by_key = _build_header_index(tuple(names))
    return [index for key in keys for index in indices_by_key.get(key, ())]


@lru_cache(maxsize=8)  # each header is queried for about a hundred keys
def _build_header_index(names: tuple[str, ...]) -> dict[str, list[int]]:
    indices_by_key: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        for key in _get_lookup_keys(name.strip().strip('"')):
            indices_by_key.setdefault(key, []).append(index)
    return indices_by_key


def _get_lookup_keys(name: str) -> set[str]:
    if field := _NEO4J_FIELD.fullmatch(name):
        return {f":{field['field'].lower()}"}
    name = strip_data_type(name)
    return {name.casefold(), normalize_column_name(name)}


@dataclass(frozen=True)
class Layout:
    """The columns in which a tool exports a graph.

    Attributes:
        name: Shown in the preview. Empty for a generic layout.
        columns: The required column name for each role.
        optional_columns: Column names by role, used if present.
        excluded_names: A header with any of these names does not match.
        indicator_names: If given, the header must have at least one of these names.
        allowed_names: If given, the header may have only these names besides `columns`.
        type_values: If given, the column `type` may hold only these values.
        has_unnamed_edges: The relation may be missing or blank.
        has_node_rows: A row without head and tail describes a node.
        has_literals: A tail may be a text, number or date in KGTK notation.
        has_lists: A cell may list several ids, as in Q8|Q9.
    """

    name: str
    columns: Mapping[str, str]
    optional_columns: Mapping[str, str] = field(default_factory=dict)
    excluded_names: tuple[str, ...] = ()
    indicator_names: tuple[str, ...] = ()
    allowed_names: tuple[str, ...] = ()
    type_values: frozenset[str] = frozenset()
    has_unnamed_edges: bool = False
    has_node_rows: bool = False
    has_literals: bool = False
    has_lists: bool = False


def _make_role_columns(head: str, tail: str, **other_roles: str) -> dict[str, str]:
    return {"head": head, "tail": tail, **other_roles}


_SUBJECT_PREDICATE_OBJECT = _make_role_columns("subject", "object", relation="predicate")

# A table of triples whose roles were inferred from its values. It is read as one of a database.
PLAIN_LAYOUT = Layout("plain table", {})
# These two are recognized by their file names.
SIF_LAYOUT, OPENKE_LAYOUT = Layout("SIF", {}), Layout("OpenKE", {})

KGTK_LAYOUT = Layout(
    "KGTK",
    _make_role_columns("node1", "node2", relation="label"),
    {"edge_id": "id", **_KGTK_NAME_COLUMNS},
    excluded_names=("relation", "predicate", "relationship", "type"),
    has_literals=True,
    has_lists=True,
)
KGTK_ALIASES = {
    "head": ("node1", "from", "subject"),
    "relation": ("predicate", "relation", "relationship", "label"),
    "tail": ("node2", "to", "object"),
}

# The first matching layout is used.
LAYOUTS = (
    Layout("Neo4j import", _make_role_columns(":start_id", ":end_id", relation=":type")),
    Layout("Neo4j import", _make_role_columns(":start_id", ":end_id"), has_unnamed_edges=True),
    Layout(
        "Neo4j APOC",
        _make_role_columns("_start", "_end", relation="_type"),
        {"id": "_id", "type": "_labels"},
        has_node_rows=True,
    ),
    Layout(
        "Neo4j APOC",
        _make_role_columns("start", "end", relation="label", type="labels", id="id"),
        has_node_rows=True,
    ),
    Layout(
        "Neo4j APOC",  # relationships exported without nodes, or nodes without labels
        _make_role_columns("start", "end", relation="label", id="id"),
        type_values=frozenset(("node", "relationship")),
        has_node_rows=True,
    ),
    Layout(
        "ArangoDB",
        _make_role_columns("_from", "_to"),
        {"document_id": "_id"},
        has_unnamed_edges=True,
    ),
    Layout("Gremlin", _make_role_columns("~from", "~to", relation="~label")),
    Layout(
        "PrimeKG",
        _make_role_columns("xindex", "yindex", relation="relation"),
        _PRIMEKG_ENDPOINT_COLUMNS,
    ),
    Layout(
        "PrimeKG",  # without its indexes, an id is unique only within its type
        _make_role_columns(
            "xid", "yid", relation="relation", head_space="xtype", tail_space="ytype"
        ),
        _PRIMEKG_ENDPOINT_COLUMNS,
    ),
    Layout("Hetionet", _make_role_columns("source", "target", relation="metaedge")),
    Layout(
        "Gephi",
        _make_role_columns("source", "target", direction="type"),
        type_values=DIRECTIONS,
        has_unnamed_edges=True,
    ),
    Layout(
        "Gephi",  # any other column might be the relation
        _make_role_columns("source", "target"),
        allowed_names=("weight", "id", "timeset", "interval", "timestamp"),
        has_unnamed_edges=True,
    ),
    Layout(
        "KGX",
        _SUBJECT_PREDICATE_OBJECT,
        excluded_names=("head",),
        indicator_names=_KGX_INDICATOR_COLUMNS,
    ),
    Layout("", _SUBJECT_PREDICATE_OBJECT, excluded_names=("head",)),
    Layout(
        "KGX",
        _make_role_columns("subject", "object", relation="edgelabel"),
        excluded_names=("head",),
    ),
    KGTK_LAYOUT,
    Layout(
        "KGTK",  # as in CSKG
        _make_role_columns("node1", "node2", relation="relation", **_KGTK_NAME_COLUMNS),
        has_lists=True,
    ),
)
