"""Inputs in which a marker, modifier or notation changes which triples they state."""

import json

import pandas as pd
import pytest

from cabkgc_hf.data.loading import load_data
from cabkgc_hf.errors import CabKgcError


def load_triples(source):
    tables = load_data(source).splits.values()
    return sorted(" ".join(row.values()) for table in tables for row in table.to_pylist())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<a>\t<r>\t<b>.\n<c>\t<r>\t<Inc.> .\n", ["<a> <r> <b>", "<c> <r> <Inc.>"]),
        ('<a>\t<r>\t"x"@en.\n<c>\t<r>\t<d>\n', ['<a> <r> "x"@en', "<c> <r> <d>"]),
        ("<a> <r> <b> .\n<c> <r> <d> .\n", ["<a> <r> <b>", "<c> <r> <d>"]),
        ("wd:a\tr\twd:b.\nwd:b\tr\twd:c.\n", ["wd:a r wd:b", "wd:b r wd:c"]),
        ("Ann\tr\tAcme Inc.\nBo\tr\tZeta Ltd.\n", ["Ann r Acme Inc.", "Bo r Zeta Ltd."]),
        ("Ann\tr\tBo.\nBo\tr\tAnn\n", ["Ann r Bo.", "Bo r Ann"]),
    ],
)
def test_statement_terminator_is_not_part_of_the_tail(write, text, expected):
    assert load_triples(write(text)) == expected


ARANGO_EDGE = {"_key": "1", "_id": "owns/1", "_from": "n/a", "_to": "n/b", "_rev": "x"}
EDGE = {"source": "n/a", "target": "n/b"}


@pytest.mark.parametrize(
    "record",
    [
        ARANGO_EDGE,
        {"type": 2300, "data": ARANGO_EDGE},
        {"type": 2300, "data": ARANGO_EDGE | {"_id": "edges/1", "type": "owns"}},
        {"type": "edge", "data": EDGE | {"type": "owns"}},
        {"type": "edge", **EDGE, "kind": "owns"},
        {"type": "owns", "data": EDGE},
    ],
)
def test_record_type_is_not_the_relation(write, record):
    assert load_triples(write(json.dumps(record), "dump.jsonl")) == ["n/a owns n/b"]


@pytest.mark.parametrize(
    ("modifiers", "is_asserted"),
    [
        ('{cardinality="0"} ! wing', False),
        ('{source="a, {b}", maxCardinality=0}', False),
        ('{minCardinality="0"}', False),
        ('{maxCardinality="2"}', False),
        ('{all_only="true"}', False),
        ('{gci_relation="part_of", gci_filler="X:3"}', False),
        ('{cardinality="10"}', True),
        ('{minCardinality="1", maxCardinality="2"}', True),
        ('{comment="once cardinality=0"}', True),
        ('! {cardinality="0"}', True),
    ],
)
def test_obo_modifiers_determine_whether_relationship_is_asserted(write, modifiers, is_asserted):
    text = f"[Term]\nid: X:1\nis_a: X:0\nrelationship: has_part X:2 {modifiers}\n"
    expected = ["X:1 has_part X:2"] * is_asserted + ["X:1 is_a X:0"]
    assert load_triples(write(text, "terms.obo")) == expected


@pytest.mark.parametrize("name", ["edges.tsv", "edges.jsonl"])
def test_kgx_qualifiers_distinguish_relations(tmp_path, name):
    frame = pd.DataFrame({"subject": "a", "predicate": ["affects"] * 3, "object": "b"}).assign(
        object_direction_qualifier=["increased", "increased", None],
        object_aspect_qualifier=["synthesis", "degradation", None],
        species_context_qualifier="mouse",
    )
    frame.to_csv(tmp_path / "edges.tsv", sep="\t", index=False)
    frame.to_json(tmp_path / "edges.jsonl", orient="records", lines=True)
    assert load_triples(tmp_path / name) == [
        "a affects b",
        "a affects+object_direction=increased+object_aspect=degradation b",
        "a affects+object_direction=increased+object_aspect=synthesis b",
    ]


def test_rdflib_objects_load_same_data_as_turtle_file(write):
    rdflib = pytest.importorskip("rdflib")
    text = """@prefix : <http://x/> . @prefix rdfs: <http://www.w3.org/2000/01/rdf-schema#> .
    @prefix owl: <http://www.w3.org/2002/07/owl#> .
    :cat rdfs:label "Katze"@de, "Cat"@en ; :legs 4 ; :chases :mouse ;
        rdfs:subClassOf [ owl:onProperty :eats ; owl:someValuesFrom :fish ] ."""
    expected = load_data(write(text, "cats.ttl"))
    graph, dataset = rdflib.Graph().parse(data=text), rdflib.Dataset()
    dataset.graph(rdflib.URIRef("http://x/g")).parse(data=text)
    result = graph.query("CONSTRUCT WHERE { ?s ?p ?o }")
    for source in (graph, dataset, list(graph), iter(graph), result, {"train": graph}):
        data = load_data(source)
        assert load_triples(data) == load_triples(expected)
        assert (data.entity_names, data.axioms) == (expected.entity_names, expected.axioms)
        assert data.literals_skipped == 1


def build_dated_frame(times):
    return pd.DataFrame({"head": range(len(times)), "relation": "r", "tail": "x", "time": times})


@pytest.mark.parametrize(
    "times",
    [
        ["2024.09", "2024.1", "2024.12"],
        ["2024.25", "2024.5", "2024.75"],
        ["2023.12", "2024.3", "2024.9"],
        ["2024-9", "2024-12", "2025"],
        ["2024.9", "2024-10-05", "2024.12"],
        ["2024.0", "202403.0", "2025.0"],
        ["1700000000.25", "1700000000.5", "1.8e+12"],
    ],
)
def test_parsed_timestamps_are_strictly_increasing(times):
    timestamps = load_data(build_dated_frame(times), time_column="").times["moment"].to_pylist()
    assert timestamps == sorted(set(timestamps))


@pytest.mark.parametrize(
    "times",
    [
        ["2024.9", "2024.12"],
        ["2024.1", "2024.10"],
        ["2024.9", "2024.10", "2025.01"],
        ["2024.5", "2024.45"],
        ["1.9", "1.10"],
        [20251, 202412],
        [2024.9, 2024.12, 2025.0],
    ],
)
def test_timestamps_with_ambiguous_order_are_rejected(tmp_path, times):
    frame = build_dated_frame(times)
    frame.to_csv(tmp_path / "facts.csv", index=False)
    frame.to_excel(tmp_path / "facts.xlsx", index=False)
    frame.to_parquet(tmp_path / "facts.parquet")
    for source in (frame, *tmp_path.iterdir()):
        with pytest.raises(CabKgcError, match=f"'{times[0]}' and '{times[1]}'.* ambiguous"):
            load_data(source, time_column="")
