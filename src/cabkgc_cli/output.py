"""Print results to standard output, and their errors to standard error."""

import io
import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any

Cell = str | int | float | None
UNLIMITED_WIDTH = 10_000


def configure_streams() -> None:
    """Use UTF-8 for redirected output, where Windows would choose a legacy code page.

    A terminal keeps its encoding, and shows a character outside it as a backslash escape.
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            encoding = stream.encoding if stream.isatty() else "utf-8"
            stream.reconfigure(encoding=encoding, errors="backslashreplace")


def print_json(value: Any) -> None:
    """Print `value` as one line of strict JSON. NaN and infinity raise `ValueError`."""
    print(json.dumps(value, allow_nan=False))


def escape_unprintable(text: str) -> str:
    """Escape the control characters in `text`, so that the terminal does not interpret them."""
    return "".join(
        character if character.isprintable() else repr(character)[1:-1] for character in text
    )


def print_table(title: str, columns: list[str], rows: Sequence[Sequence[Cell]]) -> None:
    """Print `rows` under `title` and the headers `columns`. Text is never parsed as markup."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, column in enumerate(columns):
        is_numeric = any(isinstance(row[index], int | float) for row in rows)
        justify: Any = "right" if is_numeric else "left"
        table.add_column(
            Text(escape_unprintable(column)), justify=justify, overflow="fold", no_wrap=is_numeric
        )
    for row in rows:
        table.add_row(*(Text(_format_cell(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else UNLIMITED_WIDTH)
    console.print(Text(escape_unprintable(title), style="bold"), table, "", sep="\n")


def print_explanations(title: str, result: Mapping[str, Any]) -> None:
    """Print the `reasons` of `result` under `title`, if it has that key."""
    if "reasons" in result:
        lines = [title, *(f"   {reason['text']}" for reason in result["reasons"])]
        print(*map(escape_unprintable, lines), "", sep="\n")


def report_errors(results: Sequence[Mapping[str, Any]], row_label: str | None) -> int:
    """Print the error of each failed result to standard error.

    Args:
        results: One result per input row.
        row_label: The word that precedes the row number, such as "query". None omits both.

    Returns:
        The exit status: 1 if any result has an error, otherwise 0.
    """
    for row_number, result in enumerate(results, 1):
        if "error" in result:
            prefix = f"{row_label} {row_number}: " if row_label else ""
            print(f"error: {prefix}{escape_unprintable(result['error'])}", file=sys.stderr)
    return int(any("error" in result for result in results))


def _format_cell(cell: Cell) -> str:
    if isinstance(cell, float):
        return f"{cell:.4f}"
    if isinstance(cell, int):
        return f"{cell:,}"
    return "" if cell is None else escape_unprintable(cell)
