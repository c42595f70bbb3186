import csv

import openpyxl
import pandas as pd
import pyoxigraph
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from cabkgc_hf.data.files import read_triples
from cabkgc_hf.data.writers.triple_lists import check_export_path, export_triples
from cabkgc_hf.errors import CabKgcError

TABLE_SUFFIXES = [".csv", ".tsv", ".parquet", ".xlsx"]
HEADER = ["head", "relation", "tail", "head_name", "relation_name", "tail_name", "probability"]
TEXT_FRAGMENTS = [
    *"=+-@'\"\\,;| \t\n\r\0\x85\ufeffé0_",
    "u0041",
    "_x0041_",
    "#N/A",
    "urn:cabkgc:id:",
    "a:",
]
TEXT_STRATEGY = st.lists(
    st.sampled_from(TEXT_FRAGMENTS) | st.characters(codec="utf-8"), min_size=1, max_size=5
).map("".join)


def build_row(head="a", relation="r", tail="b", name="Zoë", **extra_columns):
    return dict(
        zip(HEADER, [head, relation, tail, name, name, name, 0.25], strict=True), **extra_columns
    )


def read_cells(path):
    """Return the header and rows as a third-party reader parses them."""
    if path.suffix == ".parquet":
        table = parquet.read_table(path)
        return [table.column_names, *(list(row.values()) for row in table.to_pylist())]
    if path.suffix == ".xlsx":
        return [list(row) for row in openpyxl.load_workbook(path).active.values]
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, "excel" if path.suffix == ".csv" else "excel-tab"))


@pytest.mark.parametrize("suffix", [*TABLE_SUFFIXES, ".nt"])
@settings(max_examples=50, derandomize=True, deadline=None)
@given(
    triples=st.lists(st.tuples(*[TEXT_STRATEGY.filter(str.strip)] * 3), min_size=1, max_size=6),
    name=TEXT_STRATEGY,
)
@example(
    triples=[("head", "relation", "tail"), ("007", "'=a", "=a"), ("\\u0041", " a ", '"')], name=""
)
def test_ids_round_trip_exactly(tmp_path_factory, suffix, triples, name):
    path = tmp_path_factory.mktemp("export") / f"facts{suffix}"
    rows = (build_row(*triple, name, reasons=[{"text": name}]) for triple in triples)
    assert export_triples(path, rows, False) == len(triples)
    assert [tuple(row.values()) for row in read_triples(path).to_pylist()] == triples


@pytest.mark.parametrize("suffix", TABLE_SUFFIXES)
def test_exported_table_has_expected_header_and_cells(tmp_path, suffix):
    path = tmp_path / "new" / f"facts{suffix}"
    assert export_triples(path, iter([]), False) == 0
    assert read_cells(path) == [[*HEADER, "verdict"]]
    export_triples(path, iter([build_row(reasons=[{"text": "one"}, {"text": "two"}])]), True)
    header, row = read_cells(path)
    explanation_cells = {"reasons": "one | two"}
    if suffix == ".xlsx":
        explanation_cells = {"reason_1": "one", "reason_2": "two", "reason_3": "None"}
    assert header == [*HEADER, *explanation_cells, "verdict"]
    assert not row.pop()
    assert list(map(str, row)) == [
        "a",
        "r",
        "b",
        "Zoë",
        "Zoë",
        "Zoë",
        "0.25",
        *explanation_cells.values(),
    ]
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", " =1", "#N/A"])
def test_formula_like_text_is_exported_as_string(tmp_path, text):
    row = build_row(text, text, text, text, reasons=[{"text": text}])
    for name in ("facts.csv", "facts.tsv"):
        export_triples(tmp_path / name, iter([row]), False)
        assert (tmp_path / name).read_bytes().startswith(b"\xef\xbb\xbf")
        assert not any(cell[0] in "=+-@\t\r " for cell in read_cells(tmp_path / name)[1][:-1])
    export_triples(tmp_path / "facts.xlsx", iter([row]), False)
    sheet = openpyxl.load_workbook(tmp_path / "facts.xlsx").active
    assert "".join(cell.data_type for cell in sheet[2][:8]) == "ssssssns"


def test_xlsx_has_review_formatting_and_is_readable_after_editing(tmp_path):
    path = tmp_path / "facts.xlsx"
    export_triples(path, iter([build_row(), build_row("=x", name="A name of some length")]), False)
    workbook = openpyxl.load_workbook(path)
    sheet = workbook.active
    assert sheet.freeze_panes == "A2"
    assert sheet.column_dimensions["D"].width > len("A name of some length")
    sheet.delete_rows(2)
    sheet["J1"], sheet["J2"] = "checked", True
    workbook.save(path)
    assert read_triples(path).to_pylist() == [{"head": "=x", "relation": "r", "tail": "b"}]


def test_ntriples_export_is_valid_and_escapes_literals(tmp_path):
    text = '" .\n<a:x> <a:y> <a:z> .'
    row = build_row("http://example.org/a", "born in", "b", text, reasons=[{"text": text}])
    export_triples(tmp_path / "facts.nt", iter([row]), False)
    quads = list(pyoxigraph.parse(path=tmp_path / "facts.nt"))
    triple = ["http://example.org/a", "urn:cabkgc:id:born%20in", "urn:cabkgc:id:b"]
    assert [term.value for term in quads[0].triple] == triple
    values = [quad.object.value for quad in quads]
    assert (len(quads), values.count(text), values[-5:-1]) == (10, 4, [*triple, "0.25"])
    assert export_triples(tmp_path / "none.nt", iter([]), False) == 0
    assert list(pyoxigraph.parse(path=tmp_path / "none.nt")) == []


@pytest.mark.parametrize("suffix", [*TABLE_SUFFIXES, ".nt"])
def test_interrupted_export_preserves_existing_file(tmp_path, suffix):
    def generate_rows():
        yield from [build_row()] * 300
        raise KeyboardInterrupt

    path = tmp_path / f"facts{suffix}"
    export_triples(path, [build_row("earlier")], False)
    original_bytes = path.read_bytes()
    with pytest.raises(KeyboardInterrupt):
        export_triples(path, generate_rows(), True)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], original_bytes)


@pytest.mark.parametrize(
    ("name", "row_count", "message"),
    [
        ("facts.pdf", 1, "End its name in .csv"),
        ("taken.csv", 1, "--overwrite"),
        ("directory.csv", 1, "not a file"),
        ("taken.csv/facts.csv", 1, "not a writable directory"),
        ("facts.XLSX", 1_048_576, "holds 1,048,575"),
    ],
)
def test_check_export_rejects_invalid_destination(write, tmp_path, name, row_count, message):
    write("mine", "taken.csv")
    (tmp_path / "directory.csv").mkdir()
    with pytest.raises(CabKgcError, match=message):
        check_export_path(tmp_path / name, False, row_count)


def test_xlsx_overflow_raises_instead_of_truncating(tmp_path, monkeypatch):
    monkeypatch.setattr("cabkgc_hf.data.writers.tables.MAX_EXCEL_ROWS", 2)
    for rows, message in [
        ([build_row()] * 3, "do not fit"),
        ([build_row("a" * 40_000)], "too long"),
    ]:
        with pytest.raises(CabKgcError, match=message):
            export_triples(tmp_path / "facts.xlsx", iter(rows), False)
    assert list(tmp_path.iterdir()) == []


def save_table(path, rows):
    table = pd.DataFrame(rows)
    if path.suffix == ".parquet":
        table.to_parquet(path, index=False)
    elif path.suffix == ".xlsx":
        table.to_excel(path, index=False)
    else:
        table.to_csv(path, sep="," if path.suffix == ".csv" else "\t", index=False)


def assert_not_overwritten(path, message):
    original_bytes = path.read_bytes()
    with pytest.raises(CabKgcError, match=message):
        export_triples(path, [build_row()], True)
    assert path.read_bytes() == original_bytes


@pytest.mark.parametrize("suffix", [*TABLE_SUFFIXES, ".nt"])
def test_overwrite_replaces_export_or_empty_file_and_preserves_mode(tmp_path, suffix):
    path = tmp_path / f"facts{suffix}"
    path.touch(mode=0o600)
    for rows in (
        [],
        [build_row(reasons=[{"text": "why"}])] * 2,
        [build_row(name="")],
        [build_row("last")],
    ):
        export_triples(path, rows, True)
        assert check_export_path(path, True, None) == len(rows)
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("suffix", TABLE_SUFFIXES)
def test_overwrite_rejects_table_with_user_data(tmp_path, suffix):
    path = tmp_path / f"facts{suffix}"
    for rows, message in [
        ([{"head": "a", "relation": "r", "tail": "b"}], "not a list"),
        ([build_row(checked="yes")], "not a list"),
        ([build_row(), {"head": "a", "relation": "r", "tail": "mine"}], "not a list"),
        ([build_row(verdict=None), build_row(verdict="reject")], "holds verdicts"),
        ([build_row(verdict=0)], "holds verdicts"),
    ]:
        save_table(path, rows)
        assert_not_overwritten(path, message)
    path.write_bytes(b"\xff\0 no table")
    assert_not_overwritten(path, "not a list")
    for row_without_verdict in (build_row(), build_row(reasons="why")):
        save_table(path, [row_without_verdict])
        assert export_triples(path, [build_row(), build_row()], True) == 2


def test_overwrite_rejects_workbook_with_extra_sheet(tmp_path):
    path = tmp_path / "facts.xlsx"
    export_triples(path, [build_row()], False)
    workbook = openpyxl.load_workbook(path)
    workbook.create_sheet("Notes")["A1"] = "mine"
    workbook.save(path)
    assert_not_overwritten(path, "not a list")


def test_overwrite_rejects_ntriples_with_foreign_statements(tmp_path):
    path = tmp_path / "facts.nt"
    export_triples(path, [build_row()], False)
    exported_text, foreign_text = path.read_text(), "<a:x> <a:y> <a:z> .\n"
    for text in (
        foreign_text,
        exported_text + foreign_text,
        exported_text + '<urn:cabkgc:statement:0> <a:verdict> "no" .\n',
    ):
        path.write_text(text)
        assert_not_overwritten(path, "not a list")


def test_verdicts_saved_during_export_are_preserved(tmp_path):
    path = tmp_path / "facts.csv"

    def generate_rows():
        yield build_row()
        save_table(path, [build_row(verdict="accept")])

    export_triples(path, [build_row()], False)
    with pytest.raises(CabKgcError, match=r"kept in.*holds verdicts"):
        export_triples(path, generate_rows(), True)
    assert read_cells(path)[1][-1] == "accept"
