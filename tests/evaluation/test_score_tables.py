import io
import json

import pandas as pd
import pytest
from datasets import Dataset

from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.evaluation.edas.ranking import edas

CLEAN_CSV = "method,mrr,mr\nNA,0.25,1200\nB c,0.5,\n007,0.45,300.5\n"
RESULTS = {
    "NA": {"mrr": 0.25, "mr": 1200},
    "B c": {"mrr": 0.5},
    "007": {"mrr": 0.45, "mr": 300.5},
}
FRAME = pd.read_csv(io.StringIO(CLEAN_CSV), keep_default_na=False, na_values=[""])


@pytest.fixture
def write_table(tmp_path):
    def write_file(text, name="table.csv"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return write_file


@pytest.mark.parametrize(
    "text",
    [
        CLEAN_CSV,
        "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
        CLEAN_CSV.replace(",", "\t"),
        CLEAN_CSV.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
        CLEAN_CSV.replace("1200", '"1,200"').replace("0.5,", "50%,n/a"),
        CLEAN_CSV.replace("0.5,", "0.5"),
        "Model comparison\nExported,today\n\n" + CLEAN_CSV.replace("\n", "\n,,\n"),
        CLEAN_CSV.replace("method,mrr,mr", " Model , MRR , Mean rank "),
        CLEAN_CSV.replace("method", ""),
        CLEAN_CSV + CLEAN_CSV,
        CLEAN_CSV.replace(",1200", ",") + "na,,1200\n",
        f"```csv\n{CLEAN_CSV}```",
        FRAME.to_csv(),
        FRAME[["mr", "method", "mrr"]].to_csv(index=False),
        FRAME.melt("method", var_name="metric").assign(dataset="d").to_csv(index=False),
        "| Method | MRR | MR |\n|:--|--:|--:|\n| NA | .25 | 1200 |\n|B c|.5|-|\n|007|.45|300.5|",
    ],
)
def test_text_format_variants_give_same_ranking(write_table, text):
    assert edas(write_table(text)) == edas(RESULTS)


@pytest.mark.parametrize(
    "table",
    [
        FRAME,
        FRAME.convert_dtypes(),
        FRAME.set_index("method"),
        FRAME.assign(dataset="d").pivot(index="method", columns="dataset"),
        FRAME.to_dict("list"),
        FRAME.to_dict("records"),
        FRAME.assign(count=[5, 50, 500]),
        Dataset.from_pandas(FRAME),
    ],
)
def test_in_memory_tables_give_same_ranking(table):
    assert edas(table) == edas(RESULTS)


@pytest.mark.parametrize(
    ("name", "file_encoding", "encoding_option"),
    [("Genève", "cp1252", None), ("Łódź", "utf-16", None), ("Łódź", "cp1250", "cp1250")],
)
def test_non_utf8_encodings_are_decoded(tmp_path, name, file_encoding, encoding_option):
    (tmp_path / "table.csv").write_text(f"method,mrr\n{name},0.5\nb,0.4\n", encoding=file_encoding)
    assert edas(tmp_path / "table.csv", encoding=encoding_option)[0]["method"] == name


def test_excel_table_gives_same_ranking(tmp_path):
    FRAME.to_excel(tmp_path / "table.xlsx", index=False)
    assert edas(tmp_path / "table.xlsx") == edas(RESULTS)


def test_json_table_gives_same_ranking(write_table):
    assert edas(write_table(json.dumps(RESULTS), "table.json")) == edas(RESULTS)


def test_percentages_are_merged_with_fractions():
    percent = {"NA": {"MRR (%)": 25, "mr": 1200}, "B c": {"MRR (%)": 50}}
    assert edas(percent, {"007": RESULTS["007"]}) == edas(RESULTS)


def test_text_column_is_ignored():
    assert edas(FRAME.assign(notes=["ours", "", "checked"])) == edas(RESULTS)
    assert edas(FRAME.assign(notes="table 2"), metrics=["mrr", "mr"]) == edas(RESULTS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("method,mrr\na,0.5\nb,good\n", "line 3, 'mrr': 'good' is not a number"),
        ("method,mrr\na,good\nb,0.5\n", "line 2, 'mrr': 'good' is not a number"),
        ("method,mrr,f1\na,0.5,0.4±0.1\n", "'0.4±0.1' is not a number"),
        ("method,mrr\na,inf\n", "'inf' is not a number"),
        ("method;mr\na;1,234\nb;900\n", "'1,234' may be 1234 or 1.234"),
        ("method,mrr\na,0,5\n", "line 2: '5' is in column 3, which has no name"),
        ("method,mrr\na,0.5\na,0.6\n", "'a' has two results for mrr"),
        ("method,mrr\na,0.5\nb,\n", "line 3: 'b' has no results"),
        ("method,dataset,mrr\na,x,0.5\n,y,0.6\n", "line 3: the method is empty"),
        ("method mrr mr\na 0.5 3\nb 4\n", "which cell is missing"),
        ('method,mrr\n"a,0.5\nb,0.6\n', "quotation marks"),
        ("method,mrr\na,0.5\nb,0.3\nAverage,0.4\n", "line 4: 'Average' looks like a summary"),
        ("a,0.5\nb,0.6\n", "no header"),
        ("mrr,mr\n0.5,3\n", "no column names the methods"),
        ("method,mrr\n", "no results"),
        ("\n", "empty"),
        (json.dumps(RESULTS), "looks like JSON"),
    ],
)
def test_invalid_files_raise_error(write_table, text, message):
    with pytest.raises(CabKgcError, match=message):
        edas(write_table(text))


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ([], "nothing to compare"),
        (["absent.csv"], "does not exist"),
        (["absent.json"], "Cannot read absent.json"),
        ([{"mrr": 0.5}], "neither a table nor a report"),
        ([["a.csv", "b.csv"]], "an argument of its own"),
        ([{"method": ["a", "b"], "mrr": [0.5]}], "differ in length"),
    ],
)
def test_invalid_sources_raise_error(tables, message):
    with pytest.raises(CabKgcError, match=message):
        edas(*tables)
