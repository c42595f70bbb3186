"""Ranking of methods over several metrics and datasets.

See Keshavarz Ghorabaee et al. (2015), "Multi-Criteria Inventory Classification Using a New Method
of Evaluation Based on Distance from Average Solution (EDAS)".
"""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np

from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.evaluation.edas.alignment import (
    EvaluationRun,
    ResultMatrix,
    align_results,
    find_common_direction,
    is_report,
    normalize_method_name,
    parse_report,
)
from cabkgc_hf.evaluation.edas.criteria import build_weight_vector, format_criteria, select_criteria
from cabkgc_hf.evaluation.edas.plot import save_ranking_plot
from cabkgc_hf.evaluation.edas.tables import ResultEntry, load_json, read_entries
from cabkgc_hf.evaluation.metrics import DIRECTIONS

logger = logging.getLogger(__name__)

# Means and sums of equal numbers differ by about 1e-16. That rounding error must neither break a
# tie nor be normalized to 1 when it is the largest distance.
ROUNDING_TOLERANCE = 1e-12


def edas(
    *tables: Any,
    weights: Mapping[str, float] | Iterable[float] | None = None,
    lower_is_better: Iterable[str] | str = (),
    datasets: Iterable[str] | str | None = None,
    metrics: Iterable[str] | str | None = None,
    direction: str | None = None,
    names: Sequence[str] | str | None = None,
    plot: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    encoding: str | None = None,
) -> list[dict[str, Any]]:
    """Rank the methods of `tables`, best first.

    Args:
        tables: paths, DataFrames, dicts or lists of rows, wide or long, and reports of `evaluate`.
        weights: by the name of a metric, a data set or both; or a list with one per criterion.
        lower_is_better: more criteria where lower is better. Mean rank (`mr`) always is.
        datasets, metrics: compare on these alone.
        direction: "both", "tail" or "head": which metrics of a report to use. By default "both"
            if every report has it, and otherwise "tail" for all of them.
        names: what to call the reports, one name for each or one for all; by default their models.
            Reports with the same name are one method. A name that a table uses is an error.
        plot: a PNG, SVG or PDF file to draw the ranking in.
        overwrite: replace `plot` if it exists.
        encoding: of tables in delimited text, unless it is UTF-8, UTF-16 or Windows-1252.

    Returns:
        For each method: `method`, `score`, `rank`, its mean distances on the good and on the bad
        side of the average (`wpav`, `wnav`), how many `criteria` it was scored on and their
        `metrics`, and the `direction` and `protocol` of its reports (None without any).
    """
    entries, runs = _read_inputs(tables, direction, names, encoding)
    results = align_results(
        entries, runs, [filter_names for filter_names in (datasets, metrics) if filter_names]
    )
    ranking = _rank_methods(results, weights, lower_is_better)
    if not results.is_shared.all():
        logger.warning(
            "Compared on the shared criteria: %s. Left out, since some results lack them: %s.",
            format_criteria(compress(results.criteria, results.is_shared)),
            format_criteria(compress(results.criteria, ~results.is_shared)),
        )
    for row in ranking:
        method_runs = [
            run
            for run in runs
            if normalize_method_name(run.method) == normalize_method_name(row["method"])
        ]
        row["direction"] = "; ".join(dict.fromkeys(run.direction for run in method_runs)) or None
        row["protocol"] = "; ".join(dict.fromkeys(run.protocol for run in method_runs)) or None
    if plot is not None:
        save_ranking_plot(ranking, plot, overwrite)
    return ranking


def _read_inputs(
    sources: Sequence[Any],
    direction: str | None,
    names: Sequence[str] | str | None,
    encoding: str | None,
) -> tuple[list[list[ResultEntry]], list[EvaluationRun]]:
    if not sources:
        raise CabKgcError("There is nothing to compare. Give a table of results or a report.")
    if direction is not None and direction not in DIRECTIONS:
        raise CabKgcError(f"The direction {direction!r} is not one of {', '.join(DIRECTIONS)}.")
    tables, reports = [], []
    for position, source in enumerate(sources, 1):
        label = str(source) if isinstance(source, str | os.PathLike) else f"Input {position}"
        content = load_json(source)
        if is_report(content):
            reports.append((content, label))
        else:
            tables.append(read_entries(content, label, encoding))
    run_names = [names] if isinstance(names, str) else list(names or ())
    if len(run_names) not in (0, min(1, len(reports)), len(reports)):
        raise CabKgcError(
            f"The names {run_names} do not fit the {len(reports)} reports. "
            "Give one name for each report, or one for all."
        )
    direction = direction or find_common_direction([report for report, _ in reports])
    return tables, [
        parse_report(
            report, label, direction, run_names[index % len(run_names)] if run_names else None
        )
        for index, (report, label) in enumerate(reports)
    ]


def _rank_methods(
    results: ResultMatrix,
    weights: Mapping[str, float] | Iterable[float] | None,
    lower_is_better: Iterable[str] | str,
) -> list[dict[str, Any]]:
    criterion_weights = build_weight_vector(results.criteria, weights) * results.is_shared
    is_lower_better = select_criteria(
        results.criteria, () if lower_is_better is None else lower_is_better
    )
    is_lower_better |= [criterion.metric_type == "mr" for criterion in results.criteria]
    is_scored = ~np.isnan(results.values) & (criterion_weights > 0)
    counts = np.count_nonzero(is_scored, axis=1)
    if not counts.all():
        raise CabKgcError(
            f"{results.methods[counts.argmin()]!r} has results only where the weight is 0. To "
            "leave it out, choose criteria with --dataset or --metric (datasets=, metrics=)."
        )
    positive, negative = _compute_mean_distances(results.values, criterion_weights, is_lower_better)
    scores = compute_appraisal_scores(positive, negative)
    ranks = _compute_ranks(scores)
    return [
        {
            "method": results.methods[index],
            "score": float(scores[index]),
            "rank": int(ranks[index]),
            "wpav": float(positive[index]),
            "wnav": float(negative[index]),
            "criteria": int(counts[index]),
            "metrics": sorted({c.metric for c in compress(results.criteria, is_scored[index])}),
        }
        for index in np.argsort(ranks, kind="stable")
    ]


def _compute_mean_distances(
    values: np.ndarray, weights: np.ndarray, lower_is_better: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Compute each method's weighted mean positive and negative distance from the average.

    Args:
        values: (methods, criteria). NaN marks a missing value, which is excluded from its column's
            average and its row's means. Each column needs a value, and each row a value with a
            positive weight.
        weights: (criteria,).
        lower_is_better: (criteria,), True where the sign of the distance is flipped.
    """
    # The mean absolute value equals the average unless a value is negative. In that case it keeps
    # the sign correct and the distance finite, even if the average is zero.
    scale = np.nanmean(np.abs(values), axis=0)
    distance = (values - np.nanmean(values, axis=0)) / np.where(scale > 0, scale, 1)
    distance = np.where(lower_is_better, -distance, distance)
    total_weight = ~np.isnan(values) @ weights
    positive = np.where(distance > ROUNDING_TOLERANCE, distance, 0) @ weights
    negative = np.where(distance < -ROUNDING_TOLERANCE, -distance, 0) @ weights
    return positive / total_weight, negative / total_weight


def compute_appraisal_scores(positive: np.ndarray, negative: np.ndarray) -> np.ndarray:
    """Compute EDAS scores in [0, 1] from the mean `positive` and `negative` distances.

    Higher is better. If all methods are equal, each scores 0.5.
    """
    return (positive / (positive.max() or 1) + 1 - negative / (negative.max() or 1)) / 2


def _compute_ranks(scores: np.ndarray) -> np.ndarray:
    """Return ranks from 1, where tied scores share the better rank: 1, 2, 2, 4."""
    return (
        len(scores)
        + 1
        - np.searchsorted(np.sort(scores), scores + ROUNDING_TOLERANCE, side="right")
    )
