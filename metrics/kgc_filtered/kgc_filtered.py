"""Filtered or raw link prediction metrics, per triple and per query, from scores or rankings."""

from collections.abc import Iterable
from typing import Any

import datasets
import evaluate

from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.evaluation.filtering import RANK_TYPES, rank_queries, summarize_ranks
from cabkgc_hf.evaluation.metrics import validate_cutoffs

INPUTS_DESCRIPTION = """
Args:
    scores: (queries, entities), higher is better. An entity is a column number.
    rankings: in place of `scores`, each query's entities (ids or names), best first.
    answers: each query's right answer, or a list of them.
    known: each query's other true answers, which filtering removes.
    entity_count: the size of the graph, for rankings that leave out a right answer.
    filtered (compute only): False gives raw metrics.
    hits (compute only): the k of each `hits@k` and `precision@k`; (1, 3, 10) by default.
Returns:
    Per right answer: `mrr`, `mr`, `hits@k`, `count`.
    Per query: `reciprocal_rank`, `map`, `precision@k`, `query_count`.
"""
PER_QUERY_INPUTS = ("scores", "rankings", "answers", "known")


class KgcFiltered(evaluate.Metric):
    """Ranks each batch as it arrives and stores only the ranks.

    The base class would copy every score to disk and back into Python lists, at about 270 MB for
    128 queries on 40,000 entities.
    """

    def _info(self) -> evaluate.MetricInfo:
        ranks = datasets.List(datasets.Value("float64"))
        return evaluate.MetricInfo(
            description=__doc__,
            citation="",
            inputs_description=INPUTS_DESCRIPTION,
            features=datasets.Features(dict.fromkeys(RANK_TYPES, ranks)),
        )

    def add_batch(self, **inputs: Any) -> None:
        """Add several queries."""
        provided_inputs = {name: value for name, value in inputs.items() if value is not None}
        if "answers" not in provided_inputs or provided_inputs.keys() - {
            *PER_QUERY_INPUTS,
            "entity_count",
        }:
            raise CabKgcError(
                f"The inputs are {sorted(provided_inputs)}. Give scores or rankings, and answers; "
                "known and entity_count are optional."
            )
        super().add_batch(**rank_queries(**provided_inputs))

    def add(self, **inputs: Any) -> None:
        """Add one query."""
        batch = {name: [inputs[name]] for name in PER_QUERY_INPUTS if inputs.get(name) is not None}
        self.add_batch(**inputs | batch)

    def compute(
        self, *, filtered: bool = True, hits: Iterable[int] = (1, 3, 10), **inputs: Any
    ) -> dict[str, float] | None:
        """Compute the metrics of the queries in `inputs` and of those added since the last call."""
        # Checked first, since the base class drops what was added even when it fails.
        cutoffs = validate_cutoffs(hits)
        if self.writer is None or any(value is not None for value in inputs.values()):
            self.add_batch(**inputs)
        return super().compute(options={"filtered": filtered, "hits": cutoffs})

    def _compute(self, options: dict[str, Any], **ranks: list[list[float]]) -> dict[str, float]:
        return summarize_ranks(ranks, **options)
