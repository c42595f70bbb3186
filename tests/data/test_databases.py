"""Several tables that refer to each other: SQLite, a directory, a workbook, a dict."""

import csv
import io
import json
import sqlite3
from contextlib import closing

import openpyxl
import pandas as pd
import pyarrow as pa
import pytest

from cabkgc_hf import CabKgcError, inspect, load_data
from cabkgc_hf.data.loading import trace_data
from cabkgc_hf.data.provenance import encode_entities

LIBRARY = {
    "authors": "id,last_name,first_name,born,password_hash\n"
    "1,Ash,Ada,1950-02-01,x1\n2,Birch,Bo,1961-03-04,x2\n3,Cole,Cy,,x3\n",
    "books": "id,title,author_id,pages,checked_by\n"
    "1,Tides,1,2,2\n2,Dunes,1,3,3\n3,Ferns,3,1,\n4,Embers,2,2,3\n",
    "clerks": "id,name,reports_to\n1,Dee,\n2,Eli,1\n3,Fay,2\n",
    "genres": "code,label\nsf,Science fiction\nhi,History\n",
    "book_genres": "book_id,genre\n1,sf\n1,hi\n2,sf\n4,hi\n",
}
LIBRARY_TRIPLES = {
    *("books:1 author authors:1", "books:2 author authors:1", "books:3 author authors:3"),
    *("books:4 author authors:2", "books:1 checked_by clerks:2", "books:2 checked_by clerks:3"),
    *("books:4 checked_by clerks:3", "clerks:2 reports_to clerks:1"),
    *("clerks:3 reports_to clerks:2", "books:1 book_genres sf", "books:1 book_genres hi"),
    *("books:2 book_genres sf", "books:4 book_genres hi"),
}


def collect_triples(data):
    rows = pa.concat_tables(data.splits.values()).to_pylist()
    return {" ".join(row.values()) for row in rows}


def parse_rows(text):
    return [
        [int(cell) if cell.isdecimal() else cell or None for cell in row]
        for row in csv.reader(io.StringIO(text))
    ]


def write_directory(directory, tables):
    for name, text in tables.items():
        (directory / f"{name}.csv").write_text(text)
    return directory


def write_workbook(directory, tables):
    workbook = openpyxl.Workbook()
    workbook.active.title = "Read me"
    for row in (["Sheet", "About"], ["books", "One row for each book in the library"], ["v", 2]):
        workbook.active.append(row)
    for name, text in tables.items():
        sheet = workbook.create_sheet(name)
        for row in ([f"All {name}"], [], *parse_rows(text)):
            sheet.append(row)
    workbook.save(directory / "library.xlsx")
    return directory / "library.xlsx"


def write_sqlite(directory, tables, script=""):
    with closing(sqlite3.connect(directory / "library.db")) as connection:
        for name, text in tables.items():
            pd.read_csv(io.StringIO(text)).to_sql(name, connection, index=False)
        connection.executescript(script)
    return directory / "library.db"


def write_json(directory, tables):
    document = {name: list(csv.DictReader(io.StringIO(text))) for name, text in tables.items()}
    (directory / "library.json").write_text(json.dumps(document))
    return directory / "library.json"


def build_frames(directory, tables):
    return {name: pd.read_csv(io.StringIO(text)) for name, text in tables.items()}


@pytest.mark.parametrize(
    "write_source", [write_directory, write_workbook, write_sqlite, write_json, build_frames]
)
def test_undeclared_keys_are_inferred_in_each_container(tmp_path, write_source):
    source = write_source(tmp_path, LIBRARY)
    data = load_data(source)
    assert collect_triples(data) == LIBRARY_TRIPLES
    names = data.entity_names
    assert (names["authors:1"], names["books:2"], names["hi"]) == ("Ada Ash", "Dunes", "History")
    assert data.entity_types["clerks:3"] == ["clerks"]
    assert set(data.attributes["attribute"].to_pylist()) == {"born", "pages"}
    report = inspect(source, tmp_path / "mapping.yaml")
    assert load_data(source, mapping=tmp_path / "mapping.yaml") == data
    assert load_data(source, mapping=report["mapping"]) == data


def test_declared_keys_may_be_composite_or_refer_to_another_column(tmp_path):
    script = """
        CREATE TABLE "room ""a" (wing TEXT, no INT, name TEXT, photo BLOB, PRIMARY KEY (wing, no))
            WITHOUT ROWID;
        CREATE TABLE person (pk INTEGER PRIMARY KEY, login TEXT UNIQUE, size INT);
        CREATE TABLE desk (pk INTEGER PRIMARY KEY, w TEXT, n INT, x TEXT REFERENCES PERSON (LOGIN),
            height REAL, FOREIGN KEY (w, n) REFERENCES "room ""a");
        CREATE TABLE migration (pk INTEGER PRIMARY KEY, name TEXT);
        CREATE VIEW copy AS SELECT * FROM desk;
        INSERT INTO "room ""a" VALUES ('1', 23, 'Attic', zeroblob(99)), ('12', 3, 'Cellar', NULL);
        INSERT INTO person VALUES (1, 'ada', 2), (2, 'bo', 1);
        INSERT INTO desk VALUES (5, '1', 23, 'bo', 0.7), (9, '12', 3, NULL, 0.8);
        INSERT INTO migration VALUES (1, 'initial');
    """
    data, tables = trace_data(write_sqlite(tmp_path, {}, script).rename(tmp_path / "office"))
    assert collect_triples(data) == {
        'desk:5 w_n room "a:1/23',
        'desk:9 w_n room "a:12/3',
        "desk:5 x person:2",
    }
    assert "nothing links them: migration." in data.notes[-1]
    desk = next(table for table in tables if table.name == "desk")
    assert desk.triples["row"].to_pylist() == [5, 9, 5]
    ids = pa.array(["person:1", 'room "a:12/3'])
    assert encode_entities(tables, desk, "x", ids).to_pylist() == ["ada", None]
    assert encode_entities(tables, desk, "w", ids).to_pylist() == [None, "12"]


DIRECTORY_CASES = {
    "ids without a table, and a table named links": (
        {
            "movies": "movieId,title\n1,Up\n2,Heat\n",
            "links": "movieId,imdbId\n1,0114709\n2,0113497\n",
            "ratings": "userId,movieId,rating\n1,1,4.5\n1,2,3.0\n2,1,5.0\n",
        },
        {"user:1 ratings movies:1", "user:1 ratings movies:2", "user:2 ratings movies:1"},
    ),
    "a junction with a row number, and two roles of one table": (
        {
            "users": "id,username\n1,ada\n2,bo\n3,cy\n",
            "follows": "id,follower_id,followee_id,created_at\n1,1,2,2020-01\n2,1,3,2020-02\n",
        },
        {"users:1 follows users:2", "users:1 follows users:3"},
    ),
    "a format's own column names": (
        {"people": "id,name\n1,Ada\n2,Bo\n", "knows": "source,target\n1,2\n"},
        {"1 knows 2"},
    ),
    "edges over two tables of text ids": (
        {
            "people": "id,name\np1,Ada\np2,Bo\n",
            "firms": "id,name\nf1,Acme\nf2,Bolt\n",
            "ties": "from,type,to\np1,knows,p2\np1,owns,f1\nf1,sues,f2\n",
        },
        {"p1 knows p2", "p1 owns f1", "f1 sues f2"},
    ),
    "references by name, and lists": (
        {
            "Teams": "Id,Name\n1,Red Team\n2,Blue Team\n",
            "Projects": 'Id,Name,Staffed\n1,Roof,"Red Team, Blue Team"\n2,Well,Blue Team\n',
        },
        {"Projects:1 Staffed Teams:1", "Projects:1 Staffed Teams:2", "Projects:2 Staffed Teams:2"},
    ),
    "text keys that two tables share": (
        {
            "city": "name,state\nNew York,New York\nBuffalo,New York\nReno,Nevada\n",
            "state": "name,area\nNew York,141.3\nNevada,286.4\n",
        },
        {
            *("city:New York state state:New York", "city:Buffalo state state:New York"),
            "city:Reno state state:Nevada",
        },
    ),
    "an id whose table is missing, null markers, and a dangling reference": (
        {
            "shippers": "id,name\n1,Fast\n2,Slow\n",
            "orders": "id,shipper_id,status_id,total\n1,1,2,9.5\n2,NULL,2,1.5\n3,7,1,2.5\n",
        },
        {
            *("orders:1 shipper shippers:1", "orders:3 shipper shippers:7"),
            *("orders:1 status status:2", "orders:2 status status:2", "orders:3 status status:1"),
        },
    ),
    "one column name in two tables": (
        {
            "offices": "officeCode,city\n1,Oslo\n2,Rome\n",
            "staff": "staffNumber,name,officeCode\n1002,Ada,1\n1056,Bo,1\n",
            "cars": "plate,officeCode\nAB 1,2\nCD 2,2\n",
        },
        {
            *("staff:1002 staff.officeCode offices:1", "staff:1056 staff.officeCode offices:1"),
            *("AB 1 cars.officeCode offices:2", "CD 2 cars.officeCode offices:2"),
        },
    ),
    "a table that extends another, and one with three references": (
        {
            "ports": "code,name,lat\nAB,Amber,1.5\nCD,Cobalt,2.5\n",
            "lines": "code,name\nx1,Express\nx2,Local\n",
            "hubs": "line,backup,since\nx1,CD,1999\n",
            "routes": "line,origin,dest\nx1,AB,CD\nx1,CD,AB\n",
        },
        {"AB routes CD", "CD routes AB", "x1 backup CD"},
    ),
    "pairs with no entity table": (
        {
            "targets": "drug,protein\nd1,p1\nd1,p2\nd2,p1\n",
            "uses": "drug,disease\nd1,flu\nd1,gout\n",
        },
        {"d1 protein p1", "d1 protein p2", "d2 protein p1", "d1 disease flu", "d1 disease gout"},
    ),
}


@pytest.mark.parametrize(("tables", "expected"), DIRECTORY_CASES.values(), ids=DIRECTORY_CASES)
def test_directory_of_plain_tables(tmp_path, tables, expected):
    data = load_data(write_directory(tmp_path, tables))
    assert collect_triples(data) == expected
    assert load_data(tmp_path, mapping=inspect(tmp_path)["mapping"]) == data


def test_unnamed_reference_goes_to_the_table_that_is_otherwise_unconnected(tmp_path):
    tables = {
        "Format": "FormatId,Name\n1,Disc\n2,Tape\n3,File\n",
        "Staff": "StaffId,Name\n1,Ada\n2,Bo\n3,Cy\n4,Dee\n",
        "Sale": "SaleId,FormatId,SalesRepId\n1,1,3\n2,1,2\n3,2,3\n",
    }
    assert "Sale:1 SalesRep Staff:3" in collect_triples(
        load_data(write_directory(tmp_path, tables))
    )


def test_review_list_and_notes_beside_the_tables_are_passed_over(tmp_path, write):
    write("head,relation,tail,head_name,probability\nbooks:3,book_genres,sf,Ferns,0.9\n", "new.csv")
    write("These tables describe a library.\nAsk Dee, who knows.\n", "notes.txt")
    data = load_data(write_directory(tmp_path, LIBRARY))
    assert collect_triples(data) == LIBRARY_TRIPLES
    assert "Files passed over: new.csv, notes.txt." in data.notes


def test_sheets_of_nodes_and_of_splits(tmp_path):
    tables = {
        "Nodes": "id,name,type\n1,Ada,Cook\n2,Bo,Cook\n3,Cy,Maid\n",
        "Train": "head,relation,tail\n1,knows,2\n2,knows,3\n",
        "Test": "head,relation,tail\n1,knows,3\n",
    }
    data = load_data(write_workbook(tmp_path, tables))
    assert data["test"].to_pylist() == [{"head": "1", "relation": "knows", "tail": "3"}]
    assert (data.entity_names["2"], data.entity_types["3"]) == ("Bo", ["Maid"])


def test_misread_split_is_not_replaced_by_the_other_files(tmp_path, write):
    write("a\tr\tb\nb\tr\tc\td\te\n", "train.tsv")
    write("head\trelation\ttail\nx\tr\ty\n", "valid.tsv")
    with pytest.raises(CabKgcError, match=r"train\.tsv, line 2"):
        load_data(tmp_path)


def test_traced_rows_are_lines_of_the_file(tmp_path):
    books = 'Our books\n\nid,note,author_id\n1,"two\nlines",1\n\n2,one,\n3,one,2\n'
    _, tables = trace_data(
        write_directory(tmp_path, {"authors": LIBRARY["authors"], "books": books})
    )
    assert (tables[1].location.header_row, tables[1].keys["row"].to_pylist()) == (3, [4, 7, 8])
    assert tables[1].triples.select(["row", "column"]).to_pydict() == {
        "row": [4, 8],
        "column": [2, 2],
    }


def test_time_column_dates_the_references_of_its_table(tmp_path):
    tables = {
        "shops": "id,name\n1,Deli\n",
        "sales": "id,shop_id,date\n1,1,2021-05-01\n2,1,2020-01-01\n",
    }
    times = load_data(write_directory(tmp_path, tables), time_column="").times
    assert times.sort_by("moment")["head"].to_pylist() == ["sales:2", "sales:1"]


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"no database, but long enough", "as an SQLite database"), (b"", "no table with rows")],
)
def test_unusable_sqlite_file_is_rejected(write, content, message):
    with pytest.raises(CabKgcError, match=message):
        load_data(write(content, "shop.sqlite"))
