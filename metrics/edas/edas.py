"""One ranking of several methods over several criteria, by EDAS."""

from typing import Any

import datasets
import evaluate

from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.evaluation.edas.ranking import edas

INPUTS_DESCRIPTION = """
Args:
    methods: the name of each method.
    values: each method's results, one per criterion. None or NaN marks a missing one.
    criteria: the name of each criterion, such as "mrr" or "wn18rr hits@10".
    weights: weights by name; 1 for the criteria that it leaves out.
    lower_is_better: more criteria where lower is better. Mean rank (`mr`) always is.
Returns:
    `ranking`: a list of {"method", "score", "rank", ...}, best first.
"""
CITATION = """
@article{keshavarz2015edas,
  author = {Keshavarz Ghorabaee, M. and Zavadskas, E. K. and Olfat, L. and Turskis, Z.},
  title = {Multi-criteria inventory classification using a new method of evaluation based on
           distance from average solution ({EDAS})},
  journal = {Informatica},
  volume = {26},
  number = {3},
  pages = {435--451},
  year = {2015}
}
"""


class Edas(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(
            description=__doc__,
            citation=CITATION,
            inputs_description=INPUTS_DESCRIPTION,
            features=datasets.Features(
                {
                    "methods": datasets.Value("string"),
                    "values": datasets.List(datasets.Value("float64")),
                }
            ),
        )

    def _compute(
        self,
        methods: list[str],
        values: list[list[float | None]],
        criteria: list[str] | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        if criteria is None or any(len(row or ()) != len(criteria) for row in values):
            raise CabKgcError(
                f"criteria is {criteria!r}. Give one name for each of a method's values, "
                "and None for a value that is missing."
            )
        rows = [[method, *row] for method, row in zip(methods, values, strict=True)]
        return {"ranking": edas([["method", *criteria], *rows], **options)}
