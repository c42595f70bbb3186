from collections import Counter

import pytest

import cabkgc_hf
from cabkgc_hf.server.reviewing import VerdictManager
from cabkgc_hf.server.verdicts import get_row_triple

PREFIXES = """
@prefix : <http://x/> . @prefix owl: <http://www.w3.org/2002/07/owl#> .
@prefix rdfs: <http://www.w3.org/2000/01/rdf-schema#> .
"""
ONTOLOGY = """
:capital a owl:FunctionalProperty, owl:InverseFunctionalProperty ; rdfs:label "capital" ;
  rdfs:domain :Country ; rdfs:range :City ; owl:inverseOf :capitalOf .
:borders a owl:SymmetricProperty . :bornIn rdfs:domain :Person ; rdfs:range :Place .
:City rdfs:subClassOf :Place . :Country rdfs:subClassOf :Place . :Poet rdfs:subClassOf :Person .
[] a owl:AllDisjointClasses ; owl:members (:Person :Place :Ship) . :Ship rdfs:label "a ship" .
"""
COUNTRY_COUNT = 40


def generate_statements():
    for n in range(COUNTRY_COUNT):
        yield f":land{n} a :Country ; :borders :land{(n + 1) % COUNTRY_COUNT}"
        for town in range(3):
            yield f":town{n}-{town} a :City ; :in :land{n}"
            yield f":poet{n}-{town} a :Poet ; :bornIn :town{n}-{town}"
        if n >= 5:
            yield f":land{n} :capital :town{n}-0"
        if n >= 30 or n == 0:
            yield f":town{n}-0 :capitalOf :land{n}"


def write_graph(directory, extra_statements="", ontology=ONTOLOGY):
    (directory / "graph.ttl").write_text(
        PREFIXES + ontology + " .\n".join(generate_statements()) + " .\n" + extra_statements
    )
    return directory / "graph.ttl"


def get_local_names(row):
    return tuple(
        row[slot].rpartition("/")[2].rpartition("#")[2] for slot in ("head", "relation", "tail")
    )


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("schema")
    cabkgc_hf.train(write_graph(directory), directory / "model", effort=0, name_encoder=None)
    return cabkgc_hf.load(directory / "model")


def test_axioms_are_excluded_from_triples_and_entities(model):
    assert sorted(model.graph.relations.names) == sorted(
        ["bornIn", "borders", "capital", "capitalOf", "in", "subClassOf", "type"]
    )
    assert not {"capital", "FunctionalProperty", "a ship"} & set(model.graph.entities.names)


def test_completions_satisfy_ontology_and_are_mutually_consistent(model):
    triples = [
        get_local_names(row)
        for row in model.complete(top=3000, max_entailed=0, explain=False)["facts"]
    ]
    capitals = [
        (h, t) if r == "capital" else (t, h) for h, r, t in triples if r.startswith("capital")
    ]
    assert capitals and {country for country, _ in capitals if country.startswith("land")} <= {
        f"land{n}" for n in range(1, 5)
    }
    assert all(max(Counter(side).values()) == 1 for side in zip(*capitals, strict=True))
    assert not any(
        h.startswith(("town", "land"))
        and (r == "bornIn" or (r, t) in (("type", "Person"), ("type", "Poet")))
        for h, r, t in triples
    )
    # A domain or range alone excludes nothing: no axiom makes Country and City disjoint.
    assert model.score(("land1", "capital", "land2"))["probability"] > 1e-12


def test_entailed_triples_have_probability_one_and_are_capped(model):
    result = model.complete(top=100)
    entailed_rows = [row for row in result["facts"] if row["probability"] == 1]
    # Symmetric triples, inverses in both directions, and the superclass of each country, town and
    # poet.
    assert result["entailed"] == COUNTRY_COUNT + 25 + 1 + 7 * COUNTRY_COUNT
    assert entailed_rows == result["facts"][:10] and len(result["facts"]) == 100
    assert {get_local_names(row)[1] for row in entailed_rows} == {
        "borders",
        "capital",
        "capitalOf",
        "type",
    }
    assert all(
        row["reasons"][0]["text"].startswith("Certain, by the schema") for row in entailed_rows
    )
    assert all(entry["probability"] == 1 for entry in model.score(entailed_rows))
    for one_end in (False, True):
        top_answer = model.predict(("land7", "borders"), one_end=one_end, explain=True)["answers"][
            0
        ]
        assert (top_answer["name"], top_answer["probability"]) == ("land6", 1)
    assert top_answer["reasons"][0]["text"].endswith(
        "land6 [borders] land7, and that relation is symmetric."
    )
    assert model.score(("land7", "capital", "town7-1"))["probability"] < 1e-12


def test_audit_reports_exactly_the_ontology_violations(tmp_path):
    extra_statements = (
        ":land7 :capital :town9-1 . :town3-1 :bornIn :town3-2 . :poet1-1 :bornIn :poet2-2 ."
    )
    extra_statements += " :stranger :bornIn :land3 ."
    result = cabkgc_hf.audit(write_graph(tmp_path, extra_statements), name_encoder=None)
    texts = {get_local_names(row): row["reasons"][0]["text"] for row in result["facts"][:4]}
    assert result["breaking_schema"] == 4 and texts == {
        (
            "land7",
            "capital",
            "town9-1",
        ): "Breaks the schema: [capital] allows one tail for a head, and land7 [capital] town7-0.",
        (
            "land7",
            "capital",
            "town7-0",
        ): "Breaks the schema: [capital] allows one tail for a head, and land7 [capital] town9-1.",
        (
            "town3-1",
            "bornIn",
            "town3-2",
        ): "Breaks the schema: town3-1 has the type City, and that type is disjoint from "
        "Person, the domain of [bornIn].",
        (
            "poet1-1",
            "bornIn",
            "poet2-2",
        ): "Breaks the schema: poet2-2 has the type Poet, and that type is disjoint from "
        "Place, the range of [bornIn].",
    }
    assert list(texts)[-1] == ("land7", "capital", "town7-0")


def test_ontology_can_be_added_as_prefixed_triples(tmp_path):
    base_model = cabkgc_hf.load(write_graph(tmp_path, ontology=""), name_encoder=None)
    query = "land7", "borders", "land6"
    ontology_model = base_model.add([("http://x/borders", "rdf:type", "owl:SymmetricProperty")])
    assert base_model.score(query)["probability"] < ontology_model.score(query)["probability"] == 1
    assert len(ontology_model.graph.entities) == len(base_model.graph.entities)


def test_evaluate_reports_type_triples_separately(model, cabkgc):
    report = model.evaluate(per_relation=True)
    metrics_by_relation = {entry["name"]: entry["both"] for entry in report["relations"].values()}
    assert report["types"]["both"] == metrics_by_relation.pop("type")
    assert report["both"]["count"] == sum(entry["count"] for entry in metrics_by_relation.values())
    assert report["baseline"]["both"]["count"] == report["both"]["count"]
    assert model.evaluate(relations="type")["both"] == report["types"]["both"]
    assert "rdf:type" in cabkgc("evaluate", model.origin[0])[1]


def generate_equivalent_statements():
    for n in range(200):
        yield f":poet{n} :wrote :book{n} . :book{n} :author :poet{n} . :poet{n} :in :land{n % 9}"
        yield f":poet{n} :spouse :mate{n}" + f" . :mate{n} :spouse :poet{n}" * (n % 3 == 0)


EQUIVALENCE_AXIOMS = ":wrote owl:inverseOf :author . :spouse a owl:SymmetricProperty .\n"


@pytest.fixture
def equivalence_graph_file(tmp_path):
    (tmp_path / "twins.ttl").write_text(
        PREFIXES + EQUIVALENCE_AXIOMS + " .\n".join(generate_equivalent_statements()) + " ."
    )
    return tmp_path / "twins.ttl"


@pytest.mark.parametrize("target", [None, "wrote", "author", "spouse"])
@pytest.mark.parametrize("split_by", ["fact", "head", "tail"])
def test_equivalent_triples_do_not_leak_across_splits(equivalence_graph_file, split_by, target):
    options = {"name_encoder": None, "split_by": split_by, "target_relation": target}
    graph = cabkgc_hf.CabKgcProcessor.from_data(equivalence_graph_file, **options).graph
    pairs = [
        {frozenset(triple[::2]) for triple in triples.tolist()} for triples in graph.splits.values()
    ]
    assert all(pairs) and sum(map(len, pairs)) == len(set().union(*pairs))


def test_reject_removes_equivalent_triples_and_their_entailment(equivalence_graph_file):
    model = cabkgc_hf.load(equivalence_graph_file, name_encoder=None)
    reviewed_model = model.reject([("poet1", "wrote", "book1"), ("mate3", "spouse", "poet3")])
    for entry in reviewed_model.score([("book1", "author", "poet1"), ("poet3", "spouse", "mate3")]):
        assert not entry["known"] and entry["probability"] < 1
    assert reviewed_model.score(("mate3", "spouse", "poet3"))["probability"] < 1
    texts = [rule["text"] for rule in model.rules(top=1000)]
    assert not [text for text in texts if "then" in text and "spouse (backwards)" in text]


def test_wrong_type_flags_only_type_triples_and_can_be_rejected(tmp_path):
    model = cabkgc_hf.load(write_graph(tmp_path, ":town3-1 a :Poet ."), name_encoder=None)
    result = model.audit(top=2)
    assert result["breaking_schema"] == 2
    assert {get_local_names(row)[2] for row in result["facts"]} == {"Poet", "City"}
    # One of them may be correct.
    assert sum(row["doubt"] for row in result["facts"]) == pytest.approx(1.5)
    reviewed_model = model.reject(
        [row for row in result["facts"] if get_local_names(row)[2] == "Poet"]
    )
    poets = reviewed_model.predict(("land1", "borders"), types="http://x/Poet", top_k=500)[
        "answers"
    ]
    assert (
        len(poets) == 3 * COUNTRY_COUNT
        and reviewed_model.audit(relations="capital")["breaking_schema"] == 0
    )


def test_axioms_resolve_names_survive_replace_and_warn_of_unknown_relation(tmp_path, caplog):
    graph_file = write_graph(
        tmp_path, ":Poet a owl:Class . <http://x/> a owl:Ontology .", ontology=""
    )
    base_model, query = cabkgc_hf.load(graph_file, name_encoder=None), ("land7", "borders", "land6")
    assert not {"Class", "Ontology"} & set(base_model.graph.entities.names)
    axioms = [(name, "rdf:type", "owl:SymmetricProperty") for name in ("borders", "bornInn")]
    assert base_model.add(axioms).add(graph_file, replace=True).score(query)["probability"] == 1
    assert "1 relation that no fact has, such as 'bornInn'" in caplog.text


def test_axioms_apply_to_individuals_but_not_to_restriction_triples(tmp_path):
    restrictions = [
        ("Oak", "bears", "someValuesFrom :Leaf"),
        ("Elm", "bears", "someValuesFrom :Leaf"),
        ("Mistletoe", "growsOn", "someValuesFrom :Oak"),
        ("Lichen", "growsOn", "hasValue :tree1"),
    ]
    text = """
    :bears a owl:InverseFunctionalProperty ; owl:inverseOf :growsOn ; rdfs:domain :Plant .
    :Plant owl:disjointWith :Idea . :Oak a :Idea ; rdfs:subClassOf :Plant .
    :tree1 a :Oak ; :bears :leaf1 . :tree2 a :Oak ; :bears :leaf2 .
    """ + "".join(
        f":{head} rdfs:subClassOf [ owl:onProperty :{relation} ; owl:{filler} ] .\n"
        for head, relation, filler in restrictions
    )
    (path := tmp_path / "plants.ttl").write_text(PREFIXES + text)
    cabkgc_hf.train(path, tmp_path / "model", effort=0, name_encoder=None)
    model = cabkgc_hf.load(tmp_path / "model")

    def get_probability(triple):
        return model.score(tuple(triple.split()))["probability"]

    for triple in ("Oak bears Leaf", "Oak bears Mistletoe", "tree1 bears Lichen", "Elm type Plant"):
        assert 1e-9 < get_probability(triple) < 1, triple
    assert get_probability("leaf1 growsOn tree1") == get_probability("tree1 type Plant") == 1
    assert get_probability("tree2 bears leaf1") < 1e-12
    assert model.audit()["breaking_schema"] == 0

    review = [{"head": "Elm", "relation": "growsOn", "tail": "Leaf", "verdict": "accept"}]
    assert cabkgc_hf.add(model, review, tmp_path / "reviewed")["facts_added"] == 1


def test_verdict_on_restriction_triple_does_not_cover_its_inverse(tmp_path):
    text = """
    :hasPart owl:inverseOf :partOf . :car1 :hasPart :wheel1 . :wheel1 :partOf :car1 .
    :Car rdfs:subClassOf [ owl:onProperty :hasPart ; owl:someValuesFrom :Wheel ] .
    :Wheel rdfs:subClassOf [ owl:onProperty :partOf ; owl:someValuesFrom :Car ] .
    """
    (path := tmp_path / "cars.ttl").write_text(PREFIXES + text)
    model = cabkgc_hf.load(path, name_encoder=None)
    audit_rows = model.audit()["facts"]
    rows = {frozenset((row["head_name"], row["tail_name"])): row for row in audit_rows}
    assert len(audit_rows) == 3  # the two triples about individuals count as one
    explorer = VerdictManager(model.graph, tmp_path / "verdicts.csv", tmp_path / "history")
    for names, triple_count in (("Car", "Wheel"), 1), (("car1", "wheel1"), 2):
        triple = get_row_triple(rows[frozenset(names)])
        reviewed = model.reject([triple])
        assert len(reviewed.graph.known_triples) == 4 - triple_count
        assert len(explorer.find_equivalents(triple)) == triple_count - 1
