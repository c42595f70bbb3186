"""MRR, mean rank and Hits@k from the ranks of the right answers."""

from collections.abc import Iterable

import datasets
import evaluate

from cabkgc_hf.evaluation.metrics import compute_ranking_metrics

INPUTS_DESCRIPTION = """
Args:
    ranks: the rank of each right answer, from 1. Those of ties may be fractions.
    hits: the k of each `hits@k`; (1, 3, 10) by default.
Returns:
    `mrr`, `mr`, `hits@k` for each k, and `count`.
"""


class KgcRanking(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(
            description=__doc__,
            citation="",
            inputs_description=INPUTS_DESCRIPTION,
            # An integer feature would silently truncate a tied rank of 1.5 to 1.
            features=datasets.Features({"ranks": datasets.Value("float64")}),
        )

    def _compute(self, ranks: list[float], hits: Iterable[int] = (1, 3, 10)) -> dict[str, float]:
        return compute_ranking_metrics(ranks, hits)
