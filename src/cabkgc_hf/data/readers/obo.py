"""Read an OBO ontology, with its is_a and relationship lines as triples."""

import re
from collections.abc import Iterable, Iterator

from cabkgc_hf.data.attributes import type_attribute_rows
from cabkgc_hf.data.readers.file_access import InputFile
from cabkgc_hf.data.readers.table_schemas import Labels, ParsedContents
from cabkgc_hf.data.readers.tables import to_triple_table
from cabkgc_hf.errors import CabKgcError

# Trailing modifiers under which a line does not say that the link exists for every instance.
_LINK_MODIFIERS = re.compile(r'(?:relationship|is_a)\s*:[^!{]*\{((?:[^"}]|"(?:[^"\\]|\\.)*")*+)\}')
_MODIFIER = re.compile(r'\b(\w+)\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^\s,]*))')
_QUOTED_STRING = re.compile(r'"((?:[^"\\]|\\.)*)"')
# A value is quoted, or else ends before a quoted description or an XML Schema datatype.
_ATTRIBUTE_LINE = re.compile(rf'(\S+)\s+(?:{_QUOTED_STRING.pattern}|([^"]+?)(?="|\sxsd:|$))')
# The tags whose values are attributes, besides property_value.
_ATTRIBUTE_TAGS = ("synonym", "xref", "subset", "creation_date", "created_by")


def read_obo(source: InputFile) -> ParsedContents:
    """Read the triples, names, types (namespaces), definitions and values of non-obsolete terms."""
    from obonet.read import get_sections

    triples, values, labels = [], [], Labels()
    with source.open_text() as file:
        try:
            relations, terms, instances, _ = get_sections(_normalize_stanzas(file))
            for term in (*terms, *instances):
                if term.get("is_obsolete") == "true":
                    continue
                key = term["id"]
                for tag in ("is_a", "instance_of"):
                    triples += [
                        (key, tag, parent.split()[0]) for parent in _get_tag_values(term, tag)
                    ]
                for line in _get_tag_values(term, "relationship"):
                    relation, tail, *_ = line.split()
                    triples.append((key, relation, tail))
                values += [(key, *pair) for pair in _iter_attribute_values(term)]
                labels.entity_names[key] = _unescape_text(term.get("name", ""))
                if namespaces := _get_tag_values(term, "namespace"):
                    labels.entity_types[key] = namespaces
                if definition := _QUOTED_STRING.match("".join(_get_tag_values(term, "def"))):
                    labels.entity_descriptions[key] = _unescape_text(definition[1])
            labels.relation_names = {
                relation["id"]: _unescape_text(relation.get("name", "")) for relation in relations
            }
        except UnicodeError:
            raise
        except (ValueError, KeyError, IndexError) as error:
            raise CabKgcError(
                f"{source} is not valid OBO ({' '.join(str(error).split())[:150]}). Expected lines "
                "of tag: value, an id in each stanza, and a relation and an id in a relationship."
            ) from error
    labels.attributes.append(type_attribute_rows(to_triple_table(values)))
    note = (
        "OBO; facts from is_a, instance_of and relationship. Obsolete terms are passed over, "
        "as are links that a modifier denies or makes conditional."
    )
    return ParsedContents(to_triple_table(triples), labels, notes=[note])


def _iter_attribute_values(term: dict[str, str | list[str]]) -> Iterator[tuple[str, str]]:
    """Yield the attribute and the value of each `_ATTRIBUTE_TAGS` or property_value line."""
    lines = [f"{tag} {value}" for tag in _ATTRIBUTE_TAGS for value in _get_tag_values(term, tag)]
    for line in (*lines, *_get_tag_values(term, "property_value")):
        if match := _ATTRIBUTE_LINE.match(line):
            attribute, quoted, unquoted = match.groups()
            if text := _unescape_text(quoted or unquoted or "").strip():
                yield attribute, text


def _normalize_stanzas(lines: Iterable[str]) -> Iterator[str]:
    """Put empty lines, at which the parser splits, only before stanza headers like [Term]."""
    yield "format-version: 1.2"  # otherwise the parser warns about a missing header
    for line in filter(None, map(str.strip, lines)):
        if line.startswith("["):
            yield ""
        if not _is_unasserted_link(line):
            yield line


def _is_unasserted_link(line: str) -> bool:
    """Detect modifiers that negate a link or make it conditional, such as {cardinality="0"}.

    The parser discards modifiers.
    """
    if not (match := _LINK_MODIFIERS.match(line)):
        return False
    modifiers = {key: quoted or unquoted for key, quoted, unquoted in _MODIFIER.findall(match[1])}
    counts = [modifiers[key] for key in ("cardinality", "minCardinality") if key in modifiers]
    if "gci_relation" in modifiers or "0" in (*counts, modifiers.get("maxCardinality")):
        return True
    is_upper_bound = "maxCardinality" in modifiers or modifiers.get("all_only") == "true"
    return is_upper_bound and not counts and modifiers.get("all_some") != "true"


def _get_tag_values(stanza: dict[str, str | list[str]], tag: str) -> list[str]:
    values = stanza.get(tag, [])
    return [values] if isinstance(values, str) else values


def _unescape_text(text: str) -> str:
    return re.sub(r"\\(.)", lambda match: " " if match[1] in "nWt" else match[1], text)
