"""Bar chart of an EDAS ranking."""

import os
from pathlib import Path
from typing import Any

from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.runtime.atomic_write import write_file_atomically

_IMAGE_FORMATS = ("png", "svg", "pdf")
_MAX_NAME_LENGTH = 60
_BAR_HEIGHT_INCHES = 0.27
_BLUE, _ORANGE, _GRAY = "#4c78a8", "#e8790c", "#555555"
# Method names are plain text, never mathtext or TeX, and stay selectable in an SVG file.
_RC_PARAMS: dict[Any, Any] = {
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
}


def save_ranking_plot(
    ranking: list[dict[str, Any]], path: str | os.PathLike[str], overwrite: bool = False
) -> None:
    """Save a chart with one bar per method, highlighting those from evaluation reports.

    Args:
        ranking: The result of `edas`.
        path: A .png, .svg or .pdf file.
        overwrite: Replace `path` if it exists.
    """
    image_format = Path(path).suffix.lower().removeprefix(".")
    if image_format not in _IMAGE_FORMATS:
        raise CabKgcError(f"Cannot draw into {path}. End the name in .png, .svg or .pdf.")
    try:
        from matplotlib import rc_context
        from matplotlib.figure import Figure
    except ImportError as error:
        raise CabKgcError(
            'Drawing needs matplotlib. Install it with: pip install "cabkgc-hf[plot]"'
        ) from error
    with write_file_atomically(path, overwrite) as image, rc_context(_RC_PARAMS):
        figure = Figure(figsize=(6, _BAR_HEIGHT_INCHES * (len(ranking) + 0.4)))
        _draw_ranking(figure.add_axes((0, 0, 1, 1)), ranking)
        figure.savefig(image, format=image_format, dpi=150, bbox_inches="tight", pad_inches=0.2)


def _draw_ranking(axes: Any, ranking: list[dict[str, Any]]) -> None:
    positions = range(len(ranking))
    scores = [row["score"] for row in ranking]
    colors = [_ORANGE if row["direction"] else _BLUE for row in ranking]
    bars = axes.barh(positions, scores, height=0.72, color=colors)
    axes.bar_label(bars, [f"{score:.3f}" for score in scores], padding=4, fontsize=9, color=_GRAY)
    axes.set_yticks(positions, [_format_label(row) for row in ranking])
    for label, row in zip(axes.get_yticklabels(), ranking, strict=True):
        label.set_fontweight("bold" if row["direction"] else "normal")
    axes.set(xlim=(0, 1), ylim=(len(ranking) - 0.3, -0.7))
    axes.set_xlabel("EDAS score (higher is better)", color=_GRAY)
    axes.set_title("Methods ranked by EDAS", loc="left", fontweight="bold")
    axes.tick_params(length=0, pad=6)
    axes.tick_params(axis="x", colors=_GRAY)
    axes.spines[["left", "top", "right"]].set_visible(False)
    axes.spines["bottom"].set_color("#cccccc")


def _format_label(row: dict[str, Any]) -> str:
    name = row["method"]
    # Truncate the middle, since the paths of runs differ at the end.
    if len(name) > _MAX_NAME_LENGTH:
        name = f"{name[: _MAX_NAME_LENGTH // 2]}…{name[-_MAX_NAME_LENGTH // 2 :]}"
    direction = f" ({row['direction']}; {row['protocol']})" if row["direction"] else ""
    return f"{name}{direction}  {row['rank']:\u2007>2}"
