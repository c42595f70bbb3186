"""Attribute values in a graph: their splits, merging, and saving with a model."""

import json
from collections import Counter

import numpy as np
import pytest

from cabkgc_hf import CabKgcError, load, load_data
from cabkgc_hf.graph.construction import build_graph
from cabkgc_hf.graph.merging import add_context_triples, add_training_triples
from cabkgc_hf.graph.serialization import deserialize_graph, get_graph_metadata, serialize_graph

ROADS = [(f"t{index}", "road_to", f"t{index + 1}") for index in range(30)]
AREAS = [(f"t{index}", "area", f"{index}.5") for index in range(31)]
NAMES = {"id": ["t0", "t1"], "name": ["Aston", "Bray"]}


def list_rows(graph, *columns):
    table = graph.attributes.to_table(graph.entities.ids)
    table = table.select(columns or ["entity", "attribute", "value"])
    return sorted(zip(*table.to_pydict().values(), strict=True))


@pytest.fixture(params=[add_context_triples, add_training_triples])
def merge(request):
    """Return a function that merges data into a graph, as `add` or `train --from` does."""
    return lambda graph, data, replace=False, **options: request.param(
        graph, load_data(data, **options), replace
    )


def test_hash_split_depends_on_entity_and_attribute_only():
    rows = [(f"t{town}", f"a{index}", "1") for town in range(30) for index in range(100)]
    columns = "entity", "attribute", "split"
    splits = list_rows(build_graph(load_data(ROADS, attributes=rows)), *columns)
    counts = Counter(split for *_, split in splits)
    assert counts == pytest.approx({"train": 2400, "validation": 300, "test": 300}, abs=60)
    changed = [(entity, attribute, "2") for entity, attribute, _ in rows[::-7]]
    assert {*list_rows(build_graph(load_data(ROADS, attributes=changed)), *columns)} < {*splits}


def test_given_splits_are_kept_when_values_change(merge, tmp_path):
    for name, rows in (("train", AREAS[20:]), ("valid", AREAS[10:20]), ("test", AREAS[:10])):
        (tmp_path / f"{name}.tsv").write_text("".join("\t".join(row) + "\n" for row in rows))
    graph = build_graph(load_data(ROADS, attributes=tmp_path))
    expected = sorted(
        (f"t{index}", ("test", "validation", "train")[min(index // 10, 2)]) for index in range(31)
    )
    assert list_rows(graph, "entity", "split") == expected
    graph = merge(graph, ROADS, attributes=[(*row[:2], "9") for row in AREAS])
    assert (list_rows(graph, "entity", "split"), list(graph.attributes.texts)) == (expected, ["9"])


def test_values_in_held_out_triple_files_remain_held_out():
    graph = build_graph(load_data({"train": ROADS + AREAS[5:], "test": ROADS[:1] + AREAS[:5]}))
    rows = list_rows(graph, "entity", "split")
    assert [row for row in rows if row[1] != "train"] == [(row[0], "test") for row in AREAS[:5]]


def test_single_new_row_follows_role_of_its_relation_in_graph(merge):
    graph = build_graph(load_data(ROADS + AREAS, nodes=NAMES))
    merged = merge(graph, [("Aston", "area", "7"), ("new", "area", "8")])
    assert list_rows(merged) == sorted([("t0", "area", "7"), ("new", "area", "8"), *AREAS[1:]])
    assert (len(merged.entities), len(merged.relations)) == (len(graph.entities) + 1, 1)
    graph = build_graph(load_data([*ROADS, ("t0", "area", "vast")]))
    merged = merge(graph, ROADS + AREAS)
    assert (len(merged.attributes), len(merged.known_triples)) == (0, len(ROADS + AREAS) + 1)


def test_target_relation_remains_relation():
    graph = build_graph(load_data(ROADS + AREAS), target_relation="area")
    assert (len(graph.attributes), len(graph.known_triples)) == (0, len(ROADS + AREAS))


def test_replacing_removes_values_and_their_texts(merge):
    graph = build_graph(load_data(ROADS + AREAS))
    smaller = merge(graph, ROADS[10:], replace=True)
    assert list_rows(smaller) == sorted(AREAS[10:])
    assert len(smaller.attributes.texts) == len(AREAS[10:])
    mottos = [("t3", "motto", "Onward")]
    assert list_rows(merge(graph, ROADS, replace=True, attributes=mottos)) == mottos
    assert not len(merge(graph, ROADS, attributes=False).attributes)


def test_type_follows_values_of_all_sources(merge, caplog):
    graph = build_graph(load_data(ROADS + AREAS))
    graph = merge(graph, ROADS, attributes=[("t0", "area", "1O")])
    assert set(list_rows(graph, "type")) == {("text",)} and "'area'" in caplog.text
    graph = merge(graph, ROADS, attributes=[("t0", "area", "10")])
    assert set(list_rows(graph, "type")) == {("number",)}


def test_unknown_entities_are_reported(caplog):
    rows = [("Aston", "area", "1"), ("Brey", "area", "2")]
    graph = build_graph(load_data(ROADS, nodes=NAMES, attributes=rows))
    assert list_rows(graph) == [("t0", "area", "1")]
    assert "Unknown entity 'Brey'. Did you mean 'Bray'" in caplog.text
    with pytest.raises(CabKgcError, match="uses no id or name of the graph"):
        build_graph(load_data(ROADS, attributes=rows))


@pytest.mark.parametrize(
    ("key", "corrupt"),
    [
        ("entity_indices", lambda array: array + 1),
        ("entity_indices", lambda array: array[::-1]),
        ("attribute_indices", lambda array: array - 1),
        ("text_indices", lambda array: array + 1),
        ("text_indices", lambda array: array[1:]),
        ("splits", lambda array: array + 3),
        ("types", lambda array: array + 4),
        ("texts.utf8", lambda array: np.full_like(array, 255)),
    ],
)
def test_corrupt_array_is_rejected(key, corrupt):
    graph = build_graph(load_data(ROADS + AREAS))
    arrays = serialize_graph(graph)
    arrays[f"attributes.{key}"] = corrupt(arrays[f"attributes.{key}"])
    with pytest.raises(ValueError):
        deserialize_graph(arrays, get_graph_metadata(graph))


def test_added_values_are_saved_and_declared_in_card(people_model, cabkgc, tmp_path):
    (values := tmp_path / "values.csv").write_text("town 1,e-mail,mayor@example.org\n")
    with_values, without_values = tmp_path / "with", tmp_path / "without"
    _, stdout, _ = cabkgc(
        "add", people_model, "--attributes", values, "--output", with_values, "--json"
    )
    assert json.loads(stdout)["attribute_values"] == 1
    assert list_rows(load(with_values).graph) == [("town 1", "e-mail", "mayor@example.org")]
    card = (with_values / "README.md").read_text()
    assert "1 attribute value, which may be personal data: ` e-mail `" in card
    cabkgc("add", with_values, "--no-attributes", "--output", without_values)
    assert b"mayor@" not in (without_values / "graph.safetensors").read_bytes()
    assert load(without_values).processor.fingerprint == load(people_model).processor.fingerprint
