"""Graph tool exports: list-valued cells, pairs, subdirectories and tool-specific quoting."""

import json

import pytest

from cabkgc_hf.data.files import read_triples
from cabkgc_hf.data.loading import load_data
from cabkgc_hf.errors import CabKgcError


def collect_triples(data):
    tables = data.splits.values()
    return {" ".join(row.values()) for table in tables for row in table.to_pylist()}


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return directory


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("Q1\tP1\tQ8|Q9", {"Q1 P1 Q8", "Q1 P1 Q9"}),
        ("Q1|Q2\tP1|P2\tQ8", {"Q1 P1 Q8", "Q1 P2 Q8", "Q2 P1 Q8", "Q2 P2 Q8"}),
        ("Q1\tP1\t\"a|b\"|Q8|12|^2020-01-01|'c'@en|", {"Q1 P1 Q8"}),
        ("Q1\tP1\t1|2", set()),
        ("Q1\tP1\ta\\|b", {"Q1 P1 a\\|b"}),
    ],
)
def test_kgtk_list_expands_to_one_triple_per_item(write, row, expected):
    text = f"node1\tlabel\tnode2\nQ5\tP5\tQ6\n{row}\nQ5\tlabel\t'Fünf'@de|'A\\|B'@en\n"
    data = load_data(write(text, "graph.tsv"))
    assert collect_triples(data) == {"Q5 P5 Q6", *expected}
    assert data.entity_names == {"Q5": "A|B"}


def test_kgtk_list_label_is_not_assigned_to_items(write):
    text = "node1\tlabel\tnode2\tnode2;label\nQ1\tP1\tQ8|Q9\t'Eight'@en|'Nine'@en\n"
    assert load_data(write(text, "graph.tsv")).entity_names["Q9"] == "Q9"


@pytest.mark.parametrize(
    ("graph", "ids", "relations"),
    [
        ("", ["knows", "likes", "owns"], ["knows", "likes", "owns"]),
        ('id="G"', ["P31", "P279", "P31"], ["P31", "P279", "P31"]),
        ("", ["knows", "0", "knows"], ["knows", "related_to", "knows"]),
        ("", ["0", "1", "0"], ["related_to"] * 3),
        ("", ["e0", "e1", "e2"], ["related_to"] * 3),
        ('id="G"', ["ab", "ac", "ad"], ["related_to"] * 3),
    ],
)
def test_graphml_multigraph_keys_are_relations_but_edge_ids_are_not(write, graph, ids, relations):
    edges = "".join(
        f'<edge source="a" target="n{index}" id="{key}"/>' for index, key in enumerate(ids)
    )
    path = write(f"<graphml><graph {graph}>{edges}</graph></graphml>", "graph.graphml")
    assert read_triples(path)["relation"].to_pylist() == relations


@pytest.mark.parametrize(
    "text",
    ["Source,Target,Weight\na,b,2\n", "source;target\na;b\n", "Id,Target,Source,\n0,b,a,\n"],
)
def test_gephi_edge_list_without_relation_uses_default_relation(write, text):
    assert collect_triples(load_data(write(text, "edges.csv"))) == {"a related_to b"}


def test_text_column_with_source_and_target_is_the_relation(write):
    data = load_data(write("Source,Target,Verb\na,b,likes\n", "edges.csv"))
    assert collect_triples(data) == {"a likes b"}


@pytest.mark.parametrize("nodes", ["people.csv", "nodes/people.csv", "import/nodes/people.csv"])
@pytest.mark.parametrize("edges", ["", "relationships/", "import/rels/"])
def test_neo4j_files_are_found_in_subdirectories(tmp_path, nodes, edges):
    files = {
        nodes: "id:ID,name\na,Anna\nb,Ben\n",
        f"{edges}knows.csv": ":START_ID,:END_ID,:TYPE\na,b,KNOWS\n",
        f"{edges}readme.txt": "About\n",
        "negatives/knows.csv": ":START_ID,:END_ID,:TYPE\nb,a,KNOWS\n",
    }
    data = load_data(write_files(tmp_path, files))
    assert (collect_triples(data), data.entity_names) == ({"a KNOWS b"}, {"a": "Anna", "b": "Ben"})
    assert f"{edges}readme.txt" in data.notes[-1]


def test_subdirectory_names_determine_splits_and_relations(tmp_path):
    header = ":START_ID,:END_ID,:TYPE\n"
    files = {"train/r.csv": f"{header}a,b,R\n", "test/r.csv": f"{header}b,c,R\n"}
    data = load_data(write_files(tmp_path / "split", files))
    assert [data[split]["head"].to_pylist() for split in ("train", "test")] == [["a"], ["b"]]
    files = {"KNOWS/header.csv": ":START_ID,:END_ID", "KNOWS/part-0.csv": "a,b\n"}
    files |= {"OWNS-header.csv": ":START_ID,:END_ID", "OWNS-part000.csv": "b,c\n"}
    assert collect_triples(
        load_data(
            write_files(tmp_path / "parts", {"x/" + name: text for name, text in files.items()})
        )
    ) == {
        "a KNOWS b",
        "b OWNS c",
    }


def test_edges_file_takes_precedence_over_subdirectories(tmp_path):
    files = {"edges.csv": "a,r,b\n", "old/r.csv": ":START_ID,:END_ID,:TYPE\nx,y,R\n"}
    assert collect_triples(load_data(write_files(tmp_path, files))) == {"a r b"}


@pytest.mark.parametrize("separator", [";", "\t"])
def test_biocypher_export_yields_triples_names_and_types(tmp_path, separator):
    files = {
        "Protein-header.csv": ":ID;name;score:double;genes:string[];id;preferred_id;:LABEL",
        "Protein-part000.csv": "p1;'5'' end; \"long\"';4.3;'a|b';'p1';'uniprot';'Entity|Protein'\n",
        "Protein-part001.csv": "p2;'Two, too';;;'p2';'uniprot';Entity|Protein\n",
        "BINDS-header.csv": ":START_ID;id;source;:END_ID;:TYPE",
        "BINDS-part000.csv": "p1;;'x;y';p2;'BINDS'\n",
        "neo4j-admin-import-call.sh": "neo4j-admin import\n",
    }
    data = load_data(
        write_files(tmp_path, {name: text.replace(";", separator) for name, text in files.items()})
    )
    assert collect_triples(data) == {"p1 BINDS p2"}
    assert data.entity_names == {"p1": f'5\' end{separator} "long"', "p2": "Two, too"}
    assert data.entity_types == {key: ["Entity", "Protein"] for key in ("p1", "p2")}


def test_hetionet_json_yields_triples_names_and_types(write):
    nodes = [
        {"kind": "Gene", "identifier": 7, "name": "ABC", "data": {"source": "Entrez"}},
        {"kind": "Anatomy", "identifier": "U:1", "name": "liver", "data": {}},
    ]
    edge = {"source_id": ["Anatomy", "U:1"], "target_id": ["Gene", 7], "kind": "expresses"}
    edge |= {"direction": "both", "data": {"source": "Bgee", "unbiased": True}}
    document = {"metanode_kinds": ["Anatomy", "Gene"], "nodes": nodes, "edges": [edge]}
    data = load_data(write(json.dumps(document), "hetionet.json"))
    assert collect_triples(data) == {"Anatomy::U:1 expresses Gene::7"}
    assert data.entity_names == {"Gene::7": "ABC", "Anatomy::U:1": "liver"}
    assert data.entity_types["Gene::7"] == ["Gene"]


@pytest.mark.parametrize("separator", [" ", "\t"])
def test_sif_line_expands_to_one_triple_per_target(write, separator):
    text = "x\ny\nz\nw\na pp b c 1\nb pd c\n".replace(" ", separator)
    assert collect_triples(load_data(write(text, "g.sif"))) == {
        "a pp b",
        "a pp c",
        "a pp 1",
        "b pd c",
    }
    assert "(line 7)" in load_data(write(f"{text}a{separator}pp\n", "g.sif")).notes[-1]


def test_extra_columns_in_tabular_sif_file_are_not_targets(write):
    text = "source\tinteraction\ttarget\tweight\na\tpp\tb\t0.5\n"
    assert collect_triples(load_data(write(text, "g.sif"))) == {"a pp b"}
    with pytest.raises(CabKgcError, match="found 4"):
        load_data(write("".join(f"a{index}\tpp\tb\t0.{index}\n" for index in range(10)), "g.sif"))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("nodes.csv", "id,name\na,Anna\n"),
        ("nodes.csv", "a,Anna\nb,Ben\n"),
        ("people.csv", "id,name,type\nanna,Anna,cook\n"),
        ("people.csv", "personId:ID,born,:LABEL\na,1980,Person\n"),
        ("people.jsonl", '{"id": "a", "name": "Anna", "category": "cook"}\n'),
    ],
)
def test_nodes_file_passed_as_triples_is_reported(write, name, text):
    with pytest.raises(CabKgcError, match=f"looks like a nodes file.*--nodes .*{name}.*folder"):
        load_data(write(text, name))


def test_json_ld_result_is_independent_of_key_order(write):
    label = "http://www.w3.org/2000/01/rdf-schema#label"
    first_node = {"@id": "urn:a", label: "Anna", "urn:age": 7, "urn:knows": {label: "Someone"}}
    last_node = {"@id": "urn:b", "@type": "urn:Cook", "urn:knows": {"@id": "urn:a"}}
    for node in (last_node, dict(reversed(last_node.items()))):
        data = load_data(write(json.dumps([first_node, node]), "graph.jsonld"))
        assert (len(collect_triples(data)), data.literals_skipped) == (3, 1)
        assert sorted(data.entity_names.values()) == ["Anna", "Cook", "Someone", "b"]
