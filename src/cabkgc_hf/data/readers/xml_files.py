"""Read XML with bounded entity expansion and no external entities."""

import io
import re
from collections.abc import Iterator
from xml.etree import ElementTree

from cabkgc_hf.data.readers.file_access import InputFile
from cabkgc_hf.errors import CabKgcError

MAX_ENTITY_CHARACTERS = 256  # ontologies use entities to shorten IRIs
_PEEK_CHARACTERS = 1 << 16
_ENTITY_DECLARATION = re.compile(r"""<!ENTITY\s+([^\s%"'<>]+)\s+(?:"([^"<]*)"|'([^'<]*)')\s*>""")
_ENTITY_REFERENCE = re.compile("&([^;&]*);")
_FIRST_ELEMENT = re.compile(
    r"\s*(?:(?:<\?.*?\?>|<!--.*?-->|<!DOCTYPE[^\[>]*(?:\[.*?\]\s*)?>)\s*)*+"
    r"<(?:[\w.-]+:)?([\w.-]+)(?:\s|/?>)",
    re.DOTALL,
)


def read_root_element_name(source: InputFile) -> str:
    """Return the root element's name without its prefix, or "" if the file is not XML."""
    with source.open_text(has_lines=False) as file:
        match = _FIRST_ELEMENT.match(file.read(_PEEK_CHARACTERS))
    return match[1] if match else ""


def read_xml(source: InputFile) -> str:
    """Read the text of an XML file, and validate its entity declarations.

    The whole text is searched, because parsers differ on where a declaration takes effect.
    """
    with source.open_text(has_lines=False) as file:
        text = file.read()
    lengths: dict[str, int] = {}
    for start in re.finditer("<!ENTITY", text):
        declared = _ENTITY_DECLARATION.match(text, start.start())
        if declared and declared[1] not in lengths:
            value = declared[2] or declared[3] or ""
            undeclared_length = MAX_ENTITY_CHARACTERS + 1  # the entity may be declared later
            reference_lengths = (
                lengths.get(name, 1 if name == "amp" else undeclared_length)
                for name in _ENTITY_REFERENCE.findall(value)
            )
            lengths[declared[1]] = len(value) + sum(reference_lengths)
            if lengths[declared[1]] <= MAX_ENTITY_CHARACTERS:
                continue
        raise CabKgcError(
            f"{source} declares an XML entity that is external, is declared twice or stands for "
            f"more than {MAX_ENTITY_CHARACTERS} characters, which is the limit: "
            f"{text[start.start() : start.start() + 60]!r}. Write its text out in full."
        )
    return re.sub(r"\A\s*<\?xml.*?\?>", "", text)  # the declared encoding no longer applies


def iter_xml_elements(source: InputFile) -> Iterator[ElementTree.Element]:
    """Yield each element once its end tag has been parsed."""
    try:
        for _, element in ElementTree.iterparse(io.StringIO(read_xml(source))):
            yield element
    except ElementTree.ParseError as error:
        raise CabKgcError(f"{source} is not valid XML: {error}. Correct it there.") from error


def get_local_name(element: ElementTree.Element) -> str:
    """Return the element's tag without its namespace."""
    return element.tag.rpartition("}")[2]
