"""Validation MRR against training time, for cabkgc and PyKEEN."""

import argparse
import json
from pathlib import Path
from typing import Any

from accuracy import ABLATION_EFFORT, measure_time_and_mrr
from harness import format_markdown_table, load_or_compute, resolve_data_source, run_timed

DATASETS = {"CoDEx-S": "codex-s", "FB15k-237": "fb15k-237"}
_LOW_EFFORT_OPTION = f"--effort {ABLATION_EFFORT}"
CABKGC_OPTIONS = {
    "codex-s": ("--effort 0.1 --no-names", _LOW_EFFORT_OPTION, ""),
    "fb15k-237": ("--effort 0.5 --no-names --no-evidence", _LOW_EFFORT_OPTION, ""),
}
SEARCH_SECONDS = 20
_COMMON_SETTINGS = (
    {"width": 256, "n3": 0.02, "rate": 0.1, "batch": 512},
    {"width": 256, "n3": 0.05, "rate": 0.3, "batch": 512},
    {"width": 128, "n3": 0.02, "rate": 0.3, "batch": 512},
)
# An epoch of FB15k-237 takes minutes, so its search space is smaller.
SEARCH_SPACES = {
    "fb15k-237": _COMMON_SETTINGS,
    "codex-s": (
        *_COMMON_SETTINGS,
        {"width": 256, "n3": 0.005, "rate": 0.1, "batch": 256},
        {"width": 256, "n3": 0.02, "rate": 0.05, "batch": 256},
    ),
}


def _run_pykeen(arguments: argparse.Namespace, dataset: str, settings: dict, *options: str) -> Any:
    script = Path(__file__).with_name("pykeen_run.py")
    source = resolve_data_source(arguments, dataset)
    return json.loads(run_timed(script, source, json.dumps(settings), *options).output)


def _run_pykeen_cached(
    arguments: argparse.Namespace, dataset: str, settings: dict, seconds: str
) -> Any:
    key = " ".join(map(str, ["pykeen", dataset, *settings.values(), seconds]))
    return load_or_compute(
        arguments.results, key, lambda: _run_pykeen(arguments, dataset, settings, seconds)
    )


def search_hyperparameters(arguments: argparse.Namespace, dataset: str) -> dict:
    """Return the settings with the best validation MRR after a short run, which is not timed."""

    def measure_best_mrr(settings: dict) -> float:
        curve = _run_pykeen_cached(arguments, dataset, settings, str(SEARCH_SECONDS))["curve"]
        return max(mrr for _, mrr in curve)

    return max(SEARCH_SPACES[dataset], key=measure_best_mrr)


def measure_pykeen_curve(arguments: argparse.Namespace, dataset: str) -> dict[str, Any]:
    """Train PyKEEN with its best settings for `--pykeen-minutes`, and return its result."""
    return _run_pykeen_cached(
        arguments,
        dataset,
        search_hyperparameters(arguments, dataset),
        str(60 * arguments.pykeen_minutes),
    )


def time_pykeen_ranking(arguments: argparse.Namespace, dataset: str) -> float:
    """Return PyKEEN's seconds to rank the test split, at the smallest (fastest) searched width."""
    settings = min(SEARCH_SPACES[dataset], key=lambda candidate: candidate["width"])
    return _run_pykeen(arguments, dataset, settings, "0", "--test")["seconds"]


def build_race_table(arguments: argparse.Namespace) -> str:
    """Tabulate the time that cabkgc needs to reach PyKEEN's best validation MRR."""
    rows = []
    for label, dataset in DATASETS.items():
        curve = measure_pykeen_curve(arguments, dataset)["curve"]
        seconds, target_mrr = max(curve, key=lambda point: point[1])
        # The curve's plateau is noisy, so also report when it first comes near its maximum.
        near_best_seconds = next(
            elapsed_seconds for elapsed_seconds, mrr in curve if mrr >= target_mrr - 0.005
        )
        row = [label, target_mrr, f"{seconds:.0f} ({near_best_seconds:.0f})"]
        for options in CABKGC_OPTIONS[dataset]:
            cabkgc_seconds, mrr = measure_time_and_mrr(arguments, dataset, options)
            if mrr >= target_mrr:
                row += [f"`{options or 'defaults'}`", mrr, round(cabkgc_seconds)]
                row.append(
                    f"{seconds / cabkgc_seconds:.1f} ({near_best_seconds / cabkgc_seconds:.1f})"
                )
                break
        else:
            row += ["none", None, None, None]
        rows.append(row)
    columns = ["Graph", "PyKEEN's best MRR", "Reached after, s", "Our first run to pass it"]
    return format_markdown_table([*columns, "MRR", "Time, s", "Times sooner"], rows)


def plot_race(arguments: argparse.Namespace, path: Path) -> None:
    """Save a plot of validation MRR against training time to `path`."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, (label, dataset) in zip(figure.subplots(1, 2), DATASETS.items(), strict=True):
        cabkgc_curve = [
            measure_time_and_mrr(arguments, dataset, options) for options in CABKGC_OPTIONS[dataset]
        ]
        pykeen_curve = measure_pykeen_curve(arguments, dataset)["curve"]
        axes.plot(*zip(*cabkgc_curve, strict=True), "o-", label="cabkgc, a whole command each")
        axes.plot(*zip(*pykeen_curve, strict=True), ".-", label="PyKEEN ComplEx, training alone")
        axes.set(title=label, xscale="log", xlabel="Seconds on two cores", ylabel="Validation MRR")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False
    )
    figure.savefig(path, dpi=110)
