"""Write nodes.csv and edges.csv: countries, with three errors and eight that lack languages."""

import csv
from pathlib import Path

from cabkgc_hf import load_data

INCOMPLETE_COUNTRIES = {
    f"country:{code}" for code in ("AR", "AT", "CH", "EG", "KE", "NZ", "PE", "SN")
}
INJECTED_ERRORS = [
    ("country:PT", "currency", "language:pt"),
    ("country:DE", "located_in", "region:Africa"),
    ("country:FR", "uses_script", "script:Cyrl"),
]


def write_csv(name, header, rows):
    with Path(name).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])


data = load_data("countries")
triples = [tuple(row.values()) for table in data.splits.values() for row in table.to_pylist()]
triples = [
    triple
    for triple in triples
    if triple[1] != "spoken_language" or triple[0] not in INCOMPLETE_COUNTRIES
]
nodes = [
    (entity_id, name, entity_id.partition(":")[0]) for entity_id, name in data.entity_names.items()
]
write_csv("nodes.csv", ["id", "name", "type"], nodes)
write_csv("edges.csv", ["source", "relation", "target"], sorted(triples + INJECTED_ERRORS))
