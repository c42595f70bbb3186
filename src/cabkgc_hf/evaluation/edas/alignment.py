"""Alignment of result tables and evaluation reports into a matrix of methods by criteria.

A report of `cabkgc evaluate --json` is parsed as an `EvaluationRun`, which becomes one row.
"""

import math
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import PureWindowsPath
from typing import Any

import numpy as np

from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.evaluation.edas.criteria import Criterion, format_criteria, select_criteria
from cabkgc_hf.evaluation.edas.tables import ResultEntry, read_entries
from cabkgc_hf.evaluation.metrics import DIRECTIONS

EntriesByCriterion = dict[Criterion, list[ResultEntry]]


@dataclass(frozen=True)
class EvaluationRun:
    """The results of one evaluation report.

    Attributes:
        method: The name of the run's row.
        direction: The query direction of the metrics: "both", "tail" or "head".
        protocol: A description such as "test, filtered" or "test, filtered, 5 of 65 facts".
        entries: One entry for each metric.
        label: The report's path or argument position, for messages.
    """

    method: str
    direction: str
    protocol: str
    entries: list[ResultEntry]
    label: str


def is_report(source: Any) -> bool:
    """Return whether `source` has the structure of an evaluation report."""
    return isinstance(source, Mapping) and "tail" in source and "protocol" in source


def find_common_direction(reports: Sequence[Mapping[str, Any]]) -> str:
    """Return a direction that all `reports` have.

    "both" is preferred, since tail queries alone are easier.
    """
    common_directions = [
        direction for direction in DIRECTIONS if all(report.get(direction) for report in reports)
    ]
    # Without a common direction, `parse_report` raises an error for a report that lacks "tail".
    return "both" if "both" in common_directions else next(iter(common_directions), "tail")


def parse_report(
    report: Mapping[str, Any], label: str, direction: str, name: str | None
) -> EvaluationRun:
    """Parse the metrics of `report` for `direction`.

    The run is called `name`, or by default after its model. `label` identifies it in messages.
    """
    metrics, protocol = report.get(direction), report["protocol"]
    if not isinstance(metrics, Mapping) or not metrics:
        raise CabKgcError(
            f"{label} has no metrics for the direction {direction!r}. Choose one that it has "
            f"({', '.join(key for key in DIRECTIONS if report.get(key)) or 'none'}), "
            "or evaluate the model again."
        )
    if not isinstance(protocol, Mapping) or not protocol.get("data"):
        raise CabKgcError(f"{label} does not name its data set. Set protocol.data in it.")
    # The data may be a directory or a Hub repository. PureWindowsPath splits at both slash types.
    dataset = PureWindowsPath(str(protocol["data"])).name or protocol["data"]
    scalar_metrics = {
        metric: value for metric, value in metrics.items() if not isinstance(value, Mapping | list)
    }
    entries = read_entries(
        {name or protocol.get("model") or label: {dataset: scalar_metrics}}, label
    )
    return EvaluationRun(entries[0].method, direction, _format_protocol(protocol), entries, label)


def _format_protocol(protocol: Mapping[str, Any]) -> str:
    rank_type = "filtered" if protocol.get("filtered", True) else "raw"
    text = f"{protocol.get('split', 'test')}, {rank_type}"
    scored_count, total_count = protocol.get("facts"), protocol.get("facts_in_split")
    if (
        isinstance(scored_count, int)
        and isinstance(total_count, int)
        and scored_count < total_count
    ):
        text += f", {scored_count:,} of {total_count:,} facts"
    if protocol.get("restriction"):
        text += ", restricted answers"
    if relations := protocol.get("relations"):
        text += f", only {', '.join(map(str, relations))}"
    return text


@dataclass(frozen=True)
class ResultMatrix:
    """The results of all methods on all criteria.

    Attributes:
        methods: The row names.
        criteria: The columns.
        values: (methods, criteria), NaN where missing. No row or column is entirely NaN.
        is_shared: (criteria,), True for the criteria that the methods can be compared on.
    """

    methods: list[str]
    criteria: list[Criterion]
    values: np.ndarray
    is_shared: np.ndarray


def normalize_method_name(name: str) -> str:
    """Return a key that ignores case but not punctuation: "BERT+" differs from "BERT"."""
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".")


def align_results(
    tables: Sequence[list[ResultEntry]],
    runs: Sequence[EvaluationRun],
    filters: Iterable[Iterable[str] | str] = (),
) -> ResultMatrix:
    """Merge `tables` and `runs` into one matrix.

    Args:
        tables: The entries of each table.
        runs: The parsed evaluation reports.
        filters: Groups of names. A criterion is kept if it matches a name in every group.
    """
    published = [entry for table in tables for entry in table]
    _validate_methods_have_results(published)
    _validate_run_names(runs, published)
    sources = [_group_by_criterion(table) for table in tables]
    sources += _select_run_columns(runs, sources)
    criteria = list(dict.fromkeys(criterion for columns in sources for criterion in columns))
    for names in filters:
        criteria = list(compress(criteria, select_criteria(criteria, names)))
    rows: dict[str, dict[Criterion, ResultEntry]] = defaultdict(dict)
    for columns in sources:
        for criterion in filter(columns.__contains__, criteria):
            for entry in _normalize_column(columns[criterion], criterion):
                first = rows[normalize_method_name(entry.method)].setdefault(criterion, entry)
                _validate_equal_results(first, entry, criterion)
    for run in runs:
        if normalize_method_name(run.method) not in rows:
            raise CabKgcError(
                f"{run.label} has none of the chosen criteria ({format_criteria(criteria)}). "
                "Choose more, or leave it out."
            )
    if not rows:
        raise CabKgcError("There is no result to compare. Give a column of numbers besides count.")
    values = np.array(
        [
            [row[criterion].value if criterion in row else math.nan for criterion in criteria]
            for row in rows.values()
        ]
    )
    methods = [next(iter(row.values())).method for row in rows.values()]
    is_shared = np.array(_find_reported_criteria(sources, criteria))
    # With two methods, a missing value leaves the other value with no comparison.
    if len(methods) == 2:
        is_shared &= ~np.isnan(values).any(0)
    for method, row in zip(methods, ~np.isnan(values), strict=True):
        if not row[is_shared].any():
            raise CabKgcError(
                f"{method!r} shares no criterion with all other results on its data set. It has: "
                f"{format_criteria(compress(criteria, row))}. They have: "
                f"{format_criteria(compress(criteria, ~row)) or 'some of these'}. Make the names "
                "agree, or "
                "leave it out."
            )
    return ResultMatrix(methods, criteria, values, is_shared)


def _find_reported_criteria(
    sources: list[EntriesByCriterion], criteria: list[Criterion]
) -> list[bool]:
    """Return, per criterion, whether every method on its dataset has an input that reports it.

    An empty table cell is a missing value and does not exclude its column.
    """
    reported: dict[str, dict[str, set[Criterion]]] = defaultdict(lambda: defaultdict(set))
    for columns in sources:
        for criterion in filter(columns.__contains__, criteria):
            for entry in columns[criterion]:
                reported[criterion.dataset][normalize_method_name(entry.method)].update(columns)
    return [
        all(criterion in available for available in reported[criterion.dataset].values())
        for criterion in criteria
    ]


def _group_by_criterion(entries: list[ResultEntry]) -> EntriesByCriterion:
    """Group the nonempty cells by criterion, omitting counts of test triples and remarks."""
    columns: EntriesByCriterion = defaultdict(list)
    for entry in filter(_is_nonempty, entries):
        criterion = Criterion.parse(entry.column, entry.dataset)
        if criterion.metric not in ("count", "querycount"):
            columns[criterion].append(entry)
    return {
        criterion: cells
        for criterion, cells in columns.items()
        if criterion.metric_type
        or any(character.isdigit() for cell in cells for character in cell.text)
    }


def _select_run_columns(
    runs: Sequence[EvaluationRun], tables: list[EntriesByCriterion]
) -> list[EntriesByCriterion]:
    """Return each run's results on the criteria that other methods also report.

    A run that is alone in a column would be exactly average there, diluting its other results.
    """
    published = [criterion for columns in tables for criterion in columns]
    sources = [_group_by_criterion(run.entries) for run in runs]
    datasets = {criterion.dataset for columns in sources for criterion in columns}
    if published and len(datasets) == 1 and not any(c.dataset for c in published):
        # A table without dataset names is assumed to refer to the dataset of the runs.
        sources = [
            {replace(c, dataset=""): run_columns[c] for c in run_columns} for run_columns in sources
        ]
    shared = []
    for run, columns in zip(runs, sources, strict=True):
        other_criteria = published or [
            criterion
            for other, other_columns in zip(runs, sources, strict=True)
            if normalize_method_name(other.method) != normalize_method_name(run.method)
            for criterion in other_columns
        ]
        shared.append(
            {c: columns[c] for c in columns if c in other_criteria} if other_criteria else columns
        )
        if not shared[-1]:
            raise CabKgcError(
                f"{run.label} shares no criterion with the other results. It has: "
                f"{format_criteria(columns)}. They have: {format_criteria(other_criteria)}. Add "
                "results on its "
                "data set, or make the names agree (protocol.data in the report)."
            )
    return shared


def _normalize_column(entries: list[ResultEntry], criterion: Criterion) -> list[ResultEntry]:
    """Validate one table's column and convert percentages to fractions, so tables can mix."""
    for entry in entries:
        if entry.error_message:
            raise CabKgcError(f"{entry.location}, {entry.column!r}: {entry.error_message}")
    if (
        criterion.metric_type in ("mrr", "hits")
        and np.median([entry.value for entry in entries]) > 1
    ):
        return [replace(entry, value=entry.value / 100) for entry in entries]
    return entries


def _validate_equal_results(first: ResultEntry, second: ResultEntry, criterion: Criterion) -> None:
    if not math.isclose(first.value, second.value):
        raise CabKgcError(
            f"{first.method!r} has two results for {criterion.label}: {first.value:g} "
            f"({first.location}) and {second.value:g} ({second.location}). Give each method and "
            "each "
            "column a name of its own; runs are named with --name, or names= in Python."
        )


def _validate_methods_have_results(entries: list[ResultEntry]) -> None:
    with_results = {normalize_method_name(entry.method) for entry in filter(_is_nonempty, entries)}
    for entry in entries:
        if normalize_method_name(entry.method) not in with_results:
            raise CabKgcError(
                f"{entry.location}: {entry.method!r} has no results. Add one, or remove the row."
            )


def _validate_run_names(runs: Sequence[EvaluationRun], published: list[ResultEntry]) -> None:
    """Reject a run named like a table's method, since it would fill that method's empty cells."""
    entries_by_method = {
        normalize_method_name(entry.method): entry for entry in reversed(published)
    }
    for run in runs:
        if entry := entries_by_method.get(normalize_method_name(run.method)):
            raise CabKgcError(
                f"The run in {run.label} is called {run.method!r}, like the method at "
                f"{entry.location}. Give it a name of its own with --name, or names= in Python."
            )


def _is_nonempty(entry: ResultEntry) -> bool:
    return bool(entry.error_message) or not math.isnan(entry.value)
