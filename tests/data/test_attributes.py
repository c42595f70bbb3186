"""Attribute values: their types, and reading them from each source."""

import datetime
from itertools import pairwise

import pandas as pd
import pyarrow as pa
import pytest

from cabkgc_hf import CabKgcError, load_data
from cabkgc_hf.data.attributes import build_attribute_table

TOWNS = [f"town {letter}" for letter in "abcdefgh"]
ROADS = [(head, "road_to", tail) for head, tail in pairwise(TOWNS)]
POPULATIONS = [(town, "population", str(1000 + index)) for index, town in enumerate(TOWNS)]
PREFIXES = """@prefix : <http://x/> . @prefix xsd: <http://www.w3.org/2001/XMLSchema#> .
@prefix rdfs: <http://www.w3.org/2000/01/rdf-schema#> .
@prefix owl: <http://www.w3.org/2002/07/owl#> .
@prefix xl: <http://www.w3.org/2008/05/skos-xl#> .
"""


def collect_rows(table):
    return set(zip(*table.to_pydict().values(), strict=True))


def collect_triples(data):
    return collect_rows(pa.concat_tables(data.splits.values()))


def format_rows(rows, separator="\t"):
    return "".join(separator.join(row) + "\n" for row in rows)


@pytest.mark.parametrize(
    ("cells", "expected_type", "expected_values"),
    [
        (["1", " -2.5 ", "1e-05", "NA", ""], "number", ["1", "-2.5", "1e-05"]),
        ([1.5, None, float("nan")], "number", ["1.5"]),
        (["1,234", "950"], "number", ["1234", "950"]),
        (["5,99", "3"], "number", ["5.99", "3"]),
        (["1.234.567", "1.234,5"], "number", ["1234567", "1234.5"]),
        (["192.168.100.100"], "text", None),
        (["1999", "2001"], "number", None),
        ([*map(str, range(10000, 10020)), "06897"], "text", None),
        (["2600", "0800"], "text", None),
        (["+14155551234", "+14155551235"], "text", None),
        (["4111111111111111"], "text", None),
        (["1999", "2001-05", "2020-01-02 10:00:00"], "date", None),
        ([datetime.date(2020, 1, 2)], "date", ["2020-01-02"]),
        (["1.2.2020", "31.12.2020"], "date", ["2020-02-01", "2020-12-31"]),
        (["2/1/2020", "12/31/2020"], "date", ["2020-02-01", "2020-12-31"]),
        (["01/02/2020", "03/04/2020"], "text", None),
        (["1 Mar 2024", "14-NOV-1928"], "date", ["2024-03-01", "1928-11-14"]),
        (["September 5, 2024", "May 31 1999"], "date", ["2024-09-05", "1999-05-31"]),
        (["2020-13-01"], "text", None),
        (["NA", "EU", "NA", "EU"], "category", None),
        ([True, False], "category", ["true", "false"]),
        ([["a", "b"], ["a", "b"]], "category", ["a", "b", "a", "b"]),
        (["long " * 20 + "text"] * 2, "text", None),
    ],
)
def test_column_is_typed_by_its_values(cells, expected_type, expected_values):
    entities = pa.array(map(str, range(len(cells))))
    table = build_attribute_table(entities, {"x": pa.array(cells)})
    assert set(table["type"].to_pylist()) == {expected_type}
    assert table["value"].to_pylist() == (expected_values or cells)


def test_relation_with_dates_as_tails_becomes_attribute():
    dates = [(town, "founded", f"May {index + 1}, 1900") for index, town in enumerate(TOWNS)]
    assert ("town a", "founded", "1900-05-01", "date") in collect_rows(
        load_data(ROADS + dates).attributes
    )


def test_relation_with_numeric_tails_becomes_attribute():
    data = load_data([*ROADS, *POPULATIONS, ("hamlet", "population", "12")])
    assert collect_triples(data) == set(ROADS)
    assert data.attributes.column_names == ["entity", "attribute", "value", "type"]
    assert collect_rows(data.attributes) == {
        (*row, "number") for row in (*POPULATIONS, ("hamlet", "population", "12"))
    }
    assert list(data.entity_names) == ["hamlet"]


@pytest.mark.parametrize(
    ("triples", "options"),
    [
        ([*ROADS, *POPULATIONS, ("1003", "road_to", "town a")], {}),
        ([*ROADS, *POPULATIONS, ("town a", "population", "06897")], {}),
        ([*ROADS, *POPULATIONS], {"entity_types": {"1003": "Item"}}),
        ([*ROADS, *POPULATIONS], {"false_facts": [("town a", "population", "1003")]}),
        ([*ROADS, *((str(user), "bought", str(user + 50)) for user in range(9))], {}),
        ([*ROADS, *((town, "founded", "1900") for town in TOWNS)], {}),
        (POPULATIONS, {}),
    ],
)
def test_numeric_tails_that_may_be_entities_remain_triples(triples, options):
    data = load_data(triples, **options)
    assert (collect_triples(data), len(data.attributes)) == (set(triples), 0)


@pytest.mark.parametrize(
    "name", ["kggen-wiki", "fb15k-237-numbers", "zero-shot/NL-50", "zero-shot/NL-v3"]
)
def test_benchmark_loses_no_triple_to_attributes(benchmark_data, name):
    assert not len(load_data(benchmark_data / name).attributes)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("values.tsv", format_rows(POPULATIONS)),
        ("values.csv", "Census\n\nEntity;Attribute;Value\n" + format_rows(POPULATIONS, ";")),
        ("values.csv", "value,attribute,id\n" + format_rows((r[::-1] for r in POPULATIONS), ",")),
        ("wide.csv", "id,population\n" + format_rows((row[::2] for row in POPULATIONS), ",")),
        ("wide.tsv", "Census\ntown\tpopulation\n" + format_rows(row[::2] for row in POPULATIONS)),
    ],
)
def test_attributes_file_is_read_in_any_layout(write, name, text):
    data = load_data(ROADS, attributes=write(text, name))
    assert collect_rows(data.attributes) == {(*row, "number") for row in POPULATIONS}


@pytest.mark.parametrize("suffix", [".parquet", ".xlsx", ".jsonl"])
@pytest.mark.parametrize("is_wide", [False, True])
def test_cells_of_typed_formats_are_values(tmp_path, suffix, is_wide):
    columns = {"entity": ["town a", "town b"], "attribute": "area", "value": [1.5, 2.25]}
    frame = pd.DataFrame({"town": columns["entity"], "area": [1.5, 2.25]} if is_wide else columns)
    path = tmp_path / f"values{suffix}"
    if suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        (frame.to_parquet if suffix == ".parquet" else frame.to_excel)(path, index=False)
    expected = {("town a", "area", "1.5", "number"), ("town b", "area", "2.25", "number")}
    for source in (path, frame):
        assert collect_rows(load_data(ROADS, attributes=source).attributes) == expected


def test_declared_types_survive_round_trip(write):
    text = f'{PREFIXES} :a :born "1980"^^xsd:gYear . :born rdfs:label "year of birth" .'
    data = load_data(ROADS, attributes=write(text, "values.ttl"))
    assert collect_rows(data.attributes) == {("http://x/a", "http://x/born", "1980", "date")}
    assert data.attribute_names == {"http://x/born": "year of birth"}
    assert load_data(ROADS, attributes=data.attributes).attributes == data.attributes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("town a,area,5,99\ntown b,area,6,25\n", "4 columns and no header"),
        ("town a,area,5\ntown b,,6\n", "'6' of 'town b' has no attribute"),
        ("town a\ntown b\n", "has no values"),
        ("entity,attribute\ntown a,area\n", "has no values"),
        ("entity,attribute,value\ntown a,area,\n", "has no values"),
        ("", "has no values"),
    ],
)
def test_malformed_attributes_file_is_reported(write, text, message):
    with pytest.raises(CabKgcError, match=message):
        load_data(ROADS, attributes=write(text, "values.csv"))


@pytest.mark.parametrize("value", ["1,250", "01/02/2020"])
def test_ambiguous_notation_is_reported(caplog, value):
    load_data(ROADS, attributes=[("town a", "x", value)])
    assert f"'x', such as {value}" in caplog.text


def test_option_replaces_attributes_file_of_directory(write, tmp_path):
    write(format_rows(ROADS), "train.tsv")
    write(format_rows(POPULATIONS), "attributes.tsv")
    assert len(load_data(tmp_path).attributes) == len(POPULATIONS)
    data = load_data(tmp_path, attributes=[("town a", "motto", "Onward")])
    assert collect_rows(data.attributes) == {("town a", "motto", "Onward", "text")}
    assert not len(load_data(tmp_path, attributes=False).attributes)


def test_given_value_overrides_value_of_source():
    data = load_data(ROADS + POPULATIONS, attributes=[("town a", "population", "5")])
    expected = {("town a", "population", "5"), *POPULATIONS[1:]}
    assert collect_rows(data.attributes.select([0, 1, 2])) == expected


def test_attributes_directory_needs_training_split(tmp_path):
    with pytest.raises(CabKgcError, match=r"no train\.tsv"):
        load_data(ROADS, attributes=tmp_path)


def test_rdf_literals_are_attributes_in_file_and_rdflib_graph(write):
    import rdflib

    text = f"""{PREFIXES}
    :a :knows :b ; rdfs:label "Ann" ; rdfs:comment "A cook." ; :zip "06897" ; :height 1.8e0 ;
        :wealth "+123456789"^^xsd:decimal ; :born "1980"^^xsd:gYear ; :nick "Annie"@en ;
        :seen "2020-01-02T03:04:05Z"^^xsd:dateTime ;
        rdfs:subClassOf [ owl:onProperty :knows ; owl:maxCardinality 1 ] .
    :zip rdfs:label "postal code" . : a owl:Ontology ; owl:versionInfo "2" ."""
    expected = {
        ("zip", "06897", "text"),
        ("height", "1.8", "number"),
        ("wealth", "123456789", "number"),
        ("born", "1980", "date"),
        ("nick", "Annie", "text"),
        ("seen", "2020-01-02T03:04:05Z", "date"),
    }
    for source in (write(text, "people.ttl"), rdflib.Graph().parse(data=text)):
        data = load_data(source)
        assert collect_rows(data.attributes) == {
            ("http://x/a", f"http://x/{name}", *rest) for name, *rest in expected
        }
        assert data.attribute_names["http://x/zip"] == "postal code"
        assert "http://x/zip" not in data.relation_names


def test_skos_xl_labels_are_names_and_not_entities(write):
    text = f"""{PREFIXES}
    :saw :broader :tool ; xl:prefLabel :l1, :l2 ; xl:altLabel [ xl:literalForm "Handsaw"@en ] .
    :l1 a xl:Label ; xl:literalForm "Säge"@de ; xl:labelRelation :l2 ; :created "2020-01-01" .
    :l2 a xl:Label ; xl:literalForm "Saw"@en ."""
    data = load_data(write(text, "thesaurus.ttl"))
    assert collect_triples(data) == {("http://x/saw", "http://x/broader", "http://x/tool")}
    assert data.entity_names == {"http://x/saw": "Saw", "http://x/tool": "tool"}
    assert collect_rows(data.attributes) == {
        ("http://x/saw", "http://www.w3.org/2004/02/skos/core#altLabel", "Handsaw", "text")
    }


def test_obo_values_are_attributes(write):
    text = r"""[Term]
id: X:1
is_a: X:2
synonym: "the \"first\"" EXACT []
xref: Wikipedia:First "a page"
property_value: mass "18.01" xsd:float
property_value: charge -1 xsd:integer
creation_date: 2020-01-02T03:04:05Z
"""
    assert collect_rows(load_data(write(text, "x.obo")).attributes) == {
        ("X:1", "synonym", 'the "first"', "text"),
        ("X:1", "xref", "Wikipedia:First", "text"),
        ("X:1", "mass", "18.01", "number"),
        ("X:1", "charge", "-1", "number"),
        ("X:1", "creation_date", "2020-01-02T03:04:05Z", "date"),
    }


def test_kgtk_values_are_attributes(write):
    rows = [
        *("id node1 label node2", "e1 Q1 P1 Q2", "e2 e1 P2 3", "e3 Q1 P3 +12.5[12,13]kg"),
        *('e4 Q1 P4 "a,b"', "e5 Q1 P5 @48.8/-2.3", "e6 Q1 P6 ^1953-01-01T00:00:00Z/9"),
        *("e7 Q2 P6 ^1953-04-05T00:00:00Z/11", "e8 P6 label 'founded'@en", "e9 Q2 P7 7"),
    ]
    data = load_data(write("\n".join(rows).replace(" ", "\t")))
    assert collect_rows(data.attributes) == {
        ("Q1", "P3 (kg)", "12.5", "number"),
        ("Q1", "P4", "a,b", "text"),
        ("Q1", "P5 (latitude)", "48.8", "number"),
        ("Q1", "P5 (longitude)", "-2.3", "number"),
        ("Q1", "P6", "1953", "date"),
        ("Q2", "P6", "1953-04-05", "date"),
        ("Q2", "P7", "7", "number"),
    }
    assert data.attribute_names["P6"] == "founded"


@pytest.mark.parametrize(
    "header", ["node1 label node2", "from relationship to", "subject predicate object"]
)
def test_kgtk_aliases_comments_and_blank_nodes_follow_specification(write, header):
    rows = [
        header,
        "# cities",
        "Q1 P1 Q2|Q3",
        "#Q1 P1 Q9",
        "Q1 P2 ",
        "Q2 P2 ",
        "Q1 label 'Genf'@de",
    ]
    data = load_data(write("\n".join(rows).replace(" ", "\t"), "graph.tsv"))
    assert collect_triples(data) == {("Q1", "P1", "Q2"), ("Q1", "P1", "Q3")}
    assert data.entity_names == {"Q1": "Genf"}
    assert {"graph.tsv: 2 comments passed over.", "graph.tsv: 2 incomplete edges passed over."} < {
        *data.notes
    }


def test_kgtk_aliases_alone_do_not_make_table_kgtk(write):
    rows = [("#metoo", "about", "a|b"), ("ann", "owns", "3M")]
    text = format_rows([("subject", "predicate", "object"), *rows])
    assert collect_triples(load_data(write(text, "graph.tsv"))) == set(rows)
    assert not {*rows} & collect_triples(load_data(write(text + "a\tr\tb\n", "graph.kgtk.tsv")))
