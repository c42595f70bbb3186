"""The mapping of a single table: inferred from values, written by `inspect`, and edited."""

import json
import random
import shlex

import pandas as pd
import pyarrow as pa
import pytest
from graph_layouts import WRITERS

from cabkgc_cli.main import main
from cabkgc_hf import CabKgcError, inspect, load_data

CHAIN = "".join(f"n{index},r,n{index + 1}\n" for index in range(40))


def collect_triples(data):
    rows = pa.concat_tables(data.splits.values()).to_pylist()
    return {" ".join(row.values()) for row in rows}


TABLE_CASES = {
    "labels beside ids": (
        "item,itemLabel,seat,seatLabel,area\nQ1,Ardia,Q7,Port,3.5\nQ2,Belia,Q8,Fort,4\n",
        {"Q1 seat Q7", "Q2 seat Q8"},
    ),
    "a key, categories and a hierarchy": (
        "Staff list;;;;\n;;;;\nid;name;team;manager_id;salary\n1;Ada;Red;;9,5\n2;Bo;Red;1;7\n"
        "Total;;;;16,5\n",
        {"1 team Red", "2 team Red", "2 manager 1"},
    ),
    "a reference by name": (
        "id,name,boss,age\n1,Ada,,50\n2,Bo,Ada,40\n3,Cy,Bo,30\n",
        {"2 boss 1", "3 boss 2"},
    ),
    "lists": (
        "title,year,genres\nUp,2009,Comedy|Drama\nHeat,1995,Drama\n",
        {"Up genres Comedy", "Up genres Drama", "Heat genres Drama"},
    ),
    "a relation under an unknown name": (
        "Drug,Action,Protein\nd1,binds,p1\nd2,binds,p1\nd2,blocks,p2\n",
        {"d1 binds p1", "d2 binds p1", "d2 blocks p2"},
    ),
    "a relation in another language": (
        "Quelle,Beziehung,Ziel\nn1,kennt,n2\nn1,kennt,n3\nn2,mag,n3\n",
        {"n1 kennt n2", "n1 kennt n3", "n2 mag n3"},
    ),
    "a key that is not first": (
        "continent,country,coast,area\nEast,Ardia,Grey,1.5\nEast,Belia,Grey,2\nWest,Cadia,Warm,3\n",
        {f"{country} continent East" for country in ("Ardia", "Belia")}
        | {"Cadia continent West", "Ardia coast Grey", "Belia coast Grey", "Cadia coast Warm"},
    ),
    "named ids with a value for each pair": (
        "DrugName,DrugID,IllName,IllID,Proof\nAa,D1,Flu,I1,weak\nAa,D1,Gout,I2,firm\n",
        {"D1 Ill I1", "D1 Ill I2"},
    ),
    "numbered endpoints between spaces": (
        "gene1 gene2 score\n" + "".join(f"g{index % 3} g{index} 900\n" for index in range(3, 15)),
        {f"g{index % 3} related_to g{index}" for index in range(3, 15)},
    ),
    "two numberings": (
        "user_id,item_id,rating\n1,1,5\n1,2,3\n2,1,4\n",
        {"user:1 item item:1", "user:1 item item:2", "user:2 item item:1"},
    ),
    "one numbering": (
        "user_id,friend_id\n1,2\n1,3\n2,3\n",
        {"1 friend 2", "1 friend 3", "2 friend 3"},
    ),
    "edges with a description and no relation": (
        "source,target,description,chunk_id\na,b,likes it,c1\nb,c,likes it,c1\n",
        {"a related_to b", "b related_to c"},
    ),
    "a stray copy of a column": ("node_1|node_2|edge|Edge\na|b|r|\nb|c|r|\n", {"a r b", "b r c"}),
    "optional dates": ('a\tr\tb\nb\tr\tc\t<since>\t"1957-##-##"\n', {"a r b", "b r c"}),
    "composite Neo4j ids": (
        ":START_ID,:START_ID,:TYPE,:END_ID,:END_ID\naa,11,R,bb,22\n",
        {"aa11 R bb22"},
    ),
}


@pytest.mark.parametrize(("text", "expected"), TABLE_CASES.values(), ids=TABLE_CASES)
def test_table_is_read_without_options(tmp_path, write, text, expected):
    data = load_data(path := write(text, "table.csv"))
    assert collect_triples(data) == expected
    inspect(path, tmp_path / "mapping.yaml")
    copy = write(text, "other.csv")
    assert collect_triples(load_data(copy, mapping=tmp_path / "mapping.yaml")) == expected


def test_integer_pairs_share_ids_if_none_links_to_itself():
    generator = random.Random(0)
    pairs = [(generator.randrange(30), generator.randrange(30)) for _ in range(400)]
    frame = pd.DataFrame(pairs, columns=["mentor_id", "pupil_id"])
    for columns in (None, list(frame)):
        assert inspect(frame, columns=columns)["entities"] == 60
        assert inspect(frame.query("mentor_id != pupil_id"), columns=columns)["entities"] == 30


def test_first_triple_with_a_relation_of_its_own_is_no_header(write):
    rows = "".join(f"{head},knows,{tail}\n" for head in ("Ann", "Bob", "Cat") for tail in "WXYZ")
    with pytest.raises(CabKgcError, match="If that row is a fact"):
        load_data(write(f"Root,type,Thing\n{rows}"))


def test_chosen_pair_is_not_named_after_a_format_column(write):
    path = write("_from,_to,how\na,b,x\n", "edges.csv")
    assert collect_triples(load_data(path, columns=["_from", "_to"])) == {"a related_to b"}


def build_sparql_results():
    bindings = [{"film": "F1", "filmLabel": "Up", "maker": "P1"}, {"film": "F2", "maker": "P1"}]
    terms = [{key: {"type": "uri", "value": text} for key, text in row.items()} for row in bindings]
    return {"head": {"vars": ["film", "filmLabel", "maker"]}, "results": {"bindings": terms}}


@pytest.mark.parametrize(
    "document",
    [
        build_sparql_results(),
        {"graph_dict": {"F1": [["maker", "P1"]], "F2": [["maker", "P1"]], "P1": []}},
        {"F1": {"maker": ["P1"]}, "F2": {"maker": "P1"}},
        [{"text": "...", "triples": [[key, "maker", "P1"]]} for key in ("F1", "F2")],
        {"entities": ["F1"], "relations": [["F1", "maker", "P1"], ["F2", "maker", "P1"]]},
        {
            "entities": [{"name": "F1", "type": "Film"}, {"name": "P1", "type": "Person"}],
            "relations": [{"source": key, "target": "P1", "type": "maker"} for key in ("F1", "F2")],
        },
    ],
)
def test_nested_json_is_read_from_a_file_and_from_memory(write, document):
    for source in (document, write(json.dumps(document), "graph.json")):
        assert collect_triples(load_data(source)) == {"F1 maker P1", "F2 maker P1"}


@pytest.mark.parametrize("edges_key", ["relationships", "edges"])
def test_entities_beside_a_list_of_edges_give_their_types(write, edges_key):
    document = {
        "entities": [{"name": "F1", "type": "Film"}, {"name": "P1", "type": "Person"}],
        edges_key: [{"source": key, "target": "P1", "type": "maker"} for key in ("F1", "F2")],
    }
    data = load_data(write(json.dumps(document), "graph.json"))
    assert collect_triples(data) == {"F1 maker P1", "F2 maker P1"}
    assert data.entity_types == {"F1": ["Film"], "P1": ["Person"]}


def test_sparql_statements_are_read_as_rdf():
    label = {"type": "literal", "value": "Ada", "xml:lang": "en"}
    ada, knows, rdfs_label = (
        {"type": "uri", "value": iri}
        for iri in ("urn:a", "urn:knows", "http://www.w3.org/2000/01/rdf-schema#label")
    )
    bindings = [{"s": ada, "p": knows, "o": ada}, {"o": label, "p": rdfs_label, "s": ada}]
    data = load_data({"head": {"vars": ["s", "p", "o"]}, "results": {"bindings": bindings}})
    assert (collect_triples(data), data.entity_names) == (
        {"urn:a urn:knows urn:a"},
        {"urn:a": "Ada"},
    )


def test_few_incomplete_rows_are_counted_and_many_are_an_error(write):
    data = load_data(write(f"head,relation,tail\n{CHAIN}a,,b\nTotal: 41\n"))
    assert len(collect_triples(data)) == 40
    assert data.notes[-1].endswith("2 incomplete lines passed over (lines 42, 43).")
    with pytest.raises(CabKgcError, match=r"line 42.*relation is empty.* 9 of 49 lines"):
        load_data(write(f"head,relation,tail\n{CHAIN}" + "a,,b\n" * 9))
    with pytest.raises(CabKgcError, match="line 42"):  # skipping it would lose a verdict
        load_data(write(f"head,relation,tail,verdict\n{CHAIN}a,,b,reject\n"))


def test_relation_is_symmetric_if_all_its_edges_are_undirected(write):
    text = "Source,Target,Type,Label\na,b,Undirected,r\nb,c,Undirected,s\nc,a,Directed,s\n"
    assert load_data(write(text)).axioms == (("r", "SymmetricProperty", ""),)


@pytest.mark.parametrize(
    ("nodes", "name", "types", "attributes"),
    [
        (
            "~id,code,city,desc,lat:double\n1,AB,Oslo,Oslo North,1.5\n2,CD,Rome,Rome South,2",
            "Oslo North",
            None,
            {"code", "city", "lat"},
        ),
        ("id,label\n1,Cook\n2,Cook\n3,Cook\n4,Maid", None, ["Cook"], set()),
        ("uuid,number,who\nx,1,Ada Ash\ny,2,Bo Birch", "Ada Ash", None, {"uuid"}),
        ("id,name,index\nx,Ada,1\ny,Bo,2", "Ada", None, set()),
        (":ID{label:Cook},name\n1,Ada\n2,Bo", "Ada", ["Cook"], set()),
        ("id,name,api_key\n1,Ada,k1\n2,Bo,k2", "Ada", None, set()),
    ],
)
def test_node_columns_are_found_from_their_values(write, nodes, name, types, attributes):
    data = load_data([("1", "r", "2"), ("2", "r", "1")], nodes=write(nodes, "people.csv"))
    assert (data.entity_names.get("1"), data.entity_types.get("1")) == (name, types)
    assert set(data.attributes["attribute"].to_pylist()) == attributes


def test_composite_neo4j_node_id_is_concatenated(tmp_path, write):
    write(":ID,:ID,name\naa,11,Ada\naa,22,Bo\n", "people.csv")
    write(":START_ID,:TYPE,:END_ID\naa11,R,aa22\n", "knows.csv")
    assert load_data(tmp_path).entity_names == {"aa11": "Ada", "aa22": "Bo"}


def test_named_entity_tables_beside_the_edges_are_nodes(tmp_path, write):
    write("source,target,type\np1,f1,owns\n", "relationships.csv")
    for name, row in (("people", "p1,Ada"), ("firms", "f1,Acme"), ("cars", "c1,Van")):
        write(f"id,name\n{row}\n", f"{name}.csv")
    data = load_data(tmp_path)
    assert data.entity_names == {"p1": "Ada", "f1": "Acme"}
    assert data.notes[-1] == "Files passed over: cars.csv."


def test_inductive_test_split_is_asked_in_the_inference_graph(tmp_path, write):
    for name, head in (("train", "a"), ("inference", "x"), ("inference_test", "y")):
        write(f"{head}\tr\tz\n", f"{name}.txt")
    data = load_data(tmp_path)
    assert [data[split]["head"].to_pylist() for split in ("train", "test")] == [["a", "x"], ["y"]]


@pytest.mark.parametrize("writer", WRITERS)
def test_written_mapping_reads_each_layout_alike(tmp_path, writer):
    names = {f"Q{index}": f"Entity {index}" for index in range(12)}
    triples = [(f"Q{index}", f"P{index % 2}", f"Q{(index + 5) % 12}") for index in range(12)]
    source = writer(tmp_path, triples, names)
    if mapping := inspect(source)["mapping"]:
        assert load_data(source, mapping=mapping) == load_data(source)


def test_ambiguous_table_is_read_after_following_the_advice(tmp_path, write, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("Farm,Crop,Buyer\nf1,oats,b1\nf1,rye,b1\nf2,rye,b2\n", "my sales.csv")
    assert main(["inspect", "my sales.csv"]) == 1
    command = shlex.split(capsys.readouterr().err.split("`")[1])
    assert main(command[1:]) == 1
    assert "mapping.yaml holds a draft" in capsys.readouterr().err
    draft = (tmp_path / "mapping.yaml").read_text()
    edited = draft.replace("Crop: unused", "Crop: {role: reference, relation: grows}")
    write(edited, "mapping.yaml")
    assert main(["inspect", "my sales.csv", "--mapping", "mapping.yaml", "--json"]) == 0
    (relation,) = json.loads(capsys.readouterr().out)["relations"]
    assert (relation["relation"], relation["facts"]) == ("grows", 3)
    assert main(command[1:]) == 1  # the edited mapping is not overwritten
    assert (tmp_path / "mapping.yaml").read_text() == edited


def test_inspect_prints_counts_and_examples(write, capsys):
    assert main(["inspect", str(write(TABLE_CASES["labels beside ids"][0]))]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["seat", "2", "Ardia", "Port"] in lines or ["seat", "2", "Belia", "Fort"] in lines
    assert ["area", "number", "2"] in [line[:3] for line in lines]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ("{a: head, c: tale}", "'tale'. Did you mean tail?"),
        ("{a: head, b: relation}", "Expected either a `key`"),
        ("{a: head, z: tail}", "the column 'z', but .* has only a, b, c"),
        ("{a: key, c: {role: reference, refers_to: other}}", "`refers_to` is 'other'"),
        ("{a: {role: key, refers_to: t}, c: reference}", "refers back to itself"),
        ("{a: key, c: {role: reference, relaton: r}}", "Did you mean relation?"),
        ("{a: key, c: name}", "gives no facts"),
        ("{a: key", "not valid YAML"),
    ],
)
def test_invalid_mapping_is_rejected(write, columns, message):
    mapping = write(f"tables:\n  t:\n    columns: {columns}\n", "mapping.yaml")
    with pytest.raises(CabKgcError, match=message):
        load_data(write("a,b,c\nx,r,y\n"), mapping=mapping)


def test_review_list_is_read_as_such_under_the_mapping_of_its_data(write):
    mapping = {"tables": {"pairs.csv": {"columns": {"a": "key", "b": "reference"}}}}
    data = load_data(write("head,relation,tail,verdict\nx,b,y,accept\n"), mapping=mapping)
    assert len(data.accepted_facts) == 1
