"""EDAS criteria. A criterion is a metric on a dataset, independent of spelling."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real

import numpy as np

from cabkgc_hf.data.readers.layouts import normalize_column_name
from cabkgc_hf.errors import CabKgcError

_STANDARD_METRIC_PATTERN = re.compile(
    r"\b(?:(?P<mrr>mrr|mean\W*reciprocal\W*rank)|(?P<mr>mr|mean\W*rank)"
    r"|h(?:its?)?\W*(?:at)?\W*(?P<hits>\d+))\b"
)


@dataclass(frozen=True)
class Criterion:
    """A metric on a dataset.

    Attributes:
        dataset: The dataset's name, without case or punctuation.
        metric: The metric's name, without case or punctuation.
        label: The original spelling, for messages.
        metric_type: "mrr", "mr", "hits", or None for any other metric.
    """

    dataset: str
    metric: str
    label: str = field(compare=False)
    metric_type: str | None = field(compare=False)

    @classmethod
    def parse(cls, column: str, dataset: str = "") -> "Criterion":
        """Parse a column name.

        Without `dataset`, the column may include it, as in "WN18RR H@10" or "MRR (FB15k-237)".
        """
        label = f"{dataset} {column}".strip()
        text = column.casefold().replace("_", " ")
        match = _STANDARD_METRIC_PATTERN.search(text)
        if match is None:
            return cls(
                normalize_column_name(dataset), normalize_column_name(column) or column, label, None
            )
        metric = f"{match.lastgroup}{match['hits'] or ''}"
        remainder = normalize_column_name(text[: match.start()] + text[match.end() :])
        if dataset:
            return cls(normalize_column_name(dataset), remainder + metric, label, match.lastgroup)
        return cls(remainder, metric, label, match.lastgroup)

    def matches_name(self, name: str) -> bool:
        """Return whether `name` denotes this criterion, its metric or its dataset."""
        other = Criterion.parse(name)
        key = other.dataset + other.metric
        return bool(key) and key in (self.dataset, self.metric, self.dataset + self.metric)


def select_criteria(criteria: Sequence[Criterion], names: Iterable[str] | str) -> np.ndarray:
    """Return a boolean mask of the `criteria` that match any of `names`.

    Raises:
        CabKgcError: If a name matches no criterion.
    """
    mask = np.zeros(len(criteria), dtype=bool)
    for name in names if isinstance(names, Iterable) and not isinstance(names, str) else [names]:
        matches = [criterion.matches_name(str(name)) for criterion in criteria]
        if not any(matches):
            raise CabKgcError(
                f"{name!r} is no metric or data set here. The criteria are: "
                f"{format_criteria(criteria)}."
            )
        mask |= matches
    return mask


def build_weight_vector(
    criteria: Sequence[Criterion], weights: Mapping[str, float] | Iterable[float] | None
) -> np.ndarray:
    """Return one weight for each criterion.

    Args:
        criteria: The criteria to weight.
        weights: A list in the order of `criteria`, or a mapping from names to weights, where the
            weights of all names that match a criterion are multiplied. The default weight is 1.
    """
    vector = np.ones(len(criteria))
    if isinstance(weights, Mapping):
        for name, weight in weights.items():
            vector[select_criteria(criteria, name)] *= _validate_weight(weight, name)
    elif weights is not None:
        weight_list = list(weights) if isinstance(weights, Iterable) else [weights]
        if len(weight_list) != len(criteria):
            raise CabKgcError(
                f"There are {len(weight_list)} weights for {len(criteria)} criteria "
                f'({format_criteria(criteria)}). Give one for each, or name them: {{"mrr": 2}}.'
            )
        vector *= [
            _validate_weight(weight, criterion.label)
            for weight, criterion in zip(weight_list, criteria, strict=True)
        ]
    if not vector.any():
        raise CabKgcError("Every weight is 0. Give at least one criterion a weight above 0.")
    return vector


def format_criteria(criteria: Iterable[Criterion]) -> str:
    """Join the labels of the distinct `criteria` with commas."""
    return ", ".join(criterion.label for criterion in dict.fromkeys(criteria))


def _validate_weight(weight: object, name: str) -> float:
    if not isinstance(weight, Real) or not 0 <= float(weight) < np.inf:
        raise CabKgcError(f"The weight of {name!r} is {weight!r}. Give a number from 0 up.")
    return float(weight)
