"""`export` to the format that the output's suffix selects, and the in-memory conversions."""

import csv
import json
import subprocess
import sys
from itertools import count, pairwise

import networkx
import openpyxl
import pandas
import pyoxigraph
import pytest
from graph_layouts import write_table
from graphs import collect_triples, make_verdict_rows
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import cabkgc_hf
from cabkgc_hf import CabKgcError, export, load_data

HOSTILE_TEXTS = (
    *('=HYPERLINK("x")', "-1", "@a", "'=b", 'a","b', "a;=b", "_x000D_", "<a> . <b>", "]]>&amp;"),
    *('" } ; DROP ALL ; #', "\\u0022 } ; DROP ALL ; #", "'}) DETACH DELETE n //", "\\u0027", "a\\"),
    *(
        "`]->() //",
        "a\nb",
        "a\tb",
        " a ",
        "_:a b",
        "x:y",
        "urn:cabkgc:id:a",
        "%41",
        "Māori 🜁",
        "a.",
    ),
)
texts = st.sampled_from(HOSTILE_TEXTS) | st.text(
    st.characters(exclude_categories=("Cs", "Cc", "Cn", "Z", "M", "N"), exclude_characters=":"),
    min_size=1,
    max_size=5,
)
OUTPUT_COUNTER = count()
RDFS_LABEL = "http://www.w3.org/2000/01/rdf-schema#label"
TOWNS = [("a", "near", "b"), ("b", "near", "c"), ("c", "in", "d")]


def make_path(directory, suffix):
    return directory / f"output-{next(OUTPUT_COUNTER)}.{suffix}"


def parse_statements(path):
    return {
        (quad.subject.value, quad.predicate.value, quad.object)
        for quad in pyoxigraph.parse(path=path)
    }


@pytest.mark.parametrize(
    "suffix", ["csv", "tsv", "parquet", "xlsx", "json", "jsonl", "graphml", "ttl", "nt"]
)
@settings(max_examples=5, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(triples=st.lists(st.tuples(texts, texts, texts), min_size=1, max_size=6))
def test_any_graph_round_trips(suffix, tmp_path, triples):
    triples = {*triples, *((text, "r", other) for text, other in pairwise(HOSTILE_TEXTS * 2))}
    if suffix in ("json", "jsonl", "graphml"):  # their readers strip white space
        triples = {tuple(map(str.strip, triple)) for triple in triples}
    result = export(sorted(triples), output := make_path(tmp_path, suffix))
    data = load_data(output)
    assert collect_triples(data) == triples and result["facts"] == len(triples)
    assert not data.is_review_list


def test_spreadsheet_cells_are_never_formulas(tmp_path):
    triples = [(text, "r", "t") for text in HOSTILE_TEXTS]
    export(triples, tmp_path / "a.csv")
    export(triples, tmp_path / "a.xlsx")
    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        assert not [
            cell for row in csv.reader(file) for cell in row if cell.startswith(tuple("=+-@"))
        ]
    sheet = openpyxl.load_workbook(tmp_path / "a.xlsx").active
    assert {cell.data_type for row in sheet.iter_rows() for cell in row if cell.value} == {"s"}


@pytest.fixture
def genes(tmp_path):
    """Return a directory with prefixed ids, names, types and attributes."""
    (directory := tmp_path / "genes").mkdir()
    nodes = [
        ("HGNC:1", 'A "gene"\\u0041', "biolink:Gene"),
        ("MONDO:2", "Flu", "biolink:Disease"),
        ("lab:3", "Mine", ""),
    ]
    write_table(directory / "nodes.csv", ("id", "name", "category"), nodes)
    edges = [("HGNC:1", "biolink:causes", "MONDO:2"), ("lab:3", "studies", "HGNC:1")]
    write_table(directory / "edges.csv", ("subject", "predicate", "object"), edges)
    values = [
        ("HGNC:1", "length", "120"),
        ("MONDO:2", "rate", "0.5"),
        ("HGNC:1", "found", "2001-02-03 10:30"),
        ("HGNC:1", "alias", "x"),
        ("HGNC:1", "alias", "y"),
    ]
    write_table(directory / "attributes.csv", ("entity", "attribute", "value"), values)
    return directory


@pytest.mark.parametrize("suffix", ["ttl", "nt"])
def test_rdf_has_expanded_prefixes_names_types_and_typed_values(suffix, genes, tmp_path):
    result = export(genes, output := tmp_path / f"genes.{suffix}", prefixes={"": "http://my.org/"})
    gene, disease = "http://identifiers.org/hgnc/1", "http://purl.obolibrary.org/obo/MONDO_2"
    biolink, xsd = "https://w3id.org/biolink/vocab/", "http://www.w3.org/2001/XMLSchema#"

    def make_literal(value, datatype):
        return pyoxigraph.Literal(value, datatype=pyoxigraph.NamedNode(xsd + datatype))

    assert parse_statements(output) >= {
        (gene, f"{biolink}causes", pyoxigraph.NamedNode(disease)),
        ("http://my.org/lab%3A3", "http://my.org/studies", pyoxigraph.NamedNode(gene)),
        (
            gene,
            "http://www.w3.org/1999/02/22-rdf-syntax-ns#type",
            pyoxigraph.NamedNode(f"{biolink}Gene"),
        ),
        (gene, RDFS_LABEL, pyoxigraph.Literal('A "gene"\\u0041')),
        (gene, "http://my.org/length", make_literal("120", "integer")),
        (disease, "http://my.org/rate", make_literal("0.5", "decimal")),
        (gene, "http://my.org/found", make_literal("2001-02-03T10:30:00", "dateTime")),
        (gene, "http://my.org/alias", pyoxigraph.Literal("y")),
    }
    assert "HGNC as http://identifiers.org/hgnc/" in result["notes"][0]


def test_unknown_prefix_is_reported_and_can_be_given(genes, tmp_path, cabkgc):
    status, _, error = cabkgc("export", genes, "--output", tmp_path / "a.nt")
    assert status == 0 and "--prefix lab=IRI" in error
    cabkgc("export", genes, "--output", tmp_path / "b.nt", "--prefix", "lab=http://lab.org/")
    assert ("http://lab.org/3", RDFS_LABEL, pyoxigraph.Literal("Mine")) in parse_statements(
        tmp_path / "b.nt"
    )
    status, _, error = cabkgc("export", genes, "--output", tmp_path / "c.nt", "--prefix", "lab=a b")
    assert status == 1 and "absolute IRI" in error


def test_graphml_and_loaded_object_have_names_types_and_attributes(genes, tmp_path):
    model = cabkgc_hf.load(genes, name_encoder=None)
    model.export(tmp_path / "genes.graphml")
    expected = {
        "name": 'A "gene"\\u0041',
        "type": "biolink:Gene",
        "length": 120,
        "found": "2001-02-03 10:30",
    }
    from_file, in_memory = networkx.read_graphml(tmp_path / "genes.graphml"), model.to_networkx()
    assert from_file.nodes["HGNC:1"] == expected | {"alias": "x|y"}
    assert in_memory.nodes["HGNC:1"] == expected | {"alias": ["x", "y"]}
    assert from_file.nodes["MONDO:2"]["rate"] == in_memory.nodes["MONDO:2"]["rate"] == 0.5
    assert from_file.edges["lab:3", "HGNC:1"] == in_memory.edges["lab:3", "HGNC:1", "studies"]

    model.export(tmp_path / "genes.parquet")
    rows = model.to_pandas().to_dict("records")
    assert (
        rows
        == model.to_dataset().to_list()
        == pandas.read_parquet(tmp_path / "genes.parquet").to_dict("records")
    )
    assert [(row["head"], row["tail_name"], row["head_type"]) for row in rows] == [
        ("HGNC:1", "Flu", "biolink:Gene"),
        ("lab:3", 'A "gene"\\u0041', ""),
    ]


def test_table_of_a_model_has_the_users_splits(people_model, people_folder, tmp_path):
    export(people_model, tmp_path / "people.parquet")
    table, data = pandas.read_parquet(tmp_path / "people.parquet"), load_data(people_folder)
    assert table["split"].value_counts().to_dict() == {
        name: len(rows) for name, rows in data.splits.items()
    }


@settings(max_examples=5, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    new_ids=st.lists(texts, min_size=1, max_size=4), removed=st.sets(st.sampled_from(HOSTILE_TEXTS))
)
def test_sparql_update_turns_the_old_graph_into_the_new(tmp_path, new_ids, removed):
    triples = [(text, "r", "t") for text in HOSTILE_TEXTS] + TOWNS
    verdicts = make_verdict_rows(
        [("a", "near", text) for text in new_ids], [(text, "r", "t") for text in removed]
    )
    old, new, update = (make_path(tmp_path, suffix) for suffix in ("nt", "nt", "ru"))
    export(triples, old)
    export(triples, new, verdicts=verdicts)
    export(triples, update, verdicts=verdicts)
    store = pyoxigraph.Store()
    store.load(path=old)
    for _ in range(2):  # it is idempotent
        store.update(update.read_bytes().decode())
        assert set(store) == set(pyoxigraph.parse(path=new))


def test_changes_of_a_model_include_its_own_verdicts(tmp_path):
    model = cabkgc_hf.load(TOWNS, name_encoder=None).add(
        make_verdict_rows([("a", "in", "d")], [TOWNS[0]])
    )
    model.export(
        tmp_path / "a.cypher",
        verdicts=make_verdict_rows([("b", "in", "e")], []),
        id_property="code",
    )
    assert (tmp_path / "a.cypher").read_text().splitlines() == [
        "MATCH (h {`code`: 'a'})-[r:`near`]->(t {`code`: 'b'}) DELETE r;",
        "MERGE (n {`code`: 'e'}) ON CREATE SET n.name = 'e';",
        "MATCH (h {`code`: 'a'}), (t {`code`: 'd'}) MERGE (h)-[:`in`]->(t);",
        "MATCH (h {`code`: 'b'}), (t {`code`: 'e'}) MERGE (h)-[:`in`]->(t);",
    ]


def test_cypher_uses_the_keys_of_neo4j_import_files(tmp_path):
    (directory := tmp_path / "import").mkdir()
    write_table(
        directory / "people.csv",
        ("personId:ID(P)", ":LABEL"),
        [("1", "Person;Cook"), ("2", "Person")],
    )
    write_table(
        directory / "knows.csv", (":START_ID(P)", ":END_ID(P)", ":TYPE"), [("1", "2", "KNOWS")]
    )
    export(
        directory, tmp_path / "a.cypher", verdicts=make_verdict_rows([("P:2", "KNOWS", "P:1")], [])
    )
    assert (tmp_path / "a.cypher").read_text() == (
        "MATCH (h:`Person` {`personId`: '2'}), (t:`Person` {`personId`: '1'}) "
        "MERGE (h)-[:`KNOWS`]->(t);\n"
    )


def test_cypher_keeps_hostile_ids_inside_strings(tmp_path):
    rejected = [("'}) //\\u0027", "a`b", "t"), ("a", "\\u0060", "t")]
    result = export(
        rejected + TOWNS, tmp_path / "a.cypher", verdicts=make_verdict_rows([], rejected)
    )
    assert (tmp_path / "a.cypher").read_text() == (
        "MATCH (h {`id`: '\\'}) //\\\\' + 'u0027'})-[r:`a``b`]->(t {`id`: 't'}) DELETE r;\n"
    )
    assert [change["relation"] for change in result["unexpressed"]] == ["\\u0060"]


def test_cypher_runs_in_kuzu(tmp_path):
    kuzu = pytest.importorskip("kuzu", reason="pip install kuzu, to run the Cypher in an engine")
    triples = [(text, "is near", "t") for text in HOSTILE_TEXTS]
    accepted = [("t", "is near", text) for text in HOSTILE_TEXTS]
    export(
        triples,
        tmp_path / "a.cypher",
        verdicts=make_verdict_rows([*accepted, ("t", "is near", "n'ew")], triples[::2]),
    )
    connection = kuzu.Connection(
        kuzu.Database(":memory:", buffer_pool_size=2**27, max_db_size=2**30)
    )
    connection.execute("CREATE NODE TABLE Node(id STRING PRIMARY KEY, name STRING)")
    connection.execute("CREATE REL TABLE `is near`(FROM Node TO Node)")
    for head, _, tail in triples:
        statement = "MERGE (h:Node {id: $h}) MERGE (t:Node {id: $t}) CREATE (h)-[:`is near`]->(t)"
        connection.execute(statement, {"h": head, "t": tail})
    for _ in range(2):  # it is idempotent
        connection.execute((tmp_path / "a.cypher").read_bytes().decode())
        edges = connection.execute("MATCH (h)-[r]->(t) RETURN h.id, label(r), t.id").get_all()
        assert sorted(map(tuple, edges)) == sorted(
            [*triples[1::2], *accepted, ("t", "is near", "n'ew")]
        )


def test_verdicts_mean_what_they_mean_to_add(tmp_path):
    pairs = [(f"p{index}", f"c{index}") for index in range(40)]
    triples = [triple for a, b in pairs for triple in ((a, "parent of", b), (b, "child of", a))]
    reviews = [
        make_verdict_rows([("p0", "parent of", "c1"), ("p1", "parent of", "c2")], triples[4:7:2]),
        make_verdict_rows([triples[5]], [("c2", "child of", "p1")]),
        [triples[6]],  # a plain triple does not overrule a rejection
    ]
    model = cabkgc_hf.load(triples, name_encoder=None)
    for review in reviews:
        model = model.add(review)
    result = export(triples, tmp_path / "a.csv", verdicts=reviews)
    expected = {*triples, ("p0", "parent of", "c1"), ("c1", "child of", "p0")} - {*triples[6:8]}
    assert collect_triples(load_data(tmp_path / "a.csv")) == expected
    assert {row[:3] for row in model.to_pandas().itertuples(index=False)} == expected
    assert (result["facts_added"], result["facts_removed"]) == (2, 2)
    assert [tuple(triple.values()) for triple in result["still_rejected"]] == [triples[6]]


def test_unreviewed_list_is_refused(tmp_path):
    header = ("head", "relation", "tail", "probability", "verdict")
    review = write_table(tmp_path / "list.csv", header, [("a", "near", "c", "0.9", "")])
    with pytest.raises(CabKgcError, match=r"No row of list\.csv has a verdict.*--accept-all"):
        export(TOWNS, tmp_path / "a.csv", verdicts=review)
    assert export(TOWNS, tmp_path / "a.csv", verdicts=review, accept_all=True)["facts_added"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--output", "a.xyz"), "End its name in .csv"),
        (("--output", "a.csv", "--prefix", "a=http://a.org/"), "--prefix applies to"),
        (("--output", "a.ru", "--id-property", "code"), "for a .cypher output"),
        (("--output", "a.csv", "--verdicts", "missing.csv"), "'missing.csv' does not exist"),
    ],
)
def test_invalid_arguments_name_the_fix(arguments, message, genes, cabkgc, monkeypatch):
    monkeypatch.chdir(genes.parent)
    status, _, error = cabkgc("export", genes, *arguments)
    assert (
        status == 1
        and message in error
        and [path.name for path in genes.parent.iterdir()] == ["genes"]
    )


def test_add_points_to_export_for_a_file_name(genes, tmp_path, cabkgc):
    status, _, error = cabkgc(
        "add", genes, genes / "edges.csv", "--output", tmp_path / "corrected.csv"
    )
    assert status == 1 and "cabkgc export" in error and not (tmp_path / "corrected.csv").exists()


def test_command_imports_no_torch(genes, tmp_path):
    script = "import sys; from cabkgc_cli.main import main; main(sys.argv[1:]); "
    script += "sys.exit('torch' in sys.modules)"
    arguments = [
        "export",
        genes,
        "--verdicts",
        genes / "edges.csv",
        "--output",
        tmp_path / "copy",
        "--json",
    ]
    output = subprocess.check_output([sys.executable, "-c", script, *arguments])
    assert json.loads(output)["facts"] == 2
