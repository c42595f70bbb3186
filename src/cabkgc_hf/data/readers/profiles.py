"""A whole table of text columns, with the statistics that inference reads from its values."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cabkgc_hf.data.attributes import DATE, NUMBER, infer_value_type
from cabkgc_hf.data.provenance import ROW_COLUMN, TableLocation
from cabkgc_hf.data.readers.layouts import split_words, strip_data_type
from cabkgc_hf.data.readers.table_schemas import SAMPLE_ROWS, SelectedColumns
from cabkgc_hf.data.readers.truth_values import are_truth_values

_SAMPLE_SIZE = 1000
_NULL_MARKERS = ("\\N", "NULL")  # as database dumps write a missing value
_NUMERIC_NULL_MARKERS = (*_NULL_MARKERS, "null", "None", "NA", "N/A", "NaN", "nan", "-")
_INTEGER = re.compile(r"-?[0-9]+(\.0)?")
_ID_WORDS = frozenset(("id", "ids", "uuid", "guid", "key", "pk", "fk", "uri", "iri"))
_CODE_WORDS = frozenset(("code", "number", "no", "num", "nr", "ref"))  # ids only beside a table
_ID_SUFFIX = re.compile(r"([\W_]+(?i:id|uuid|key|fk)s?|(?<=[a-z])(Id|ID|Key)s?)$")
_MAX_ID_MEAN_WORDS = 6
_IRREGULAR_PLURALS = {"people": "person", "children": "child", "men": "man", "women": "woman"}


@lru_cache(maxsize=4096)  # each column's words are compared with those of each table
def to_singular(word: str) -> str:
    """Reduce an English noun to a form that its singular and its plural share."""
    word = _IRREGULAR_PLURALS.get(word, word)
    return re.sub("(ie|y)$", "i", re.sub("(?<=[sxzh])e$", "", re.sub("(?<![su])s$", "", word)))


class Column:
    """One column of a `Table`. Statistics are computed on first use, most of them on a sample.

    Attributes:
        label: The column's key in a `TableMapping`.
        name: Its name in the header, which may be empty or repeated.
        cells: Its stripped strings, with "" for a missing value.
    """

    def __init__(self, label: str, name: str, cells: pa.ChunkedArray) -> None:
        self.label, self.name, self.cells = label, name, cells
        self.words = split_words(name)

    @cached_property
    def stem(self) -> str:
        """The name without an id suffix, in its own spelling: SupportRep for SupportRepId."""
        return _ID_SUFFIX.sub("", strip_data_type(self.label).lstrip("?")) or self.label

    @property
    def has_id_name(self) -> bool:
        """Whether the name ends in a word such as id."""
        return not _ID_WORDS.isdisjoint(self.words[-1:])

    @cached_property
    def subject_words(self) -> list[str]:
        """The words of the name, without a last one such as id, code or number."""
        is_suffixed = self.has_id_name or not _CODE_WORDS.isdisjoint(self.words[-1:])
        return self.words[:-1] if is_suffixed else self.words

    @cached_property
    def _sampled_cells(self) -> list[str]:
        cells = self.cells
        if len(cells) > _SAMPLE_SIZE:
            indices = np.flatnonzero(pc.not_equal(cells, "").to_numpy())
            size = min(_SAMPLE_SIZE, len(indices))
            cells = cells.take(np.sort(np.random.default_rng(0).choice(indices, size, False)))
        return [cell for cell in cells.to_pylist() if cell]

    @cached_property
    def is_integer(self) -> bool:
        """Whether the sampled values are digits."""
        cells = [cell for cell in self._sampled_cells if cell not in _NUMERIC_NULL_MARKERS]
        return bool(cells) and all(map(_INTEGER.fullmatch, cells))

    @cached_property
    def sample(self) -> list[str]:
        """Up to 1,000 random values in row order, spelled as in `ids`."""
        ids = self._to_ids(pa.array(self._sampled_cells, pa.string()))
        return [cell for cell in ids.to_pylist() if cell]

    @cached_property
    def ids(self) -> pa.ChunkedArray:
        """The cells as ids: a null marker is blank, and 7.0, as pandas writes a 7, is 7."""
        return self._to_ids(self.cells)

    def _to_ids(self, cells: pa.ChunkedArray) -> pa.ChunkedArray:
        if self.is_integer and pc.all(pc.ascii_is_decimal(cells)).as_py():
            return cells
        markers = _NUMERIC_NULL_MARKERS if self.is_integer else _NULL_MARKERS
        if pc.any(is_null := pc.is_in(cells, pa.array(markers))).as_py():
            cells = pc.if_else(is_null, "", cells)
        if self.is_integer and pc.any(has_fraction := pc.ends_with(cells, ".0")).as_py():
            cells = pc.if_else(has_fraction, pc.utf8_slice_codeunits(cells, 0, -2), cells)
        return cells

    @cached_property
    def numbers(self) -> np.ndarray:
        """The sorted distinct values of the sample, for a column of integers."""
        return np.unique([float(cell) for cell in self.sample])

    @cached_property
    def median_gap(self) -> float:
        """The usual difference between neighboring values, for a column of distinct integers."""
        gaps = np.diff(self.numbers)
        # The sample's gaps are wider than the column's by the sampling ratio.
        return float(np.median(gaps) * len(self.sample) / self.filled_count) if len(gaps) else 1.0

    @cached_property
    def is_measurement(self) -> bool:
        """Whether the values are dates, or numbers of which some are not integers."""
        sample = pa.array(self.sample, pa.string())
        return not self.is_integer and infer_value_type(sample) in (NUMBER, DATE)

    @cached_property
    def is_text(self) -> bool:
        """Whether the column has values, and they are no numbers, dates or truth values."""
        is_boolean = len(set(self.sample)) <= 2 and are_truth_values(self.sample)
        return bool(self.sample) and not (self.is_integer or self.is_measurement or is_boolean)

    @cached_property
    def is_short_text(self) -> bool:
        """Whether the values are texts that are short enough to be ids or names."""
        word_count = sum(len(cell.split()) for cell in self.sample)
        return self.is_text and word_count <= _MAX_ID_MEAN_WORDS * len(self.sample)

    @cached_property
    def filled_count(self) -> int:
        """The number of cells with a value."""
        return pc.sum(pc.not_equal(self.ids, "")).as_py() or 0

    @cached_property
    def distinct_ids(self) -> pa.Array:
        """The distinct values of the whole column."""
        distinct = self.ids.unique()
        return distinct.filter(pc.not_equal(distinct, ""))

    def is_distinct(self, min_fraction: float) -> bool:
        """Return whether the distinct values are at least `min_fraction` of all values."""
        # A sample has fewer repeats than its column, so it can rule a column out.
        if not self.sample or len(set(self.sample)) < min_fraction * len(self.sample):
            return False
        return len(self.distinct_ids) >= min_fraction * self.filled_count

    def match_fraction(self, pattern: str) -> float:
        """Return the fraction of the sample that contains the RE2 `pattern`."""
        matches = pc.match_substring_regex(pa.array(self.sample, pa.string()), pattern)
        return pc.mean(matches).as_py() or 0.0


class ForeignKey(NamedTuple):
    """Columns whose values identify entities.

    Attributes:
        labels: The referring columns. Several form a composite key.
        table: The name of the referenced table, or "" if the entities have no table.
        target_labels: The referenced columns, in the order of `labels`.
        separator: The text between several ids in one cell.
    """

    labels: tuple[str, ...]
    table: str = ""
    target_labels: tuple[str, ...] = ()
    separator: str = ""


@dataclass
class Table:
    """All columns of one table.

    Attributes:
        name: The table's key in a `SourceMapping`.
        source_name: How error messages refer to the table.
        columns: The columns by label, in the source's order.
        row_numbers: Of shape (rows,), as `TableLocation` defines them.
        location: Where the table is stored.
        cell_errors: By label, the error to raise if that column is used for ids.
        notes: Messages about how the table was read.
        primary_key: The labels of the key that a database declares.
        foreign_keys: The references that a database declares.
    """

    name: str
    source_name: str
    columns: dict[str, Column]
    row_numbers: np.ndarray
    location: TableLocation = field(default_factory=TableLocation)
    cell_errors: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    primary_key: tuple[str, ...] = ()
    foreign_keys: Sequence[ForeignKey] = ()

    @classmethod
    def from_selection(
        cls, selection: SelectedColumns, name: str, source_name: str, skipped: Iterable[str] = ()
    ) -> "Table":
        """Build a table from the columns of `selection`, except those of the roles `skipped`."""
        table, labels, skipped = selection.table, selection.list_labels(), set(skipped)
        columns = {
            labels[index]: Column(labels[index], selection.get_column_name(role), table[role])
            for role, index in sorted(selection.mapping.positions.items(), key=lambda item: item[1])
            if role not in skipped
        }
        is_tracked = ROW_COLUMN in table.column_names
        row_numbers = table[ROW_COLUMN].to_numpy() if is_tracked else np.arange(1, len(table) + 1)
        errors = {labels[index]: error for index, error in selection.cell_errors.items()}
        return cls(
            name, source_name, columns, row_numbers, selection.location, errors, selection.notes
        )

    def __len__(self) -> int:
        return len(self.row_numbers)

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The names in the header."""
        return tuple(column.name for column in self.columns.values())

    @cached_property
    def stem(self) -> str:
        """The name without a file's directory, suffix and export date: Album for Album.csv."""
        if self.location.part or self.location.path is None:
            return self.name
        return re.sub(r"^.*/|([-_]\d{6,})?(\.\w+)?(\.gz)?$", "", self.name) or self.name

    @cached_property
    def words(self) -> list[str]:
        """The singular words of `stem`."""
        return [to_singular(word) for word in split_words(self.stem)]

    def get_first_cells(self, index: int) -> list[str]:
        """Return the first cells of the column at `index`. This is the table's `ColumnSampler`."""
        return list(self.columns.values())[index].cells[:SAMPLE_ROWS].to_pylist()

    def is_named_by(self, column: Column) -> bool:
        """Return whether `column` is named for this table, as AlbumId is for albums."""
        subject = "".join(map(to_singular, column.subject_words))
        return "".join(self.words) in (subject, to_singular(subject.removesuffix("id")))
