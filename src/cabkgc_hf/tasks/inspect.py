"""`inspect`: report what would be read from a data source, and write the mapping that reads it."""

import os
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cabkgc_hf.data.axioms import SYMMETRIC
from cabkgc_hf.data.deduplication import factorize_columns
from cabkgc_hf.data.graph_data import GraphData
from cabkgc_hf.data.loading import trace_data
from cabkgc_hf.data.mapping import SourceMapping, format_mapping, serialize_mapping
from cabkgc_hf.data.readers.databases import NoLinksError
from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.runtime.atomic_write import check_output_file, write_file_atomically

_MAPPING_SUFFIXES = (".yaml", ".yml")


def inspect(
    data: Any,
    output: str | os.PathLike[str] | None = None,
    *,
    overwrite: bool = False,
    **read_options: Any,
) -> dict[str, Any]:
    """Read `data` as every command does, and report the result. This imports no torch.

    Args:
        data: The graph, in any form that `load_data` accepts.
        output: A YAML file to write the mapping to, which `mapping=` takes. If no column was found
            to link entities, a draft is written before the error is raised.
        overwrite: Replace `output` if it exists.
        **read_options: The keywords of `load_data`.

    Returns:
        What `cabkgc inspect --json` prints: `source`; the counts `facts`, `entities`,
        `named_entities`, `typed_entities`, `false_facts` and `splits`; `relations` and
        `attributes`, each with its count and an example, most frequent first; the reader's `notes`;
        the `mapping`, which is None for a source without tables; and `output`.
    """
    if output is not None:
        if not os.fspath(output).lower().endswith(_MAPPING_SUFFIXES):
            raise CabKgcError(f"The output {output} is to hold YAML. End its name in .yaml.")
        check_output_file(output, overwrite)
    try:
        graph_data, tables = trace_data(data, tracks_rows=False, **read_options)
    except NoLinksError as error:
        if output is None:
            raise
        _write_mapping(error.draft, output, overwrite)
        raise CabKgcError(
            f"No column was found to link one entity to another, so {output} holds a draft. Give "
            "a table's columns the roles head and tail, or key and reference, and pass the file "
            "with --mapping."
        ) from error
    mapping = {table.name: table.mapping for table in tables}
    if output is not None:
        if not mapping:
            raise CabKgcError(f"{graph_data.source} has no columns to map. Leave out --output.")
        _write_mapping(mapping, output, overwrite)
    triples = pa.concat_tables(graph_data.splits.values())
    names = graph_data.entity_names
    entity_ids = [*triples["head"].chunks, *triples["tail"].chunks, pa.array(names, pa.string())]
    return {
        "source": graph_data.source,
        "facts": len(triples),
        "entities": pc.count_distinct(pa.chunked_array(entity_ids, pa.string())).as_py(),
        "named_entities": sum(name != entity_id for entity_id, name in names.items()),
        "typed_entities": len(graph_data.entity_types),
        "false_facts": len(graph_data.false_facts),
        "splits": {split: len(table) for split, table in graph_data.splits.items()},
        "relations": _describe_relations(triples, graph_data),
        "attributes": [
            {
                "attribute": row["attribute"],
                "type": row["type"],
                "values": count,
                "example": {"entity": row["entity"], "value": row["value"]},
            }
            for row, count in _list_first_rows(graph_data.attributes, "attribute")
        ],
        "notes": list(graph_data.notes),
        "mapping": serialize_mapping(mapping) if mapping else None,
        "output": None if output is None else os.fspath(output),
    }


def _write_mapping(mapping: SourceMapping, output: str | os.PathLike[str], overwrite: bool) -> None:
    with write_file_atomically(output, overwrite) as staged_path:
        staged_path.write_text(format_mapping(mapping), encoding="utf-8")


def _describe_relations(triples: pa.Table, data: GraphData) -> list[dict[str, Any]]:
    symmetric = {subject for subject, axiom_type, _ in data.axioms if axiom_type == SYMMETRIC}
    return [
        {
            "relation": row["relation"],
            "facts": count,
            "symmetric": row["relation"] in symmetric,
            "example": {endpoint: row[endpoint] for endpoint in ("head", "tail")}
            | {
                f"{endpoint}_name": data.entity_names.get(row[endpoint], row[endpoint])
                for endpoint in ("head", "tail")
            },
        }
        for row, count in _list_first_rows(triples, "relation")
    ]


def _list_first_rows(table: pa.Table, column_name: str) -> list[tuple[dict[str, str], int]]:
    """Return the first row and the count of each value of a column, most frequent first."""
    indices = factorize_columns(table[column_name])[1]
    _, first_rows, counts = np.unique(indices, return_index=True, return_counts=True)
    order = np.argsort(-counts, kind="stable")
    return list(zip(table.take(first_rows[order]).to_pylist(), counts[order].tolist(), strict=True))
