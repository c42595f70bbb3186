"""EDAS comparison of evaluation reports with published results, and the ranking plot."""

import json
import sys
from xml.etree import ElementTree

import pytest

from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.evaluation.edas.ranking import edas

PUBLISHED_RESULTS = {
    "a": {"CoDEx-S": {"MRR": 0.4, "Hits@10": 0.6}},
    "b": {"CoDEx-S": {"MRR": 0.5, "Hits@10": 0.7}},
}


def make_report(model="mine", data="codex-s", both=0.45):
    def make_metrics(mrr):
        return {"mrr": mrr, "mr": 9.0, "hits@1": 0.3, "hits@10": 0.66, "count": 100}

    return {
        "tail": make_metrics(0.65),
        "head": both and make_metrics(0.25),
        "both": both and make_metrics(both),
        "protocol": {"model": model, "data": data, "split": "test", "filtered": True},
    }


def get_scores(ranking):
    return {row["method"]: row["score"] for row in ranking}


def get_row(ranking, method="mine"):
    return next(row for row in ranking if row["method"] == method)


@pytest.mark.parametrize(
    "header",
    [
        ["CoDEx-S MRR", "CoDEx-S Hits@10"],
        ["mrr (codex s)", "H@10 (CODEX_S)"],
        ["codexs_mrr", "codexs_hits_at_10"],
        ["MRR", "hits10"],
    ],
)
@pytest.mark.parametrize("data", ["codex-s", "data/CoDEx_S/", "someone/codex-s"])
def test_report_is_aligned_with_table_criteria(header, data):
    table = [["method", *header], ["a", 0.4, 0.6], ["b", 0.5, 0.7]]
    assert get_scores(edas(table, make_report(data=data))) == get_scores(
        edas([*table, ["mine", 0.45, 0.66]])
    )


@pytest.mark.parametrize(
    ("both", "requested_direction", "expected_direction", "expected_rank"),
    [(0.45, None, "both", 2), (None, None, "tail", 1), (0.45, "head", "head", 3)],
)
def test_direction_is_selected_and_reported(
    both, requested_direction, expected_direction, expected_rank
):
    ranking = edas(PUBLISHED_RESULTS, make_report(both=both), direction=requested_direction)
    row = get_row(ranking)
    assert (row["direction"], row["protocol"], row["rank"]) == (
        expected_direction,
        "test, filtered",
        expected_rank,
    )
    assert get_row(ranking, "a")["direction"] is None


def test_all_reports_use_same_direction():
    ranking = edas(make_report("x", both=None), make_report("y"))
    assert [(row["direction"], row["score"]) for row in ranking] == [("tail", 0.5)] * 2


@pytest.mark.parametrize(
    ("triple_count", "expected_label"),
    [(5, "test, filtered, 5 of 65 facts"), (65, "test, filtered")],
)
def test_protocol_label_includes_sample_size(triple_count, expected_label):
    report = make_report()
    report["protocol"] |= {"facts": triple_count, "facts_in_split": 65}
    assert get_row(edas(PUBLISHED_RESULTS, report))["protocol"] == expected_label


@pytest.mark.parametrize("name", ["run.txt", "run.csv", "run", "run.jsonl"])
@pytest.mark.parametrize("indent", [None, 2])
def test_report_file_requires_json_suffix(tmp_path, name, indent):
    (tmp_path / name).write_text(json.dumps(make_report(), indent=indent))
    with pytest.raises(CabKgcError, match=r"file name of a report.*must end in \.json"):
        edas(PUBLISHED_RESULTS, tmp_path / name)


def test_reports_without_table_are_compared_on_all_metrics():
    ranking = edas(make_report("x", both=0.4), make_report("y", both=0.5))
    assert [(row["method"], row["criteria"]) for row in ranking] == [("y", 4), ("x", 4)]


@pytest.mark.parametrize("layout", ["two tables", "one table", "table and report"])
def test_results_with_different_metrics_are_ranked_on_shared_metrics(layout, caplog):
    wide = {"wide": {"codex-s": {"mrr": 0.5, "hits@10": 0.6, "hits@50": 0.9, "hits@100": 0.95}}}
    narrow = {"mine": {"codex-s": {"mrr": 0.45, "hits@10": 0.66}}}
    inputs = {
        "two tables": [wide, narrow],
        "one table": [wide | narrow],
        "table and report": [wide, make_report()],
    }
    ranking = edas(*inputs[layout])
    expected = [["method", "mrr", "hits@10"], ["wide", 0.5, 0.6], ["mine", 0.45, 0.66]]
    assert get_scores(ranking) == get_scores(edas(expected))
    assert [row["metrics"] for row in ranking] == [["hits10", "mrr"]] * 2
    assert "shared criteria: codex-s mrr, codex-s hits@10. Left out" in caplog.text


def test_metric_missing_from_one_input_is_excluded():
    ranking = edas(PUBLISHED_RESULTS, {"c": {"CoDEx-S": {"MRR": 0.45}}})
    assert [(row["method"], row["criteria"]) for row in ranking] == [("b", 1), ("c", 1), ("a", 1)]


def test_reports_with_same_name_are_merged():
    reports = make_report("x"), make_report("y", data="wn18rr")
    ranking = edas(PUBLISHED_RESULTS, {"a": {"WN18RR mrr": 0.5}}, *reports, names="mine")
    assert len(ranking) == 3
    assert get_row(ranking)["criteria"] == 3


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (
            [PUBLISHED_RESULTS, make_report(data="umls")],
            {},
            "shares no criterion.*umls mrr.*CoDEx-S MRR",
        ),
        ([make_report("x"), make_report("y", data="umls")], {}, "shares no criterion"),
        ([PUBLISHED_RESULTS, make_report(both=None)], {"direction": "both"}, r"'both'.*\(tail\)"),
        ([make_report(), make_report(both=0.3)], {}, "'mine' has two results.*--name"),
        (
            [PUBLISHED_RESULTS, {"a": {"x": 1}}, make_report()],
            {"metrics": "x"},
            "none of the chosen",
        ),
        ([PUBLISHED_RESULTS, make_report("a")], {}, "called 'a', like the method.*--name"),
        (
            [PUBLISHED_RESULTS, {"c": {"umls mrr": 0.9}}, make_report("A", "umls")],
            {},
            "called 'A', like",
        ),
        (
            [PUBLISHED_RESULTS, {"c": {"umls mrr": 0.9}}, make_report()],
            {"names": "c"},
            "called 'c', like",
        ),
        ([{"a": {"mrr": 0.4}}, {"b": {"hits@1": 0.3}}], {}, "'a' shares no criterion.*mrr.*hits@1"),
        ([make_report(data=None)], {}, "does not name its data set"),
    ],
)
def test_incomparable_runs_raise_error(inputs, options, message):
    with pytest.raises(CabKgcError, match=message):
        edas(*inputs, **options)


def test_plot_escapes_method_names(tmp_path):
    name = r"$\bad{x$ <b>&"
    edas(PUBLISHED_RESULTS, make_report(name), plot=tmp_path / "new" / "ranking.svg")
    texts = ElementTree.parse(tmp_path / "new" / "ranking.svg").getroot().itertext()
    assert any(text.startswith(f"{name} (both; test, filtered)") for text in texts)


def test_existing_plot_requires_overwrite(tmp_path):
    plot = tmp_path / "ranking.png"
    plot.write_bytes(b"older")
    with pytest.raises(CabKgcError, match="--overwrite"):
        edas(PUBLISHED_RESULTS, plot=plot)
    assert plot.read_bytes() == b"older"
    edas(PUBLISHED_RESULTS, plot=plot, overwrite=True)
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_plot_requires_image_suffix(tmp_path):
    with pytest.raises(CabKgcError, match=r"\.png, \.svg or \.pdf"):
        edas(PUBLISHED_RESULTS, plot=tmp_path / "results.csv", overwrite=True)


def test_plot_requires_matplotlib(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(CabKgcError, match=r"cabkgc-hf\[plot\]"):
        edas(PUBLISHED_RESULTS, plot=tmp_path / "ranking.png")
