"""The Rules page: rules mined from the graph with the current verdicts, each with an example."""

import operator

import numpy as np
from fastapi import APIRouter, Response

from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.triples import to_relation_index
from cabkgc_hf.inference.explanations.ontology import cite_triples, format_edge
from cabkgc_hf.server.pages.rendering import ExpandedRows, PageNumber, PageRenderer, Pagination
from cabkgc_hf.server.search import match_substring
from cabkgc_hf.tasks.rules import MinedRule, describe_rule, mine_rules

RULES_PER_PAGE = 25


def create_router(renderer: PageRenderer) -> APIRouter:
    """Create the router for `/rules`."""
    router, graph = APIRouter(), renderer.app_state.base_checkpoint.graph

    @router.get("/rules")
    def list_rules(expanded_rows: ExpandedRows, having: str = "", page: PageNumber = 1) -> Response:
        rules = renderer.app_state.compute_cached(
            "rules",
            lambda checkpoint: mine_rules(checkpoint.graph, graph.forward_relations),
            operator.eq,
        )
        relation_matches = match_substring(graph.relations, np.arange(len(graph.relations)), having)
        rules = [rule for rule in rules if relation_matches[to_relation_index(rule.relation)]]
        pagination = Pagination.from_page_number(page, RULES_PER_PAGE, len(rules))
        page_rules = [
            _describe_rule_with_example(graph, rule) for rule in pagination.slice_items(rules)
        ]
        return renderer.render_page(
            "rules",
            rules=page_rules,
            paging=pagination,
            opened=expanded_rows,
            state={"having": having},
        )

    return router


def _describe_rule_with_example(graph: KnowledgeGraph, rule: MinedRule) -> dict[str, object]:
    steps = rule.example_triples
    triple = steps[0][0], rule.relation, steps[-1][2]
    text = (
        f"{', and '.join(format_edge(graph, step) for step in steps)}; "
        f"and indeed {format_edge(graph, triple)}."
    )
    return {
        **describe_rule(graph, rule),
        "mined": rule,
        "fact": graph.get_triple_ids(triple),
        "reasons": [{"text": text, "facts": cite_triples(graph, steps)}],
    }
