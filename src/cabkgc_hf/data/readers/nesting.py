"""Limits on nesting depth.

The RDF parser recurses in native code, where a stack overflow is fatal.
"""

import json
import re
from collections.abc import Iterable, Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np

from cabkgc_hf.errors import CabKgcError

MAX_DEPTH = 256
MAX_XML_DEPTH = 4096  # ontology editors nest two elements for each item of a list
_NOT_JSON_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_JSON_CONTEXT = re.compile(r'"@context"\s*:\s*(?=[\[{])')
_IRI_KEYS = ("@id", "@type", "@reverse", "@index")
# Captures the "/" of an end tag, or the ">" of a start tag that is not self-closing.
_XML_TAG = re.compile(
    r"<(?:!--.*?(?:-->|\Z)|!\[CDATA\[.*?(?:\]\]>|\Z)|\?.*?(?:\?>|\Z)"
    r"""|(?:[^!?/](?:[^<>"']++|"[^"]*+"|'[^']*+')*+)?((?<=<)/|(?<![/<])>))""",
    re.DOTALL,
)
_TERM_END = ")>>"
_LEADING_TERM_ENDS = re.compile(r"(?:\s*+\)>>)*+\s*+")
_TERM_END_RUN = re.compile(r"\)>>(?:\s*+\)>>)*+")


def check_json_depth(text: str, source_name: str) -> None:
    """Raise if arrays and objects in `text` nest deeper than `MAX_DEPTH`."""
    if text.count("[") + text.count("{") <= MAX_DEPTH:  # as in most batches of JSON Lines
        return
    encoded = text.encode(errors="replace")
    if b"\\" in encoded:
        encoded = encoded.replace(b"\\\\", b"").replace(b'\\"', b"")
    structure = encoded.translate(None, _NOT_JSON_STRUCTURE).replace(b'""', b"")
    brackets = np.frombuffer(b"".join(structure.split(b'"')[::2]), np.uint8)
    is_opening = (brackets == ord("[")) | (brackets == ord("{"))
    _check_depth(_compute_max_depth(is_opening), MAX_DEPTH, "arrays and objects", source_name)


def check_json_ld_contexts(text: str, source_name: str) -> None:
    """Raise if a chain of @context term definitions is longer than `MAX_DEPTH`.

    The parser resolves a term that is defined through another term by recursion.
    """
    decoder = json.JSONDecoder(parse_int=str)
    for match in _JSON_CONTEXT.finditer(text):
        try:
            value, _ = decoder.raw_decode(text, match.end())
        except ValueError:
            return  # the parser reports the syntax error
        for context in value if isinstance(value, list) else [value]:
            if isinstance(context, dict) and len(context) > MAX_DEPTH:
                depth = _compute_definition_depth(context)
                _check_depth(depth, MAX_DEPTH, "the term definitions of an @context", source_name)


def check_xml_depth(text: str, source_name: str) -> None:
    """Raise if elements in `text` nest deeper than `MAX_XML_DEPTH`."""
    tags = np.frombuffer("".join(_XML_TAG.findall(text)).encode(), np.uint8)
    _check_depth(_compute_max_depth(tags == ord(">")), MAX_XML_DEPTH, "XML elements", source_name)


def check_triple_term_depth(chunks: Iterable[str], source_name: str) -> Iterator[str]:
    """Yield each chunk of whole lines of N-Triples, N-Quads, Turtle or TriG once it is checked.

    A triple term nests only as an object, so a term of depth n ends in n consecutive `)>>`, with
    only white space and comments between them. Counting those needs no tokenizer.
    """
    depth = 0
    for chunk in chunks:
        for line in chunk.split("\n") if depth or _TERM_END in chunk else ():
            remainder = _LEADING_TERM_ENDS.sub("", line, count=1)
            depth += line.count(_TERM_END, 0, len(line) - len(remainder))
            runs = _TERM_END_RUN.findall(remainder)
            longest_run = max((run.count(_TERM_END) for run in runs), default=0)
            _check_depth(max(depth, longest_run), MAX_DEPTH, "triple terms", source_name)
            depth = max(depth if remainder[:1] in ("", "#") else 0, longest_run)
        yield chunk


def _compute_max_depth(is_opening: np.ndarray) -> int:
    return int(np.cumsum(is_opening.view(np.int8) * 2 - 1, dtype=np.int32).max(initial=0))


def _compute_definition_depth(context: dict[str, Any]) -> int:
    """The longest chain of terms that depend on each other. A cycle exceeds `MAX_DEPTH`."""
    dependencies = {}
    for term, definition in context.items():
        values = map(definition.get, _IRI_KEYS) if isinstance(definition, dict) else [definition]
        iris = [term, *(value for value in values if isinstance(value, str))]
        names = {name for iri in iris for name in (iri, iri.partition(":")[0])}
        dependencies[term] = {name for name in names if name in context and name != term}
    depths: dict[str, int] = {}
    try:
        for term in TopologicalSorter(dependencies).static_order():
            depths[term] = 1 + max((depths[name] for name in dependencies[term]), default=0)
    except CycleError:
        return MAX_DEPTH + 1
    return max(depths.values())


def _check_depth(depth: int, max_depth: int, construct: str, source_name: str) -> None:
    if depth > max_depth:
        raise CabKgcError(
            f"{source_name} nests {construct} more than {max_depth:,} levels deep, which is the "
            "limit. Flatten the structure, or export the facts as a table."
        )
