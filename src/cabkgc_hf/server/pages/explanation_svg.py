"""SVG rendering of a triple's explanations.

The triple is a dashed arrow across the top. The triples that each explanation cites are split into
chains. Each chain is a row below, routed outside the previous rows so that no lines cross. An
entity is drawn once per occurrence. Long names are wrapped, since any word may be significant.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from markupsafe import Markup

from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.vocabulary import Vocabulary
from cabkgc_hf.server.pages.markup import render_tag

MAX_CHAIN_LENGTH = 3


SIMILAR_NAME_LABEL = "like name"
# A truncated name appears in full in the text below the drawing.
_MAX_ROWS_PER_EXPLANATION, _MAX_LABEL_LINES = 3, 12
_SVG_WIDTH, _CORNER_RADIUS, _ROW_GAP = 800, 12, 10
_LINE_HEIGHT, _PADDING, _MAX_BOX_WIDTH, _MIN_ENDPOINT_BOX_WIDTH = 15, 11, 200, 110
_CHARACTER_WIDTH = 7.4  # a high estimate of the mean: the server cannot measure the browser's font
_BOLD_WIDTH_FACTOR = 1.12
_CONNECTOR_SPACING, _CONNECTOR_INSET = 11, 16  # of the vertical lines under the head and the tail


class ChainEdge(NamedTuple):
    """A triple, oriented from left to right.

    `is_forward` is true if the head is on the left. An empty `relation` marks a text k-NN edge.
    """

    left: str
    relation: str
    right: str
    is_forward: bool

    def flip_direction(self) -> "ChainEdge":
        """Return the same triple with its left and right entities swapped."""
        return ChainEdge(self.right, self.relation, self.left, not self.is_forward)


def split_into_chains(
    triples: Iterable[Sequence[str]], source: str, target: str
) -> list[list[ChainEdge]]:
    """Partition the distinct triples into chains. A path from `source` to `target` stays whole."""
    remaining_edges = list(
        dict.fromkeys(ChainEdge(head, relation, tail, True) for head, relation, tail in triples)
    )
    chains = []
    while remaining_edges:
        chain = max(
            _enumerate_trails(remaining_edges, []),
            key=lambda trail: ((trail[0].left == source) + (trail[-1].right == target), len(trail)),
        )
        chains.append(chain)
        remaining_edges = _exclude_edges(remaining_edges, chain)
    return chains


def _enumerate_trails(edges: list[ChainEdge], prefix: list[ChainEdge]) -> Iterator[list[ChainEdge]]:
    """Yield every extension of `prefix` that repeats no edge.

    Exhaustive search is feasible because an explanation cites only a few triples.
    """
    for edge in _exclude_edges(edges, prefix) if len(prefix) < MAX_CHAIN_LENGTH else ():
        for oriented_edge in (edge, edge.flip_direction()):
            if not prefix or oriented_edge.left == prefix[-1].right:
                yield [*prefix, oriented_edge]
                yield from _enumerate_trails(edges, [*prefix, oriented_edge])


def _exclude_edges(edges: list[ChainEdge], chain: list[ChainEdge]) -> list[ChainEdge]:
    return [edge for edge in edges if edge not in chain and edge.flip_direction() not in chain]


class _WrappedText(NamedTuple):
    lines: list[str]

    @classmethod
    def from_text(cls, text: str, max_width: float) -> "_WrappedText":
        """Wrap `text` after whitespace or punctuation, or inside a word that is too wide."""
        lines = [""]
        for word in re.findall(r"[^\s/_.:,;-]*[\s/_.:,;-]*", text[: _MAX_LABEL_LINES * _SVG_WIDTH]):
            for fragment in [word] if _estimate_text_width(word.rstrip()) <= max_width else word:
                if lines[-1] and _estimate_text_width((lines[-1] + fragment).rstrip()) > max_width:
                    lines.append("")
                lines[-1] += fragment
        return cls(
            lines if len(lines) <= _MAX_LABEL_LINES else [*lines[: _MAX_LABEL_LINES - 1], "…"]
        )

    @property
    def width(self) -> float:
        return max(_estimate_text_width(line.rstrip()) for line in self.lines)

    @property
    def height(self) -> float:
        return _LINE_HEIGHT * len(self.lines)

    def draw_svg(self, x: float, center_y: float) -> Markup:
        top = center_y - (self.height - _LINE_HEIGHT) / 2
        return Markup().join(
            render_tag("text", line, x=x, y=top + _LINE_HEIGHT * line_index)
            for line_index, line in enumerate(self.lines)
        )


class _EntityBox(NamedTuple):
    text: _WrappedText
    width: float

    @classmethod
    def from_entity(
        cls, entities: Vocabulary, item_id: str, max_width: float, is_endpoint: bool = False
    ) -> "_EntityBox":
        width_factor = _BOLD_WIDTH_FACTOR if is_endpoint else 1
        text = _WrappedText.from_text(
            _get_display_name(entities, item_id), (max_width - 2 * _PADDING) / width_factor
        )
        return cls(
            text,
            max(width_factor * text.width + 2 * _PADDING, _MIN_ENDPOINT_BOX_WIDTH * is_endpoint),
        )

    @property
    def half_height(self) -> float:
        """The distance from the center to the top or bottom edge."""
        return self.text.height / 2 + 7

    def draw_svg(self, left: float, y: float, css_class: str) -> Markup:
        frame = render_tag(
            "rect",
            x=left,
            y=y - self.half_height,
            width=self.width,
            height=2 * self.half_height,
            rx=8,
        )
        return render_tag(f"g.box.{css_class}", frame, self.text.draw_svg(left + self.width / 2, y))


class _ArrowAnchor(NamedTuple):
    """One end of an arrow: the side of a box, or a turn up to `attach_y` under the head or tail."""

    x: float
    attach_y: float | None = None


def draw_explanations(
    graph: KnowledgeGraph,
    triple: Mapping[str, str],
    explanations: Sequence[Mapping[str, Any]],
    score_label: str,
    query_side: str = "head",
) -> Markup:
    """Draw a triple and the triples that its explanations cite.

    Args:
        graph: Provides the display names.
        triple: The `head`, `relation` and `tail` ids.
        explanations: The cited triples under `facts`, and any text k-NN edges under `like_names`.
        score_label: Text to show next to the triple's relation.
        query_side: The side that the query specified, "head" or "tail".
    """
    endpoints = triple["head"], triple["tail"]
    rows = [
        (explanation_number, chain)
        for explanation_number, explanation in enumerate(explanations, 1)
        for chain in split_into_chains(
            [
                *explanation["facts"],
                *(
                    (entity, "", similar_entity)
                    for entity, similar_entity in explanation.get("like_names", ())
                ),
            ],
            *endpoints,
        )[:_MAX_ROWS_PER_EXPLANATION]
    ]
    head, tail = (
        _EntityBox.from_entity(graph.entities, endpoint, _MAX_BOX_WIDTH, is_endpoint=True)
        for endpoint in endpoints
    )
    left, right = _ArrowAnchor(1 + head.width), _ArrowAnchor(_SVG_WIDTH - 1 - tail.width)
    label = " · ".join(
        filter(None, (_get_display_name(graph.relations, triple["relation"]), score_label))
    )
    text = _WrappedText.from_text(label, (right.x - left.x - _PADDING) / _BOLD_WIDTH_FACTOR)
    top = 4 + max(head.half_height, tail.half_height, text.height + 5)
    css_classes = ("asked", "guess") if query_side == "head" else ("guess", "asked")
    elements = [
        render_tag("g.predicted", _draw_arrow(left, right, top, True, text)),
        head.draw_svg(1, top, css_classes[0]),
        tail.draw_svg(right.x, top, css_classes[1]),
    ]
    endpoint_bottoms = top + head.half_height, top + tail.half_height
    bottom = max(endpoint_bottoms)
    for row_number, (explanation_number, chain) in enumerate(rows, 1):
        inset = _CONNECTOR_INSET + _CONNECTOR_SPACING * (len(rows) - row_number)
        row_elements, bottom = _draw_chain_row(
            graph, chain, endpoints, endpoint_bottoms, inset, bottom + _ROW_GAP
        )
        elements.append(render_tag(f"g.reason-{explanation_number}", *row_elements))
    description = "The fact, dashed, and the facts that its reasons cite"
    return render_tag(
        "svg.drawing",
        *elements,
        viewBox=f"0 0 {_SVG_WIDTH} {bottom + 6:.0f}",
        role="img",
        aria_label=description,
    )


def _draw_chain_row(
    graph: KnowledgeGraph,
    chain: list[ChainEdge],
    endpoints: tuple[str, str],
    endpoint_bottoms: tuple[float, float],
    inset: float,
    top: float,
) -> tuple[list[Markup], float]:
    """Return the SVG elements of one chain and the y coordinate of the row's bottom.

    Each box is as wide as its name, and the arrows divide the remaining width equally.
    """
    entities = [chain[0].left, *(edge.right for edge in chain)]
    is_attached = {0: entities[0] == endpoints[0], len(chain): entities[-1] == endpoints[1]}
    max_width = min(
        _MAX_BOX_WIDTH, 0.44 * _SVG_WIDTH / max(len(entities) - sum(is_attached.values()), 1)
    )
    boxes = [
        None
        if is_attached.get(index)
        else _EntityBox.from_entity(graph.entities, entity, max_width)
        for index, entity in enumerate(entities)
    ]
    # An unattached end leaves a margin for the vertical lines of the rows below.
    x, right_margin = (
        inset if is_attached[index] else _MIN_ENDPOINT_BOX_WIDTH for index in (0, len(chain))
    )
    gap = (_SVG_WIDTH - x - right_margin - sum(box.width for box in boxes if box)) / len(chain)
    labels = [
        _WrappedText.from_text(
            _get_display_name(graph.relations, edge.relation)
            if edge.relation
            else SIMILAR_NAME_LABEL,
            gap - _PADDING,
        )
        for edge in chain
    ]
    half_height = max((box.half_height for box in boxes if box), default=4)
    y, elements = top + max(half_height, *(label.height + 5 for label in labels)), []
    for index, box in enumerate(boxes):
        if box:
            elements.append(box.draw_svg(x, y, "between"))
            x += box.width
        if index < len(chain):
            left = _ArrowAnchor(x, None if box else endpoint_bottoms[0])
            right = _ArrowAnchor(x := x + gap, None if boxes[index + 1] else endpoint_bottoms[1])
            elements.append(
                _draw_arrow(
                    left,
                    right,
                    y,
                    chain[index].is_forward,
                    labels[index],
                    bool(chain[index].relation),
                )
            )
    return elements, y + half_height


def _draw_arrow(
    left: _ArrowAnchor,
    right: _ArrowAnchor,
    y: float,
    is_forward: bool,
    label: _WrappedText,
    is_triple: bool = True,
) -> Markup:
    """Draw a labeled arrow that points to the triple's tail. A text k-NN edge has no arrowhead."""
    source, target, direction = (left, right, 1) if is_forward else (right, left, -1)
    corner_offset, arrowhead_gap = direction * _CORNER_RADIUS, 8 * is_triple
    line = f"M{source.x:.0f} {y}"
    if source.attach_y:
        line = (
            f"M{source.x:.0f} {source.attach_y} V{y - _CORNER_RADIUS} "
            f"q0 {_CORNER_RADIUS} {corner_offset} {_CORNER_RADIUS}"
        )
    if target.attach_y:
        line += (
            f" H{target.x - corner_offset:.0f} q{corner_offset} 0 {corner_offset} "
            f"{-_CORNER_RADIUS} V{target.attach_y + arrowhead_gap}"
        )
        arrowhead = f"M{target.x:.0f} {target.attach_y + 1} l4.5 9 h-9 z"
    else:
        line += f" H{target.x - arrowhead_gap * direction:.0f}"
        arrowhead = f"M{target.x - direction:.0f} {y} l{-9 * direction} 4.5 v-9 z"
    return render_tag(
        "g.arrow" if is_triple else "g.arrow.alike",
        render_tag("path.line", d=line),
        render_tag("path.point", d=arrowhead) if is_triple else "",
        label.draw_svg((left.x + right.x) / 2, y - 4 - label.height / 2),
    )


def _get_display_name(vocabulary: Vocabulary, item_id: str) -> str:
    return vocabulary.get_unique_name(vocabulary.resolve(item_id))


def _estimate_text_width(text: str) -> float:
    wide_count = sum(unicodedata.east_asian_width(character) in "WF" for character in text)
    uppercase_count = sum(character.isupper() for character in text)
    return _CHARACTER_WIDTH * (len(text) + wide_count + uppercase_count / 4)
