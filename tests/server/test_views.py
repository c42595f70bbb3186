from itertools import pairwise
from xml.etree import ElementTree

import graphs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cabkgc_hf import CabKgcProcessor
from cabkgc_hf.server.pages.explanation_svg import (
    MAX_CHAIN_LENGTH,
    draw_explanations,
    split_into_chains,
)
from cabkgc_hf.server.pages.markup import format_probability
from cabkgc_hf.server.pages.triples import RelationSuggester, count_known_answers

ENTITY_STRATEGY = st.sampled_from("abcde")


def build_graph(triples):
    return CabKgcProcessor.from_triples(triples).graph


@given(
    st.lists(st.tuples(ENTITY_STRATEGY, st.sampled_from("rs"), ENTITY_STRATEGY), max_size=8),
    ENTITY_STRATEGY,
    ENTITY_STRATEGY,
)
def test_chains_contain_each_triple_once_with_its_direction(triples, source, target):
    all_chains = split_into_chains(triples, source, target)
    edges = [
        edge if edge.is_forward else edge.flip_direction() for chain in all_chains for edge in chain
    ]
    assert sorted(edge[:3] for edge in edges) == sorted(set(triples))
    for chain in all_chains:
        assert 1 <= len(chain) <= MAX_CHAIN_LENGTH
        assert all(edge.right == next_edge.left for edge, next_edge in pairwise(chain))


def test_head_query_svg_starts_at_answer_and_preserves_edge_directions():
    triples = [("a", "r", "b"), ("c", "s", "b")]
    triple, explanations = (
        {"head": "a", "relation": "r", "tail": "c"},
        [{"facts": triples}, {"facts": []}],
    )
    svg = ElementTree.fromstring(
        draw_explanations(build_graph(triples), triple, explanations, "50%", "tail")
    )
    boxes = sorted(svg.iterfind(".//rect/.."), key=lambda box: float(box.find("text").get("x")))
    assert [(box.findtext("text"), box.get("class")) for box in boxes] == [
        ("a", "box guess"),
        ("b", "box between"),
        ("c", "box asked"),
    ]
    middle_box = boxes[1].find("rect")
    left, width = float(middle_box.get("x")), float(middle_box.get("width"))
    arrowheads = svg.iterfind("g[@class='reason-1']//path[@class='point']")
    tip_positions = [
        float(arrowhead.get("d").split()[0].removeprefix("M")) for arrowhead in arrowheads
    ]
    assert tip_positions == pytest.approx([left, left + width], abs=2)


def test_svg_preserves_long_labels_and_shows_text_knn_edge():
    relation, long_name = "compound palliates or treats the disease", "a" * 40 + "X" + "a" * 40
    triples = [("a", relation, long_name), ("b", relation, "c")]
    explanations = [{"facts": triples, "like_names": [[long_name, "b"]]}]
    triple = {"head": "a", "relation": relation, "tail": "c"}
    svg = ElementTree.fromstring(draw_explanations(build_graph(triples), triple, explanations, ""))
    elements = [
        (element.get("class"), "".join(element.itertext()))
        for element in svg.find("g[@class='reason-1']")
    ]
    assert elements == [
        ("arrow", relation),
        ("box between", long_name),
        ("arrow alike", "like name"),
        ("box between", "b"),
        ("arrow", relation),
    ]


def test_relations_relevant_to_entity_rank_first():
    graph = build_graph([*graphs.make_people_triples(), ("new", "born_in", "town 0")])
    ranked_relations = RelationSuggester(graph, True).rank_relations(
        count_known_answers(graph, graph.entities.resolve("new"))
    )
    names = [graph.get_relation_name(relation) for relation in ranked_relations]
    assert names[0] == "born_in" and len(names) == 10
    assert sorted(names[1:4]) == ["knows", "knows", "speaks"]


def test_format_probability_never_rounds_to_zero_or_one():
    assert list(map(format_probability, (0.0001, 0.25, 0.9999))) == ["<0.1%", "25.0%", ">99.9%"]
    assert format_probability(1.0) == "certain"


def test_path_that_revisits_its_source_is_one_chain():
    [chain] = split_into_chains([("a", "r", "z"), ("a", "r", "b"), ("a", "s", "b")], "a", "z")
    assert [chain[0].left, *(edge.right for edge in chain)] == ["a", "b", "a", "z"]
