import json

import numpy as np
import pytest

from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.evaluation.metrics import compute_query_metrics, compute_ranking_metrics


@pytest.fixture(params=["function", "module"])
def compute(request, load_module):
    return (
        compute_ranking_metrics
        if request.param == "function"
        else load_module("kgc_ranking").compute
    )


def test_metrics_with_tied_rank_match_expected_values(compute):
    metrics = compute(ranks=np.array([1, 1.5, 4, 20]))
    assert json.loads(json.dumps(metrics)) == pytest.approx(
        {
            "mrr": (1 + 2 / 3 + 1 / 4 + 1 / 20) / 4,
            "mr": 6.625,
            "hits@1": 0.25,
            "hits@3": 0.5,
            "hits@10": 0.75,
            "count": 4,
        }
    )


def test_custom_cutoffs_replace_defaults(compute):
    assert compute(ranks=[5, 6], hits=[5]) == pytest.approx(
        {"mrr": 11 / 60, "mr": 5.5, "hits@5": 0.5, "count": 2}
    )


@pytest.mark.parametrize(
    ("ranks", "message"),
    [([], "no ranks"), ([1, np.nan], "position 1 is nan"), ([0], "is 0"), ([np.inf], "is inf")],
)
def test_invalid_ranks_raise_error(compute, ranks, message):
    with pytest.raises(CabKgcError, match=message):
        compute(ranks=ranks)


@pytest.mark.parametrize("k", [0, 1.5, "3", True, np.nan])
def test_invalid_cutoffs_raise_error(k):
    with pytest.raises(CabKgcError, match="cutoff"):
        compute_ranking_metrics([1], hits=[k])


def test_query_metrics_reinsert_filtered_answers():
    # Query 7 has its answers at positions 5 and 7, and query 2 at positions 1 and 2.
    assert compute_query_metrics([7, 2, 7, 2], [6, 1, 5, 1], cutoffs=(1, 6)) == pytest.approx(
        {
            "reciprocal_rank": (1 / 5 + 1) / 2,
            "map": ((1 / 5 + 2 / 7) / 2 + 1) / 2,
            "precision@1": (0 + 1) / 2,
            "precision@6": (1 / 6 + 2 / 6) / 2,
            "count": 2,
        }
    )


def test_query_metrics_require_one_label_per_rank():
    with pytest.raises(CabKgcError, match="one query label for each rank"):
        compute_query_metrics([0], [1, 2])
