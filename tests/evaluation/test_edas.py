import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pymcdm.methods import EDAS

from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.evaluation.edas.ranking import compute_appraisal_scores, edas


def get_column(ranking, name="score"):
    return {row["method"]: row[name] for row in ranking}


def rank_single_criterion(*values):
    return edas({f"m{index}": {"gain": value} for index, value in enumerate(values)})


@pytest.mark.filterwarnings("ignore:Alternatives with indices")
@given(st.integers(0, 10_000), st.integers(2, 8), st.integers(2, 5))
def test_agrees_with_pymcdm(seed, method_count, criterion_count):
    rng = np.random.default_rng(seed)
    values, weights = (
        rng.uniform(0.1, 50, (method_count, criterion_count)),
        rng.uniform(1, 5, criterion_count),
    )
    is_cost = rng.random(criterion_count) < 0.5
    table = pd.DataFrame(values).add_prefix("c").add_prefix("m", axis=0)
    ranking = edas(table, weights=weights, lower_is_better=table.columns[is_cost])
    expected = EDAS()(values, weights / weights.sum(), np.where(is_cost, -1, 1), validation=False)
    assert get_column(ranking) == pytest.approx(dict(zip(table.index, expected, strict=True)))
    assert list(get_column(ranking)) == list(table.index[np.argsort(-expected)])


@pytest.mark.parametrize("name", ["mr", "MR", "Mean Rank", "WN18RR_MR"])
def test_mean_rank_remains_cost_criterion_with_lower_is_better(name):
    table = {"a": {name: 90, "time": 1}, "b": {name: 10, "time": 1}}
    assert (
        get_column(edas(table))
        == get_column(edas(table, lower_is_better="time"))
        == {"a": 0, "b": 1}
    )


def test_missing_value_is_excluded_from_both_means():
    ranking = edas({"a": {"x": 3, "y": 1}, "b": {"x": 1, "y": 3}, "c": {"x": 8, "y": None}})
    # The averages are 4 and 2.
    assert get_column(ranking, "wpav") == {"a": 0, "b": 0.25, "c": 1}
    assert get_column(ranking, "wnav") == {"a": 0.375, "b": 0.375, "c": 0}
    assert get_column(ranking, "criteria") == {"a": 2, "b": 2, "c": 1}


def test_ties_have_equal_rank_despite_rounding():
    rows = [["method", "x", "y", "z"], ["a", 0.1, 0.2, 0.7], ["b", 0.7, 0.1, 0.2]]
    rows += [["c", 0.2, 0.7, 0.1], ["last", 0.1, 0.1, 0.1], ["first", 0.9, 0.9, 0.9]]
    assert get_column(edas(rows), "rank") == {"first": 1, "a": 2, "b": 2, "c": 2, "last": 5}


@pytest.mark.parametrize("values", [(0.3,), (0.1, 0.1, 0.1), (0, 0)])
def test_single_or_equal_methods_score_one_half(values):
    assert {(row["score"], row["rank"]) for row in rank_single_criterion(*values)} == {(0.5, 1)}


@pytest.mark.parametrize("values", [(-1, 0, 1), (-3, -2, -1)])
def test_nonpositive_mean_preserves_order(values):
    assert get_column(rank_single_criterion(*values)) == {"m0": 0, "m1": 0.5, "m2": 1}


TWO_DATASET_RESULTS = {
    "a": {"one": {"mrr": 0.3, "hits@1": 0.2}, "two": {"mrr": 0.6, "hits@1": 0.1}},
    "b": {"one": {"mrr": 0.5, "hits@1": 0.1}, "two": {"mrr": 0.2, "hits@1": 0.2}},
    "c": {"one": {"mrr": 0.4, "hits@1": 0.4}},
}


def test_named_weights_are_multiplied():
    ranking = edas(TWO_DATASET_RESULTS, weights={"MRR": 2, "Two": 3, "one H@1": 5})
    assert ranking == edas(TWO_DATASET_RESULTS, weights=[2, 5, 6, 3]) != edas(TWO_DATASET_RESULTS)


def test_criteria_filter_excludes_methods_without_values():
    assert get_column(edas(TWO_DATASET_RESULTS, datasets="two", metrics=["mrr"]), "rank") == {
        "a": 1,
        "b": 2,
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": {"mmr": 2}}, "'mmr' is no metric.*one mrr"),
        ({"weights": {"mrr": -1}}, "weight of 'mrr' is -1"),
        ({"weights": {"mrr": "2"}}, "weight of 'mrr' is '2'"),
        ({"weights": [1, 2]}, "2 weights for 4 criteria"),
        ({"weights": [0, 0, 0, 0]}, "Every weight is 0"),
        ({"weights": {"one": 0}}, "'c' has results only where the weight is 0"),
        ({"lower_is_better": ["time"]}, "'time' is no metric"),
        ({"datasets": "three"}, "'three' is no metric or data set"),
        ({"direction": "up"}, "'up' is not one of"),
        ({"names": "mine"}, "0 reports"),
    ],
)
def test_invalid_options_raise_error(options, message):
    with pytest.raises(CabKgcError, match=message):
        edas(TWO_DATASET_RESULTS, **options)


def test_evaluate_module_computes_ranking(load_module):
    module = load_module("edas")
    inputs = {"methods": ["a", "b", "c"], "values": [[0.3, 10], [0.5, 30], [0.4, None]]}
    result = module.compute(**inputs, criteria=["mrr", "mr"], weights={"mrr": 4})
    assert get_column(result["ranking"]) == pytest.approx({"a": 0.25, "b": 0.75, "c": 0.5})
    with pytest.raises(CabKgcError, match="one name for each"):
        module.compute(**inputs, criteria=["mrr"])


@pytest.fixture
def paper_tables(benchmark_data):
    paths = [benchmark_data.parent / "paper" / name for name in ("results.csv", "edas-table7.csv")]
    if not all(path.exists() for path in paths):
        pytest.skip("the paper's tables are not in a directory named paper next to CABKGC_DATA")
    return [pd.read_csv(path) for path in paths]


def test_paper_distances_reproduce_paper_scores(paper_tables):
    _, published = paper_tables
    scores = compute_appraisal_scores(published.wpav.to_numpy(), published.wnav.to_numpy())
    assert scores == pytest.approx(published.score.to_numpy(), abs=2e-4)


def test_paper_results_reproduce_paper_distances(paper_tables):
    results, published = paper_tables
    ranking = edas(results[results.method.isin(published.method)])
    # Table 7 does not follow from the rows of Table 4, and it misprints HittER's distance as 1.
    in_table_4 = results.method[results.dataset.isin(["codex-s", "conceptnet-100k"])]
    comparable = published[~published.method.isin([*in_table_4, "HittER"])].set_index("method")
    assert len(comparable) == 12
    for name in ("wpav", "wnav"):
        distances = get_column(ranking, name)
        assert [round(distances[method], 4) for method in comparable.index] == list(
            comparable[name]
        )
    top_methods = [(row["method"], round(row["score"], 4)) for row in ranking[:2]]
    assert top_methods == [("DIFT", 0.9930), ("CAB-KGC", 0.9860)]
