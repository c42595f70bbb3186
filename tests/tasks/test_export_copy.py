"""`export` of a user's own file or directory, in its own format."""

import codecs
import csv
import gzip
import io
import json
import sqlite3
from contextlib import closing
from itertools import count

import openpyxl
import pyarrow as pa
import pytest
from graph_layouts import WRITERS, strip_id_prefix, write_table
from graphs import collect_triples, make_verdict_rows
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from openpyxl.styles import Font
from pyarrow import parquet

from cabkgc_hf import CabKgcError, export, load_data

NAMES = {f"Q{index}": f"Name {index}" for index in range(8)}
TRIPLES = [
    (f"Q{head}", f"P{step % 3}", f"Q{(head + step) % 8}") for head in range(8) for step in (1, 2, 3)
]
OUTPUT_COUNTER = count()
fixture_settings = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def export_copy(source, accepted=(), rejected=(), **options):
    """Return the path of a corrected copy next to `source`, and the causes of what it lacks."""
    output = source.with_name(f"copy-{next(OUTPUT_COUNTER)}-{source.name}")
    result = export(source, output, verdicts=make_verdict_rows(accepted, rejected), **options)
    return output, [change["cause"] for change in result["unexpressed"]]


def format_sparql_results(*triples, term_type="literal"):
    bindings = [
        {name: {"type": term_type, "value": term} for name, term in zip("spo", triple, strict=True)}
        for triple in triples
    ]
    return json.dumps({"head": {"vars": [*"spo"]}, "results": {"bindings": bindings}}, indent=1)


def correct_text(path, text, accepted=(), rejected=()):
    path.write_bytes(text.encode())
    output, causes = export_copy(path, accepted, rejected)
    assert not causes
    return output.read_bytes().decode()


@pytest.mark.parametrize("writer", WRITERS)
@settings(fixture_settings, max_examples=2)
@given(random=st.randoms(use_true_random=True))
def test_every_layout_is_corrected_in_place(writer, tmp_path, random):
    (directory := tmp_path / str(next(OUTPUT_COUNTER)) / "graph").mkdir(parents=True)
    source = writer(directory, TRIPLES, NAMES)
    triples = sorted(collect_triples(load_data(source)))
    heads, relations, tails = zip(*triples, strict=True)
    rejected = random.sample(triples, random.randint(1, 4))
    accepted = {tuple(map(random.choice, (heads, relations, tails))) for _ in range(3)} - {
        *rejected
    }
    output, causes = export_copy(source, accepted, rejected)
    data = load_data(output)
    assert not causes and collect_triples(data) == {*triples, *accepted} - {*rejected}
    assert {
        strip_id_prefix(key): name for key, name in data.entity_names.items()
    }.items() <= NAMES.items()


@settings(fixture_settings, max_examples=25)
@given(
    rows=st.lists(
        st.tuples(
            st.sampled_from(["a", "b, c", 'd "e"', "é;f", "=g"]),
            st.sampled_from(["", "x\ny", " 1,5"]),
        ),
        min_size=2,
        max_size=8,
    ),
    random=st.randoms(use_true_random=True),
    separator=st.sampled_from(",;|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    line_end=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    title=st.sampled_from(["", "Facts of 2026"]),
    is_terminated=st.booleans(),
)
def test_delimited_copy_is_what_its_writer_would_write(
    tmp_path, rows, random, separator, quoting, line_end, encoding, title, is_terminated
):
    def format_file(rows):
        writer = csv.writer(
            text := io.StringIO(), delimiter=separator, quoting=quoting, lineterminator=line_end
        )
        writer.writerows([("Object", "Note", "Subject", "Predicate"), *rows])
        content = (title + 2 * line_end) * bool(title) + text.getvalue()
        return content.removesuffix(line_end * (not is_terminated)).encode(encoding)

    rows = [(tail, note, f"head {index}", "likes") for index, (tail, note) in enumerate(rows)]
    removed = random.sample(rows, random.randrange(len(rows)))
    new_row = (rows[0][0], "", "head 1", "knows")
    (source := tmp_path / "facts.csv").write_bytes(format_file(rows))
    triples = [(head, relation, tail) for tail, _, head, relation in (new_row, *removed)]
    output, _ = export_copy(
        source, triples[:1], triples[1:], encoding=encoding if encoding == "cp1252" else None
    )
    assert output.read_bytes() == format_file(
        [*(row for row in rows if row not in removed), new_row]
    )
    assert source.read_bytes() == format_file(rows)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("repeats.tsv", "a\tr\tb\nb\tr\tc\n\na\tr\tb\n\n", "b\tr\tc\n\nc\tr\ta\n\n"),
        (
            "padded.csv",
            "head, relation, tail\ra, r, b\rb, r, c\r,,\r",
            "head, relation, tail\rb, r, c\rc, r, a\r,,\r",
        ),
        ("spaces.txt", "a r b\nb r c", "b r c\nc r a"),
        ("dots.tsv", "a\tr\tb.\nb\tr\tc.\nc\tr\tb.\n", "b\tr\tc.\nc\tr\tb.\nc\tr\ta.\n"),
        ("targets.sif", "a\tr\tb\tc\nb\tr\tc\n", "a\tr\tc\nb\tr\tc\nc\tr\ta\n"),
        (
            "lists.tsv",
            "node1\tlabel\tnode2\na\tr\tb|c\n",
            "node1\tlabel\tnode2\na\tr\tc\nc\tr\ta\n",
        ),
        (
            "labels.csv",
            "head,relation,tail,label\na,r,b,Y\nc,r,a,N\nb,r,c,Y\n",
            "head,relation,tail,label\nc,r,a,Y\nb,r,c,Y\n",
        ),
        (
            "serials.csv",
            "id,head,relation,tail\n7,a,r,b\n3,b,r,c\n",
            "id,head,relation,tail\n3,b,r,c\n8,c,r,a\n",
        ),
        (
            "rows.jsonl",
            '{"head":"a","relation":"r","tail":"b"}\n{"head":"b","relation":"r","tail":"c","w":1.10}\n',
            '{"head":"b","relation":"r","tail":"c","w":1.10}\n{"head":"c","relation":"r","tail":"a"}\n',
        ),
        (
            "rows.json",
            '[["a", "r", "b"],\n ["b", "r", "c"]]',
            '[["b", "r", "c"],\n ["c", "r", "a"]]',
        ),
        (
            "nested.json",
            '{"by": "me", "triples": [["a", "r", "b"], ["b", "r", "c"]]}',
            '{"by": "me", "triples": [["b", "r", "c"], ["c", "r", "a"]]}',
        ),
        (
            "store.json",
            '{"graph_dict": {"a": [["r", "b"], ["s", "c"]]}}\n',
            '{"graph_dict": {"a": [["s", "c"]], "c": [["r", "a"]]}}\n',
        ),
        (
            "columns.json",
            '{"head":["a","b"],"relation":["r","r"],"tail":["b","c"]}',
            '{"head":["b","c"],"relation":["r","r"],"tail":["c","a"]}',
        ),
        ("results.json", format_sparql_results("arb", "brc"), format_sparql_results("brc", "cra")),
        (
            "chunks.jsonl",
            '{"text": "x", "triples": [["a", "r", "b"], ["b", "r", "c"]]}\n{"triples": []}\n',
            '{"text": "x", "triples": [["b", "r", "c"]]}\n{"triples": []}\n'
            '{"triples": [["c", "r", "a"]]}\n',
        ),
        (
            "chunks.json",
            '[{"facts":[{"s":"b","p":"r","o":"c"}]},{"facts":[{"s":"a","p":"r","o":"b"}]}]',
            '[{"facts":[{"s":"b","p":"r","o":"c"}]},{"facts":[]},'
            '{"facts":[{"s":"c","p":"r","o":"a"}]}]',
        ),
        (
            "terms.obo",
            "[Term]\nid: a\nrelationship: r b ! B\n\n[Term]\nid: c\n\n[Term]\nid: b\nis_a: c\n",
            "[Term]\nid: a\n\n[Term]\nid: c\nrelationship: r a\n\n[Term]\nid: b\nis_a: c\n",
        ),
    ],
)
def test_copy_keeps_the_files_own_style(name, text, expected, tmp_path):
    assert correct_text(tmp_path / name, text, [("c", "r", "a")], [("a", "r", "b")]) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": {"r": ["b"]}, "b": {"r": "c"}}', "nested objects"),
        (format_sparql_results("arb", "brc", term_type="uri"), r"Write \.ru"),
    ],
    ids=["nested", "statements"],
)
def test_json_that_cannot_be_edited_is_refused(text, message, tmp_path):
    (source := tmp_path / "graph.json").write_text(text)
    with pytest.raises(CabKgcError, match=message):
        export_copy(source, [("c", "r", "a")])
    assert [*tmp_path.iterdir()] == [source]


def test_verdict_applies_to_a_unicode_variant_of_its_ids(tmp_path):
    text, expected = "Zoe\u0308\tr\tNew York\nb\tr\tc\n", "b\tr\tc\nb\tr\tZoe\u0308\n"
    accepted, rejected = [("b", "r", "Zo\xeb")], [("Zo\xeb", "r", "New\xa0York")]
    assert correct_text(tmp_path / "facts.tsv", text, accepted, rejected) == expected


def test_big_endian_and_gzipped_files_stay_so(tmp_path):
    def encode(text):
        return codecs.BOM_UTF16_BE + text.encode("utf-16-be")

    (source := tmp_path / "facts.tsv.gz").write_bytes(gzip.compress(encode("ä\tr\tb\nb\tr\tc\n")))
    output, _ = export_copy(source, [("c", "r", "ä")], [("ä", "r", "b")])
    assert gzip.decompress(output.read_bytes()) == encode("b\tr\tc\nc\tr\tä\n")


def test_copy_is_compressed_as_its_name_says(tmp_path):
    (source := tmp_path / "facts.tsv.gz").write_bytes(gzip.compress(b"a\tr\tb\n"))
    export(source, tmp_path / "copy.tsv")
    assert (tmp_path / "copy.tsv").read_bytes() == b"a\tr\tb\n"


def test_text_that_the_file_cannot_hold_is_reported(tmp_path, cabkgc):
    (source := tmp_path / "facts.tsv").write_bytes("é\tr\tb\n".encode("cp1252"))
    review = tmp_path / "review.json"
    review.write_text(
        json.dumps(make_verdict_rows([("b", "r", text) for text in ("Łódź", "x\ty", "é")], []))
    )
    arguments = (
        source,
        "--encoding",
        "cp1252",
        "--verdicts",
        review,
        "--output",
        tmp_path / "copy.tsv",
    )
    status, output, error = cabkgc("export", *arguments)
    assert status == 0 and "1 added, 0 removed, 2 in all" in output and "cannot hold: 2" in output
    assert "add ('b', 'r', 'Łódź'): the encoding cp1252 has no" in error and "no quoting" in error
    assert (tmp_path / "copy.tsv").read_bytes() == "é\tr\tb\nb\tr\té\n".encode("cp1252")


def test_undirected_json_gets_one_edge_in_its_own_style(tmp_path):
    def format_document(pairs):
        links = [{"source": source, "target": target} for source, target in pairs]
        return json.dumps(
            {"directed": False, "links": links, "nodes": [{"id": index} for index in range(4)]},
            indent=2,
        )

    accepted = [("3", "related_to", "0"), ("2", "related_to", "1")]
    text = format_document([(0, 1), (1, 2), (2, 3)])
    assert correct_text(
        tmp_path / "graph.json", text, accepted, [("1", "related_to", "0")]
    ) == format_document([(1, 2), (2, 3), (3, 0)])


def test_turtle_keeps_its_layout(tmp_path):
    header = "@prefix : <http://x.org/> .\nPREFIX owl: <http://www.w3.org/2002/07/owl#>\n"
    header += "@prefix rdfs: <http://www.w3.org/2000/01/rdf-schema#> .\n"
    restriction = "rdfs:subClassOf [ a owl:Restriction ; owl:onProperty :part ; owl:someValuesFrom"
    text = f'''{header}:a :r :b, :c, :d ; # first
   :s :b ;
   rdfs:label """:a :r :b . # text"""@en ; :t :c .
:b :r :c.
:c :n 1.5 ; {restriction} :d ] .
:d :r [ :r :b ] .
'''
    expected = f'''{header}:a :r :c ; # first
   rdfs:label """:a :r :b . # text"""@en .
:c :n 1.5 .
:d :r [ :r :b ] .
:a {restriction} :d ] .
:d :r <http://x.org/new> .
'''

    def expand_ids(*triples):
        return [tuple(f"http://x.org/{word}" for word in triple.split()) for triple in triples]

    rejected = expand_ids("a r b", "a r d", "a s b", "a t c", "b r c", "c part d")
    assert (
        correct_text(tmp_path / "graph.ttl", text, expand_ids("d r new", "a part d"), rejected)
        == expected
    )


def test_splits_keep_their_files_and_accepted_triples_go_to_train(tmp_path):
    (source := tmp_path / "splits").mkdir()
    files = {
        "train.tsv": "a\tr\tb\nb\tr\tc\n",
        "test.tsv": "a\tr\tc\nc\tr\tb\n",
        "notes.md": "Mine",
    }
    for name, text in (files | {".secret": ""}).items():
        (source / name).write_text(text)
    output, _ = export_copy(source, [("c", "r", "a"), ("c", "r", "b")], [("a", "r", "c")])
    assert {path.name: path.read_text() for path in output.iterdir()} == files | {
        "train.tsv": "a\tr\tb\nb\tr\tc\nc\tr\ta\n",
        "test.tsv": "c\tr\tb\n",
    }


def test_new_entity_gets_a_row_in_the_nodes_file(tmp_path):
    (source := tmp_path / "graph").mkdir()
    (source / "nodes.csv").write_text("id,name\na,Ann\nb,Bo\n")
    (source / "edges.csv").write_text("source,type,target\na,knows,b\n")
    output, _ = export_copy(source, [("Ann", "knows", "c")])
    assert (output / "edges.csv").read_text().endswith("b\na,knows,c\n")
    assert (output / "nodes.csv").read_text().endswith("Bo\nc,\n")


def test_parquet_keeps_its_schema(tmp_path):
    columns = {
        "head": [1, 2],
        "relation": pa.array(["r", "r"]).dictionary_encode(),
        "tail": [2, 3],
        "tags": [["x"], ["y"]],
    }
    table = pa.table(columns, metadata={"owner": "me"})
    parquet.write_table(table, source := tmp_path / "facts.parquet", compression="zstd")
    output, causes = export_copy(source, [("3", "s", "1"), ("3", "r", "007")], [("1", "r", "2")])
    copy = parquet.ParquetFile(output)
    assert copy.schema_arrow.equals(parquet.read_schema(source), check_metadata=True)
    assert [tuple(row.values()) for row in copy.read().to_pylist()] == [
        (2, "r", 3, ["y"]),
        (3, "s", 1, None),
    ]
    assert (
        copy.metadata.row_group(0).column(0).compression == "ZSTD"
        and "cannot hold '007'" in causes[0]
    )


@pytest.mark.parametrize("weight", [0.5, "=A3*2"])
def test_workbook_keeps_titles_styles_and_formulas(weight, tmp_path):
    sheet = (workbook := openpyxl.Workbook()).active
    for row in (
        ["My facts"],
        ["head", "relation", "tail", "weight"],
        [1, "r", "b", 1],
        [2, "r", "c", weight],
    ):
        sheet.append(row)
    sheet["A4"].font, sheet.auto_filter.ref = Font(bold=True), "A2:D4"
    workbook.save(source := tmp_path / "facts.xlsx")
    output, _ = export_copy(source, [("2", "r", "=x"), ("2", "r", "b")], [("1", "r", "b")])
    sheet, emptied = openpyxl.load_workbook(output).active, [(None,) * 4] * isinstance(weight, str)
    assert list(sheet.values)[2:] == [
        *emptied,
        (2, "r", "c", weight),
        (2, "r", "b", None),
        (2, "r", "=x", None),
    ]
    last_row = sheet[sheet.max_row]
    assert (
        sheet["A1"].value == "My facts" and last_row[0].font.bold and last_row[2].data_type == "s"
    )
    assert sheet.auto_filter.ref == f"A2:D{sheet.max_row}"


MUSIC_SCHEMA = """
CREATE TABLE Artist (ArtistId INTEGER PRIMARY KEY, Name TEXT);
CREATE TABLE Genre (GenreId INTEGER PRIMARY KEY, Name TEXT);
CREATE TABLE Album (AlbumId INTEGER PRIMARY KEY, Title TEXT,
    ArtistId INTEGER NOT NULL REFERENCES Artist, GenreId INTEGER REFERENCES Genre);
CREATE TABLE ArtistGenre (ArtistId INTEGER REFERENCES Artist, GenreId INTEGER REFERENCES Genre,
    PRIMARY KEY (ArtistId, GenreId)) WITHOUT ROWID;
"""
MUSIC = {
    "Artist": [("ArtistId", "Name"), (1, "Ann"), (2, "Bo"), (3, "Cy")],
    "Genre": [("GenreId", "Name"), (1, "Rock"), (2, "Jazz"), (3, "Folk")],
    "Album": [
        ("AlbumId", "Title", "ArtistId", "GenreId"),
        *(
            (11, "One, two", 1, 1),
            (12, "Three", 1, None),
            (13, "Four", 2, 2),
            (14, "Five", 3, 2),
            (15, "Six", 3, 3),
        ),
    ],
    "ArtistGenre": [("ArtistId", "GenreId"), (1, 1), (1, 2), (2, 2), (3, 3)],
}


def write_music(path, tables):
    if path.suffix == ".sqlite":
        with closing(sqlite3.connect(path)) as database, database:
            database.executescript(MUSIC_SCHEMA)
            for name, (header, *rows) in tables.items():
                database.executemany(
                    f"INSERT INTO {name} VALUES ({','.join('?' * len(header))})", rows
                )
    elif path.suffix == ".xlsx":
        workbook = openpyxl.Workbook(write_only=True)
        for name, rows in tables.items():
            sheet = workbook.create_sheet(name)
            for row in rows:
                sheet.append(row)
        workbook.save(path)
    else:
        path.mkdir()
        for name, (header, *rows) in tables.items():
            records = [dict(zip(header, row, strict=True)) for row in rows]
            if path.name.endswith("csv"):
                write_table(path / f"{name}.csv", header, rows)
            elif path.name.endswith("json"):
                (path / f"{name}.json").write_text(json.dumps(records, indent=1))
            else:
                parquet.write_table(pa.Table.from_pylist(records), path / f"{name}.parquet")
    return path


def dump_music(path):
    if path.suffix == ".sqlite":
        with closing(sqlite3.connect(path)) as database:
            return list(database.iterdump())
    if path.suffix == ".xlsx":
        return {sheet.title: list(sheet.values) for sheet in openpyxl.load_workbook(path)}
    return {
        file.name: parquet.read_table(file).to_pylist()
        if file.suffix == ".parquet"
        else file.read_bytes()
        for file in path.iterdir()
    }


def make_music_triples(source, *pairs):
    """Return the triple of each "Album:11 Artist:2", with the relation between those tables."""
    relations = {
        (head.split(":")[0], tail.split(":")[0]): relation
        for head, relation, tail in collect_triples(load_data(source))
    }
    return [
        (head, relations[head.split(":")[0], tail.split(":")[0]], tail)
        for head, tail in map(str.split, pairs)
    ]


@pytest.mark.parametrize(
    "name", ["music.sqlite", "music.xlsx", "music-csv", "music-json", "music-parquet"]
)
def test_correction_changes_a_reference_cell_or_a_junction_row(name, tmp_path):
    source = write_music(tmp_path / name, MUSIC)
    accepted = make_music_triples(
        source,
        "Album:11 Artist:2",
        "Album:12 Genre:3",
        "Artist:3 Genre:1",
        "Album:14 Genre:1",
        "Album:12 Artist:9",
    )
    rejected = make_music_triples(
        source, "Album:11 Artist:1", "Album:13 Genre:2", "Artist:3 Genre:3"
    )
    original = dump_music(source)
    output, causes = export_copy(source, accepted, rejected)
    albums, links = MUSIC["Album"], MUSIC["ArtistGenre"]
    expected = MUSIC | {
        "Album": [
            albums[0],
            (11, "One, two", 2, 1),
            (12, "Three", 1, 3),
            (13, "Four", 2, None),
            *albums[4:],
        ],
        "ArtistGenre": [*links[:-1], (3, 1)],
    }
    assert dump_music(output) == dump_music(write_music(tmp_path / f"expected-{name}", expected))
    assert (
        len(causes) == 2
        and "cannot refer to 'Artist:9'" in causes[0]
        and "reject that fact" in causes[1]
    )
    assert dump_music(source) == original


def test_database_constraint_is_reported(tmp_path):
    source = write_music(tmp_path / "music.sqlite", MUSIC)
    output, causes = export_copy(source, rejected=make_music_triples(source, "Album:11 Artist:1"))
    assert "NOT NULL constraint failed: Album.ArtistId" in causes[0] and dump_music(
        output
    ) == dump_music(source)


def test_reference_cell_changes_with_its_label_and_list(tmp_path):
    columns = {
        "town": "key",
        "seat": {"role": "reference", "relation": "seat"},
        "seatLabel": {"role": "name", "of": "seat"},
        "tags": {"role": "reference", "relation": "tag", "separator": ";"},
    }
    (source := tmp_path / "towns.csv").write_text(
        "town,seat,seatLabel,tags\na,s1,One,x; y\nb,s2,Two,z\n"
    )
    output, _ = export_copy(
        source,
        [("a", "seat", "s2"), ("a", "tag", "z")],
        [("a", "seat", "s1"), ("a", "tag", "x"), ("b", "seat", "s2")],
        mapping={"tables": {"towns.csv": {"columns": columns}}},
    )
    assert output.read_text() == "town,seat,seatLabel,tags\na,s2,Two,y; z\nb,,,z\n"


def test_copied_row_has_no_values_in_unused_columns(tmp_path):
    columns = {
        "order": "key",
        "item": {"role": "reference", "relation": "item"},
        "day": "attribute",
    }
    text = "order,item,quantity,day\no1,saw,7,Mon\no1,axe,2,Mon\n"
    (source := tmp_path / "sales.csv").write_text(text)
    mapping = {"tables": {"sales.csv": {"columns": columns}}}
    output, _ = export_copy(source, [("o1", "item", "hoe")], mapping=mapping)
    assert output.read_text() == text + "o1,hoe,,Mon\n"


@pytest.mark.parametrize(
    "output", ["graph", "graph/edges.csv", "graph/copy", "link.csv", "hard.csv", "review.csv", "."]
)
def test_input_is_never_overwritten(output, tmp_path):
    (source := tmp_path / "graph").mkdir()
    edges = write_table(source / "edges.csv", ("head", "relation", "tail"), TRIPLES)
    review = write_table(
        tmp_path / "review.csv", ("head", "relation", "tail", "verdict"), [(*TRIPLES[0], "reject")]
    )
    (tmp_path / "link.csv").symlink_to(edges)
    (tmp_path / "hard.csv").hardlink_to(edges)
    with pytest.raises(CabKgcError, match="which export never changes"):
        export(source, tmp_path / output, verdicts=review, overwrite=True)


@pytest.mark.parametrize(
    "files",
    [
        {"edges.csv": "from,type,to\na,r,b\nb,r,c\n", "entity_types.tsv": "a\tT\nb\tT\n"},
        {"train.tsv": "a\tr\tb\nb\tr\tc\n", "attributes.csv": "entity,attribute,value\na,x,1\n"},
        {"things.csv": "id,r_id\na,b\nd,c\n", "rs.csv": "id,name\nb,Bee\nc,Sea\n"},
        {
            "train2id.txt": "2\n0 1 0\n1 2 0\n",
            "entity2id.txt": "3\na\t0\nb\t1\nc\t2\n",
            "relation2id.txt": "1\nr\t0\n",
        },
        {
            "README.md": "---\nconfigs:\n- config_name: default\n  data_files: data/x.csv\n---\n",
            "data/x.csv": "head,relation,tail\na,r,b\nb,r,c\n",
        },
    ],
)
def test_copy_without_unread_files_has_each_file_that_was_read(tmp_path, files):
    (source := tmp_path / "graph").joinpath("data").mkdir(parents=True)
    for name, text in (dict.fromkeys(("README.md", "data/notes.md"), "private") | files).items():
        (source / name).write_text(text)
    output, causes = export_copy(source, [], [("a", "r", "b")], copy_unread_files=False)
    copied = {path.relative_to(output).as_posix() for path in output.rglob("*") if path.is_file()}
    assert copied == files.keys() and not causes
    assert len(collect_triples(load_data(output))) == 1


def test_overwrite_replaces_only_an_earlier_copy(tmp_path):
    (source := tmp_path / "graph").mkdir()
    write_table(source / "edges.csv", ("head", "relation", "tail"), TRIPLES)
    export(source, output := tmp_path / "copy")
    with pytest.raises(CabKgcError, match="--overwrite"):
        export(source, output)
    export(source, output, verdicts=make_verdict_rows([], TRIPLES[:1]), overwrite=True)
    assert collect_triples(load_data(output)) == set(TRIPLES[1:])
    (output / "mine.txt").touch()
    with pytest.raises(CabKgcError, match=r"would delete mine\.txt"):
        export(source, output, overwrite=True)
