"""Edits of the `is_a`, `instance_of` and `relationship` lines of an OBO file."""

import re
from pathlib import Path

from cabkgc_hf.data.writers.editors.base import Splice, TextFile, UnexpressibleError
from cabkgc_hf.data.writers.graph_tables import ExportReport, GraphChanges, Triple

_PARENT_TAGS = ("is_a", "instance_of")
_UNSAFE_ID_CHARACTER = re.compile(r"[\s!{]")


def edit_obo(
    source: Path, output: Path, encoding: str | None, changes: GraphChanges, report: ExportReport
) -> None:
    """Write `source` to `output` without the removed lines. A new line ends its head's stanza."""
    file = TextFile(source, encoding)
    removed, found, splices = set(changes.removed), set[Triple](), []
    stanza_ends: dict[str, int] = {}  # the offset of the line end of each term's last line
    term, is_term, stop = "", False, 0
    for line in file.content.splitlines(keepends=True):
        start, stop = stop, stop + len(line)
        tag, _, value = line.decode().strip().partition(":")
        words = [tag] * (tag in _PARENT_TAGS) + value.split()
        if tag.startswith("["):
            term, is_term = "", tag in ("[Term]", "[Instance]")
        elif tag == "id" and is_term and words:
            term = words[0]
        if (
            tag in (*_PARENT_TAGS, "relationship")
            and len(words) > 1
            and (triple := (term, words[0], words[1])) in removed
        ):
            found.add(triple)
            splices.append(Splice(start, stop))
        elif term and tag:
            stanza_ends[term] = start + len(line.rstrip(b"\r\n"))
    report.add_unexpressed(
        (triple for triple in changes.removed if triple not in found), "remove", "no line states it"
    )
    for head, relation, tail in changes.added:
        try:
            if head not in stanza_ends:
                raise UnexpressibleError("the file has no stanza for its head")
            if _UNSAFE_ID_CHARACTER.search(relation + tail):
                raise UnexpressibleError("an OBO id cannot hold white space, ! or {")
            text = (
                f"{relation}: {tail}"
                if relation in _PARENT_TAGS
                else f"relationship: {relation} {tail}"
            )
            if (name := changes.entity_names[tail]) != tail:
                text += f" ! {' '.join(name.split())}"
            splices.append(
                Splice(stanza_ends[head], stanza_ends[head], file.line_end + file.encode_text(text))
            )
        except UnexpressibleError as error:
            report.add_unexpressed([(head, relation, tail)], "add", str(error))
    file.write_spliced(output, splices)
