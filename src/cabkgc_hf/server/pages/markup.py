"""Markup that is generated outside the templates. Every plain string is escaped as text."""

import re
from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np
from markupsafe import Markup, escape

from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.inference.probabilities import CERTAIN_LOG_ODDS, compute_sigmoid


def render_tag(name: str, *children: str, **attributes: str | float | None) -> Markup:
    """Render an HTML or SVG element.

    For example, `render_tag("p.note", text, data_row=3)` is `<p class="note"
    data-row="3">text</p>`. Attribute values are escaped, and so are children that are not already
    `Markup`.
    """
    element, *classes = name.split(".")
    all_attributes = {"class": " ".join(classes) or None} | attributes
    rendered_attributes = Markup().join(
        Markup(' {}="{}"').format(key.replace("_", "-"), _round_attribute(value))
        for key, value in all_attributes.items()
        if value is not None
    )
    return Markup("<{0}{1}>{2}</{0}>").format(element, rendered_attributes, Markup().join(children))


def render_explanation_text(
    graph: KnowledgeGraph, explanation: Mapping[str, Any], *extra_entity_ids: str
) -> Markup:
    """Render an explanation's text, with each non-ASCII name isolated in a `<bdi>` element.

    The isolation prevents a right-to-left name from reordering the surrounding text.
    `extra_entity_ids` lists entities that the text may name outside its cited triples.
    """
    triples, entities = explanation["facts"], graph.entities
    ids = [
        *extra_entity_ids,
        *(entity_id for triple in triples for entity_id in triple[::2]),
        *chain(*explanation.get("like_names", ())),
    ]
    names = {entities.get_unique_name(entities.resolve(entity_id)) for entity_id in ids}
    names |= {
        graph.relations.get_unique_name(graph.relations.resolve(triple[1])) for triple in triples
    }
    names = {name for name in names if not name.isascii()}
    if not names:
        return escape(explanation["text"])
    parts = re.split(
        f"({'|'.join(map(re.escape, sorted(names, key=len, reverse=True)))})", explanation["text"]
    )
    return Markup().join(
        render_tag("bdi", part) if index % 2 else part for index, part in enumerate(parts)
    )


def format_probability(probability: float) -> str:
    """Format `probability` as a percentage that never rounds to 0% or 100%.

    Only an ontology constraint results in "certain" or "ruled out".
    """
    if probability == 1 or probability <= compute_sigmoid(np.array(-CERTAIN_LOG_ODDS)):
        return "certain" if probability == 1 else "ruled out"
    if 0.001 <= probability <= 0.999:
        return f"{probability:.1%}"
    return "<0.1%" if probability < 0.5 else ">99.9%"


def _round_attribute(value: str | float) -> str | float:
    return round(value, 1) if isinstance(value, float) else value
