import csv
import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cabkgc_hf.data.files import read_ids, read_texts, read_triples
from cabkgc_hf.errors import CabKgcError

TRIPLES = [("anna", "knows", "bob"), ("bob", "lives_in", "Zürich")]


def to_tuples(table):
    return [tuple(row.values()) for row in table.to_pylist()]


@pytest.mark.parametrize(
    "text",
    [
        "anna\tknows\tbob\nbob\tlives_in\tZürich",
        "\ufeffanna,knows,bob\r\nbob,lives_in,Zürich\r\n",
        "anna;knows;bob;\n;;;\n\nbob;lives_in;Zürich;\n",
        "anna | knows | bob\nbob | lives_in | Zürich\n",
        "  anna   knows bob \nbob lives_in Zürich\n",
        '"anna"\t"knows"\t"bob"\n"bob"\t"lives_in"\t"Zürich"\n',
        "Object,SUBJECT,Predicate\nbob,anna,knows\nZürich,bob,lives_in\n",
        "Our facts, May;;\n\nhead;relation;tail\nanna;knows;bob\nbob;lives_in;Zürich\n",
        ",Head ID,relation,Tail ID,note\n0,anna,knows,bob\n1,bob,lives_in,Zürich,moved\n",
        "source,from,type,to\nweb,anna,knows,bob\nbook,bob,lives_in,Zürich\n",
        "head relation tail\nanna knows bob\nhead relation tail\nbob lives_in Zürich\n",
    ],
)
def test_delimiter_and_header_variants_yield_same_triples(write, text):
    assert to_tuples(read_triples(write(text))) == TRIPLES


def test_gzip_file_is_decompressed(write):
    path = write(gzip.compress("anna,knows,bob\nbob,lives_in,Zürich".encode()), "facts.csv.gz")
    assert to_tuples(read_triples(path)) == TRIPLES


def test_ids_are_read_as_verbatim_strings(write):
    heads = ["nan", "NA", "null", "None", "007", "7", "1e3", "1000", "?", "7"]
    path = write("".join(f"{head},r,x\n" for head in heads))
    assert read_triples(path)["head"].to_pylist() == heads


@pytest.mark.parametrize(
    ("text", "expected_heads"),
    [
        ('"Paris, Texas",in,USA\nNew York,in,USA\n', ["Paris, Texas", "New York"]),
        ('"Al\tin\tUSA\nNew York\tin\tUSA\na, b, c"\tin\tUSA\n', ['"Al', "New York", 'a, b, c"']),
        ("Paris, Texas;in;Texas, USA\nLyon;in;France\n", ["Paris, Texas", "Lyon"]),
    ],
)
def test_delimiters_inside_ids_are_preserved(write, text, expected_heads):
    assert read_triples(write(text))["head"].to_pylist() == expected_heads


@given(
    facts=st.lists(
        st.tuples(*[st.text("ab ,;|\"'é0", min_size=1).map(str.strip).filter(bool)] * 3), min_size=1
    ),
    separator=st.sampled_from(",;| "),
)
def test_csv_writer_output_round_trips(tmp_path_factory, facts, separator):
    path = tmp_path_factory.mktemp("facts") / "facts.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("head", "relation", "tail"), *facts])
    assert to_tuples(read_triples(path)) == facts


def test_large_file_preserves_row_order_and_line_numbers(write):
    triples = [(f"e{index}", "r", "x") for index in range(60_000)]
    text = "".join("\t".join(triple) + "\n" for triple in triples)
    assert to_tuples(read_triples(write(text))) == triples
    with pytest.raises(CabKgcError, match="line 60001"):
        read_triples(write(text + "a\tr\n"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\tr\tb\n\nc\tr\n", r"facts.txt, line 3: expected 3 fields \(head, relation, tail\)"),
        ("New York\tlocated in\n", "line 1: expected 3 fields .* tabs, but found 2"),
        ("title\nhead,relation,tail\na,,b\n", "line 3: .* the relation is empty"),
        ("head,relation,tail\nParis, Texas,in,USA\n", "line 2: .* found 4 .* quotation marks"),
        ("a\tr\tb\t0.5\n", "found 4 .* header"),
        ('a,r,b\n"c,r,d\ne,r,f\n', "line 2: .* quotation marks"),
        ('a,r,b\n"c,r,d\ne",r,f\n', "line 2: an id runs on"),
        ("a,r,b\nhead,relation,tail\nc,r,d\n", "line 2 looks like a header"),
        ("head,relation,tail,Head\na,r,b,c\n", "two columns named 'head'"),
        ("a,b;r;c,d\n", "commas or semicolons"),
        ("Person,Relation,Firm\na,r,b\nc,r,d\n", "header with unknown names"),
        ("Wer,Was,Wen\n" + "a,r,b\n" * 10, "header with unknown names"),
        ("", "is empty"),
        ("head,relation,tail\n\n", "is empty"),
        ("Москва,столица,Россия".encode("cp1251"), "not UTF-8"),
        ("a,r,b".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_malformed_file_error_states_cause(write, content, message):
    with pytest.raises(CabKgcError, match=message):
        read_triples(write(content))


def test_triple_resembling_header_is_kept(write):
    assert len(read_triples(write("head\tAntonym\ttail\nup\tAntonym\tdown\n"))) == 2
    assert len(read_triples(write("anna,speaks,?\n" + "p1,born_in,t1\n" * 10))) == 11


def test_unreadable_file_error_states_cause(write, tmp_path):
    for path, message in [
        (tmp_path / "absent.tsv", "does not exist"),
        (tmp_path, "Cannot read"),
        (write(gzip.compress(b"a,r,b\n" * 99)[:-9], "cut.csv.gz"), "Cannot read"),
        (write("<Ontology/>", "facts.owl"), "as RDF/XML or Turtle"),
        (write("old", "facts.xls"), "as .xlsx"),
        (write("PK", "facts.xlsx"), "as a spreadsheet"),
        (write("PAR1", "facts.parquet"), "as Parquet"),
    ]:
        with pytest.raises(CabKgcError, match=message):
            read_triples(path)


@pytest.mark.parametrize(
    "text",
    [
        '007\t"Weird Al" Yankovic\nQ2\tParis, Texas\nQ3\t\n',
        'Label,ID\n"""Weird Al"" Yankovic",007\n"Paris, Texas",Q2\n,Q3\n',
    ],
)
def test_read_texts_parses_quoted_and_empty_names(write, text):
    assert read_texts(write(text)) == {"007": '"Weird Al" Yankovic', "Q2": "Paris, Texas", "Q3": ""}


def test_id_with_conflicting_names_is_rejected(write):
    with pytest.raises(CabKgcError, match="'Q1' twice"):
        read_texts(write("Q1\tParis\nQ1\tLyon\n"))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.txt", "Paris, Texas\n\n007\nNew York\nname\n"),
        ("list.txt", "Entity\nParis, Texas\n007\nNew York\nname\n"),
        ("list.csv", '"Paris, Texas"\n007\nNew York\nname\n'),
        ("list.csv", "Paris, Texas\n007\nNew York\nname\n"),
        ("list.csv", '"Paris, Texas",1\n007,2\nNew York,3\nname,4\n'),
        ("list.txt", "My list\nID;size\nParis, Texas;1\n007;2\nNew York;3\nname;4\n"),
        ("list.tsv", "Paris, Texas\t1\n007\t2\nNew York\t3\nname\t4\n"),
        ("list.tsv", "n\tID\n1\tParis, Texas\n2\t007\n3\tNew York\n4\tname\n"),
        ("list.json", '["Paris, Texas", "007", "New York", "name"]'),
    ],
)
def test_read_ids_parses_each_list_format(write, name, text):
    assert read_ids(write(text, name)) == ["Paris, Texas", "007", "New York", "name"]


def test_read_ids_preserves_commas_present_in_every_line(write):
    assert read_ids(write("Smith, Jo\nLee, Al\n")) == ["Smith, Jo", "Lee, Al"]
