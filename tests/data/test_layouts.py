"""A graph yields the same triples and names in every layout, with default arguments."""

import json
import logging
import random
import shlex
import subprocess
import sys
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pytest
from graph_layouts import WRITERS, kgx_tsv, strip_id_prefix
from hub_server import HubServer
from pyarrow import parquet

from cabkgc_hf.data.files import read_triples
from cabkgc_hf.data.loading import load_data
from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.tasks.data_input import log_data_summary

NAMES = {f"Q{index}": f"Name {index}" for index in range(30)}
NAMES |= {"Q0": "Genève, la ville", "Q1": 'D\'Arcy "Ace" <B> & Co!'}
_rng = random.Random(0)
TRIPLES = [
    (entity_id, f"P{index % 3}", _rng.choice([*NAMES]))
    for index, entity_id in enumerate([*NAMES] * 3)
]


def collect_triples(data):
    return {tuple(row.values()) for table in data.splits.values() for row in table.to_pylist()}


def assert_same_graph(data, triples, names):
    assert {tuple(map(strip_id_prefix, triple)) for triple in collect_triples(data)} == set(triples)
    assert {
        strip_id_prefix(entity_id): name for entity_id, name in data.entity_names.items()
    } == names


@pytest.mark.parametrize("writer", WRITERS)
def test_every_layout_yields_same_graph(writer, tmp_path):
    assert_same_graph(load_data(writer(tmp_path, TRIPLES, NAMES)), TRIPLES, NAMES)


@pytest.mark.parametrize("writer", WRITERS)
def test_codex_s_round_trips_in_every_layout(writer, tmp_path, benchmark_data):
    codex = load_data(benchmark_data / "codex-s")
    triples = sorted(collect_triples(codex))
    assert_same_graph(
        load_data(writer(tmp_path, triples, codex.entity_names)), triples, codex.entity_names
    )


def test_preview_reports_used_and_skipped_columns_and_files(tmp_path, write, caplog):
    kgx_tsv(tmp_path, TRIPLES, NAMES)
    write("id,name,description\nQ0,Genève,A city\n".encode("cp1252"), "merged-kg_nodes.tsv")
    write("", "stats.yaml")
    with caplog.at_level(logging.INFO, "cabkgc_hf"):
        log_data_summary(data := load_data(tmp_path))
    for expected_text in (
        "KGX layout; head from 'subject', relation from 'predicate'",
        "Columns passed over: 'id', 'relation'",
        "Files passed over: stats.yaml",
        "read as Windows-1252, as in 'Q0,Genève,A city'",
        "1 entity has a description. To use them, give --descriptions",
    ):
        assert expected_text in caplog.text
    assert (data.descriptions, data.split_by_hash) == ({}, True)
    assert load_data(tmp_path, descriptions=True).descriptions == {"Q0": "A city"}


@pytest.mark.parametrize(
    ("name", "nodes"),
    [
        ("n.tsv", "My nodes\nID\tCategory\tName\na\tcook|person\tAnna\nb\t\t\n"),
        ("n.csv", "rdfs:label,key:ID,:LABEL\nAnna,a,cook;person\n,b\n"),
        ("n.csv", "node_index,node_id,node_type,node_name\na,1,cook|person,Anna\nb,1,,\n"),
        ("n.jsonl", '{"id": "b"}\n{"id": "a", "name": "Anna", "category": ["cook", "person"]}'),
        (
            None,
            pd.DataFrame({"id": [*"ab"], "name": ["Anna", None], "type": [["cook", "person"], []]}),
        ),
    ],
)
def test_nodes_argument_supplies_names_and_types(write, name, nodes):
    data = load_data(write("a,knows,b\n"), nodes=write(nodes, name) if name else nodes)
    assert data.entity_names == {"a": "Anna", "b": "b"}
    assert data.entity_types == {"a": ["cook", "person"]}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Source,Target,Type,Weight\na,b,Undirected,2\n", {("a", "related_to", "b")}),
        ("Source,Target,Type,Kind,Label\na,b,Directed,owns,\n", {("a", "owns", "b")}),
        (
            "Source,Target,Type,Label\na,b,Directed,x\nb,a,Directed,\n",
            {("a", "x", "b"), ("b", "related_to", "a")},
        ),
        (
            "source,target,type\na,b,owns\nb,c,directed\n",
            {("a", "owns", "b"), ("b", "directed", "c")},
        ),
        ("source,target,type,label\na,b,owns,1\nb,c,owns,0\n", {("a", "owns", "b")}),
        ("head,label,relation,type,tail\na,x,owns,y,b\n", {("a", "owns", "b")}),
        ("subject,relation,predicate,object\na,RO:1,owns,b\n", {("a", "owns", "b")}),
        (":START_ID(Cat),:END_ID(Dog),:TYPE\n1,1,SEES\n", {("Cat:1", "SEES", "Dog:1")}),
        ("relation,x_id,x_type,y_id,y_type\nr,1,drug,1,gene\n", {("drug:1", "r", "gene:1")}),
        (
            "source,target,type\n" + "a,b,DIRECTED\n" * 300 + "c,b,WROTE\n",
            {("a", "DIRECTED", "b"), ("c", "WROTE", "b")},
        ),
        ("id,node1,label,node2\n1,1,likes,tea\n", {("1", "likes", "tea")}),
        ("node1,label,node2\n1,next,2\n", {("1", "next", "2")}),
        ("# a, b, c\n" * 300 + "head,relation,tail\n#metoo,r,b\n", {("#metoo", "r", "b")}),
        ("#metoo,r,b\n#head,r,c\n", {("#metoo", "r", "b"), ("#head", "r", "c")}),
        ("# made today\n#head\trelation\ttail\na\tr\tb\n", {("a", "r", "b")}),
        ("head,relation,tail\na,r,b\n\ufeffHead,Relation,Tail\n", {("a", "r", "b")}),
        ("sep=;\na,b;r,s;c,d\n", {("a,b", "r,s", "c,d")}),
        (
            '"a, b"\t"Heroes"\t"5"" disk"\n"c\tr\td\n',
            {("a, b", '"Heroes"', '5" disk'), ('"c', "r", "d")},
        ),
    ],
)
def test_header_determines_column_roles(write, text, expected):
    assert collect_triples(load_data(write(text))) == expected


def test_kgtk_literals_and_qualifiers_are_not_triples(write):
    rows = [
        *("id node1 label node2", "e1 Q1 P1 Q2", "e2 e1 P2 Q3", "e3 Q1 P3 12.5kg"),
        *('e4 Q1 P4 "a,b"', "e5 Q1 P5 @48.8/2.3", "e6 Q1 P6 ^1953-01-01T00:00:00Z/9"),
        *("e7 Q1 label 'Genf'@de|'Geneva'@en", "e8 P1 label 'near'@en", "e9 Q2 description 'x'@en"),
    ]
    data = load_data(write("\n".join(rows).replace(" ", "\t")), descriptions=True)
    assert collect_triples(data) == {("Q1", "P1", "Q2")}
    assert (data.entity_names, data.relation_names) == ({"Q1": "Geneva"}, {"P1": "near"})
    assert data.descriptions == {"Q2": "x"}


@pytest.mark.parametrize(
    "text",
    [
        "".join(f"{h}\t{t}\t{r}\n" for h, r, t in TRIPLES),
        "".join(f"{r},{h},{t}\n" for h, r, t in TRIPLES),
        "head,relation,tail\n" + "".join(f"{h},{t},{r}\n" for h, r, t in TRIPLES),
        "from,to,label,type\n" + "".join(f"{h},{t},x,{r}\n" for h, r, t in TRIPLES),
        "head,tail,Relation,predicate\n" + "".join(f"{h},{t},{r},x\n" for h, r, t in TRIPLES),
    ],
    ids=["last", "first", "mislabelled", "type or label", "relation or predicate"],
)
def test_columns_suggested_by_error_load_expected_triples(write, text):
    with pytest.raises(CabKgcError, match=r"holds entities|equal claim") as error_info:
        load_data(path := write(text))
    columns = shlex.split(str(error_info.value).split("--columns")[1])[:3]
    assert collect_triples(load_data(path, columns=[name.rstrip(".") for name in columns])) == set(
        TRIPLES
    )


def test_numeric_entities_in_relation_column_are_detected(write):
    numeric_triples = [[cell[1:] for cell in triple] for triple in TRIPLES]
    assert len(collect_triples(load_data(numeric_triples))) == len(set(TRIPLES))
    with pytest.raises(CabKgcError, match="--columns 1 3 2"):
        load_data([(h, t, r) for h, r, t in numeric_triples])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"entity_names.tsv": "Anna\ta\nBob\tb\n"}, "names no entity.*swap"),
        ({"nodes.csv": "id,name\nx,Xaver\n"}, "names no entity.*'x'"),
        ({"nodes.csv": "id,name\na,Cook\nb,Cook\nc,Cook\n"}, "3 of its 3 entities one name"),
        ({"entity_names.csv": "a,Cook\nb,Cook\nc,Cook\n"}, "3 of its 3 entities one name"),
        ({"nodes.csv": "id,name\na,Anna\na,Al\n"}, "'a' twice"),
        ({"old_edges.csv": "a,r,c\n"}, "edges.csv and old_edges.csv"),
        ({"edges.csv": "head,relation,tail\na,r,b\nhead,tail,relation\n"}, "another order"),
        ({"train2id.txt": "1\n0 5 0\n", "entity2id.txt": "1\na\t0\n"}, "tail '5', which entity2id"),
    ],
)
def test_inconsistent_directory_is_rejected(tmp_path, write, files, message):
    for name, text in ({"edges.csv": "a,r,b\n"} | files).items():
        write(text, name)
    with pytest.raises(CabKgcError, match=message):
        load_data(tmp_path)


def test_held_out_and_negative_edge_files_are_excluded_from_train_split(tmp_path, write):
    for name, tail in (("edges", "b"), ("test_edges", "c"), ("negative_edges", "d")):
        write(f"a,r,{tail}\n", f"{name}.csv")
    data = load_data(tmp_path)
    assert [table["tail"].to_pylist() for table in data.splits.values()] == [["b"], [], ["c"]]


def test_alternative_file_names_are_recognized(tmp_path, write):
    write("a,r,b\n", "edges_v2.csv")
    write("id,name\na,Anna\n", "entities.csv")
    data = load_data(tmp_path)
    assert (collect_triples(data), data.entity_names) == ({("a", "r", "b")}, {"a": "Anna"})


def test_neo4j_relation_defaults_to_file_name(tmp_path, write):
    write(":ID(Cat),name\n1,Tom\n", "cats.csv")
    write(":ID(Mouse),name\n1,Jerry\n", "mice.csv")
    write(":START_ID(Cat),:END_ID(Mouse)\n1,1\n", "chases.csv")
    write(":START_ID(Mouse),:END_ID(Cat)\n1,1\n", "fools.csv")
    data = load_data(tmp_path)
    assert collect_triples(data) == {("Cat:1", "chases", "Mouse:1"), ("Mouse:1", "fools", "Cat:1")}
    assert data.entity_names == {"Cat:1": "Tom", "Mouse:1": "Jerry"}


@pytest.mark.parametrize(
    ("document", "expected_triple"),
    [
        (
            {
                "nodes": [{"name": "A"}, {"name": "B"}],
                "links": [{"source": 0, "target": 1, "value": 2}],
            },
            ("0", "related_to", "1"),
        ),
        (
            {
                "elements": {
                    "nodes": [{"data": {"id": "a", "name": "A"}}],
                    "edges": [{"data": {"source": "a", "target": "b", "interaction": "pp"}}],
                }
            },
            ("a", "pp", "b"),
        ),
    ],
)
def test_d3_and_cytoscape_node_link_json_is_read(write, document, expected_triple):
    data = load_data(write(json.dumps(document), "graph.json"))
    assert (collect_triples(data), data.entity_names[expected_triple[0]]) == (
        {expected_triple},
        "A",
    )


def test_two_possible_relations_require_columns_argument(write):
    path = write(
        '{"links": [{"source": "a", "target": "b", "how": "owns", "why": "gift"}]}', "g.json"
    )
    with pytest.raises(CabKgcError, match=r"'how' and 'why'.*--columns source how target"):
        load_data(path)
    assert collect_triples(load_data(path, columns=["source", "how", "target"])) == {
        ("a", "owns", "b")
    }


def test_graphml_defaults_and_yed_labels_are_read(write):
    text = """<graphml xmlns:y="urn:y"><key id="k" for="edge" attr.name="type">
    <default>owns</default></key>
    <key id="s" for="edge" attr.name="source"/><graph><node id="a"><data key="g"><y:ShapeNode>
    <y:NodeLabel>Anna</y:NodeLabel></y:ShapeNode></data></node>
    <edge source="a" target="b"><data key="s">a book</data></edge></graph></graphml>"""
    data = load_data(write(text, "graph.xml"))
    assert (collect_triples(data), data.entity_names) == ({("a", "owns", "b")}, {"a": "Anna"})


def test_obo_terms_yield_triples_descriptions_and_types(write):
    text = """[Term]\nid: X:1\nname: wing\n\ndef: "A \\"limb\\"." [PMID:1]\nnamespace: anatomy
is_a: X:2 {source="x"} ! limb\n[Term]\nid: X:3\nis_obsolete: true\nis_a: X:2
[Typedef]\nid: part_of\nname: part of\nis_a: overlaps\n"""
    data = load_data(write(text, "x.obo"), descriptions=True)
    assert collect_triples(data) == {("X:1", "is_a", "X:2")}
    assert (data.descriptions, data.entity_types) == ({"X:1": 'A "limb".'}, {"X:1": ["anatomy"]})
    with pytest.raises(CabKgcError, match="not valid OBO"):
        load_data(write("[Term]\nno tag here\n", "x.obo"))


def test_partitioned_parquet_with_decimal_and_binary_view_columns_is_read(tmp_path):
    columns = {"head": pa.array([Decimal("7.00")]), "tail": pa.array([b"b"], pa.binary_view())}
    try:
        parquet.write_table(pa.table(columns), pa.BufferOutputStream())
    except pa.ArrowNotImplementedError:
        pytest.skip("this version of pyarrow cannot write binary views to Parquet")
    for relation in ("007", "a%2Fb"):
        (tmp_path / f"relation={relation}").mkdir()
        parquet.write_table(pa.table(columns), tmp_path / f"relation={relation}" / "0.parquet")
    assert collect_triples(load_data(tmp_path)) == {("7", "007", "b"), ("7", "a/b", "b")}
    assert len(read_triples(tmp_path)) == 2


@pytest.mark.parametrize(
    "config",
    [
        "data_dir: graph",
        "data_files: [{split: train, path: 'graph/**/train*'}, {split: test, path: '**/test.csv'}]",
    ],
)
def test_dataset_card_data_dir_and_recursive_globs_are_resolved(tmp_path, write, config):
    write(f"---\nconfigs: [{{config_name: default, {config}}}]\n---\n", "README.md")
    (tmp_path / "graph" / "2024").mkdir(parents=True)
    write("a,r,007\n", "graph/2024/train.csv")
    write("a,r,c\n", "graph/test.csv")
    data = load_data(tmp_path)
    assert [table["tail"].to_pylist() for table in data.splits.values()] == [["007"], [], ["c"]]


def test_hub_datasets_with_data_dir_or_kgx_files_are_loaded(tmp_path):
    card = b"---\nconfigs: [{config_name: default, data_dir: graph}]\n---\n"
    files = {"README.md": card, "graph/train/1.csv": b"a,r,b", "graph/test.csv": b"a,r,c"}
    kgx = {"kg_edges.tsv": b"a\tr\tb", "kg_nodes.tsv": b"id\tname\na\tAnna"}
    code = """if True:
        from cabkgc_hf.data.loading import load_data
        assert load_data("tester/deep")["train"]["tail"].to_pylist() == ["b"]
        assert load_data("tester/kgx").entity_names == {"a": "Anna"}
    """
    with HubServer() as hub:
        hub.add_repo("tester/deep", "dataset", files | {"other/train.csv": b"x,r,y"})
        hub.add_repo("tester/kgx", "dataset", kgx)
        subprocess.run([sys.executable, "-c", code], env=hub.build_env(tmp_path), check=True)
