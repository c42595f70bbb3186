import gzip
import socket

import pyarrow as pa
import pytest

from cabkgc_hf.data.files import read_triples
from cabkgc_hf.data.loading import load_data
from cabkgc_hf.errors import CabKgcError

EX = "http://example.org/"
PREFIXES = f"""@prefix : <{EX}> .
@prefix rdfs: <http://www.w3.org/2000/01/rdf-schema#> .
@prefix skos: <http://www.w3.org/2004/02/skos/core#> .
"""
CATALOG = """
:b1 :by :anna ; :year 1999 ; :isbn "007" ; :in <http://example.org/places#S%C3%A3o_Paulo> .
:b1 rdfs:label "Der Wald"@de , "The Wood"@en , "Le Bois"@fr .
:anna skos:prefLabel "Anne"@fr , "Anna"@de .
:by rdfs:label "written by" .
:unused rdfs:label "In no fact" .
"""


def test_labels_become_names_and_other_literals_are_counted(write):
    data = load_data(write("\ufeff" + PREFIXES + CATALOG, "catalogue.ttl"))
    assert len(pa.concat_tables(data.splits.values())) == 2
    assert data.entity_names == {
        f"{EX}anna": "Anna",
        f"{EX}b1": "The Wood",
        f"{EX}places#S%C3%A3o_Paulo": "São_Paulo",
    }
    assert data.relation_names == {f"{EX}by": "written by", f"{EX}in": "in"}
    assert (data.literals_skipped, data.split_by_hash) == (2, True)


def test_ntriples_preserve_order_duplicates_and_blank_node_labels(write):
    text = f"# a dump\r\n_:x <{EX}r> <{EX}a b> .\r\n\r\n" * 2
    table = read_triples(write(gzip.compress(text.encode()), "dump.nt.gz"))
    assert table.to_pylist() == [{"head": "_:x", "relation": f"{EX}r", "tail": f"{EX}a b"}] * 2


def test_anonymous_node_ids_are_deterministic_and_distinct(write):
    first_path = write(PREFIXES + ":a :r [ :r :b ] , [ :r :b ] .", "one.ttl")
    second_path = write(PREFIXES + ":c :r [ :r :b ] .", "other.ttl")
    assert read_triples(first_path) == read_triples(first_path)
    heads = [
        head
        for path in (first_path, second_path)
        for head in read_triples(path)["head"].to_pylist()
    ]
    assert len({head for head in heads if head.startswith("_:")}) == 3


def test_rdf_directory_supplies_names_descriptions_and_types(write, tmp_path):
    write(PREFIXES + ':a :r :b . :c rdfs:label "Cleo" . :a rdfs:label "Al" .', "train.ttl")
    write(PREFIXES + ":b :r :c .", "test.ttl")
    write(f"{EX}a\tAlan\n", "entity_names.tsv")
    write(PREFIXES + ':r rdfs:label "knows" .', "relation_names.ttl")
    write(PREFIXES + ':a rdfs:comment "A cook" .', "entity_descriptions.ttl")
    write(PREFIXES + ":a a :Person ; :r :b .", "entity_types.ttl")
    data = load_data(tmp_path, descriptions=True)
    assert data.entity_names == {f"{EX}a": "Alan", f"{EX}b": "b", f"{EX}c": "Cleo"}
    assert data.relation_names == {f"{EX}r": "knows"}
    assert data.descriptions == {f"{EX}a": "A cook"}
    assert data.entity_types == {f"{EX}a": [f"{EX}Person"]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PREFIXES + ":a :r :b .\n:a other:r :b .", "not valid Turtle.* line 5"),
        ((PREFIXES + ":a :r :Москва-столица .").encode("cp1251"), "not UTF-8"),
        (PREFIXES + ":a :year 1999 .", "no training facts"),
    ],
)
def test_invalid_rdf_error_states_cause(write, content, message):
    with pytest.raises(CabKgcError, match=message):
        load_data(write(content, "facts.ttl"))


def test_relative_iris_are_independent_of_file_path(write):
    text = "@prefix here: <#> . here:a here:r <b> ."
    assert read_triples(write(text, "one.ttl")) == read_triples(write(text, "other.owl"))
    assert load_data(write(text, "one.ttl")).entity_names == {"#a": "a", "b": "b"}


def test_mul_label_ranks_after_english_and_comments_become_descriptions(write):
    text = """:a :r :b . :a rdfs:label "A"@de , "Any"@mul , "Plain" ; rdfs:comment "A cook" .
    :b rdfs:label "Any"@mul , "Bee"@en-GB ."""
    path = write(PREFIXES + text, "facts.ttl")
    data = load_data(path, descriptions=True)
    assert data.entity_names == {f"{EX}a": "Any", f"{EX}b": "Bee"}
    assert (data.descriptions, load_data(path).descriptions) == ({f"{EX}a": "A cook"}, {})


def test_owl_restrictions_yield_implied_triples_without_blank_nodes(write):
    text = """@prefix owl: <http://www.w3.org/2002/07/owl#> .
    :cat owl:equivalentClass [ owl:intersectionOf (
            :pet [ owl:onProperty :eats ; owl:someValuesFrom :mouse ] ) ] ;
        rdfs:subClassOf [ owl:onProperty :fears ; owl:allValuesFrom :dog ] ,
        [ owl:unionOf ( :tame :wild ) ] ,
        [ owl:onProperty :has ; owl:onClass :paw ; owl:qualifiedCardinality 4 ] ,
        [ owl:onProperty :has ; owl:onClass :fin ; owl:qualifiedCardinality 0 ] .
    [] a owl:Axiom ; owl:annotatedSource :cat ; owl:annotatedTarget :pet .
    :eats owl:propertyChainAxiom ( :hunts :is ) ."""
    rows = read_triples(write(PREFIXES + text, "cats.ttl")).to_pylist()
    assert {(row["relation"].split("/")[-1], row["tail"].removeprefix(EX)) for row in rows} == {
        ("rdf-schema#subClassOf", "pet"),
        ("eats", "mouse"),
        ("has", "paw"),
    }


@pytest.mark.parametrize("name", ["facts.jsonld", "facts.json"])
def test_remote_json_ld_context_is_not_fetched(write, name):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        url = f"http://127.0.0.1:{server.getsockname()[1]}/context"
        with pytest.raises(CabKgcError, match="Nothing is fetched"):
            load_data(write(f'{{"@context": "{url}", "@id": "a"}}', name))
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize("name", ["facts.rdf", "facts.graphml"])
@pytest.mark.parametrize(
    "entities",
    [
        '<!ENTITY e0 "ha">'
        + "".join(f'<!ENTITY e{level + 1} "{f"&e{level};" * 9}">' for level in range(4)),
        '<!ENTITY e4 "&e3;&e3;"><!ENTITY e3 "ha">',
        f'<!ENTITY e4 "{"ha" * 999}">',
        '<!ENTITY e4 SYSTEM "secret.txt">',
    ],
    ids=["nested", "forward", "long", "external"],
)
def test_expanding_and_external_xml_entities_are_rejected(write, name, entities):
    write("secret", "secret.txt")
    with pytest.raises(CabKgcError, match="XML entity"):
        load_data(write(f"<!DOCTYPE x [{entities}]><x>&e4;</x>", name))
