"""Vocabularies, which map the ids and names of entities or relations to integer indices.

Strings are stored in Arrow arrays, which can be memory-mapped from a file without parsing. Lookup
can ignore letter case, whitespace and the Unicode encoding of accents.
"""

import sys
import unicodedata
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.runtime.arrays import Arrays, add_prefix, check_array, require, select_by_prefix

_SINGLE_SPACED_ASCII_PATTERN = "^[!-~]+( [!-~]+)*$"

# For this many times fewer ids than items, scanning the items beats building their hash table.
_MIN_SCAN_RATIO = 10


class StringArray(Sequence[str]):
    """An immutable sequence of strings, backed by one Arrow array."""

    def __init__(self, texts: Iterable[str] | pa.Array) -> None:
        array = (
            texts.array if isinstance(texts, StringArray) else pa.array(texts, pa.large_string())
        )
        self.array: pa.Array = array

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, index: Any) -> Any:
        selection = self.array[index]
        return selection.to_pylist() if isinstance(index, slice) else selection.as_py()

    def __iter__(self) -> Iterator[str]:
        return iter(self.array.to_pylist())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def to_arrays(self) -> Arrays:
        """Return Arrow's buffers: the concatenated UTF-8 bytes and the offset of each string."""
        _, offsets, utf8 = self.array.buffers()
        offsets = np.frombuffer(offsets, np.int64, len(self) + 1, 8 * self.array.offset)
        return {
            "starts": offsets - offsets[0],
            "utf8": np.frombuffer(utf8, np.uint8)[offsets[0] : offsets[-1]],
        }

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> "StringArray":
        """Validate and wrap the output of `to_arrays`."""
        offsets, utf8 = arrays["starts"], arrays["utf8"]
        (byte_count,) = check_array("a text", utf8, np.uint8, (None,))
        check_array(
            "the texts' starts", offsets, np.int64, (max(len(offsets), 1),), 0, byte_count + 1
        )
        array = pa.LargeStringArray.from_buffers(
            len(offsets) - 1, *map(pa.py_buffer, (offsets, utf8))
        )
        array.validate(full=True)
        return cls(array)


def normalize_text(text: str) -> str:
    """Apply NFKC normalization and case folding, and collapse whitespace."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def normalize_texts(texts: pa.Array) -> pa.Array:
    """Apply `normalize_text` to every string.

    Python is slow on a million strings, so it gets only those for which ASCII lowercasing may not
    suffice.
    """
    needs_python = pc.invert(pc.match_substring_regex(texts, _SINGLE_SPACED_ASCII_PATTERN))
    normalized = StringArray(map(normalize_text, StringArray(texts.filter(needs_python))))
    return pc.replace_with_mask(pc.ascii_lower(texts), needs_python, normalized.array)


class NormalizedTextIndex:
    """A sorted index of the normalized ids and names of a vocabulary's items."""

    def __init__(self, ids: StringArray, names: StringArray) -> None:
        named_indices = np.flatnonzero(pc.not_equal(ids.array, names.array))
        texts = normalize_texts(pa.concat_arrays([ids.array, names.array.take(named_indices)]))
        order = pc.sort_indices(texts).to_numpy()
        self._texts = StringArray(texts.take(order))
        self._indices = np.concatenate([np.arange(len(ids)), named_indices])[order]

    def find_matches(self, text: str) -> list[int]:
        """Return the sorted indices of the items whose normalized id or name equals `text`'s."""
        start, stop = (
            bisect(self._texts, normalize_text(text)) for bisect in (bisect_left, bisect_right)
        )
        return np.unique(self._indices[start:stop]).tolist()

    def find_by_prefix(self, prefix: str) -> np.ndarray:
        """Return the indices of the items whose normalized id or name starts with `prefix`."""
        start, stop = (
            bisect_left(self._texts, normalize_text(prefix) + suffix)
            for suffix in ("", chr(sys.maxunicode))
        )
        return self._indices[start:stop]

    def find_similar(self, text: str, max_count: int) -> list[int]:
        """Return the indices of the best fuzzy matches, those within edit distance 1 first."""
        from rapidfuzz import distance, fuzz, process

        text = normalize_text(text)
        matches = process.extract(
            text, self._text_list, scorer=fuzz.ratio, score_cutoff=60, limit=None
        )
        matches.sort(key=lambda match: distance.OSA.distance(text, match[0], score_cutoff=1) > 1)
        indices = self._indices[[match[2] for match in matches]].tolist()
        return list(dict.fromkeys(indices))[:max_count]

    @cached_property
    def _text_list(self) -> list[str]:
        return list(self._texts)


def to_string_list(items: object) -> list[str]:
    """Convert one id, or an iterable of ids, to a list of strings."""
    if isinstance(items, str) or not isinstance(items, Iterable):
        return [str(items)]
    return [str(item) for item in items]


class Vocabulary:
    """The entities or the relations of a graph. An item's index is its position in `ids`.

    Attributes:
        item_type: "entity" or "relation", for messages.
        ids: The unique string id of each item.
        names: The display name of each item.
    """

    def __init__(self, item_type: str, ids: Iterable[str], names: Iterable[str]) -> None:
        self.item_type, self.ids, self.names = item_type, StringArray(ids), StringArray(names)

    @classmethod
    def build(cls, item_type: str, ids: Iterable[str], names: Mapping[str, str]) -> "Vocabulary":
        """Build a vocabulary sorted by id, so that no index depends on the order of input rows.

        An id that has no entry in `names` is its own name.
        """
        unique_ids = StringArray(ids).array.unique()
        sorted_ids = StringArray(unique_ids.take(pc.sort_indices(unique_ids)))
        if not names:
            return cls(item_type, sorted_ids, sorted_ids)
        positions = pc.index_in(sorted_ids.array, StringArray(list(names)).array)
        texts = StringArray(list(names.values())).array.take(positions).fill_null("")
        return cls(item_type, sorted_ids, pc.if_else(pc.equal(texts, ""), sorted_ids.array, texts))

    def merge(self, ids: set[str], names: Mapping[str, str], keep_unlisted: bool) -> "Vocabulary":
        """Return a vocabulary with the new ids appended, so that adding ids changes no index.

        Args:
            ids: The ids to include.
            names: Names by id, which replace the existing names.
            keep_unlisted: Whether to keep the existing items that are not in `ids`.
        """
        if keep_unlisted and not names and (self.get_indices(list(ids)) >= 0).all():
            return self
        old_names = dict(zip(self.ids, self.names, strict=True))
        merged_ids = [item_id for item_id in old_names if keep_unlisted or item_id in ids]
        merged_ids += sorted(ids - old_names.keys())
        merged_names = [
            names.get(item_id) or old_names.get(item_id, item_id) for item_id in merged_ids
        ]
        return Vocabulary(self.item_type, merged_ids, merged_names)

    def to_arrays(self) -> Arrays:
        """Serialize the ids, the names and the sort order of the ids."""
        return (
            add_prefix("ids", self.ids.to_arrays())
            | add_prefix("names", self.names.to_arrays())
            | {"order": self._sort_order}
        )

    @classmethod
    def from_arrays(cls, item_type: str, arrays: Arrays) -> "Vocabulary":
        """Validate and load the output of `to_arrays`."""
        ids, names = (
            StringArray.from_arrays(select_by_prefix(prefix, arrays)) for prefix in ("ids", "names")
        )
        check_array(f"the {item_type} order", arrays["order"], np.int32, (len(ids),), 0, len(ids))
        # The ids are stored in sorted order, unless `merge` appended some.
        is_sorted = np.array_equal(arrays["order"], np.arange(len(ids)))
        sorted_ids = ids.array if is_sorted else ids.array.take(arrays["order"])
        are_unique = pc.all(pc.less(sorted_ids[:-1], sorted_ids[1:]), min_count=0).as_py()
        require(
            are_unique and len(ids) == len(names) > 0,
            f"the {item_type} ids are empty, repeated, out of order or not one per name",
        )
        vocabulary = cls(item_type, ids, names)
        vocabulary._sort_order = arrays["order"]
        return vocabulary

    def __len__(self) -> int:
        return len(self.ids)

    def __contains__(self, item_id: str) -> bool:
        return self.get_index(item_id) is not None

    @cached_property
    def _sort_order(self) -> np.ndarray:
        """The indices, sorted by id."""
        return pc.sort_indices(self.ids.array).to_numpy().astype(np.int32)

    def get_index(self, item_id: str) -> int | None:
        """Return the index of an exact id, or None.

        Binary search avoids hashing all ids in a new process.
        """
        position = bisect_left(self._sort_order, item_id, key=self.ids.__getitem__)
        is_found = position < len(self) and self.ids[self._sort_order[position]] == item_id
        return int(self._sort_order[position]) if is_found else None

    def get_indices(self, ids: Iterable[str]) -> np.ndarray:
        """Return the index of each id, or -1 for an unknown id."""
        if ids is self.ids:
            return np.arange(len(self), dtype=np.int32)
        texts = StringArray(ids).array
        if _MIN_SCAN_RATIO * len(texts) > len(self):
            indices = pc.index_in(texts, self.ids.array)
        else:
            matches = pc.indices_nonzero(pc.is_in(self.ids.array, texts)).cast(pa.int32())
            indices = matches.take(pc.index_in(texts, self.ids.array.take(matches)))
        return indices.fill_null(-1).to_numpy(zero_copy_only=False, writable=True)

    @cached_property
    def id_to_index(self) -> dict[str, int]:
        """The index of each id."""
        return {item_id: index for index, item_id in enumerate(self.ids)}

    @cached_property
    def text_index(self) -> NormalizedTextIndex:
        """The lookup index of the normalized ids and names."""
        return NormalizedTextIndex(self.ids, self.names)

    def resolve(self, text: str) -> int:
        """Return the index of the item that `text` denotes.

        An exact id has priority, then an exact name, then a normalized id or name.

        Raises:
            CabKgcError: If no item or several items match.
        """
        if (exact_index := self.get_index(text)) is not None:
            return exact_index
        normalized_matches = self.text_index.find_matches(text)
        exact_matches = [index for index in normalized_matches if self.names[index] == text]
        matches = exact_matches or normalized_matches
        if len(matches) == 1:
            return matches[0]
        if matches:
            ids = ", ".join(repr(self.ids[index]) for index in matches[:10])
            raise CabKgcError(
                f"The {self.item_type} name {text!r} is shared by {len(matches)} ids: {ids}"
                f"{', ...' if len(matches) > 10 else ''}. Give the id instead."
            )
        raise CabKgcError(f"Unknown {self.item_type} {text!r}. {self.format_suggestion(text)}")

    def resolve_all(self, items: object) -> np.ndarray:
        """Resolve one or several ids or names, and return their sorted unique indices."""
        texts = to_string_list(items)
        try:
            return np.unique(np.array([self.resolve(text) for text in texts], np.int64))
        except CabKgcError as error:
            unknown = [text for text in texts if not self.text_index.find_matches(text)]
            if len(unknown) < 2:
                raise
            examples = ", ".join(map(repr, unknown[:10]))
            raise CabKgcError(
                f"{error} In all, {len(unknown):,} are unknown: {examples}."
            ) from error

    def find_near_duplicate_ids(self) -> list[list[str]]:
        """Return groups of ids that differ only in case, whitespace or the encoding of accents."""
        codes = normalize_texts(self.ids.array).dictionary_encode().indices.to_numpy()
        groups = defaultdict(list)
        for item_id in StringArray(self.ids.array.filter(np.bincount(codes)[codes] > 1)):
            groups[normalize_text(item_id)].append(item_id)
        return list(groups.values())

    @cached_property
    def has_duplicate_name(self) -> np.ndarray:
        """A mask of the items whose name another item has too."""
        codes = self.names.array.dictionary_encode().indices.to_numpy()
        return np.bincount(codes)[codes] > 1

    def get_unique_name(self, index: int) -> str:
        """Return the item's name, followed by its id if another item has the same name."""
        item_id, name = self.ids[index], self.names[index]
        return f"{name} ({item_id})" if name != item_id and self.has_duplicate_name[index] else name

    def format_label(self, index: int) -> str:
        """Return the quoted name for a message, followed by the id if that differs."""
        item_id, name = self.ids[index], self.names[index]
        return repr(item_id) if name == item_id else f"{name!r} ({item_id})"

    def format_suggestion(self, text: str) -> str:
        """Return a sentence that suggests similar items, or examples, for an unknown `text`."""
        if similar_indices := self.text_index.find_similar(text, 3):
            return f"Did you mean {' or '.join(map(self.format_label, similar_indices))}?"
        examples = ", ".join(map(self.format_label, range(min(3, len(self)))))
        return f"Give an id or a name from the graph, such as {examples}."
