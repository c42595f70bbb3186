"""Variants of the standard layouts that graph tools export."""

import json

import pytest

from cabkgc_hf.data.loading import load_data

FILM_PROPERTIES = {"title": "Heat", "start": "1995", "end": "1996"}
NODES = [
    {"type": "node", "id": "0", "labels": ["Film"], "properties": FILM_PROPERTIES},
    {"type": "node", "id": "1", "labels": ["Person"], "properties": {"name": "Al", "title": "Mr"}},
]
EDGE = {"type": "relationship", "id": "0", "label": "IN", "start": {"id": "1"}, "end": {"id": "0"}}
APOC_CSV = "_id,_labels,name,title,_start,_end,_type\n0,:Film,,Heat,,,\n1,:Person,Al,Mr,,,\n"


def to_json_lines(records):
    return "\n".join(map(json.dumps, records))


def collect_triples(data):
    return [tuple(row.values()) for table in data.splits.values() for row in table.to_pylist()]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("all.csv", APOC_CSV + ",,,,1,0,IN\n"),
        ("all.json", to_json_lines([*NODES, EDGE])),
        ("all.json", json.dumps([*NODES, EDGE])),
        ("all.json", json.dumps({"nodes": NODES, "rels": [EDGE]})),
        ("cskg.tsv", "id\tnode1\trelation\tnode2\tnode1;label\tnode2;label\ne\t1\tIN\t0\tAl\tHeat"),
    ],
)
def test_apoc_and_cskg_exports_yield_triples_and_names(write, name, text):
    data = load_data(write(text, name))
    assert (collect_triples(data), data.entity_names) == (
        [("1", "IN", "0")],
        {"0": "Heat", "1": "Al"},
    )


def test_apoc_relationships_load_without_nodes(write):
    data = load_data(write(to_json_lines([EDGE, EDGE | {"id": "1", "label": "MADE"}]), "rels.json"))
    assert sorted(collect_triples(data)) == [("1", "IN", "0"), ("1", "MADE", "0")]


def test_full_name_column_is_used_as_entity_name(write):
    nodes = write("ID,Full Name,Title\n1,Al Roy,Boss\n", "people.csv")
    assert load_data([("1", "knows", "2")], nodes=nodes).entity_names == {"1": "Al Roy"}


def test_plain_triples_are_not_detected_as_kgx(write):
    assert load_data(write("Subject,Predicate,Object\na,r,b\n", "facts.csv")).notes == (
        "facts.csv: head from 'Subject', relation from 'Predicate', tail from 'Object'.",
    )


def test_note_suggests_sibling_nodes_file(write):
    edges, nodes = write("a,r,b\n", "edges.csv"), write("id,name\na,Al\n", "nodes.csv")
    assert f"give --nodes {nodes}" in load_data(edges).notes[-1]
    assert not any("--nodes" in note for note in load_data(edges, nodes=nodes).notes)
