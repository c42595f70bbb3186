"""Build a graph of human genes, the papers that mention them, and the Gene Ontology (GO).

It reads the SQLite files of two Debian packages, which it fetches with `apt-get download` and
unpacks with `dpkg-deb`. Nothing is installed, and R is not needed.
"""

import argparse
import csv
import shutil
import sqlite3
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path

# Bioconductor 3.16, as in Debian 12. A different version produces a different graph.
PACKAGE_VERSIONS = {"r-bioc-org.hs.eg.db": "3.16.0-1", "r-bioc-go.db": "3.16.0-1"}
NOTICE = """\
Made from Bioconductor's org.Hs.eg.db (copyright 2019 Marc Carlson) and GO.db (copyright 2006-2016
Marc Carlson), version 3.16.0, both under the Artistic License 2.0. Debian's copyright files lie
beside this one. The packages take their data from NCBI's Entrez Gene (12 September 2022) and from
the Gene Ontology (1 July 2022).

Changes: a few of their tables are rewritten as edges and nodes, without repeats, evidence codes,
annotations that say "no data", or the added root term "all".
"""

ANNOTATION_RELATIONS = {"bp": "involved_in", "mf": "has_function", "cc": "located_in"}

# A gene's id is its symbol, which biologists use in queries. The few genes that share a symbol get
# their Entrez id as a suffix.
GENES_SQL = """
CREATE TEMP TABLE gene AS
SELECT _id, gene_name AS name,
    CASE count(*) OVER (PARTITION BY symbol) WHEN 1 THEN symbol ELSE symbol || ':' || gene_id END
    AS id
FROM gene_info JOIN genes USING (_id)
"""
# The tables `go_*_all` and `go_*_offspring` are excluded: they list ancestors, which would leak
# held-out triples. Each triple is stored in one direction only. UNION removes duplicates, since the
# source has one row per evidence type. The evidence code ND means "no data".
TRIPLE_QUERIES = [
    "SELECT id, 'mentioned_in', 'PMID:' || pubmed_id FROM pubmed JOIN gene USING (_id)",
    *(
        f"SELECT id, '{relation}', go_id FROM go_{branch} JOIN gene USING (_id) "
        "WHERE evidence != 'ND'"
        for branch, relation in ANNOTATION_RELATIONS.items()
    ),
    *(
        "SELECT child.go_id, replace(replace(relationship_type, 'isa', 'is a'), ' ', '_'), "
        f"parent.go_id FROM go_{branch}_parents JOIN go_term AS child USING (_id) "
        "JOIN go_term AS parent ON parent._id = _parent_id WHERE parent.go_id != 'all'"
        for branch in ANNOTATION_RELATIONS
    ),
]
# Only entities that occur in a triple. The source has no titles, so papers have no names.
NODES_SQL = """
WITH used AS (SELECT head AS id FROM fact UNION SELECT tail FROM fact)
SELECT id, name, 'gene', '' FROM gene WHERE id IN used
UNION ALL
SELECT go_id, term, term_type, definition FROM go_term JOIN go_ontology USING (ontology)
WHERE go_id IN used
UNION ALL
SELECT id, '', 'paper', '' FROM used WHERE id LIKE 'PMID:%'
ORDER BY 1
"""


def _download_and_unpack(directory: Path) -> None:
    requirements = [f"{name}={version}" for name, version in PACKAGE_VERSIONS.items()]
    subprocess.run(["apt-get", "download", *requirements], cwd=directory, check=True)
    for package in directory.glob("*.deb"):
        subprocess.run(["dpkg-deb", "-x", package, directory], check=True)


def _write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(header)
        writer.writerows(rows)


def write_graph(gene_database: Path, ontology_database: Path, output_directory: Path) -> None:
    """Write `nodes.csv` and `edges.csv` from the two SQLite databases.

    `edges.csv` is created last and atomically, so a directory that contains it is complete.
    """
    with closing(sqlite3.connect(gene_database)) as database:
        database.execute("ATTACH ? AS ontology", [str(ontology_database)])
        database.execute(GENES_SQL)
        database.execute("CREATE TEMP TABLE fact (head, relation, tail)")
        database.execute(f"INSERT INTO fact {' UNION '.join(TRIPLE_QUERIES)}")
        _write_csv(
            output_directory / "nodes.csv",
            ["id", "name", "type", "description"],
            database.execute(NODES_SQL),
        )
        triples = database.execute("SELECT * FROM fact ORDER BY head, relation, tail")
        _write_csv(output_directory / ".unfinished", ["head", "relation", "tail"], triples)
    (output_directory / ".unfinished").replace(output_directory / "edges.csv")


def build_gene_graph(output_directory: Path) -> None:
    """Download the packages, and write the graph and its license files to `output_directory`."""
    output_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        _download_and_unpack(directory := Path(name))
        (output_directory / "NOTICE").write_text(NOTICE)
        for package in PACKAGE_VERSIONS:
            copyright_file = directory / "usr/share/doc" / package / "copyright"
            shutil.copyfile(copyright_file, output_directory / f"{package}.copyright")
        gene_database, ontology_database = (
            next(directory.rglob(f"{db}.sqlite")) for db in ("org.Hs.eg", "GO")
        )
        write_graph(gene_database, ontology_database, output_directory)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a directory for edges.csv and nodes.csv")
    build_gene_graph(parser.parse_args().output)
