"""Convert the selected columns of an edge table, in any layout, to triples and labels."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cabkgc_hf.data.deduplication import factorize_columns, find_first_occurrences
from cabkgc_hf.data.list_format import is_export_header
from cabkgc_hf.data.provenance import ROW_COLUMN, MappedTable
from cabkgc_hf.data.readers.columns import (
    PART_ROLE_INFIX,
    UNNAMED_RELATION,
    ColumnMapping,
    are_endpoint_names,
    make_ambiguous_relation_error,
)
from cabkgc_hf.data.readers.kgtk import expand_lists, separate_literals, strip_language_tag
from cabkgc_hf.data.readers.layouts import (
    DIRECTIONS,
    QUALIFIER_COLUMNS,
    Layout,
    normalize_column_name,
)
from cabkgc_hf.data.readers.nodes import (
    collect_texts_by_id,
    collect_types_by_id,
    join_id_parts,
    prefix_ids,
    read_nodes,
    zip_columns,
)
from cabkgc_hf.data.readers.presets import build_table_mapping, describe_mapping
from cabkgc_hf.data.readers.table_schemas import (
    TRIPLE_COLUMNS,
    ColumnSpec,
    Labels,
    ParsedContents,
    SelectedColumns,
)
from cabkgc_hf.data.readers.timestamps import TIME_ROLE
from cabkgc_hf.data.readers.truth_values import TRUTH_ROLES, are_truth_values, count_cells
from cabkgc_hf.data.readers.verdict_columns import (
    find_misnamed_verdict_column,
    is_review_header,
)
from cabkgc_hf.errors import CabKgcError

_UNNAMED_EDGES = Layout("", {}, has_unnamed_edges=True)
_SYMMETRIC_DIRECTIONS = ("undirected", "mutual")
_ENDPOINTS = ("head", "tail")
_MIN_DISTINCT_ENTITIES = 3  # fewer distinct values in the relation column are inconclusive
_MIN_ENTITY_RELATION_RATIO = 10


def read_edges(selection: SelectedColumns, source_name: str, pair_relation: str) -> ParsedContents:
    """Convert `selection` to triples, using `pair_relation` for edges without a relation."""
    selection = _verify_direction_column(selection, source_name)
    layout, labels, skipped_literal_count = selection.mapping.layout, Labels(), 0
    row_count, node_notes = len(selection.table), []
    if (is_node := compute_node_mask(selection)) is not None:
        nodes = read_nodes(
            selection._replace(table=selection.table.filter(is_node), notes=()), source_name
        )
        labels, node_notes = nodes.labels, nodes.notes
        selection = selection._replace(table=selection.table.filter(pc.invert(is_node)))
    columns = dict(zip(selection.table.column_names, selection.table.columns, strict=True))
    columns |= {endpoint: _qualify_ids(selection, endpoint) for endpoint in _ENDPOINTS}
    default_relation = selection.mapping.relation or pair_relation or UNNAMED_RELATION
    relations = _build_relation_column(selection, default_relation)
    columns["relation"] = _append_qualifiers(relations, selection.table)
    if not is_export_header(selection.names):
        columns["tail"] = _strip_statement_terminators(columns["head"], columns["tail"])
    table = pa.table(columns)
    if layout and layout.has_lists:
        table = expand_lists(table)
    if layout and layout.has_literals:
        table, labels, skipped_literal_count = separate_literals(table)
    labels.update(_extract_endpoint_labels(table))
    labels.symmetric_relations |= _list_symmetric_relations(table, selection.mapping)
    is_label_truth_column = "label" in columns and are_truth_values(count_cells(columns["label"]))
    unused = [] if is_label_truth_column else ["label"]
    truth_roles = [role for role in TRUTH_ROLES if role in columns and role not in unused]
    positions = selection.mapping.positions
    mapping = build_table_mapping(
        selection.mapping, selection.list_labels(), default_relation, unused
    )
    source_table = MappedTable("", mapping, selection.location, row_count)
    if ROW_COLUMN in columns:
        tail_index = pa.repeat(pa.scalar(positions["tail"], pa.int32()), len(table))
        source_table.triples = table.select([*TRIPLE_COLUMNS, ROW_COLUMN]).append_column(
            "column", tail_index
        )
    note = f"{layout.name} layout; " if layout and layout.name else ""
    is_assumed = not layout and "relation" in positions
    return ParsedContents(
        table.select([*TRIPLE_COLUMNS, *truth_roles]),
        labels,
        skipped_literal_count,
        [note + describe_mapping(mapping), *node_notes, *selection.notes],
        tuple(positions[role] for role in TRIPLE_COLUMNS if is_assumed),
        table[TIME_ROLE] if TIME_ROLE in columns else None,
        is_review_list=is_review_header(selection.names),
        misnamed_verdict_column=find_misnamed_verdict_column(selection),
        source_table=source_table,
    )


def get_pair_relation(selection: SelectedColumns, columns: ColumnSpec) -> str:
    """Return the tail column's name if `columns` selects pairs and it is not a format's own."""
    head, tail = map(selection.get_column_name, _ENDPOINTS)
    return tail if columns and len(columns) == 2 and not are_endpoint_names(head, tail) else ""


def _qualify_ids(selection: SelectedColumns, role: str) -> pa.ChunkedArray:
    """Return the ids of `role`, with their further parts and their id space."""
    table = selection.table
    parts = [
        table[name] for name in table.column_names if name.partition(PART_ROLE_INFIX)[0] == role
    ]
    if len(parts) > 1:
        positions = [
            index
            for name, index in selection.mapping.positions.items()
            if name.partition(PART_ROLE_INFIX)[0] == role
        ]
        parts = [parts[index] for index in np.argsort(positions)]
    ids = join_id_parts(parts, selection.get_column_name(role))
    if f"{role}_space" in table.column_names:
        return pc.binary_join_element_wise(table[f"{role}_space"], ids, ":")
    return prefix_ids(ids, selection.mapping.id_spaces.get(role, ""))


def _list_symmetric_relations(table: pa.Table, mapping: ColumnMapping) -> set[str]:
    """Return the relations of which every edge is undirected."""
    if not (mapping.is_symmetric or "direction" in table.column_names):
        return set()
    relations = set(table["relation"].unique().to_pylist())
    if mapping.is_symmetric:
        return relations
    is_undirected = pc.is_in(pc.utf8_lower(table["direction"]), pa.array(_SYMMETRIC_DIRECTIONS))
    return relations - set(table["relation"].filter(pc.invert(is_undirected)).unique().to_pylist())


def compute_node_mask(selection: SelectedColumns) -> pa.ChunkedArray | None:
    """Return a mask of the node rows, or None unless the layout mixes nodes with edges."""
    table, layout = selection.table, selection.mapping.layout
    if not (layout and layout.has_node_rows and "id" in table.column_names):
        return None
    has_no_endpoints = pc.and_(pc.equal(table["head"], ""), pc.equal(table["tail"], ""))
    return pc.and_(has_no_endpoints, pc.not_equal(table["id"], ""))


def check_relation_column(contents: ParsedContents, source_name: str) -> None:
    """Raise if the assumed relation column holds entities and another column holds relations."""
    if not contents.assumed_positions:
        return
    # Fast path: a prefix usually shows that head and tail have too many distinct values to be the
    # relation.
    max_distinct_count = _MIN_ENTITY_RELATION_RATIO * len(contents.rows["relation"].unique())
    if all(
        len(contents.rows[endpoint][: 100 * max_distinct_count].unique()) > max_distinct_count
        for endpoint in _ENDPOINTS
    ):
        return
    distinct = [column.unique() for column in contents.triples.columns]
    for index in (2, 0):
        if _is_relation_column(
            distinct[index], distinct[1], distinct[2 - index], is_last=index == 2
        ):
            head, relation, tail = (position + 1 for position in contents.assumed_positions)
            order = f"{head} {tail} {relation}" if index == 2 else f"{relation} {head} {tail}"
            raise CabKgcError(
                f"Column {relation} of {source_name} would be the relation, but it holds entities: "
                f"{len(distinct[1]):,} different values, such as {distinct[1][0].as_py()!r}. "
                f"Column {tail if index == 2 else head} has {len(distinct[index]):,}, such as "
                f"{distinct[index][0].as_py()!r}. If that is the relation, give --columns {order}. "
                f"If the columns are right as they stand, give --columns {head} {relation} {tail}."
            )


def _is_relation_column(
    column: pa.Array, middle: pa.Array, endpoint: pa.Array, is_last: bool
) -> bool:
    """Return whether `column`, rather than the assumed relation column `middle`, holds relations.

    Each array holds the distinct values of one column.
    """

    def count_overlap(values: pa.Array, others: pa.Array) -> int:
        return pc.sum(pc.is_in(values, others)).as_py() or 0

    if len(middle) < _MIN_DISTINCT_ENTITIES:
        return False
    overlap_count = count_overlap(middle, endpoint)
    if pc.all(pc.utf8_is_digit(middle)).as_py():  # integer relation and entity ids always overlap
        resembles_endpoint = 2 * overlap_count >= len(middle) and 4 * overlap_count >= len(endpoint)
        if resembles_endpoint and len(middle) >= 4 * len(column):
            return True
    entity_overlap = max(count_overlap(column, endpoint), count_overlap(column, middle))
    is_among_entities = 10 * entity_overlap > len(column)
    if is_among_entities or len(column) > 4 * len(middle):
        return False
    if overlap_count >= _MIN_DISTINCT_ENTITIES and 4 * overlap_count >= len(middle):
        return True
    # In a bipartite graph, such as drugs and proteins, heads and tails share no id.
    return is_last and len(middle) >= _MIN_ENTITY_RELATION_RATIO * max(len(column), 2)


def _verify_direction_column(selection: SelectedColumns, source_name: str) -> SelectedColumns:
    """Verify Gephi's direction column on all rows.

    The layout was detected from the first rows, in which `directed` could also be a relation.
    """
    table, names, positions = selection.table, selection.names, selection.mapping.positions
    if "direction" not in positions:
        return selection
    if {cell.casefold() for cell in table["direction"].unique().to_pylist()} <= {"", *DIRECTIONS}:
        return selection
    if "relation" in positions:
        if normalize_column_name(selection.get_column_name("relation")) != "label":
            return selection
        raise make_ambiguous_relation_error(
            positions, [positions["direction"], positions["relation"]], names, source_name
        )
    roles = ["relation" if role == "direction" else role for role in positions]
    mapping = ColumnMapping(dict(zip(roles, positions.values(), strict=True)), _UNNAMED_EDGES)
    return selection._replace(
        table=table.rename_columns({"direction": "relation"}), mapping=mapping
    )


def _build_relation_column(selection: SelectedColumns, default_relation: str) -> pa.ChunkedArray:
    table = selection.table
    has_relations = "relation" in table.column_names
    if has_relations and not selection.mapping.allows_blank_relation:
        return table["relation"]
    relations = pa.chunked_array([pa.repeat(default_relation, len(table))])
    if "document_id" in table.column_names:  # ArangoDB's is COLLECTION/KEY
        collections = pc.replace_substring_regex(table["document_id"], "/.*|^[^/]*$", "")
        relations = pc.if_else(pc.equal(collections, ""), relations, collections)
    if has_relations:
        relations = pc.if_else(pc.equal(table["relation"], ""), relations, table["relation"])
    return relations


def _append_qualifiers(relations: pa.ChunkedArray, table: pa.Table) -> pa.ChunkedArray:
    """Make each combination of qualifiers a relation, as in affects+object_direction=increased."""
    for role in QUALIFIER_COLUMNS:
        if role in table.column_names:
            separator = f"+{role.removesuffix('_qualifier')}="
            qualified = pc.binary_join_element_wise(relations, table[role], separator)
            relations = pc.if_else(pc.equal(table[role], ""), relations, qualified)
    return relations


def _strip_statement_terminators(heads: pa.ChunkedArray, tails: pa.ChunkedArray) -> pa.ChunkedArray:
    """Strip the RDF-style final dot that rule miners write, but keep the dot of `Acme Inc.`."""
    has_dot = pc.ends_with(tails, ".")
    if not pc.any(has_dot).as_py():
        return tails
    stripped = pc.replace_substring_regex(tails, r"(\S)\s*\.$", r"\1")
    if pc.all(has_dot).as_py():
        head_ids = heads.unique()
        before, after = (pc.sum(pc.is_in(ids, head_ids)).as_py() for ids in (tails, stripped))
        if after > before:
            return stripped
    is_term = pc.match_substring_regex(stripped, '^(<.*>|".*"(@[\\w-]+|\\^\\^\\S+)?)$')
    return pc.if_else(pc.and_(is_term, pc.starts_with(heads, "<")), stripped, tails)


def _extract_endpoint_labels(table: pa.Table) -> Labels:
    """Extract the names and types that edge rows hold, using each id's first row."""
    labels, endpoint_tables = Labels(), []
    if "relation_name" in table.column_names:
        relations = table.select(["relation", "relation_name"])
        relations = relations.take(find_first_occurrences(relations))
        labels.relation_names = collect_texts_by_id(relations[0], relations[1], "")
    for endpoint in _ENDPOINTS:
        roles = {f"{endpoint}_{role}": role for role in ("name", "type")}
        if present_roles := [role for role in roles if role in table.column_names]:
            _, indices = factorize_columns(table[endpoint])
            # Indices are assigned in order of first occurrence.
            is_first = np.diff(np.maximum.accumulate(indices), prepend=-1) > 0
            rows = table.select([endpoint, *present_roles]).filter(is_first)
            endpoint_tables.append(rows.rename_columns(["id", *map(roles.get, present_roles)]))
    if not endpoint_tables:
        return labels
    nodes = pa.concat_tables(endpoint_tables, promote_options="default")
    nodes = nodes.take(find_first_occurrences(nodes))  # most ids occur as both head and tail
    if "name" in nodes.column_names:
        names = labels.entity_names
        for key, text in zip_columns(*nodes.select(["id", "name"]).drop_null().columns):
            names[key] = strip_language_tag(text) or names.get(key, "")
    if "type" in nodes.column_names:
        labels.entity_types = collect_types_by_id(nodes["id"], nodes["type"].fill_null(""))
    return labels
