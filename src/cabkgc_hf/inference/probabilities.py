"""All arithmetic between the reranker's logits and a triple's probability.

(h, r, t) answers both (h, r, ?) and (t, inverse of r, ?). `calibrate_candidates` converts the
logits of one such query to direction scores, which callers cache. `compute_log_odds` converts a
triple's direction scores to the log-odds that every command reports. docs/probabilities.md has the
measured effect of each step.
"""

import numpy as np
import torch

from cabkgc_hf.evaluation.ranks import check_scores
from cabkgc_hf.features.degrees import HEAD_DEGREE_FEATURES, MISSING_TRIPLE_FRACTION
from cabkgc_hf.graph.ontology import build_verdict_equivalences
from cabkgc_hf.graph.triples import (
    append_inverses,
    build_answer_triples,
    get_query_side,
    invert_triples,
    is_triple_in,
    to_forward_relation,
)
from cabkgc_hf.inference.scorer import Scorer
from cabkgc_hf.models.calibrator import (
    get_feature_means,
    get_summary_statistics,
    summarize_candidates,
)
from cabkgc_hf.models.candidates import CandidateSet
from cabkgc_hf.models.context.snapshot import GraphSnapshot
from cabkgc_hf.models.direction_fusion import DIRECTION_FEATURES, LOG_ODDS_INDEX

# The scores of a triple from one query direction.
DIRECTION_SCORE_DTYPE = np.dtype(
    [
        ("logit", np.float32),
        ("features", np.float32, len(DIRECTION_FEATURES)),  # the input of `DirectionFusion`
        ("negative_correction", np.float32),  # added to the log-odds in triple classification
    ]
)
CERTAIN_LOG_ODDS = 40.0  # its probability is exactly 1 in float64
MAX_SELF_LOOP_LOG_ODDS = -4.6  # a probability of 0.01
MAX_SATURATED_LOG_ODDS = -1.0  # a probability of 0.27


@torch.inference_mode()
def calibrate_candidates(
    scorer: Scorer,
    candidate_set: CandidateSet,
    logits: np.ndarray,
    positions: np.ndarray | None = None,
) -> np.ndarray:
    """Convert logits to direction scores. A known answer is scored as if its triple were missing.

    Args:
        scorer: The scorer that produced `candidate_set`.
        candidate_set: The candidates of a batch of queries.
        logits: Shape (queries, candidates).
        positions: Shape (queries, n), the candidates to calibrate. Defaults to all.

    Returns:
        Records of `DIRECTION_SCORE_DTYPE`, of shape (queries, n).
    """
    adjacency, queries = scorer.snapshot.adjacency, candidate_set.queries
    if positions is None:
        positions = np.tile(np.arange(logits.shape[1]), (len(queries), 1))
    index = np.arange(len(queries))[:, None], positions
    entities = candidate_set.candidates[index]
    summary, log_softmax, is_known = build_calibrator_inputs(
        scorer, candidate_set, logits, positions
    )
    inputs = to_forward_relation(queries[:, 1]), queries, summary, log_softmax
    log_odds, negative_correction = (
        output.cpu().numpy() for output in scorer.model.calibrator(*map(scorer.to_tensor, inputs))
    )
    check_scores(log_odds)
    features = get_summary_statistics(summary) | {
        "log_odds": _apply_cold_start_scaling(scorer, queries, entities, log_odds),
        "log_softmax": log_softmax,
        "log_answer_count": np.log1p(adjacency.find_answer_ranges(queries)[1][:, None] - is_known),
        "log_degree": np.log1p(adjacency.gather_degrees(queries[:, :1]) - is_known),
    }
    scores = np.empty(positions.shape, DIRECTION_SCORE_DTYPE)
    scores["logit"], scores["negative_correction"] = logits[index], negative_correction
    for column, name in enumerate(DIRECTION_FEATURES):
        scores["features"][:, :, column] = features[name]
    return scores


def compute_log_odds(
    scorer: Scorer, triples: np.ndarray, direction_scores: np.ndarray
) -> np.ndarray:
    """Fuse the query directions, clamp to the maximum log-odds and apply the hard constraints.

    Args:
        scorer: The scorer that produced `direction_scores`.
        triples: Shape (triples, 3), in either direction.
        direction_scores: Shape (1 or 2 directions, triples), from `calibrate_candidates`.

    Returns:
        Shape (triples,), the log-odds that each triple is true.
    """
    fused = scorer.to_tensor(fuse_directions(scorer, direction_scores))
    log_odds = scorer.model.calibrator.clamp_log_odds(fused).cpu().numpy()
    return apply_constraints(scorer.snapshot, triples, log_odds)


def compute_claim_probabilities(
    scorer: Scorer, triples: np.ndarray, direction_scores: np.ndarray
) -> np.ndarray:
    """Return the (triples,) probabilities of triple classification, with equal class priors.

    The arguments are those of `compute_log_odds`, with forward `triples`.
    """
    graph, calibrator = scorer.snapshot.graph, scorer.model.calibrator
    slope, intercept = calibrator.classifier_scaling.tolist()
    corrected = (
        fuse_directions(scorer, direction_scores) + direction_scores[0]["negative_correction"]
    )
    log_odds = apply_constraints(scorer.snapshot, triples, slope * corrected + intercept)
    rejected = build_verdict_equivalences(graph).append_equivalents(graph.known_negatives)
    is_rejected = is_triple_in(triples, rejected)
    is_rejected &= (
        compute_log_odds(scorer, triples, direction_scores) > calibrator.rejection_threshold.item()
    )
    return np.where(is_rejected, 0.0, compute_sigmoid(log_odds))


@torch.inference_mode()
def fuse_directions(scorer: Scorer, direction_scores: np.ndarray) -> np.ndarray:
    """Return the unconstrained (triples,) log-odds of (1 or 2, triples) `direction_scores`."""
    if len(direction_scores) == 1:
        return get_log_odds(direction_scores[0]).copy()
    features = scorer.to_tensor(direction_scores["features"].copy())
    return scorer.model.direction_fusion(features).cpu().numpy()


def apply_constraints(
    snapshot: GraphSnapshot, triples: np.ndarray, log_odds: np.ndarray
) -> np.ndarray:
    """Override the (triples,) `log_odds` where the graph contradicts them.

    A triple and its inverse get the same constraints. The ontology has the highest priority.
    """
    is_self_loop = is_irreflexive_self_loop(snapshot, triples, triples[:, 2:])[:, 0]
    max_log_odds = np.full(len(triples), np.inf, log_odds.dtype)
    max_log_odds[_has_saturated_query(snapshot, triples)] = MAX_SATURATED_LOG_ODDS
    max_log_odds[is_self_loop] = MAX_SELF_LOOP_LOG_ODDS
    log_odds = np.minimum(log_odds, max_log_odds)
    if snapshot.ontology_checker is not None:
        signs = snapshot.ontology_checker.classify_triples(triples)  # entailed 1, contradicted -1
        log_odds[signs != 0] = CERTAIN_LOG_ODDS * signs[signs != 0]
    return log_odds


def is_irreflexive_self_loop(
    snapshot: GraphSnapshot, queries: np.ndarray, entities: np.ndarray
) -> np.ndarray:
    """Mark the (queries, n) `entities` that form a self-loop of a relation that has none.

    An entity has maximal similarity to itself, so the graph features favor such a triple.
    """
    has_loops = snapshot.relations_with_loops[queries[:, 1:2]]
    return (entities == queries[:, :1]) & ~has_loops


def _has_saturated_query(snapshot: GraphSnapshot, triples: np.ndarray) -> np.ndarray:
    """Mark the new `triples` with a query whose known answers cover nearly all entities.

    Calibration assumes that a fixed fraction of a query's answers is missing. That is impossible
    if fewer entities remain, and those then rank first only because no candidates compete.
    """
    answer_counts = snapshot.adjacency.find_answer_ranges(append_inverses(triples))[1]
    remaining_counts = len(snapshot.graph.entities) - 1 - answer_counts
    is_saturated = (
        (remaining_counts < MISSING_TRIPLE_FRACTION * answer_counts).reshape(2, -1).any(0)
    )
    saturated = triples[is_saturated]
    is_saturated[is_saturated] = ~snapshot.adjacency.has_answers(saturated, saturated[:, 2:])[:, 0]
    return is_saturated


def _apply_cold_start_scaling(
    scorer: Scorer, queries: np.ndarray, entities: np.ndarray, log_odds: np.ndarray
) -> np.ndarray:
    """Apply Platt scaling to the (queries, n) `log_odds` of triples with a cold-start entity.

    A cold-start entity has no other triple of the relation. Triples that are held out individually
    rarely leave an entity in that state, so the calibrator learns that it has no missing triples
    either. Only a split by entity gives the examples to correct this.
    """
    graph, adjacency = scorer.snapshot.graph, scorer.snapshot.adjacency
    if not graph.is_split_by_entity:
        return log_odds
    triples = build_answer_triples(queries, entities.clip(min=0)).reshape(-1, 3)
    triples = np.where(graph.is_held_out_side(triples)[:, None], triples, invert_triples(triples))
    answer_counts = adjacency.find_answer_ranges(triples)[1].reshape(entities.shape)
    is_cold_start = answer_counts == adjacency.has_answers(queries, entities)
    is_cold_start &= graph.has_target_relation(queries)[:, None]
    rows = np.where(graph.is_held_out_side(queries), 0, 1)
    scaling = scorer.model.calibrator.cold_start_scaling.float().cpu().numpy()
    slope, intercept = np.hsplit(scaling[rows], 2)
    return np.where(is_cold_start, slope * log_odds + intercept, log_odds)


def format_cold_start_note(snapshot: GraphSnapshot, entity: int, relation: int) -> str | None:
    """Return a warning if `entity` has no triple of `relation`.

    The result is None if it has one, or if the model's split was made for this case.
    """
    graph, query = snapshot.graph, np.array([[entity, relation]])
    side = get_query_side(relation)
    if snapshot.adjacency.find_answer_ranges(query)[1][0] or (
        graph.split_by == side and graph.has_target_relation(query)[0]
    ):
        return None
    return (
        f"{graph.entities.get_unique_name(entity)} is the {side} of no "
        f"[{graph.get_relation_name(relation)}] fact. If such entities lack all of their facts, "
        "and not just one, these probabilities are too low. To train for that case, give "
        f"--split-by {side}."
    )


def build_calibrator_inputs(
    scorer: Scorer, candidate_set: CandidateSet, logits: np.ndarray, positions: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Summarize a candidate set for the calibrator, with the arguments of `calibrate_candidates`.

    Returns:
        The summaries, of shape (queries, n or 1, features); the (queries, n) log-softmax; and a
        (queries, n or 1) mask of the candidates that are known answers.
    """
    queries, estimate_missing = candidate_set.queries, scorer.snapshot.missing_answer_estimator
    rows = np.arange(len(queries))[:, None]
    has_requested = candidate_set.retrieved_count < logits.shape[1]
    # All candidates in the candidate mask share a summary, so one row suffices without any others.
    summary_positions = (
        positions
        if has_requested or candidate_set.allowed_mask is not None
        else np.zeros_like(positions[:, :1])
    )
    missing_probabilities = estimate_missing(queries)[:, None].repeat(summary_positions.shape[1], 1)
    is_known = np.zeros(summary_positions.shape, bool)
    if has_requested:  # only a requested candidate can be a known answer
        is_known = scorer.snapshot.adjacency.has_answers(
            queries, candidate_set.candidates[rows, positions]
        )
    if is_known.any():
        missing_probabilities = np.where(
            is_known, estimate_missing(queries, ignored_count=1)[:, None], missing_probabilities
        )
    features, candidate_mask = (
        tensor.cpu().numpy() for tensor in (candidate_set.features, candidate_set.candidate_mask)
    )
    summary, log_softmax = summarize_candidates(
        features, logits, candidate_mask, summary_positions, missing_probabilities
    )
    if features.shape[2]:  # for a known answer, the head's count features exclude that triple
        count_columns = scorer.model.schema[HEAD_DEGREE_FEATURES.group]
        get_feature_means(summary)[:, :, count_columns] = features[
            rows, summary_positions, count_columns
        ]
    return summary, log_softmax[rows, positions], is_known


def get_log_odds(direction_scores: np.ndarray) -> np.ndarray:
    """Return a writable view of the calibrated log-odds in `direction_scores`, with its shape."""
    return direction_scores["features"][..., LOG_ODDS_INDEX]


def compute_sigmoid(log_odds: np.ndarray) -> np.ndarray:
    """Convert `log_odds` to float64 probabilities, without overflow."""
    return np.exp(-np.logaddexp(0, -log_odds.astype(np.float64)))
