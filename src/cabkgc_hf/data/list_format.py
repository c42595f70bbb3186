"""The columns of exported triple lists, and lossless escaping against formula injection."""

import re
from collections.abc import Iterable
from typing import NamedTuple

ID_AND_NAME_COLUMNS = ("head", "relation", "tail", "head_name", "relation_name", "tail_name")
GRAPH_TABLE_COLUMNS = (*ID_AND_NAME_COLUMNS, "head_type", "tail_type")  # of `export`
EXPLANATIONS_COLUMN = "reasons"
VERDICT_COLUMN = "verdict"  # written empty, for the reviewer to fill in
QUEUE_COLUMN = "queue"  # in the explorer's verdict file: the review queue of each verdict
# These replace `EXPLANATIONS_COLUMN` in a workbook.
WORKBOOK_EXPLANATION_COLUMNS = ("reason_1", "reason_2", "reason_3")
_FORMULA_START = "[-=+@]"
_UNSAFE_TEXT_PATTERN = re.compile(
    r"[\x00-\x1f\x7f-\x9f\ufffe\uffff]"  # breaks a line, or is not allowed in XML
    r"|\A\s|\s\Z"  # would be stripped
    rf"|;(?={_FORMULA_START})"  # starts a cell where spreadsheets split CSV at semicolons
    r"|_(?=x[0-9A-Fa-f]{4}_)"  # Excel's own escape
    rf"|\A'(?={_FORMULA_START})|\\(?=u[0-9a-f]{{4}})"  # would be read as an escape sequence
)
_FORMULA_START_PATTERN = re.compile(_FORMULA_START)
_ESCAPE_SEQUENCE_PATTERN = re.compile(rf"\A'(?={_FORMULA_START})|\\u(?!d[89a-f])([0-9a-f]{{4}})")


class ListFormat(NamedTuple):
    """The format of an exported triple list.

    Attributes:
        command: The `cabkgc` command that writes the list.
        title: The title of the worksheet.
        score_column: The name of the numeric column.
        extra_columns: The names of the text columns that follow `score_column`.
    """

    command: str
    title: str
    score_column: str
    extra_columns: tuple[str, ...] = ()

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the columns that precede the explanations and the verdict."""
        return *ID_AND_NAME_COLUMNS, self.score_column, *self.extra_columns


COMPLETION_FORMAT = ListFormat("complete", "Missing facts", "probability")
AUDIT_FORMAT = ListFormat(
    "audit", "Doubtful facts", "doubt", ("suggestion", "suggestion_name", "suggestion_for")
)


_COLUMN_GROUPS = (
    ID_AND_NAME_COLUMNS[3:],
    (COMPLETION_FORMAT.score_column, QUEUE_COLUMN),
    (EXPLANATIONS_COLUMN, *WORKBOOK_EXPLANATION_COLUMNS),
    AUDIT_FORMAT.extra_columns,
)
EXPORT_COLUMNS = (AUDIT_FORMAT.score_column, *(name for group in _COLUMN_GROUPS for name in group))


def is_export_header(header: Iterable[str]) -> bool:
    """Return whether this package wrote the table with this `header`, and so escaped its cells."""
    names = tuple(name.strip(' "') for name in header)
    return names[: len(GRAPH_TABLE_COLUMNS)] == GRAPH_TABLE_COLUMNS or is_review_list_header(names)


def is_review_list_header(header: Iterable[str]) -> bool:
    """Return whether `complete`, `audit` or the explorer wrote the table with this `header`.

    The table is recognized even if some columns were deleted. A single group of columns, such as
    `probability` or the names, also occurs in ordinary files. Those files are never unescaped, so
    that their ids are preserved exactly.
    """
    names = {name.strip(' "').lower().replace(" ", "_") for name in header}
    group_count = sum(not names.isdisjoint(group) for group in _COLUMN_GROUPS)
    return group_count >= 2 or AUDIT_FORMAT.score_column in names


def escape_cell(text: str) -> str:
    """Escape `text` for a spreadsheet cell that is typed as text."""
    return _UNSAFE_TEXT_PATTERN.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def escape_delimited_cell(text: str) -> str:
    """Escape `text` for CSV or TSV, where only a leading apostrophe prevents a formula."""
    return "'" + escape_cell(text) if _FORMULA_START_PATTERN.match(text) else escape_cell(text)


def unescape_cell(cell: str) -> str:
    """Reverse `escape_cell` or `escape_delimited_cell`."""
    return _ESCAPE_SEQUENCE_PATTERN.sub(
        lambda match: chr(int(match[1], 16)) if match[1] else "", cell
    )
