"""Detection of review lists, and rejection of verdicts outside the `verdict` column."""

import pandas as pd
import pytest

from cabkgc_hf.data.list_format import AUDIT_FORMAT, COMPLETION_FORMAT
from cabkgc_hf.data.loading import load_data
from cabkgc_hf.data.writers.triple_lists import export_triples
from cabkgc_hf.errors import CabKgcError


def build_rows(list_type=COMPLETION_FORMAT, row_count=3):
    row = dict.fromkeys(list_type.columns, "tail") | {list_type.score_column: 1.0}
    return [row | {"head": f"e{index}", "tail": "paris"} for index in range(row_count)]


def write_table(frame, path):
    writers = {
        ".csv": lambda: frame.to_csv(path, index=False),
        ".xlsx": lambda: frame.to_excel(path, index=False),
        ".parquet": lambda: frame.to_parquet(path),
        ".jsonl": lambda: frame.to_json(path, orient="records", lines=True),
    }
    writers[path.suffix]()
    return path


@pytest.mark.parametrize("list_type", [COMPLETION_FORMAT, AUDIT_FORMAT])
@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".parquet", ".xlsx", ".nt"])
def test_every_export_format_is_detected_as_review_list(tmp_path, list_type, suffix):
    export_triples(path := tmp_path / f"train{suffix}", build_rows(list_type), False, list_type)
    for source in (path, tmp_path, build_rows(list_type), load_data(path)):
        assert load_data(source).is_review_list
    assert not load_data([("e0", "tail", "e1")], false_facts=path).is_review_list


@pytest.mark.parametrize(
    ("extra_columns", "expected"),
    [
        ("Verdict", True),
        ("note,PROBABILITY,Tail Name", True),
        ("probability,reasons", True),
        ("head_name,tail_name,reason_1", True),
        ("doubt", True),
        ("probability", False),
        ("confidence,source", False),
        ("head_name,relation_name,tail_name", False),
    ],
)
def test_review_list_is_detected_from_edited_header(write, extra_columns, expected):
    cells = "," * (extra_columns.count(",") + 1)
    path = write(f"{extra_columns},tail,head,relation\n{cells}b,a,r\n", "list.csv")
    assert load_data(path).is_review_list is expected


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet", ".jsonl"])
@pytest.mark.parametrize("verdicts", [("Accept", "reject", "unsure"), ("y", "n"), (1, 0), (True,)])
def test_verdicts_in_wrong_column_of_review_list_are_rejected(tmp_path, suffix, verdicts):
    frame = pd.DataFrame(build_rows(row_count=210)).assign(verdict="")
    frame["ok?"] = [None] * (210 - len(verdicts)) + list(verdicts)  # below the sampled rows
    for source in (frame, write_table(frame, tmp_path / f"list{suffix}")):
        with pytest.raises(CabKgcError, match=r"column 'ok\?'.*Rename that column to `verdict`"):
            load_data(source)
    frame.loc[0, "verdict"] = "accept"
    assert len(load_data(frame).accepted_facts) == 1


@pytest.mark.parametrize(
    ("cells", "is_rejected"),
    [
        (["accept", "REJECT", ""], True),
        (["correct", "wrong", "wrong"], True),
        (["accepted", "", ""], True),
        (["accepted", "synonym", "accepted"], False),
        (["yes", "no", "no"], False),
        (["wrong", "see page 3", "from the archive"], False),
    ],
)
def test_ordinary_table_is_rejected_only_for_verdict_values(write, cells, is_rejected):
    rows = "".join(f"e{index},r,b,{cell}\n" for index, cell in enumerate(cells))
    path = write(f"head,relation,tail,Status\n{rows}")
    if is_rejected:
        with pytest.raises(CabKgcError, match="column 'Status'"):
            load_data(path)
    else:
        assert "Columns passed over: 'Status'" in load_data(path).notes[0]
