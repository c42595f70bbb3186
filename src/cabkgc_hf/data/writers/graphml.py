"""Export of a whole graph as GraphML."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cabkgc_hf.data.attributes import NUMBER
from cabkgc_hf.data.writers.graph_tables import ExportReport, GraphTables, join_values
from cabkgc_hf.data.writers.text_columns import (
    concat_texts,
    iter_batches,
    map_matching_texts,
    to_text_array,
    write_texts,
)

# XML 1.0 has no notation for these characters.
ILLEGAL_XML_CHARACTER = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
# A parser turns a literal tab or line break in an attribute into a space.
_XML_ESCAPES = str.maketrans(
    {"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&quot;"}
    | {character: f"&#{ord(character)};" for character in "\t\n\r"}
)
_MAY_NEED_XML_ESCAPE = r'[\p{Cc}\x{fffe}\x{ffff}&<>"]'


def write_graphml(path: Path, graph: GraphTables, report: ExportReport) -> None:
    """Write a node for each entity, with its properties, and a directed edge for each triple."""
    illegal_texts: list[str] = []

    def escape_text(text: str) -> str:
        legal_text = ILLEGAL_XML_CHARACTER.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
        if legal_text != text:
            illegal_texts.append(text)
        return legal_text.translate(_XML_ESCAPES)

    def escape_texts(texts: pa.Array) -> pa.Array:
        return map_matching_texts(texts, _MAY_NEED_XML_ESCAPE, escape_text)

    properties = graph.build_property_table()
    keys = properties["key"].unique()
    is_text = pc.not_equal(properties["type"], NUMBER)
    text_keys = properties["key"].filter(is_text).unique()
    properties = join_values(properties, ["entity", "key"])
    key_types = _find_key_types(properties, keys, text_keys)
    properties = properties.append_column("key_index", pc.index_in(properties["key"], keys))
    ids = escape_texts(graph.entities["id"])
    relation_data = concat_texts(
        '<data key="relation">',
        escape_texts(graph.relations["id"]),
        '</data><data key="relation_name">',
        escape_texts(graph.relations["name"]),
        "</data>",
    )
    key_ids = to_text_array([f"d{index}" for index in range(len(keys))])
    with path.open("wb") as file:
        file.write(b'<?xml version="1.0" encoding="UTF-8"?>\n')
        file.write(b'<graphml xmlns="http://graphml.graphdrawing.org/xmlns">\n')
        write_texts(
            file,
            *('<key id="', key_ids, '" for="node" attr.name="', escape_texts(keys)),
            *('" attr.type="', key_types, '"/>\n'),
        )
        for key in ("relation", "relation_name"):
            file.write(
                f'<key id="{key}" for="edge" attr.name="{key}" attr.type="string"/>\n'.encode()
            )
        file.write(b'<graph id="G" edgedefault="directed">\n')
        properties = properties.sort_by("entity")
        # Every entity has a name, so its rows start with that one.
        is_first = np.diff(properties["entity"].to_numpy(), prepend=-1) > 0
        properties = properties.append_column("is_first", pa.array(is_first))
        properties = properties.append_column("is_last", pa.array(np.roll(is_first, -1)))
        for batch in iter_batches(properties):
            start_tags = concat_texts('<node id="', ids.take(batch["entity"]), '">')
            write_texts(
                file,
                pc.if_else(batch["is_first"], start_tags, ""),
                *('<data key="', key_ids.take(batch["key_index"]), '">'),
                *(escape_texts(batch["value"]), "</data>"),
                pc.if_else(batch["is_last"], "</node>\n", ""),
            )
        for triples in iter_batches(graph.triples):
            heads, relations, tails = triples.T
            write_texts(
                file,
                *('<edge source="', ids.take(heads), '" target="', ids.take(tails), '">'),
                *(relation_data.take(relations), "</edge>\n"),
            )
        file.write(b"</graph>\n</graphml>\n")
    report.notes += graph.describe_omitted_axioms()
    if illegal_texts:
        report.notes.append(
            f"XML cannot hold the control characters of {illegal_texts[0]!r:.80} (texts like it: "
            f"{len(set(illegal_texts)):,}), so they are written as \\uXXXX."
        )


def _find_key_types(properties: pa.Table, keys: pa.Array, text_keys: pa.Array) -> pa.Array:
    """Return the GraphML type of each of `keys`. One with several values in a node is a string."""
    numbers = properties.filter(pc.invert(pc.is_in(properties["key"], text_keys)))

    def has_mismatch(pattern: str) -> pa.Array:
        is_mismatch = pc.invert(pc.match_substring_regex(numbers["value"], pattern))
        return pc.is_in(keys, numbers["key"].filter(is_mismatch).unique())

    is_string = pc.or_(pc.is_in(keys, text_keys), has_mismatch(r"^[-+.\deE]+$"))
    number_types = pc.if_else(has_mismatch(r"^[-+]?\d{1,18}$"), "double", "long")
    return pc.if_else(is_string, "string", number_types)
