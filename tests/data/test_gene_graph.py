import runpy
import sqlite3
from contextlib import closing
from pathlib import Path

from cabkgc_hf import load_data

SCRIPT_PATH = Path(__file__).parents[2] / "benchmarks" / "gene_graph.py"
ANNOTATION_COLUMNS, PARENT_COLUMNS = "_id, go_id, evidence", "_id, _parent_id, relationship_type"
GENE_TABLES = {
    "genes (_id, gene_id)": [(1, "11"), (2, "22"), (3, "33"), (4, "44")],
    "gene_info (_id, gene_name, symbol)": [
        (1, "kinase, first", "KIN1"),
        (2, "one twin", "TWIN"),
        (3, "other twin", "TWIN"),
        (4, "never studied", "DARK"),
    ],
    "pubmed (_id, pubmed_id)": [(1, "7"), (2, "7"), (3, "8")],
    f"go_bp ({ANNOTATION_COLUMNS})": [(1, "GO:2", "IEA"), (1, "GO:2", "IDA"), (4, "GO:1", "ND")],
    f"go_bp_all ({ANNOTATION_COLUMNS})": [(1, "GO:1", "IEA")],
    **{f"go_{branch} ({ANNOTATION_COLUMNS})": [] for branch in ("mf", "cc")},
}
ONTOLOGY_TABLES = {
    "go_ontology (ontology, term_type)": [("BP", "biological_process"), ("all", "universal")],
    "go_term (_id, go_id, term, ontology, definition)": [
        (1, "GO:1", "process", "BP", "Any process."),
        (2, "GO:2", "growth", "BP", None),
        (3, "all", "all", "all", None),
    ],
    f"go_bp_parents ({PARENT_COLUMNS})": [(2, 1, "isa"), (2, 1, "part of"), (1, 3, "isa")],
    **{f"go_{branch}_parents ({PARENT_COLUMNS})": [] for branch in ("mf", "cc")},
}


def create_database(path, tables):
    with closing(sqlite3.connect(path)) as connection, connection:
        for table, rows in tables.items():
            connection.execute(f"CREATE TABLE {table}")
            for row in rows:
                connection.execute(f"INSERT INTO {table} VALUES ({','.join('?' * len(row))})", row)
    return path


def test_gene_graph_has_each_asserted_triple_once_and_no_inferred_ancestors(tmp_path):
    (output_directory := tmp_path / "genes").mkdir()
    database_paths = (
        create_database(tmp_path / "genes.db", GENE_TABLES),
        create_database(tmp_path / "go.db", ONTOLOGY_TABLES),
    )
    runpy.run_path(str(SCRIPT_PATH))["write_graph"](*database_paths, output_directory)
    data = load_data(output_directory)
    triples = [tuple(row.values()) for table in data.splits.values() for row in table.to_pylist()]
    assert sorted(triples) == [
        ("GO:2", "is_a", "GO:1"),
        ("GO:2", "part_of", "GO:1"),
        ("KIN1", "involved_in", "GO:2"),
        ("KIN1", "mentioned_in", "PMID:7"),
        ("TWIN:22", "mentioned_in", "PMID:7"),
        ("TWIN:33", "mentioned_in", "PMID:8"),
    ]
    assert data.repeats_dropped == 0
    assert data.entity_names["KIN1"] == "kinase, first"
    assert set(data.entity_types) == {entity for triple in triples for entity in triple[::2]}
