"""Detection of verdicts that a later graph change contradicts, such as an edited triples file.

Each row records the state that its triple had in the graph. If the state has since changed in a way
that contradicts the verdict, the verdict is suspended until the user keeps or discards it.
"""

import numpy as np

from cabkgc_hf.data.list_format import QUEUE_COLUMN, VERDICT_COLUMN
from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.lookup import encode_triples
from cabkgc_hf.graph.ontology import build_verdict_equivalences
from cabkgc_hf.server.verdicts import (
    ACCEPT,
    GRAPH_STATE,
    REJECT,
    SUSPENDED,
    Triple,
    VerdictRow,
    VerdictRows,
)

UNKNOWN = "unknown_id"  # the graph lacks one of the entities, or the relation
NEGATIVE = "negative"  # the graph lists the triple as false
ABSENT = "absent"
PARTIAL = "partial"  # the graph has some of the triple and its equivalent triples, but not all
PRESENT = "present"
_SUPPORT_BY_STATE = {NEGATIVE: -1, UNKNOWN: 0, ABSENT: 0, PARTIAL: 1, PRESENT: 2}


def get_graph_states(graph: KnowledgeGraph, triples: list[Triple]) -> list[str]:
    """Return each triple's state: `UNKNOWN`, `NEGATIVE`, `ABSENT`, `PARTIAL` or `PRESENT`."""
    id_triples = encode_triples(triples, graph.entities, graph.relations)
    has_known_ids = (id_triples >= 0).all(1)
    id_triples = id_triples[has_known_ids]
    has_any = graph.known_adjacency.has_answers(id_triples, id_triples[:, 2:])[:, 0]
    has_all = has_any.copy()
    for indices, equivalents in build_verdict_equivalences(graph).iterate_equivalent_triples(
        id_triples
    ):
        has_equivalent = graph.known_adjacency.has_answers(equivalents, equivalents[:, 2:])[:, 0]
        has_any[indices] |= has_equivalent
        has_all[indices] &= has_equivalent
    is_negative = graph.negative_adjacency.has_answers(id_triples, id_triples[:, 2:])[:, 0]
    states = np.full(len(triples), UNKNOWN, object)
    states[has_known_ids] = np.select(
        [has_all, is_negative, has_any], [PRESENT, NEGATIVE, PARTIAL], ABSENT
    )
    return states.tolist()


def reconcile_rows(graph: KnowledgeGraph, rows: VerdictRows) -> VerdictRows:
    """Suspend each conflicting verdict, and update the `GRAPH_STATE` of the others."""
    states = get_graph_states(graph, list(rows)) if rows else []
    return {
        triple: _reconcile_row(row, state)
        for (triple, row), state in zip(rows.items(), states, strict=True)
    }


def _reconcile_row(row: VerdictRow, state: str) -> VerdictRow:
    if (verdict := row[VERDICT_COLUMN] or row[SUSPENDED]) not in (ACCEPT, REJECT):
        return row
    recorded_state = row[GRAPH_STATE]
    # The queue implies whether the graph had the triple.
    if recorded_state not in _SUPPORT_BY_STATE:
        implied_state = {"doubtful": PRESENT, "missing": ABSENT}.get(row[QUEUE_COLUMN], state)
        recorded_state = state if state in (NEGATIVE, PARTIAL) else implied_state
    if state == UNKNOWN:
        is_conflict = recorded_state != UNKNOWN
    elif verdict == ACCEPT:
        is_conflict = _SUPPORT_BY_STATE[state] < _SUPPORT_BY_STATE[recorded_state]
    else:
        is_conflict = _SUPPORT_BY_STATE[state] > max(
            _SUPPORT_BY_STATE[recorded_state], _SUPPORT_BY_STATE[ABSENT]
        )
    if is_conflict:
        return row | {VERDICT_COLUMN: "", SUSPENDED: verdict, GRAPH_STATE: recorded_state}
    return row | {VERDICT_COLUMN: verdict, SUSPENDED: "", GRAPH_STATE: state}
