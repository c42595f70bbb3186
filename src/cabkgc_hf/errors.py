"""Exceptions for errors that the user can correct, and helpers for formatting messages."""

from numbers import Integral


class CabKgcError(ValueError):
    """Invalid input. The message names the value and the fix; the CLI prints no traceback."""


class DivergedError(CabKgcError):
    """Weights or scores have become NaN or infinite."""


def check_counts(**options: object) -> None:
    """Raise a CabKgcError unless each value in `options` is a positive integer or None."""
    for name, value in options.items():
        if value is not None and not (isinstance(value, Integral) and int(value) >= 1):
            raise CabKgcError(f"{name} must be a whole number, at least 1, not {value!r}.")


def get_first_line(error: BaseException) -> str:
    """Return the first line of the message of `error`, for quoting in another message."""
    return str(error).strip().partition("\n")[0]


def format_count(count: int, singular: str, plural: str = "") -> str:
    """Format `count` with its noun, as in "1,200 rows". `plural` defaults to `singular` + "s"."""
    return f"{count:,} {singular if count == 1 else plural or f'{singular}s'}"
