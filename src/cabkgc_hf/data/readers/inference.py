"""Infer the mapping of a source's tables from their layouts, keys, references and values."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from cabkgc_hf.data.assembly import SPLIT_ALIASES
from cabkgc_hf.data.mapping import ColumnRole, SourceMapping, TableMapping
from cabkgc_hf.data.readers.columns import (
    RELATION_COLUMN_NAMES,
    UNNAMED_RELATION,
    ColumnMapping,
)
from cabkgc_hf.data.readers.layouts import (
    EDGE_WORDS,
    LOOSE_EDGE_WORDS,
    LOOSE_NODE_WORDS,
    NODE_COLUMNS,
    NODE_WORDS,
    find_column_indices,
    parse_id_label,
    parse_id_space,
    split_words,
)
from cabkgc_hf.data.readers.presets import build_table_mapping
from cabkgc_hf.data.readers.profiles import Column, ForeignKey, Table
from cabkgc_hf.data.readers.properties import (
    infer_companion_roles,
    infer_property_roles,
    is_skipped,
)
from cabkgc_hf.data.readers.references import ReferenceFinder
from cabkgc_hf.data.readers.table_schemas import TableSchema
from cabkgc_hf.data.readers.wide_tables import has_header, infer_wide_mapping, name_relation
from cabkgc_hf.errors import CabKgcError

_TIMESTAMP_WORDS = frozenset(("created", "updated", "update", "modified"))
_MIN_FILLED_FRACTION = 0.9  # with more blank cells, a reference is optional
# Table names that say nothing about the entities or the relation.
_GENERIC_WORDS = frozenset(
    (
        *(*NODE_WORDS, *LOOSE_NODE_WORDS, *EDGE_WORDS, *LOOSE_EDGE_WORDS, *SPLIT_ALIASES),
        *("relations", "sheet", "table", "data", "graph", "list"),
    )
)


def infer_mapping(tables: Mapping[str, Table], schema: TableSchema) -> SourceMapping:
    """Return the mapping of the `tables` that belong to the graph.

    If no table yields a triple, the result is a draft for the user to edit. It is empty if no table
    has a header, or has the columns that the user chose, which are those of `schema`.
    """
    presets = {
        name: preset for name, table in tables.items() if (preset := _find_preset(table, schema))
    }
    if not (presets or schema.detects_triple_columns):
        return {}
    tables = {
        name: table
        for name, table in tables.items()
        if name in presets or has_header(table, is_expected=len(tables) > 1)
    }
    mapping = _DatabaseInference(tables, presets).infer() if len(tables) > 1 or presets else {}
    mapping = mapping or _infer_separate_tables(tables)
    for name, table_mapping in mapping.items():
        splits = [SPLIT_ALIASES.get(word) for word in split_words(tables[name].stem)]
        if table_mapping.list_labels("tail") and len(mapping) > 1 and any(splits):
            mapping[name] = replace(table_mapping, split=next(filter(None, splits)))
    has_training_split = any(table.split == "train" for table in mapping.values())
    # A table such as test_results is no split, unless another is for training.
    return {
        name: table if has_training_split else replace(table, split="")
        for name, table in mapping.items()
    }


def _find_preset(table: Table, schema: TableSchema) -> ColumnMapping | None:
    try:
        preset = schema.find_columns(table.names, table.source_name, table.get_first_cells)
    except CabKgcError:
        if _is_generic(table):
            raise
        return None  # such as emails with a from, a to, and several texts
    columns = list(table.columns.values())
    if preset and any(columns[preset.positions[role]].is_measurement for role in ("head", "tail")):
        return None  # such as the start, end and type of an event
    return preset


def _infer_separate_tables(tables: Mapping[str, Table]) -> SourceMapping:
    """Map the largest table by itself, and likewise each table that shares ids with another."""
    by_header: dict[tuple[str, ...], TableMapping] = {}
    for table in sorted(tables.values(), key=len, reverse=True):
        if table.names not in by_header:
            by_header[table.names] = infer_wide_mapping(table)
    mapping = {name: by_header[table.names] for name, table in tables.items()}
    linking = [name for name in mapping if mapping[name].list_labels("tail", "reference")]
    samples = {
        name: {
            (mapping[name].columns[label].id_space, cell)
            for label in mapping[name].list_labels("key", "reference", "head", "tail")
            for cell in tables[name].columns[label].sample
        }
        for name in linking
    }
    counts = Counter(item for sample in samples.values() for item in sample)
    largest = max(linking, key=lambda name: len(tables[name]), default="")
    return {
        name: mapping[name]
        for name in linking
        if name == largest or any(counts[item] > 1 for item in samples[name])
    } or mapping


def _is_generic(table: Table) -> bool:
    return all(word in _GENERIC_WORDS or word.isdecimal() for word in split_words(table.stem))


class _DatabaseInference:
    """Gives roles to the columns of several tables that refer to each other."""

    def __init__(self, tables: Mapping[str, Table], presets: Mapping[str, ColumnMapping]) -> None:
        self._tables = tables
        endpoints = {
            name: [list(tables[name].columns)[preset.positions[role]] for role in ("head", "tail")]
            for name, preset in presets.items()
        }
        finder = ReferenceFinder(tables, endpoints)
        self._references, self._keys = finder.find_all(), finder.keys
        self._referenced = {
            reference.table
            for name, references in self._references.items()
            for reference in references
            if reference.table != name
        }
        # A table such as flights, which also refers to an airline, has entities of its own.
        self._presets = {
            name: preset
            for name, preset in presets.items()
            if name not in self._referenced
            and (
                ("relation" in preset.positions and _is_generic(tables[name]))
                or all(
                    reference.labels[0] in endpoints[name] for reference in self._references[name]
                )
                or name not in self._keys
            )
        }
        self._linked = self._referenced | finder.overlaps | self._presets.keys()
        self._linked |= {
            name
            for name, references in self._references.items()
            if any(reference.table != name for reference in references)
        }
        self._has_unresolved_endpoints = any(
            len(self._references[name]) < 2 for name in self._presets
        )
        self._id_spaces = {
            space for preset in presets.values() for space in preset.id_spaces.values()
        }

    def infer(self) -> SourceMapping:
        """Return the mapping of the linked tables, which is empty if no table links to another."""
        mapping = {}
        for name, table in self._tables.items():
            references = self._references[name]
            if name in self._presets:
                mapping[name] = self._map_preset(table, self._presets[name])
            elif name in self._linked or (self._linked and references) or self._has_space(table):
                mapping[name] = self._map_table(table, references)
        return self._qualify_relations(self._assign_id_spaces(mapping))

    def _has_space(self, table: Table) -> bool:
        return not (self._id_spaces - {""}).isdisjoint(map(parse_id_space, table.names))

    def _map_preset(self, table: Table, preset: ColumnMapping) -> TableMapping:
        relation = UNNAMED_RELATION if _is_generic(table) else table.stem
        mapping = build_table_mapping(preset, list(table.columns), relation)
        for reference in self._references[table.name]:
            role = mapping.columns[reference.labels[0]]
            if role.role in ("head", "tail") and not (role.id_space or reference.separator):
                mapping.columns.update(self._build_roles(table, reference, role))
        return mapping

    def _map_table(self, table: Table, references: Sequence[ForeignKey]) -> TableMapping:
        targets = [
            reference.target_labels
            for references in self._references.values()
            for reference in references
            if reference.table == table.name
        ]
        key = self._keys.get(table.name) or next(iter(targets), ())
        references = _add_implied_references(table, key, references)
        used = {*key, *(label for reference in references for label in reference.labels)}
        others = [
            column
            for label, column in table.columns.items()
            if label not in used and not is_skipped(column)
        ]
        if not targets:
            if endpoints := _find_junction_endpoints(table, key, references, others):
                return self._map_junction(table, endpoints, others)
            if len(key) > 1 and references:
                key = ()
        roles = {label: ColumnRole("key") for label in key}
        # The rows of a table without a key of its own describe the entities that they refer to.
        subjects = [item for item in references if not key or item.labels == key]
        subject = max(subjects, key=partial(_is_filled, table), default=None)
        for reference in references:
            if reference is subject:
                roles |= self._build_roles(table, reference, ColumnRole("key"))
            elif roles.keys().isdisjoint(reference.labels):  # a column has only one role
                stem = "_".join(table.columns[label].stem for label in reference.labels)
                role = ColumnRole("reference", relation=stem)
                roles |= self._build_roles(table, reference, role)
        if not subject and key:
            return _map_entity_table(table, roles)
        is_unique = subject and table.columns[subject.labels[0]].is_distinct(1)
        if subject and (is_unique or len(references) == 1):
            roles |= {column.label: ColumnRole("attribute") for column in others}
        return TableMapping({label: roles.get(label, ColumnRole()) for label in table.columns})

    def _map_junction(
        self, table: Table, references: Sequence[ForeignKey], others: Sequence[Column]
    ) -> TableMapping:
        head, tail = references[0], next(iter(references[1:]), None)
        tail_column = table.columns[tail.labels[0]] if tail else others[0]
        relation = (
            table.stem
            if tail and not _is_generic(table)
            else name_relation(table.columns[head.labels[0]], tail_column)
        )
        tail_role = ColumnRole("tail", relation=relation)
        roles = self._build_roles(table, head, ColumnRole("head"))
        roles |= (
            self._build_roles(table, tail, tail_role) if tail else {tail_column.label: tail_role}
        )
        relations = [
            column
            for column in (others if tail else ())
            if column.is_short_text
            if _is_generic(table) or "".join(column.words) in RELATION_COLUMN_NAMES
            if not column.is_distinct(1)
        ]
        if len(relations) == 1:
            roles[relations[0].label] = ColumnRole("relation")
        roles |= infer_companion_roles(table, [*head.labels, tail_column.label])
        return TableMapping({label: roles.get(label, ColumnRole()) for label in table.columns})

    def _build_roles(
        self, table: Table, reference: ForeignKey, role: ColumnRole
    ) -> dict[str, ColumnRole]:
        """Return `role` for each column of `reference`, with what it refers to."""
        if not reference.table:
            column = table.columns[reference.labels[0]]
            return {column.label: replace(role, id_space=column.stem if column.is_integer else "")}
        is_key = len(reference.labels) == 1 and reference.target_labels == self._keys.get(
            reference.table
        )
        return {
            label: replace(
                role,
                refers_to=reference.table,
                refers_to_column="" if is_key else target_label,
                separator=reference.separator if role.role == "reference" else "",
            )
            for label, target_label in zip(reference.labels, reference.target_labels, strict=True)
        }

    def _assign_id_spaces(self, mapping: SourceMapping) -> SourceMapping:
        """Prefix the keys that are integers, or that another table has too, with their table."""
        keys = {
            name: [self._tables[name].columns[label] for label in labels]
            for name, table in mapping.items()
            if (labels := table.list_labels("key"))
            if not (table.columns[labels[0]].refers_to or table.columns[labels[0]].id_space)
        }
        texts = [columns[0].distinct_ids for columns in keys.values() if not columns[0].is_integer]
        counts = pc.value_counts(pa.chunked_array(texts * (len(texts) > 1), pa.string()))
        shared = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
        # Ids that the edges spell for themselves must stay as they are.
        is_fixed = self._has_unresolved_endpoints or (self._presets and len(keys) == 1)
        for name, (key, *others) in keys.items():
            is_ambiguous = key.is_integer or others or pc.any(pc.is_in(key.ids, shared)).as_py()
            space = self._tables[name].stem if is_ambiguous and not is_fixed else ""
            for column in (key, *others):
                role = ColumnRole("key", id_space=parse_id_space(key.name) or space)
                mapping[name].columns[column.label] = role
        return mapping

    def _qualify_relations(self, mapping: SourceMapping) -> SourceMapping:
        """Prefix a reference's relation with its table if another table has that relation too."""
        counts = Counter(
            relation
            for table in mapping.values()
            for relation in {column.relation for column in table.columns.values()}
        )
        for name, table in mapping.items():
            for label in table.list_labels("reference"):
                column = table.columns[label]
                if counts[column.relation] > 1:
                    relation = f"{self._tables[name].stem}.{column.relation}"
                    table.columns[label] = replace(column, relation=relation)
        return mapping


def _map_entity_table(table: Table, roles: dict[str, ColumnRole]) -> TableMapping:
    """Complete the `roles` of the key and the references. The table's name is the entity type."""
    key = table.columns[next(iter(roles))]
    if not _is_generic(table):
        entity_type = parse_id_label(key.name) or table.stem
        return TableMapping(infer_property_roles(table, roles), entity_type)
    for index in find_column_indices(NODE_COLUMNS["type"], table.names)[:1]:
        roles.setdefault(list(table.columns)[index], ColumnRole("type"))
    return TableMapping(infer_property_roles(table, roles), parse_id_label(key.name))


def _add_implied_references(
    table: Table, key: Sequence[str], references: Sequence[ForeignKey]
) -> list[ForeignKey]:
    """Add the id columns whose entities have no table, like the users in a table of ratings."""
    used = {label for reference in references for label in reference.labels}
    implied = [
        ForeignKey((label,))
        for label, column in table.columns.items()
        if label not in used and (label,) != key and not is_skipped(column)
        if column.words[-1:] == ["id"] and column.subject_words
        if (column.is_integer or column.is_short_text) and not column.is_distinct(1)
    ]
    labels = list(table.columns)
    return sorted([*references, *implied], key=lambda reference: labels.index(reference.labels[0]))


def _find_junction_endpoints(
    table: Table, key: Sequence[str], references: Sequence[ForeignKey], others: Sequence[Column]
) -> Sequence[ForeignKey]:
    """Return the references that each row of `table` links, if its rows are no entities.

    A single reference is linked to the only one of `others`, which are the remaining columns.
    """
    if not references or any(reference.separator for reference in references):
        return ()
    if len(key) == 1:
        # Frameworks such as Django and Rails add a row number and timestamps to a junction table.
        is_junction = (
            len(references) == 2
            and table.columns[key[0]].is_integer
            and (len(table.words) > 1 or not table.columns[key[0]].subject_words)
            and all(key != reference.labels for reference in references)
            and all(table.columns[item.labels[0]].filled_count == len(table) for item in references)
            and all(not _TIMESTAMP_WORDS.isdisjoint(column.words) for column in others)
        )
        return references if is_junction else ()
    if len(references) == 1:  # such as a post and a tag
        is_pair = len(others) == 1 and others[0].is_short_text and not others[0].is_distinct(0.9)
        return references if is_pair and others[0].filled_count == len(table) else ()
    # Of more than two, those of one table belong together, like the airports of an airline's route.
    counts = Counter(reference.table for reference in references if reference.table)
    paired = [reference for reference in references if counts[reference.table] == 2]
    is_first_unique = not key and table.columns[references[0].labels[0]].is_distinct(1)
    if is_first_unique and references[0] not in paired and (others or len(references) > 2):
        return ()  # the table extends the first one that it refers to
    pair = next((group for group in (references, paired) if len(group) == 2), ())
    return pair if all(_is_filled(table, reference) for reference in pair) else ()


def _is_filled(table: Table, reference: ForeignKey) -> bool:
    return table.columns[reference.labels[0]].filled_count >= _MIN_FILLED_FRACTION * len(table)
