"""Streaming N-Triples export, with each triple's score and explanations on a reified statement."""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from cabkgc_hf.data.iris import (
    CABKGC_NAMESPACE,
    RDF_NAMESPACE,
    RDFS_NAMESPACE,
    STATEMENT_NAMESPACE,
    encode_id_as_iri,
)
from cabkgc_hf.data.list_format import (
    AUDIT_FORMAT,
    COMPLETION_FORMAT,
    EXPLANATIONS_COLUMN,
    ListFormat,
)
from cabkgc_hf.data.readers.table_schemas import TRIPLE_COLUMNS

HEADER_PREFIXES = {COMPLETION_FORMAT: "# Proposed facts: ", AUDIT_FORMAT: "# Doubtful facts: "}
_REIFICATION_PROPERTIES = ("subject", "predicate", "object")
STATEMENT_PREDICATES = {
    **{name: f"<{RDF_NAMESPACE}{name}>" for name in ("type", *_REIFICATION_PROPERTIES)},
    **{name: f"<{CABKGC_NAMESPACE}{name}>" for name in ("probability", "doubt", "reason")},
    **{f"better_{column}": f"<{CABKGC_NAMESPACE}better_{column}>" for column in ("head", "tail")},
}


def write_ntriples(
    path: Path,
    list_format: ListFormat,
    has_explanations: bool,
    records: Iterator[Mapping[str, Any]],
) -> None:
    """Write each record as a triple, the labels of its new terms, and a reified statement.

    Args:
        path: The output file.
        list_format: The format of the list.
        has_explanations: Whether the records have `reasons`.
        records: Mappings with `list_format.columns` as keys.
    """
    from pyoxigraph import Literal  # its `str` is escaped for N-Triples

    terms: dict[str, str] = {}  # grows with the entities, not with the triples
    with path.open("w", encoding="utf-8", newline="\n") as file:
        file.write(
            f"{HEADER_PREFIXES[list_format]}"
            f"{', '.join([*list_format.columns, *[EXPLANATIONS_COLUMN] * has_explanations])}\n"
        )
        for record in records:
            labels = []
            for column in TRIPLE_COLUMNS:
                if (key := record[column]) not in terms:
                    terms[key] = f"<{encode_id_as_iri(key)}>"
                    if (name := record[f"{column}_name"]) != key:
                        labels.append(f"{terms[key]} <{RDFS_NAMESPACE}label> {Literal(name)}")
            triple_terms = [terms[record[column]] for column in TRIPLE_COLUMNS]
            triple = " ".join(triple_terms)
            # The IRI is a hash of the triple, so that several exports can share an RDF store.
            statement = f"<{STATEMENT_NAMESPACE}{hashlib.sha256(triple.encode()).hexdigest()[:32]}>"
            properties = [
                ("type", f"<{RDF_NAMESPACE}Statement>"),
                *zip(_REIFICATION_PROPERTIES, triple_terms, strict=True),
                (list_format.score_column, Literal(float(record[list_format.score_column]))),
                *(
                    ("reason", Literal(explanation["text"]))
                    for explanation in record.get("reasons", ())
                ),
            ]
            if record.get("suggestion"):
                properties.append(
                    (
                        f"better_{record['suggestion_for']}",
                        f"<{encode_id_as_iri(record['suggestion'])}>",
                    )
                )
            lines = [triple, *labels]
            lines += (
                f"{statement} {STATEMENT_PREDICATES[name]} {value}" for name, value in properties
            )
            file.writelines(f"{line} .\n" for line in lines)
