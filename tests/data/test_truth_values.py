"""A row labeled as false is never loaded as a positive triple."""

import json

import openpyxl
import pandas as pd
import pytest

from cabkgc_hf.data.files import read_triples
from cabkgc_hf.data.loading import load_data
from cabkgc_hf.errors import CabKgcError


def build_csv(column, *truth_values):
    """Return CSV text with one row per truth value, with tails a, b, c and so on."""
    rows = [f"x,r,{tail},{value}\n" for tail, value in zip("abcdef", truth_values, strict=False)]
    return (f"head,relation,tail,{column}\n" if column is not None else "") + "".join(rows)


def collect_tails(data):
    """Return the concatenated tails of the positive, negative and rejected triples."""
    positive_tails = sorted(
        tail for table in data.splits.values() for tail in table["tail"].to_pylist()
    )
    negative_tails = (
        table["tail"].to_pylist() for table in (data.false_facts, data.rejected_facts)
    )
    return tuple(map("".join, (positive_tails, *negative_tails)))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (build_csv("negated", "True", "", "false"), ("bc", "a", "")),
        (build_csv("Label", 1, 0, -1, "FALSE"), ("a", "bcd", "")),
        (build_csv("label", 1, 0, 2), ("abc", "", "")),
        (build_csv("label", "Y", "n"), ("a", "b", "")),
        (build_csv("label", "red", "green", "blue", "no"), ("abcd", "", "")),
        (build_csv("weight", 1, 0), ("ab", "", "")),
        (build_csv(None, 1, -1), ("a", "b", "")),
        (build_csv("", 1, 0), ("a", "b", "")),
        (build_csv("verdict", "Accept", "", "REJECT", "no", 1), ("ae", "cd", "cd")),
        (build_csv("verdict", "", ""), ("ab", "", "")),
        (build_csv("verdict", "", "reject"), ("", "b", "b")),
        ("head,label,tail\nx,1,a\nx,0,b\n", ("ab", "", "")),
    ],
)
def test_truth_values_separate_positive_and_negative_triples(write, text, expected):
    assert collect_tails(load_data(path := write(text))) == expected
    assert len(read_triples(path)) == text.count("x,")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (build_csv("verdict", "accept", "maybe"), r"verdict of \(x, r, b\) is 'maybe'"),
        (build_csv("negated", "perhaps"), "negated .* 'perhaps'. Write true or false"),
        (build_csv(None, 1) * 300 + "x,r,b,0.5\n", "'0.5'"),
        (build_csv("label", 0, 1, 0, "ture"), r"label of \(x, r, d\) is 'ture'"),
        (build_csv("label", 0, "?", "?", "?"), r"label of \(x, r, b\) is '\?'"),
        (build_csv("label", 0) + "x,r,b,1\n" * 20 + "x,r,c,11\n", r"\(x, r, c\) is '11'"),
        (build_csv(None, 0, 1, "todo"), r"\(x, r, c\) is 'todo'"),
        (build_csv("verdict", "yes") + "x,r,a,no\n", r"both accepts and rejects \(x, r, a\)"),
    ],
    ids=["verdict", "negated", "fourth", "typo", "unlabelled", "digit", "headerless", "both"],
)
def test_invalid_truth_values_fail_load_data_but_not_read_triples(write, text, message):
    with pytest.raises(CabKgcError, match=message):
        load_data(path := write(text))
    assert len(read_triples(path)) == text.count("x,")


def test_truth_values_are_read_from_every_format(write, tmp_path):
    frame = pd.DataFrame({"head": "x", "relation": "r", "tail": [*"ab"], "label": [True, False]})
    frame.to_parquet(tmp_path / "facts.parquet")
    workbook = openpyxl.Workbook()
    for row in (list(frame), *frame.values.tolist()):
        workbook.active.append(row)
    workbook.save(tmp_path / "facts.xlsx")
    records = [{"h": "x", "r": "r", "t": "a"}] * 2500 + [
        {"h": "x", "r": "r", "t": "b", "negated": True}
    ]
    write("\n".join(map(json.dumps, records)), "facts.jsonl")
    for source in (
        frame,
        frame.astype({"label": float}),
        frame.values.tolist(),
        records,
        *tmp_path.iterdir(),
    ):
        assert collect_tails(load_data(source)) == ("a", "b", "")


def test_negatives_in_test_split_are_discarded(write, tmp_path):
    write("x,r,a\n", "train.csv")
    write("x,r,b,1\nx,r,c,-1\n", "dev.csv")
    write("x,r,d,1\nx,r,e,-1\n", "test.csv")
    assert collect_tails(load_data(tmp_path)) == ("abd", "c", "")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (build_csv("label", 1, 0), ("y", "zb", "")),
        (build_csv("verdict", "accept", "reject", ""), ("y", "zb", "b")),
        (build_csv("verdict", "", ""), ("y", "zab", "")),
    ],
)
def test_negatives_file_respects_truth_values(write, text, expected):
    triples = [("x", "r", "y", 1), ("x", "r", "z", 0)]
    assert collect_tails(load_data(triples, false_facts=write(text))) == expected


def test_negatives_file_with_only_true_rows_is_rejected(write):
    with pytest.raises(CabKgcError, match="marks none of its rows as false"):
        load_data([("x", "r", "y")], false_facts=write(build_csv("label", 1, 1)))
