from statistics import mean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.evaluation.filtering import rank_queries, summarize_ranks


def compute_without_module(filtered=True, hits=(1, 3, 10), **inputs):
    return summarize_ranks(rank_queries(**inputs), filtered, hits)


@pytest.fixture(params=["function", "module"])
def compute(request, load_module):
    return (
        compute_without_module
        if request.param == "function"
        else load_module("kgc_filtered").compute
    )


@pytest.mark.parametrize(
    "inputs",
    [
        {"scores": [list(range(10, 0, -1))], "answers": [[5, 7]], "known": [[1]]},
        {"rankings": [list("abcdefghij")], "answers": [["f", "h"]], "known": [["b"]]},
    ],
)
def test_raw_and_filtered_metrics_match_worked_example(compute, inputs):
    """The correct answers are at positions 6 and 8, and a training answer is at position 2."""
    raw, filtered = compute(**inputs, filtered=False), compute(**inputs)
    assert raw["reciprocal_rank"] == pytest.approx(1 / 6)
    assert raw["map"] == pytest.approx((1 / 6 + 2 / 8) / 2)
    assert raw["mr"] == (6 + 8) / 2
    assert filtered["reciprocal_rank"] == pytest.approx(1 / 5)
    assert filtered["map"] == pytest.approx((1 / 5 + 2 / 7) / 2)
    assert filtered["mrr"] == pytest.approx((1 / 5 + 1 / 6) / 2)
    assert (filtered["precision@10"], filtered["count"], filtered["query_count"]) == (0.2, 2, 1)


def test_training_and_validation_answers_are_filtered(compute):
    inputs = {"scores": [[0, 9, 8, 7, 1]], "answers": [3], "known": [[1, 2, 3, 2]]}
    assert compute(**inputs)["mr"] == 1
    assert compute(**inputs, filtered=False)["mr"] == 3


def test_five_equal_scores_give_rank_three(compute):
    assert compute(scores=np.ones((1, 5)), answers=[0])["mr"] == 3


def test_entities_omitted_from_ranking_tie_for_last_rank(compute):
    inputs = {"rankings": [["a", "b"]], "answers": ["z"], "known": [["a", "y"]], "entity_count": 10}
    assert compute(**inputs, filtered=False)["mr"] == mean(range(3, 11))
    assert compute(**inputs)["mr"] == mean(range(2, 9))


ENTITY = st.integers(0, 7)
QUERY = st.tuples(st.permutations(range(8)), st.sets(ENTITY, min_size=1), st.sets(ENTITY))


@given(st.lists(QUERY, min_size=1, max_size=4), st.booleans())
def test_metrics_match_reference_implementation(queries, filtered):
    ranks, reciprocal_ranks, average_precisions, precisions_at_3 = [], [], [], []
    for ranking, targets, known in queries:
        filtered_ranking = [e for e in ranking if e in targets or not (filtered and e in known)]
        positions = [
            position for position, entity in enumerate(filtered_ranking, 1) if entity in targets
        ]
        reciprocal_ranks.append(1 / positions[0])
        average_precisions.append(
            mean(hit_count / position for hit_count, position in enumerate(positions, 1))
        )
        precisions_at_3.append(len(targets & set(filtered_ranking[:3])) / 3)
        for answer in targets:
            single_target_ranking = [
                e for e in filtered_ranking if e == answer or not (filtered and e in targets)
            ]
            ranks.append(single_target_ranking.index(answer) + 1)
    rankings, answers, known = zip(*queries, strict=True)
    for inputs in ({"rankings": rankings}, {"scores": -np.argsort(rankings, axis=1)}):
        metrics = compute_without_module(**inputs, answers=answers, known=known, filtered=filtered)
        assert [metrics[name] for name in ("mr", "reciprocal_rank", "map", "precision@3")] == (
            pytest.approx(
                [
                    mean(ranks),
                    mean(reciprocal_ranks),
                    mean(average_precisions),
                    mean(precisions_at_3),
                ]
            )
        )


def test_metrics_are_invariant_to_batching_and_tensor_input(load_module):
    import torch

    torch.manual_seed(0)
    scores = torch.randint(4, (7, 9)).float()
    answers, known = torch.randint(9, (7,)), torch.randint(9, (7, 3))
    module = load_module("kgc_filtered")
    module.add(scores=scores[0], answers=answers[0], known=known[0])
    module.add_batch(scores=scores[1:4], answers=answers[1:4], known=known[1:4])
    with pytest.raises(CabKgcError, match="cutoff 0"):
        module.compute(hits=[0])
    module.add_batch(scores=scores[4:], answers=answers[4:], known=known[4:])
    assert module.compute() == compute_without_module(
        scores=scores.tolist(), answers=answers.tolist(), known=known.tolist()
    )


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"scores": [[1, 2], [np.nan, 1]], "answers": [0, 0]}, "Query 1: A score is NaN"),
        ({"scores": [[np.nan, np.nan]], "answers": [0]}, "NaN"),
        ({"scores": [[1, 2]], "answers": [-1]}, "-1 is not a column"),
        ({"scores": [[1, 2]], "answers": [0], "known": [[2]]}, "2 is not a column"),
        ({"scores": [[1, 2]], "answers": ["a"]}, "'a' is not a column"),
        ({"scores": [[1, 2]], "answers": [[]]}, "no right answer"),
        ({"scores": [[1, 2]], "answers": [0, 1]}, "2 items for 1 queries"),
        ({"scores": [1, 2], "answers": [0, 1]}, "one row of scores"),
        ({"scores": [], "answers": []}, "no ranks"),
        ({"rankings": [[0.9, 0.1]], "answers": [0]}, "0.9 is not an entity"),
        ({"rankings": [["a", "a"]], "answers": ["a"]}, "'a' twice"),
        ({"rankings": [["a"]], "answers": ["b"]}, "give entity_count"),
        ({"rankings": [["a"]], "answers": ["b"], "entity_count": 1}, "names 2 entities"),
        ({"scores": [[1, 2]], "answers": [[0, 1]]}, "all 0 or 1"),
        ({"rankings": [[0, 1]], "answers": [True]}, "True is not an entity"),
        ({"answers": [0]}, "either scores"),
    ],
)
def test_invalid_input_raises_error(compute, inputs, message):
    with pytest.raises(CabKgcError, match=message):
        compute(**inputs)


@pytest.mark.parametrize("inputs", [{}, {"predictions": [[1, 2]], "references": [0]}])
def test_module_error_names_required_inputs(load_module, inputs):
    with pytest.raises(CabKgcError, match="Give scores or rankings, and answers"):
        load_module("kgc_filtered").compute(**inputs)


@pytest.mark.parametrize("name", ["answers", "known"])
@pytest.mark.parametrize(
    "labels",
    [
        np.array([[0, 0, 1, 0], [0, 0, 0, 1]]),
        np.array([[0, 0, 1, 0], [0, 0, 0, 1]], dtype=bool),
        np.array([[0, 0, 1, 0], [0, 0, 0, 1]], dtype=float),
        np.array([[0, 0, 1], [0, 1, 0]]),
        [[2], [0, 0, 0, 1]],
    ],
)
@pytest.mark.parametrize(
    "ranked", [{"scores": [[4, 3, 2, 1]] * 2}, {"rankings": [[0, 1]] * 2, "entity_count": 4}]
)
def test_multi_hot_labels_are_not_read_as_entities(name, labels, ranked):
    with pytest.raises(CabKgcError, match=f"{name} holds . values that are all 0 or 1"):
        compute_without_module(**ranked, **{"answers": [2, 3], name: labels})


def test_entity_ids_0_and_1_are_not_read_as_labels(compute):
    scores = [[1, 2, 3, 4]] * 2
    assert compute(scores=scores, answers=np.array([[0, 1], [1, 0]]))["mr"] == 3
    assert compute(scores=scores, answers=[0, 1], known=[[1, 1, 1], [2, 3, 3]])["mr"] == 2


def test_unsupported_tensors_are_rejected(compute):
    import torch

    scores = torch.tensor([[3.0, 2.0, 1.0]], requires_grad=True)
    for unsupported in (scores, scores.detach().bfloat16()):
        with pytest.raises(CabKgcError, match="detached, on the CPU and not bfloat16"):
            compute(scores=unsupported, answers=[2])
    with pytest.raises(CabKgcError, match="all 0 or 1"):
        compute(scores=scores.detach(), answers=torch.tensor([[0, 0, 1]]))
    assert compute(scores=scores.detach(), answers=[2])["mr"] == 3
