"""Equal rows yield the same triples, or the same error, in every file format."""

import csv
import gzip
import io
import json
import zipfile
from datetime import datetime

import openpyxl
import pyarrow as pa
import pytest
from pyarrow import parquet

from cabkgc_hf.data.files import read_ids, read_texts, read_triples, read_types
from cabkgc_hf.data.readers import file_access
from cabkgc_hf.errors import CabKgcError

TRIPLES = [("007", "knows", "7"), ("NA", "lives in", "Zürich"), ("007", "knows", "7")]
HEADER = ("head", "relation", "tail")
PAIRS = [("aspirin", "PTGS1"), ("caffeine", "ADORA2A")]


def build_workbook(*sheets):
    workbook = openpyxl.Workbook()
    for index, table in enumerate(sheets):
        sheet = workbook.create_sheet(f"S{index}")  # the default sheet stays empty
        for row in table:
            sheet.append(row)
    return workbook


def serialize_workbook(workbook):
    workbook.save(file := io.BytesIO())
    return file.getvalue()


def encode_table(table, suffix):
    if suffix.endswith(".gz"):
        return gzip.compress(encode_table(table, suffix.removesuffix(".gz")))
    if suffix == ".xlsx":
        return serialize_workbook(build_workbook(table))
    if suffix == ".csv":
        csv.writer(text := io.StringIO()).writerows(table)
        return text.getvalue().encode()
    if suffix == ".json":
        return json.dumps(table, indent=1).encode()
    records = [dict(zip(table[0], row, strict=True)) for row in table[1:]]
    if suffix == ".jsonl":
        return "\n".join(map(json.dumps, records)).encode()
    parquet.write_table(pa.Table.from_pylist(records), file := io.BytesIO())
    return file.getvalue()


def to_tuples(table):
    return [tuple(row.values()) for row in table.to_pylist()]


@pytest.fixture(params=[".csv", ".xlsx", ".json"])
def write_rows(request, write):
    return lambda table: write(encode_table(table, request.param), "facts" + request.param)


@pytest.fixture(params=[".csv.gz", ".xlsx", ".json.gz", ".jsonl", ".parquet", ".parquet.gz"])
def write_with_header(request, write):
    return lambda table: write(encode_table(table, request.param), "facts" + request.param.upper())


@pytest.mark.parametrize(
    "table",
    [
        TRIPLES,
        [(), *((None, *triple) for triple in TRIPLES), ("", "", "")],
        [("Our facts",), (), HEADER, TRIPLES[0], (), HEADER, *TRIPLES[1:]],
        [("Object", "n", "SUBJECT", "Predicate"), *((t, 0.5, h, r) for h, r, t in TRIPLES)],
    ],
)
def test_titles_headers_and_empty_rows_are_skipped(write_rows, table):
    assert to_tuples(read_triples(write_rows(table))) == TRIPLES


def test_columns_are_selected_by_alias_or_columns_argument(write_with_header):
    body = [(t, 0.5, h, r) for h, r, t in TRIPLES]
    assert (
        to_tuples(read_triples(write_with_header([("To", "n", "From", "Type"), *body]))) == TRIPLES
    )
    path = write_with_header([("Wen", "n", "Wer", "Tut was"), *body])
    assert to_tuples(read_triples(path, ["WER", "tut was", "1"])) == TRIPLES
    with pytest.raises(CabKgcError, match="--columns HEAD RELATION TAIL"):
        read_triples(path)
    with pytest.raises(CabKgcError, match=r"wer, wie, wen .* found .*Tut was"):
        read_triples(path, ["wer", "wie", "wen"])


@pytest.mark.parametrize("columns", [["drug", "TARGET"], [1, 2]])
def test_pair_relation_is_tail_column_name(write_with_header, columns):
    path = write_with_header([("Drug", "Target"), *PAIRS])
    assert to_tuples(read_triples(path, columns)) == [(h, "Target", t) for h, t in PAIRS]
    with pytest.raises(CabKgcError, match="--columns HEAD TAIL"):
        read_triples(path)


def test_headerless_pairs_use_default_relation(write_rows):
    assert to_tuples(read_triples(write_rows(PAIRS), [2, 1])) == [
        (t, "related_to", h) for h, t in PAIRS
    ]


def test_title_containing_column_names_is_not_the_header(write_rows):
    path = write_rows([("drug target pairs",), ("drug", "target"), *PAIRS])
    assert read_triples(path, ["drug", "target"])["head"].to_pylist() == ["aspirin", "caffeine"]


@pytest.mark.parametrize("columns", [None, [1, 2, 3]])
@pytest.mark.parametrize("title", [("Screening",), ("Screening", "March")])
def test_title_above_unknown_header_is_reported(write_rows, title, columns):
    path = write_rows([title, (), ("Exported", "today"), ("Drug", "Action", "Protein"), *TRIPLES])
    with pytest.raises(CabKgcError, match=r"1 looks like a title.*'Drug', 'Action'.*--columns"):
        read_triples(path, columns)
    assert to_tuples(read_triples(path, ["drug", "action", "protein"])) == TRIPLES


def test_pairs_with_numeric_column_are_not_read_as_triples(write_rows):
    with pytest.raises(CabKgcError, match=r"looks like a header.*--columns"):
        read_triples(write_rows([("drug", "target", "affinity"), *((*pair, 7) for pair in PAIRS)]))


@pytest.mark.parametrize("columns", ["abc", ["a"], [0, 1, 2], [1, "1"], ["a", ""], ["head", 1]])
def test_invalid_columns_argument_is_rejected(write, columns):
    with pytest.raises(CabKgcError, match="--columns"):
        read_triples(write("head,relation,tail\na,r,b"), columns)


def test_names_types_and_ids_are_read_from_each_format(write_with_header):
    path = write_with_header([("ID", "Name", "Type"), ("007", "Bond", "spy"), ("Q", None, "maker")])
    assert read_texts(path) == {"007": "Bond", "Q": ""}
    assert read_types(path) == {"007": ["spy"], "Q": ["maker"]}
    assert read_ids(path) == ["007", "Q"]


def test_xlsx_integers_are_read_as_displayed(write):
    workbook = build_workbook([(7, "r", 7.0), (7, "r", 123456789012345)])
    workbook["S0"]["A2"].number_format = "000"
    path = write(serialize_workbook(workbook), "facts.xlsx")
    assert to_tuples(read_triples(path)) == [("7", "r", "7"), ("007", "r", "123456789012345")]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (datetime(2024, 3, 1), "the date or time 2024-03-01"),
        (1.1, "the number 1.1"),
        (2.310009e19, "the number 2.31"),
        (True, "the truth value"),
        ("#N/A", "the error #N/A"),
        ("=A1", "empty .* never calculated"),
    ],
)
def test_non_text_cell_is_rejected_only_in_selected_column(write, value, message):
    table = [(*HEADER, "note"), ("a", "r", "b", value), (), ("a", "r", value)]
    with pytest.raises(CabKgcError, match=f"row 4: .*the tail is {message}"):
        read_triples(write(encode_table(table, ".xlsx"), "facts.xlsx"))


def test_list_of_triples_comes_from_one_sheet(write):
    workbook = build_workbook([("read me",)], TRIPLES)
    assert to_tuples(read_triples(write(serialize_workbook(workbook), "facts.xlsx"))) == TRIPLES
    workbook = build_workbook(TRIPLES, TRIPLES)
    with pytest.raises(CabKgcError, match="'S0', 'S1'"):
        read_triples(write(serialize_workbook(workbook), "facts.xlsx"))
    workbook["S0"].sheet_state = "hidden"
    assert to_tuples(read_triples(write(serialize_workbook(workbook), "facts.xlsx"))) == TRIPLES


@pytest.mark.parametrize(
    "text",
    [
        '[{"head": 1e3, "relation": "r", "tail": 7}]',
        '{"head": 1e3, "relation": "r", "tail": 7}',
        '\ufeff["head", "relation", "tail"]\r\n\r\n[1e3, "r", 7]\r\n',
        '{"head": [1e3], "relation": ["r"], "tail": [7]}',
    ],
)
def test_json_numbers_are_read_verbatim(write, text):
    assert to_tuples(read_triples(write(text, "facts.json"))) == [("1e3", "r", "7")]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"h": "a"', "line 2 is not valid JSON"),
        pytest.param("[" * 100_000, "line 2 nests arrays and objects", id="deep"),
        ('{"h": "a", "r": "r", "t": NaN}', "line 2: .* the tail is empty"),
        ('{"h": "a", "r": "r", "t": ["b"]}', r'line 2: the tail is \["b"\]'),
        ('{"x": "a"}', "line 2: expected a value for 'h'"),
        ('["a", "r", "b"]', "line 2 .* every row"),
        ('{"h": "\\ud800", "r": "r", "t": "b"}', "not UTF-8"),
    ],
)
def test_invalid_json_error_states_line_number(write, line, message):
    with pytest.raises(CabKgcError, match=message):
        read_triples(write('{"h": "a", "r": "r", "t": "b"}\n' + line, "facts.jsonl"))


@pytest.mark.parametrize("name", ["facts.tsv", "facts.jsonl", "facts.nt"])
def test_line_above_max_line_bytes_is_rejected(write, name):
    with pytest.raises(CabKgcError, match="line of more than 16 MiB"):
        read_triples(write(b"a" * (file_access.MAX_LINE_BYTES + 1), name))


def test_decompression_bombs_are_rejected(write):
    payload = b"a,r,b\n" * 4_000_000
    with zipfile.ZipFile(
        workbook_path := write(encode_table(TRIPLES, ".xlsx"), "facts.xlsx"), "a"
    ) as archive:
        archive.writestr("xl/sharedStrings2.xml", payload, zipfile.ZIP_DEFLATED)
    for path in (workbook_path, write(gzip.compress(payload), "facts.csv.gz")):
        with pytest.raises(CabKgcError, match="more than 250 times its size"):
            read_triples(path)


@pytest.mark.parametrize("suffix", [".xlsx", ".csv.gz"])
def test_decompressed_size_above_limit_is_rejected(write, monkeypatch, suffix):
    monkeypatch.setattr(file_access, "MAX_DECOMPRESSED_BYTES", 20)
    with pytest.raises(CabKgcError, match=r"unpacks to more than .* GiB"):
        read_triples(write(encode_table(TRIPLES, suffix), "facts" + suffix))
