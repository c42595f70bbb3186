"""The attribute values of a graph's entities, each with its split."""

import logging
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from cabkgc_hf.data.attributes import (
    CATEGORY,
    DATE,
    NUMBER,
    TEXT,
    VALUE_TYPES,
    find_stored_type,
)
from cabkgc_hf.data.deduplication import factorize_columns
from cabkgc_hf.data.splitting import SPLITS
from cabkgc_hf.graph.vocabulary import StringArray, Vocabulary

logger = logging.getLogger(__name__)

_SPLIT_BY_BUCKET = np.array([0] * 8 + [1, 2], np.int8)  # 80/10/10, as for triples
_NO_SPLIT = -1
_create_empty_indices = partial(np.empty, 0, np.int32)
_create_empty_codes = partial(np.empty, 0, np.int8)


@dataclass(frozen=True)
class AttributeValues:
    """Distinct (entity, attribute, value) rows, sorted in that order.

    Attributes:
        vocabulary: The ids and names of the attributes, sorted by id.
        types: Each attribute's index into `VALUE_TYPES`, of shape (attributes,).
        texts: The distinct values, sorted.
        entity_indices: Each row's index into the graph's entities, of shape (rows,).
        attribute_indices: Each row's index into `vocabulary`, of shape (rows,).
        text_indices: Each row's index into `texts`, of shape (rows,).
        splits: Each row's index into `SPLITS`, of shape (rows,).
    """

    vocabulary: Vocabulary = field(default_factory=lambda: Vocabulary("attribute", [], []))
    types: np.ndarray = field(default_factory=_create_empty_codes)
    texts: StringArray = field(default_factory=lambda: StringArray([]))
    entity_indices: np.ndarray = field(default_factory=_create_empty_indices)
    attribute_indices: np.ndarray = field(default_factory=_create_empty_indices)
    text_indices: np.ndarray = field(default_factory=_create_empty_indices)
    splits: np.ndarray = field(default_factory=_create_empty_codes)

    def __len__(self) -> int:
        return len(self.entity_indices)

    def get_entity_values(self, entity: int) -> dict[int, list[str]]:
        """Return the values of the entity with the index `entity`, by attribute index."""
        rows = slice(
            *np.searchsorted(self.entity_indices, np.array([entity, entity + 1], np.int32))
        )
        texts = self.texts.array.take(self.text_indices[rows]).to_pylist()
        values: dict[int, list[str]] = {}
        for attribute, text in zip(self.attribute_indices[rows].tolist(), texts, strict=True):
            values.setdefault(attribute, []).append(text)
        return values

    def list_measured_attributes(self) -> list[str]:
        """Return the ids and the names of the attributes whose values are numbers or dates."""
        is_measured = [VALUE_TYPES[code] in (NUMBER, DATE) for code in self.types]
        ids, names = self.vocabulary.ids, self.vocabulary.names
        return [*compress(ids, is_measured), *compress(names, is_measured)]

    def to_table(self, entity_ids: StringArray) -> pa.Table:
        """Return the string columns entity, attribute, value, type and split.

        Args:
            entity_ids: The ids of the graph's entities.
        """
        columns = {
            "entity": (entity_ids.array, self.entity_indices),
            "attribute": (self.vocabulary.ids.array, self.attribute_indices),
            "value": (self.texts.array, self.text_indices),
            "type": (pa.array(VALUE_TYPES), self.types[self.attribute_indices]),
            "split": (pa.array(SPLITS), self.splits),
        }
        return pa.table(
            {name: texts.take(rows).cast(pa.string()) for name, (texts, rows) in columns.items()}
        )

    def remap_entities(self, old_entities: Vocabulary, entities: Vocabulary) -> "AttributeValues":
        """Return the values of the entities that `entities` has too, with its indices."""
        if not len(self):
            return self
        indices = entities.get_indices(old_entities.ids)[self.entity_indices]
        if (indices >= 0).all() and (np.diff(indices) >= 0).all():
            return replace(self, entity_indices=indices)
        # Encoding again also removes the texts that only the removed entities had.
        table = self.to_table(old_entities.ids).filter(indices >= 0)
        return AttributeValues().update(table, indices[indices >= 0], entities, self._get_names())

    def update(
        self, table: pa.Table, row_entities: np.ndarray, entities: Vocabulary, names: dict[str, str]
    ) -> "AttributeValues":
        """Return these values with the rows of `table` added.

        New values of an entity and attribute replace the old ones. If they have no split, they take
        that of the old ones, or else are split by a hash of the entity and the attribute.

        Args:
            table: The columns of `to_table`, where a split may be null.
            row_entities: Each row's index into `entities`, of shape (rows,).
            entities: The graph's entities.
            names: Names by attribute id.
        """
        if not len(table):
            return self
        rows = pa.concat_tables([self.to_table(entities.ids), table])
        attribute_ids, attribute_codes = factorize_columns(rows["attribute"])
        vocabulary = Vocabulary.build("attribute", attribute_ids, self._get_names() | names)
        entity_indices = np.concatenate([self.entity_indices, row_entities])
        attribute_indices = vocabulary.get_indices(attribute_ids)[attribute_codes]
        keys = entity_indices.astype(np.int64) * len(vocabulary) + attribute_indices
        splits = _encode_strings(rows["split"], SPLITS)
        old_keys, new_keys, new_splits = keys[: len(self)], keys[len(self) :], splits[len(self) :]
        if len(self):
            positions = np.searchsorted(old_keys, new_keys).clip(max=len(self) - 1)
            inherits_split = (old_keys[positions] == new_keys) & (new_splits == _NO_SPLIT)
            new_splits[inherits_split] = self.splits[positions[inherits_split]]
        hashes = _hash_strings(entities.ids.array)[entity_indices] * (
            _hash_strings(attribute_ids)[attribute_codes] | np.uint64(1)
        )
        # The high bits of a product depend on all bits of its factors.
        hashed_splits = _SPLIT_BY_BUCKET[(hashes >> np.uint64(32)) % np.uint64(10)]
        splits = np.where(splits == _NO_SPLIT, hashed_splits, splits)
        is_kept = np.concatenate([~np.isin(old_keys, new_keys), np.ones(len(table), bool)])
        rows = rows.select(["value", "type"]).filter(is_kept)
        keys, splits = keys[is_kept], splits[is_kept]
        entity_indices, attribute_indices = entity_indices[is_kept], attribute_indices[is_kept]
        texts, text_indices = _factorize_sorted(rows["value"])
        order = np.lexsort((text_indices, keys))
        is_new_key, is_new_text = (
            np.diff(array[order], prepend=-1) != 0 for array in (keys, text_indices)
        )
        order = order[is_new_key | is_new_text]
        return AttributeValues(
            vocabulary,
            _unify_types(rows, attribute_indices, vocabulary),
            texts,
            entity_indices[order],
            attribute_indices[order],
            text_indices[order],
            splits[order],
        )

    def _get_names(self) -> dict[str, str]:
        return dict(zip(self.vocabulary.ids, self.vocabulary.names, strict=True))


def _encode_strings(column: pa.ChunkedArray, choices: tuple[str, ...]) -> np.ndarray:
    """Return each cell's index into `choices` as int8, or `_NO_SPLIT` for null."""
    return pc.index_in(column, pa.array(choices)).fill_null(_NO_SPLIT).to_numpy().astype(np.int8)


def _hash_strings(texts: pa.Array) -> np.ndarray:
    """Return a uint64 hash of each text. Changing the hash changes every user's held-out values."""
    encoded = texts.cast(pa.large_binary()).to_pylist()
    return np.fromiter(map(xxhash.xxh3_64_intdigest, encoded), np.uint64, len(texts))


def _factorize_sorted(column: pa.ChunkedArray) -> tuple[StringArray, np.ndarray]:
    """Return the sorted distinct strings of `column`, and each cell's index into them."""
    texts, codes = factorize_columns(column)
    order = pc.sort_indices(texts).to_numpy()
    ranks = np.empty(len(order), np.int32)
    ranks[order] = np.arange(len(order))
    return StringArray(texts.take(order)), ranks[codes]


def _unify_types(
    rows: pa.Table, attribute_indices: np.ndarray, vocabulary: Vocabulary
) -> np.ndarray:
    """Return one type for each attribute, whose rows may come from separately typed sources."""
    has_type = np.zeros((len(vocabulary), len(VALUE_TYPES)), bool)
    has_type[attribute_indices, _encode_strings(rows["type"], VALUE_TYPES)] = True
    types = has_type.argmax(1).astype(np.int8)
    for attribute in np.flatnonzero(has_type.sum(1) > 1).tolist():
        source_types = list(compress(VALUE_TYPES, has_type[attribute]))
        value_type = CATEGORY  # the codes 06897 and 75001 may have been typed separately
        if CATEGORY not in source_types:
            texts = rows["value"].filter(attribute_indices == attribute)
            value_type = find_stored_type(texts) or TEXT
        if value_type in (CATEGORY, TEXT) and source_types[0] in (NUMBER, DATE):
            logger.warning(
                "The attribute %s has values of the types %s, so its type is now %s.",
                vocabulary.format_label(attribute),
                " and ".join(source_types),
                value_type,
            )
        types[attribute] = VALUE_TYPES.index(value_type)
    return types
