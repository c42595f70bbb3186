"""Validate a review list before it changes a graph, and report the effects of its verdicts."""

import logging

from cabkgc_hf.data.graph_data import GraphData
from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.verdicts import VerdictEffects, find_verdict_effects
from cabkgc_hf.tasks.data_input import log_data_summary

logger = logging.getLogger(__name__)

_EFFECT_MESSAGES = (
    "Facts added as the equivalents of accepted ones (%d):%s",
    "Facts removed as the equivalents of rejected ones (%d):%s",
    "Facts left out, since an earlier review rejected them (%d). To restore one, add it with "
    "`accept` in a `verdict` column:%s",
)


def check_review_list(data: GraphData, replace: bool, accept_all: bool) -> None:
    """Raise an error if `data` would add unreviewed predictions, or replace a graph with a list."""
    has_verdicts = bool(len(data.accepted_facts) + len(data.rejected_facts))
    if data.is_review_list and replace:
        raise CabKgcError(
            f"{data.source} is a review list, and --replace would delete every fact that it "
            "lacks. Leave out --replace to apply its verdicts. If it is the whole graph, keep only "
            "its true rows and the columns head, relation and tail."
        )
    if data.is_review_list and not has_verdicts and not accept_all:
        row_count = sum(map(len, data.splits.values()))
        raise CabKgcError(
            f"No row of {data.source} has a verdict, so all {row_count:,} would become facts. "
            "Write accept or reject in a column named `verdict`. To add every row unreviewed, give "
            "--accept-all (accept_all=True in Python)."
        )
    if accept_all and has_verdicts:
        raise CabKgcError(
            f"{data.source} has verdicts, and --accept-all is for a list with none. Leave it out, "
            "and write accept in every other row to add."
        )


def log_added_data(data: GraphData) -> None:
    """Log the summary of `data`, which is about to be added to a graph."""
    log_data_summary(data)
    if not data.split_by_hash and sum(map(len, data.splits.values())) > len(data["train"]):
        logger.info("Only the training facts are added; the held-out ones stay out.")


def report_verdict_effects(
    old_graph: KnowledgeGraph, new_graph: KnowledgeGraph, data: GraphData
) -> VerdictEffects:
    """Log and return each triple that `data` changed without listing it, or could not add."""
    effects = find_verdict_effects(old_graph, new_graph, data)
    for message, triples in zip(_EFFECT_MESSAGES, effects, strict=True):
        if len(triples):
            lines = "".join(
                f"\n  {tuple(new_graph.get_triple_ids(triple).values())!r}" for triple in triples
            )
            logger.warning(message, len(triples), lines)
    return effects
