"""Write the tutorial's facts.csv: triples about countries, with every tenth one omitted."""

import csv
from pathlib import Path

from cabkgc_hf import load_data

data = load_data("countries")
triples = sorted(tuple(row.values()) for table in data.splits.values() for row in table.to_pylist())
names = data.entity_names
with Path("facts.csv").open("w", newline="", encoding="utf-8") as file:
    writer = csv.writer(file)
    writer.writerow(["Subject", "Predicate", "Object"])
    writer.writerows(
        (names[head], relation.replace("_", " "), names[tail])
        for index, (head, relation, tail) in enumerate(triples)
        if index % 10
    )
