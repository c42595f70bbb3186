"""Map columns to roles (head, relation, tail, ...) by a layout or by conventional names.

The `find_*` functions take the header's `names`, a `source_name` for error messages and a
`ColumnSampler`. They return a `ColumnMapping`, or None if the header does not match.
"""

import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

from cabkgc_hf.data.list_format import is_review_list_header
from cabkgc_hf.data.readers.layouts import (
    KGTK_ALIASES,
    KGTK_LAYOUT,
    LAYOUTS,
    NODE_COLUMNS,
    NODE_WORDS,
    QUALIFIER_COLUMNS,
    RECORD_TYPES,
    Layout,
    find_column_indices,
    normalize_column_name,
    parse_id_space,
    split_words,
)
from cabkgc_hf.data.readers.truth_values import TRUTH_COLUMNS, are_truth_values
from cabkgc_hf.errors import CabKgcError

UNNAMED_RELATION = "related_to"
PART_ROLE_INFIX = "_part_"  # head_part_1 is a further column of a composite head id
ColumnSampler = Callable[[int], Sequence[str]]  # returns the first cells of the column at an index

# In priority order. Names are paired so that in "from, type, to, source" the column `source` is
# treated as an extra column.
_HEAD_TAIL_NAME_PAIRS = (
    ("head", "tail"),
    ("subject", "object"),
    ("headentity", "tailentity"),
    ("source", "target"),
    ("from", "to"),
    ("src", "dst"),
    ("source", "destination"),
    ("start", "end"),
    ("entity1", "entity2"),
    ("node1", "node2"),
    ("subj", "obj"),
    ("h", "t"),
    ("s", "o"),
)
# In priority order. Names within a group have equal priority.
_RELATION_NAME_GROUPS = (
    ("relation", "predicate", "relationship"),
    ("relationtype", "relationshiptype"),
    ("property", "rel", "pred", "edgetype", "edgelabel"),
    ("edge",),
    ("type", "label"),
    ("r", "p"),
    ("interaction", "kind", "labele"),
)
RELATION_COLUMN_NAMES = tuple(name for group in _RELATION_NAME_GROUPS for name in group)
# Without a relation column, these pairs more often are an interval or two unrelated columns.
_AMBIGUOUS_HEAD_NAMES = ("start", "h", "s")
RELATION_WORDS = frozenset(
    (
        *("relation", "relationship", "rel", "predicate", "verb", "action", "interaction"),
        *("connection", "association", "edge", "link"),
    )
)
# A column whose name ends in one of these words describes an edge, and is not its relation.
_EDGE_PROPERTY_WORDS = frozenset(
    (
        *("id", "ids", "uuid", "description", "desc", "keywords", "comment", "comments", "note"),
        *("notes", "evidence", "sentence", "text", "context", "color", "colour", "style"),
        *("source", "sources", "provenance", "url", "file", "path", "chunk", "document"),
        *("confidence", "weight", "score", "strength", "date", "time", "direction", "directed"),
    )
)
# A string with a language, a date, or coordinates.
_KGTK_VALUE = re.compile(r"'.*'@[\w-]+|\^[-+]?\d{4}\S*|@[-+]?[\d.]+/[-+]?[\d.]+")
_MAX_RELATION_MEAN_WORDS = 4
_MIN_UNIQUE_SAMPLE_SIZE = 20  # this many values without a repeat are identifiers or prose
COMPANION_SUFFIXES = {"name": ("name", "label", "title"), "type": ("type", "category", "kind")}
_ID_COLUMN_NAMES = ("id", "entity", "relation", "identifier", "key")
_TEXT_COLUMN_NAMES = ("name", "label", "text", "description")
_TYPE_COLUMN_NAMES = ("type", "entitytype", "types", "class", "category", "kind", "label")
_LIST_COLUMN_NAMES = (
    *("id", "ids", "identifier", "entity", "entities", "entityid", "entityname"),
    *("name", "names", "label", "candidate", "candidates"),
)


class UnknownColumnsError(CabKgcError):
    """The input is not one table with known columns, so a mapping may yet be inferred for it."""


class HeaderlessRowError(UnknownColumnsError):
    """A row is invalid, on the assumption that the input has no header."""


class ColumnMapping(NamedTuple):
    """The columns to read.

    Attributes:
        positions: Zero-based column index by role (head, relation, tail, id, name, verdict, ...).
        layout: The known layout that the header matches, if any.
        id_spaces: The prefix of the head's and the tail's ids, by role.
        relation: The relation of the rows that name none, if it is known.
        is_symmetric: Whether the relations are symmetric.
    """

    positions: dict[str, int]
    layout: Layout | None = None
    id_spaces: Mapping[str, str] = {}
    relation: str = ""
    is_symmetric: bool = False

    @property
    def allows_blank_relation(self) -> bool:
        """Whether a row without a relation gets a default one."""
        return bool(self.relation or (self.layout and self.layout.has_unnamed_edges))


def get_empty_sample(position: int) -> Sequence[str]:
    """Return no cells: the `ColumnSampler` for matching on column names only."""
    return ()


def find_triple_columns(
    names: Sequence[str], source_name: str, sample: ColumnSampler
) -> ColumnMapping | None:
    """Find the triple columns by a known layout, or else by conventional names and by values."""
    return find_edge_columns(names, source_name, sample, is_edge_table=False)


def find_edge_columns(
    names: Sequence[str], source_name: str, sample: ColumnSampler, is_edge_table: bool = True
) -> ColumnMapping | None:
    """Find the edge columns. With `is_edge_table`, the format declares that the rows are edges."""
    names = _hide_stray_columns(names, sample)
    for layout in (*_list_aliased_kgtk_layouts(names, source_name, sample), *LAYOUTS):
        if mapping := _match_layout(layout, names, source_name, sample):
            return mapping
    if (endpoints := _find_endpoint_columns(names, source_name)) is None:
        return None
    if positions := _add_relation_column(endpoints, names, source_name, sample):
        return ColumnMapping(_add_row_columns(positions, names))
    head, tail = (names[index] for index in endpoints.values())
    is_ambiguous = _strip_id_suffix(head) in _AMBIGUOUS_HEAD_NAMES
    if not is_edge_table and (is_ambiguous or not are_endpoint_names(head, tail)):
        return None
    positions = _add_row_columns(endpoints, names)
    candidates = _list_relation_candidates(positions, names, sample)
    if len(candidates) > 1:
        raise make_ambiguous_relation_error(endpoints, candidates, names, source_name)
    return ColumnMapping(positions | dict(zip(["relation"], candidates, strict=False)))


def _list_aliased_kgtk_layouts(
    names: Sequence[str], source_name: str, sample: ColumnSampler
) -> list[Layout]:
    """Return the KGTK layout with the aliases in `names`, if the input is evidently KGTK.

    Other tables have the same names, so the file's name or KGTK's own syntax must show it.
    """
    keys = {
        role: next((key for key in aliases if find_column_indices([key], names)), "")
        for role, aliases in KGTK_ALIASES.items()
    }
    if not all(keys.values()):
        return []
    rows = zip(
        *(sample(find_column_indices([key], names)[0]) for key in keys.values()), strict=False
    )
    is_kgtk = ".kgtk" in Path(source_name).name.lower() or any(
        _KGTK_VALUE.fullmatch(tail)
        or (relation == "label" and tail.startswith('"'))
        or (keys["head"] == "node1" and head.startswith("#") and not tail)
        for head, relation, tail in rows
    )
    return [replace(KGTK_LAYOUT, columns=keys, excluded_names=("head",))] if is_kgtk else []


def are_endpoint_names(head: str, tail: str) -> bool:
    """Return whether two column names are a format's own, such as source and target."""
    keys = [{_strip_id_suffix(name), name.casefold()} for name in (head, tail)]
    layout_pairs = ((layout.columns["head"], layout.columns["tail"]) for layout in LAYOUTS)
    return any(
        (first in keys[0] and second in keys[1]) or (second in keys[0] and first in keys[1])
        for first, second in (*_HEAD_TAIL_NAME_PAIRS, *layout_pairs)
    )


def find_companion_column(name: str, role: str, names: Sequence[str]) -> int | None:
    """Return the index of the column with the `role` (name or type) of the ids in column `name`.

    Beside `x` or `x_id`, that is a column such as `xLabel` or `x_type`.
    """
    stems = dict.fromkeys((normalize_column_name(name), _strip_id_suffix(name)))
    keys = [stem + suffix for suffix in COMPANION_SUFFIXES[role] for stem in stems if stem]
    return next(iter(find_column_indices(keys, names)), None)


def _strip_id_suffix(name: str) -> str:
    return "".join(split_words(name)).removesuffix("id")


def _hide_stray_columns(names: Sequence[str], sample: ColumnSampler) -> list[str]:
    """Blank the name of each column that is a mostly empty or equal copy of its namesake."""
    names, indices_by_key = list(names), defaultdict(list)
    for index, name in enumerate(names):
        if is_triple_column(name) and not name.startswith((":", "~", "_")):
            indices_by_key[normalize_column_name(name)].append(index)
    for indices in (group for group in indices_by_key.values() if len(group) > 1):
        counts = {index: sum(map(bool, sample(index))) for index in indices}
        best = max(counts, key=counts.__getitem__)
        for index in set(indices) - {best}:
            if 2 * counts[index] < counts[best] or sample(index) == sample(best):
                names[index] = ""
    return names


def _list_relation_candidates(
    positions: Mapping[str, int], names: Sequence[str], sample: ColumnSampler
) -> list[int]:
    """Return the indices of the unassigned columns whose values could be relations."""
    ranks = {}
    for index, name in enumerate(names):
        words, cells = split_words(name), sample(index)
        if index in positions.values() or not _EDGE_PROPERTY_WORDS.isdisjoint(words[-1:]):
            continue
        texts = [cell for cell in cells if not re.fullmatch(r"[\W\deETZ]*", cell)]
        distinct_count = len(set(texts))
        if (
            2 * len(texts) > len(cells)
            and not are_truth_values(texts)
            and sum(len(text.split()) for text in texts) <= _MAX_RELATION_MEAN_WORDS * len(texts)
            and not distinct_count == len(texts) >= _MIN_UNIQUE_SAMPLE_SIZE
        ):
            # NetworkX distinguishes parallel edges by their key.
            is_named = not {*RELATION_WORDS, "type", "key"}.isdisjoint(words)
            ranks[index] = is_named, 2 * distinct_count <= len(texts)
    return [index for index, rank in ranks.items() if rank == max(ranks.values())]


def find_node_columns(
    names: Sequence[str], source_name: str, sample: ColumnSampler
) -> ColumnMapping | None:
    """Find the id column of a nodes file, and any type, name and description columns."""
    positions = _add_optional_columns({}, NODE_COLUMNS, names)
    return ColumnMapping(positions) if "id" in positions else None


def find_no_columns(names: Sequence[str], source_name: str, sample: ColumnSampler) -> ColumnMapping:
    """Accept any header, and give no column a role."""
    return ColumnMapping({})


def find_text_columns(
    names: Sequence[str], source_name: str, sample: ColumnSampler
) -> ColumnMapping | None:
    """Find an id column and its name or description column."""
    positions = _find_required_columns(
        names, {"id": _ID_COLUMN_NAMES, "text": _TEXT_COLUMN_NAMES}, source_name
    )
    return ColumnMapping(positions) if positions else None


def find_type_columns(
    names: Sequence[str], source_name: str, sample: ColumnSampler
) -> ColumnMapping | None:
    """Find an id column and its type column."""
    positions = _find_required_columns(
        names, {"id": (*_ID_COLUMN_NAMES, "node", "name"), "type": _TYPE_COLUMN_NAMES}, source_name
    )
    return ColumnMapping(positions) if positions else None


def find_list_column(
    names: Sequence[str], source_name: str, sample: ColumnSampler
) -> ColumnMapping | None:
    """Select the first column if it is named like an entity list, or else the id column."""
    if names and normalize_column_name(names[0]) in _LIST_COLUMN_NAMES:
        return ColumnMapping({"id": 0})
    positions = _find_required_columns(names, {"id": ("id", "entityid")}, source_name)
    return ColumnMapping(positions) if positions else None


def find_chosen_columns(
    chosen: Mapping[str, str | int], names: Sequence[str], source_name: str, sample: ColumnSampler
) -> ColumnMapping | None:
    """Find the columns in `chosen`, which maps each role to a name or a zero-based index."""
    by_position = all(isinstance(item, int) for item in chosen.values())
    if by_position and not find_triple_columns(names, source_name, get_empty_sample):
        return None  # indices match any row, so only conventional names identify a header
    matches = {role: _find_matching_indices(item, names) for role, item in chosen.items()}
    if not all(matches.values()):
        return None
    positions = {
        role: _get_unique_index(matches[role], str(item), source_name)
        for role, item in chosen.items()
    }
    if len(set(positions.values())) < len(positions):
        raise CabKgcError(
            f"--columns gives one column of {source_name} twice. Choose different ones."
        )
    for layout in LAYOUTS:  # a layout still applies if its head and tail columns were chosen
        layout_mapping = _match_layout(layout, names, source_name, sample, positions)
        if layout_mapping and all(
            layout_mapping.positions[endpoint] == positions[endpoint]
            for endpoint in ("head", "tail")
        ):
            return layout_mapping
    return ColumnMapping(_add_row_columns(positions, names))


def add_unnamed_truth_column(
    mapping: ColumnMapping, column_count: int, sample: ColumnSampler, role: str
) -> ColumnMapping:
    """Assign `role` to a truth-value column that follows the triple and ends headerless rows."""
    is_fourth = sorted(mapping.positions.values()) == [
        column_count - 4,
        column_count - 3,
        column_count - 2,
    ]
    if is_fourth and are_truth_values(sample(column_count - 1)):
        return mapping._replace(positions=mapping.positions | {role: column_count - 1})
    return mapping


def make_ambiguous_relation_error(
    endpoints: Mapping[str, int], candidates: Sequence[int], names: Sequence[str], source_name: str
) -> CabKgcError:
    """Build the error for several `candidates` (column indices) for the relation column."""
    head, tail = names[endpoints["head"]], names[endpoints["tail"]]
    options = (shlex.join(["--columns", head, names[index], tail]) for index in candidates)
    return CabKgcError(
        f"In {source_name}, {' and '.join(repr(names[index]) for index in candidates)} have an "
        f"equal claim to be the relation. Choose one: {' or '.join(options)}"
    )


def is_nodes_header(names: Sequence[str], source_name: str) -> bool:
    """Return whether the file's name, or every one of the column `names`, is that of nodes."""
    has_node_columns = len(_add_optional_columns({}, NODE_COLUMNS, names)) == len(names)
    return (
        _has_nodes_filename(source_name)
        or (has_node_columns and bool(find_column_indices(NODE_COLUMNS["id"], names)))
        or bool(find_column_indices([":id", "~id"], names))
    )


def _has_nodes_filename(source_name: str) -> bool:
    return not {*NODE_WORDS}.isdisjoint(re.findall("[a-z]+", Path(source_name).name.lower()))


def reject_nodes_file(names: Sequence[str], source_name: str) -> None:
    """Raise if `names`, a first row without triple columns, is the header of a nodes file."""
    roles = _add_optional_columns({}, NODE_COLUMNS, names)
    has_nodes_filename = _has_nodes_filename(source_name)
    # Other id column names, such as `entity`, could denote the head of a triple.
    has_id = "id" in roles and normalize_column_name(names[roles["id"]]).endswith(
        ("id", "identifier", "index")
    )
    has_node_columns = has_id and ("name" in roles or len(roles) == len(names))
    matches_filename = has_nodes_filename and (has_id or len(roles) > 1 or len(names) < 3)
    is_nodes_file = (
        has_node_columns or matches_filename or find_column_indices([":id", "~id"], names)
    )
    if is_nodes_file and not _find_endpoint_columns(names, source_name):
        advice = "" if has_nodes_filename else " If it does hold facts, choose them with --columns."
        raise UnknownColumnsError(
            f"{source_name} looks like a nodes file ({', '.join(names)[:150]}), which holds no "
            f"facts. Give the file of edges with {shlex.join(['--nodes', source_name])}, or give "
            f"the folder that holds both.{advice}"
        )


def is_triple_column(name: str) -> bool:
    """Return whether `name` is a conventional name for a head, relation or tail column."""
    key = normalize_column_name(name)
    return key in RELATION_COLUMN_NAMES or any(key in pair for pair in _HEAD_TAIL_NAME_PAIRS)


def is_known_column(name: str) -> bool:
    """Return whether any reader may use a column with this name."""
    groups = (
        *NODE_COLUMNS.values(),
        *TRUTH_COLUMNS.values(),
        *QUALIFIER_COLUMNS.values(),
        _TEXT_COLUMN_NAMES,
        _TYPE_COLUMN_NAMES,
    )
    return is_triple_column(name) or any(find_column_indices(group, [name]) for group in groups)


def _match_layout(
    layout: Layout,
    names: Sequence[str],
    source_name: str,
    sample: ColumnSampler,
    chosen: Mapping[str, int] | None = None,
) -> ColumnMapping | None:
    matches = {role: find_column_indices([key], names) for role, key in layout.columns.items()}
    if not all(matches.values()) or find_column_indices(layout.excluded_names, names):
        return None
    if layout.indicator_names and not find_column_indices(layout.indicator_names, names):
        return None
    if layout.allowed_names:
        layout_indices = find_column_indices(
            [*layout.columns.values(), *layout.allowed_names], names
        )
        if any(
            name or any(sample(index))
            for index, name in enumerate(names)
            if index not in layout_indices
        ):
            return None
    if layout.type_values:
        cells = (cell for index in find_column_indices(["type"], names) for cell in sample(index))
        values = {cell.casefold() for cell in cells if cell}
        if not values or values - layout.type_values:
            return None
    positions: dict[str, int] = {}
    for role, key in layout.columns.items():
        if key in (":start_id", ":end_id"):  # Neo4j concatenates the columns of a composite id
            positions |= {f"{role}{PART_ROLE_INFIX}{index}": index for index in matches[role][1:]}
            del matches[role][1:]
        positions[role] = _get_unique_index(matches[role], key, source_name)
    if chosen:
        positions.pop("relation", None)
        positions = dict(chosen) | positions
    elif "relation" not in positions:
        positions = (
            _add_relation_column(positions, names, source_name, sample, may_be_blank=True)
            or positions
        )
    positions |= _add_optional_columns(
        {}, {role: (key,) for role, key in layout.optional_columns.items()}, names
    )
    if layout.has_node_rows:
        texts = {role: NODE_COLUMNS[role] for role in ("name", "title", "description")}
        positions = _add_optional_columns(positions, texts, names)
    id_spaces = {role: parse_id_space(names[positions[role]]) for role in ("head", "tail")}
    return ColumnMapping(_add_row_columns(positions, names), layout, id_spaces)


def _find_endpoint_columns(names: Sequence[str], source_name: str) -> dict[str, int] | None:
    heads, tails = (
        [name for name in role if find_column_indices([name, f"{name}id"], names)]
        for role in zip(*_HEAD_TAIL_NAME_PAIRS, strict=True)
    )
    paired = [
        (head, tail) for head, tail in _HEAD_TAIL_NAME_PAIRS if head in heads and tail in tails
    ]
    for head, tail in (*paired, *product(heads, tails)):
        return _find_required_columns(names, {"head": (head,), "tail": (tail,)}, source_name)
    return None


def _add_relation_column(
    endpoints: dict[str, int],
    names: Sequence[str],
    source_name: str,
    sample: ColumnSampler,
    may_be_blank: bool = False,
) -> dict[str, int] | None:
    unassigned = [
        "" if position in endpoints.values() else name for position, name in enumerate(names)
    ]
    for index in find_column_indices(["type"], unassigned):
        record_types = {cell.casefold() for cell in sample(index)}
        has_alternative = (
            may_be_blank or len(find_column_indices(RELATION_COLUMN_NAMES, unassigned)) > 1
        )
        if has_alternative and len(record_types) == 1 and record_types <= RECORD_TYPES:
            unassigned[index] = ""
    groups = [
        [
            positions["relation"]
            for key in group
            if (positions := _find_required_columns(unassigned, {"relation": (key,)}, source_name))
        ]
        for group in _RELATION_NAME_GROUPS
        if find_column_indices([key + suffix for key in group for suffix in ("", "id")], unassigned)
    ][: None if may_be_blank else 1]
    if not groups:
        return None
    candidates = next(
        (group for group in groups if any(any(sample(position)) for position in group)), groups[0]
    )
    # Exclude columns that are blank, hold truth values or duplicate another column.
    index_by_sample = {
        tuple(sample(position)): position
        for position in reversed(candidates)
        if any(sample(position))
        and not (
            position in find_column_indices(["label"], names) and are_truth_values(sample(position))
        )
    }
    if len(index_by_sample) > 1:
        raise make_ambiguous_relation_error(endpoints, candidates, names, source_name)
    return endpoints | {"relation": next(iter(index_by_sample.values()), candidates[0])}


def _add_row_columns(positions: dict[str, int], names: Sequence[str]) -> dict[str, int]:
    """Add the truth values, the qualifiers, and the names and types of both endpoints."""
    positions = _add_optional_columns(positions, TRUTH_COLUMNS | QUALIFIER_COLUMNS, names)
    for role in () if is_review_list_header(names) else COMPANION_SUFFIXES:
        companions = {
            f"{endpoint}_{role}": index
            for endpoint in ("head", "tail")
            if (index := find_companion_column(names[positions[endpoint]], role, names)) is not None
            if index not in positions.values()
        }
        if len(companions) == 2:  # a lone source_type is more likely provenance
            positions = companions | positions
    if "head_name" in positions and "relation" in positions:
        index = find_companion_column(names[positions["relation"]], "name", names)
        if index is not None and index not in positions.values():
            positions["relation_name"] = index
    is_fourth_unnamed = len(names) > 3 and normalize_column_name(names[3]) in ("", "unnamed3")
    if is_fourth_unnamed and sorted(positions.values()) == [0, 1, 2] and "relation" in positions:
        return positions | {"label": 3}
    return positions


def _add_optional_columns(
    positions: dict[str, int], keys_by_role: Mapping[str, Sequence[str]], names: Sequence[str]
) -> dict[str, int]:
    positions = dict(positions)
    for role, keys in keys_by_role.items():
        if unassigned := [
            index for index in find_column_indices(keys, names) if index not in positions.values()
        ]:
            positions[role] = unassigned[0]
    return positions


def _find_required_columns(
    names: Sequence[str], keys_by_role: Mapping[str, Sequence[str]], source_name: str
) -> dict[str, int] | None:
    matches = {}
    for role, keys in keys_by_role.items():
        spellings = (key + suffix for key in keys for suffix in ("", "id"))
        if (
            key := next((key for key in spellings if find_column_indices([key], names)), None)
        ) is None:
            return None
        matches[role] = key
    return {
        role: _get_unique_index(find_column_indices([key], names), key, source_name)
        for role, key in matches.items()
    }


def _find_matching_indices(item: str | int, names: Sequence[str]) -> list[int]:
    if isinstance(item, int):
        return [item] if item < len(names) else []
    for normalize in (str, str.casefold, normalize_column_name):  # strictest match first
        if positions := [
            index for index, name in enumerate(names) if normalize(name) == normalize(item) != ""
        ]:
            return positions
    return []


def _get_unique_index(positions: list[int], name: str, source_name: str) -> int:
    if len(positions) > 1:
        raise CabKgcError(f"There are two columns named {name!r} in {source_name}. Rename one.")
    return positions[0]
