import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from cabkgc_hf.data.readers.tables import TRIPLE_COLUMNS, to_triple_table
from cabkgc_hf.errors import CabKgcError

INPUT_COLUMNS = {"Object": [7, 8, 7], "weight": [0.1] * 3, "subject": ["NA", "007", "NA"]}
INPUT_COLUMNS["PREDICATE"] = ["r"] * 3
TUPLES = [("NA", "r", "7"), ("007", "r", 8), ("NA", "r", np.int64(7))]
EXPECTED = pa.table({"head": ["NA", "007", "NA"], "relation": ["r"] * 3, "tail": ["7", "8", "7"]})


@pytest.mark.parametrize(
    "triples",
    [
        INPUT_COLUMNS,
        TUPLES,
        np.array(TUPLES),
        pa.table(INPUT_COLUMNS),
        pa.table(INPUT_COLUMNS).to_pylist(),
        pd.DataFrame(INPUT_COLUMNS, index=[5, 3, 4]),
        pd.DataFrame(INPUT_COLUMNS).astype("category"),
        pd.DataFrame(TUPLES),
        datasets.Dataset.from_dict(INPUT_COLUMNS),
        datasets.Dataset.from_dict(INPUT_COLUMNS).class_encode_column("PREDICATE"),
        datasets.Dataset.from_dict(INPUT_COLUMNS).with_format("numpy", columns=["weight"]),
    ],
)
def test_every_input_type_yields_same_table(triples):
    assert to_triple_table(triples) == EXPECTED


def test_dataset_selection_and_order_are_preserved():
    dataset = datasets.Dataset.from_dict({name: list("abcdefgh") for name in TRIPLE_COLUMNS})
    selected = dataset.shuffle(seed=1).select([5, 0, 2])
    assert to_triple_table(selected).to_pylist() == list(selected)


def test_empty_list_yields_empty_table():
    assert to_triple_table([]) == EXPECTED.slice(0, 0)


@pytest.mark.parametrize(
    ("triples", "message"),
    [
        ([("a", "r", "b"), ("a", "r")], "Row 1"),
        (("abc", "def", "ghi"), "Row 0"),
        ([("a", "r", "b"), ("a", None, "b")], "Row 1 has no relation"),
        ([("a", "r", " ")], "Row 0 has no tail"),
        ([("a", "r", 1.5)], "1.5, a float"),
        ([("a", "r", "b"), ("a", "r", b"\xff")], "bytes"),
        (pd.DataFrame([("a", "r", "b"), (None, "r", "b")]), "Row 1 has no head"),
        ({"head": ["a"], "relation": ["r"], "end": []}, "differ in length"),
        ({"head": "a", "relation": "r", "tail": "b"}, "single value"),
        ({"x": ["a"], "y": ["r"], "z": ["b"]}, "'x', 'y', 'z'"),
        (None, "NoneType"),
    ],
)
def test_invalid_table_error_states_cause(triples, message):
    with pytest.raises(CabKgcError, match=message):
        to_triple_table(triples)


@pytest.mark.parametrize(
    ("triples", "columns", "relation"),
    [
        ({"n": [0.5], "Protein": ["b"], "Drug": ["a"]}, ["drug", "protein"], "Protein"),
        (pd.DataFrame({"Protein": ["b"], "Drug": ["a"]}), [2, 1], "Protein"),
        ([("a", "b")], [1, 2], "related_to"),
        ([("b", 0.5, "a", "r")], [3, 4, 1], "r"),
        ([{"x": "a", "y": "r", "z": "b"}], ["X", 2, "Z"], "r"),
    ],
)
def test_columns_argument_selects_by_name_or_position(triples, columns, relation):
    assert to_triple_table(triples, columns).to_pylist() == [
        {"head": "a", "relation": relation, "tail": "b"}
    ]


@pytest.mark.parametrize("pairs", [[("a", "b")], {"drug": ["a"], "target": ["b"]}])
def test_two_column_input_error_suggests_columns_option(pairs):
    with pytest.raises(CabKgcError, match="--columns HEAD TAIL"):
        to_triple_table(pairs)
