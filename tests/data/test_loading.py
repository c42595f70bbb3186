import gzip
import os
import subprocess
import sys

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cabkgc_hf.data.loading import load_data
from cabkgc_hf.errors import CabKgcError

CHAIN_TRIPLES = [(f"e{index}", "next", f"e{index + 1}") for index in range(2000)]


def collect_splits(data):
    return {
        split: [tuple(row.values()) for row in table.to_pylist()]
        for split, table in data.splits.items()
    }


def test_single_file_drops_duplicates_and_keeps_self_loops(tmp_path):
    (tmp_path / "mine.tsv").write_text("a\tr\tb\n" * 3 + "a\tr\ta\n")
    data = load_data(tmp_path / "mine.tsv")
    assert sorted(triple for split in collect_splits(data).values() for triple in split) == [
        ("a", "r", "a"),
        ("a", "r", "b"),
    ]
    assert (data.source, data.repeats_dropped, data.split_by_hash) == ("mine.tsv", 2, True)


def test_hash_split_is_about_80_10_10_and_stable_under_growth():
    small, grown = (
        collect_splits(load_data(CHAIN_TRIPLES[:200])),
        collect_splits(load_data(CHAIN_TRIPLES[::-1])),
    )
    assert [len(split) for split in grown.values()] == pytest.approx([1600, 200, 200], abs=50)
    for split in grown:
        assert small[split]
        assert set(small[split]) == set(grown[split]) & set(CHAIN_TRIPLES[:200])


@given(st.lists(st.tuples(*[st.sampled_from("abc")] * 3), min_size=1))
def test_deduplication_keeps_first_occurrence_order(triples):
    data = load_data({"train": triples})
    assert collect_splits(data)["train"] == list(dict.fromkeys(triples))
    assert data.repeats_dropped == len(triples) - len(set(triples))


def test_single_triple_is_assigned_to_train():
    assert all(
        collect_splits(load_data([triple]))["train"] == [triple] for triple in CHAIN_TRIPLES[:40]
    )


def test_hash_split_is_deterministic_across_processes():
    triples = CHAIN_TRIPLES[:200]
    code = (
        "from cabkgc_hf.data.loading import load_data\n"
        f"print([load_data(source)['test'].to_pylist() for source in ({triples}, 'countries')])"
    )
    subprocess_output = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": "7"}, text=True
    )
    assert subprocess_output.strip() == str(
        [load_data(source)["test"].to_pylist() for source in (triples, "countries")]
    )


def test_explicit_splits_are_preserved():
    rows = datasets.Dataset.from_dict({"head": ["b", "a"], "relation": ["r"] * 2, "tail": [1, 2]})
    data = load_data(datasets.DatasetDict(train=rows, dev=rows.select([1])))
    assert collect_splits(data) == {
        "train": [("b", "r", "1"), ("a", "r", "2")],
        "validation": [("a", "r", "2")],
        "test": [],
    }
    assert not data.split_by_hash
    assert load_data(data) is data


@pytest.fixture
def data_directory(tmp_path):
    directory = tmp_path / "countries"
    directory.mkdir()
    (directory / "train.csv.gz").write_bytes(gzip.compress(b"a,r,b\n"))
    (directory / "Dev.txt").write_text("b r c\n")
    (directory / "test_negatives.tsv").write_text("c\tr\ta\n")
    (directory / "entity_names.tsv").write_text("a\tAnna\nz\t\n")
    (directory / "relation_names.tsv").write_text("r\tknows\n")
    return directory


def test_directory_takes_precedence_over_dataset_name(data_directory, monkeypatch):
    monkeypatch.chdir(data_directory.parent)
    data = load_data("countries")
    assert collect_splits(data) == {
        "train": [("a", "r", "b")],
        "validation": [("b", "r", "c")],
        "test": [],
    }
    assert (data.entity_names, data.relation_names) == ({"a": "Anna", "z": "z"}, {"r": "knows"})


def test_descriptions_are_read_only_on_request(data_directory):
    with pytest.raises(CabKgcError, match="no entity descriptions"):
        load_data(data_directory, descriptions=True)
    (data_directory / "entity_descriptions.tsv").write_text("a\ta person\n")
    assert load_data(data_directory).descriptions == {}
    assert load_data(data_directory, descriptions=True).descriptions == {"a": "a person"}


@pytest.mark.parametrize(
    ("extra_file", "message"), [("valid.nt", "Dev.txt and valid.nt"), ("test.ods", "spreadsheet")]
)
def test_duplicate_or_unsupported_split_file_is_rejected(data_directory, extra_file, message):
    (data_directory / extra_file).write_text("a\tr\tc\n")
    with pytest.raises(CabKgcError, match=message):
        load_data(data_directory)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (".", "no train.tsv"),
        ("", "does not exist"),
        ("countries/Dev", "Did you mean countries/Dev.txt"),
        ("codexs", "Did you mean codex-s"),
        ("absent/facts.tsv", "does not exist"),
        ([], "no training facts"),
        ({"test": CHAIN_TRIPLES}, "no train split"),
        ({"train": CHAIN_TRIPLES, "holdout": CHAIN_TRIPLES}, "'holdout'"),
    ],
)
def test_invalid_source_error_states_cause(data_directory, monkeypatch, source, message):
    monkeypatch.chdir(data_directory.parent)
    with pytest.raises(CabKgcError, match=message):
        load_data(source)


def test_directory_supplies_types_and_negatives_except_test_negatives(data_directory):
    assert len(load_data(data_directory).false_facts) == 0
    (data_directory / "valid_negatives.jsonl").write_text('["b", "r", "a"]\n' * 2)
    (data_directory / "entity_types.csv").write_text(
        "Entity,Type\na,person\na,cook\nb,person\na,cook\n"
    )
    data = load_data(data_directory)
    assert data.false_facts.to_pylist() == [{"head": "b", "relation": "r", "tail": "a"}]
    assert data.entity_types == {"a": ["person", "cook"], "b": ["person"]}


def test_keyword_arguments_override_types_and_negatives(data_directory, write):
    (data_directory / "entity_types.tsv").write_text("a\tperson\n")
    (data_directory / "false_facts.tsv").write_text("b\tr\ta\n")
    types = {"b": "cook", 7: ["agent", "person"]}
    file_paths = write('{"b": "cook", "7": ["agent", "person"]}', "types.json"), write("c,r,c")
    for source in (data_directory, CHAIN_TRIPLES, load_data(data_directory)):
        for entity_types, negatives in ((types, [("c", "r", "c")]), file_paths):
            data = load_data(source, entity_types=entity_types, false_facts=negatives)
            assert data.entity_types == {"b": ["cook"], "7": ["agent", "person"]}
            assert data.false_facts["head"].to_pylist() == ["c"]


def test_columns_argument_applies_to_triple_files_but_not_name_files(tmp_path, write):
    write("Drug,Target\na,b\n", "train.csv")
    write('[{"Target": "c", "Drug": "a"}]', "test.json")
    write("Drug\tTarget\nb\ta\n", "false_facts.tsv")
    write("a,Aspirin\n", "entity_names.csv")
    data = load_data(tmp_path, columns=["drug", "target"])
    assert collect_splits(data)["train"] + collect_splits(data)["test"] == [
        ("a", "Target", t) for t in "bc"
    ]
    assert (len(data.false_facts), data.entity_names) == (1, {"a": "Aspirin"})


def test_entity_types_file_is_read_with_dataset_card(tmp_path, write):
    write("---\nconfigs: [{config_name: default, data_files: all.csv}]\n---\n", "README.md")
    write("a,r,b", "all.csv")
    write("a,person", "entity_types.csv")
    assert load_data(tmp_path).entity_types == {"a": ["person"]}


def test_unicode_equivalent_ids_are_merged(tmp_path):
    rows = [
        ("New York", "near to", "Jos\u00e9"),
        ("New\xa0York", "near\xa0to", "Jose\u0301"),
        ("New\xa0York", "near to", "Lone\xa0Star"),
    ]
    (path := tmp_path / "facts.csv").write_text("\n".join(map(",".join, rows)), "utf-8")
    data = load_data(path)
    triples = [tuple(row.values()) for table in data.splits.values() for row in table.to_pylist()]
    assert sorted(triples) == [rows[0], ("New York", "near to", "Lone\xa0Star")]
