"""Compute one calibrated score for each given triple, by fusing its two query directions."""

from typing import NamedTuple

import numpy as np

from cabkgc_hf.graph.triples import (
    append_inverses,
    canonicalize_triples,
    is_inverse,
    to_directed_relation,
    to_relation_index,
)
from cabkgc_hf.inference.direction_scores import DirectionScorer
from cabkgc_hf.inference.probabilities import compute_log_odds, get_log_odds
from cabkgc_hf.inference.scorer import Scorer
from cabkgc_hf.models.direction_fusion import compute_max_log_odds

MAX_EXHAUSTIVE_RELATION_COUNT = 64  # up to this count, the model scores every relation
RELATION_CANDIDATE_COUNT = 24


class TripleScores(NamedTuple):
    """The scores of some triples.

    Attributes:
        log_odds: Shape (triples,), from `compute_log_odds`.
        direction_scores: Shape (1 or 2 directions, triples). Of two, the tail query is first.
    """

    log_odds: np.ndarray
    direction_scores: np.ndarray


def score_triples(
    scorer: Scorer, triples: np.ndarray, direction_scorer: DirectionScorer | None = None
) -> TripleScores:
    """Score directed `triples` of shape (triples, 3), reusing the cache of `direction_scorer`.

    A triple and its inverse get the same scores, unless `scorer` uses only one direction.
    """
    direction_scorer = direction_scorer or DirectionScorer.from_caches(scorer)
    if scorer.uses_both_directions:
        directed = append_inverses(canonicalize_triples(triples))
        direction_scores = direction_scorer(directed).reshape(2, -1)
    else:
        direction_scores = direction_scorer(triples)[None]
    return TripleScores(compute_log_odds(scorer, triples, direction_scores), direction_scores)


def compute_log_odds_bounds(
    scorer: Scorer, triples: np.ndarray, direction_scorer: DirectionScorer
) -> np.ndarray:
    """Return an upper bound on the log-odds of `score_triples`, from the given direction alone."""
    direction_scores = direction_scorer(triples)
    get_log_odds(direction_scores)[:] = compute_max_log_odds(direction_scores["features"])
    return compute_log_odds(scorer, triples, direction_scores[None])


def score_relations(scorer: Scorer, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Score every relation for each (head, tail) row of `pairs`.

    Above `MAX_EXHAUSTIVE_RELATION_COUNT` relations, the model scores only the
    `RELATION_CANDIDATE_COUNT` with the highest count-based prior in both directions. The other
    relations rank below them, in the order of that prior.

    Returns:
        The log-odds, and a mask of those that the model scored, both of shape (pairs, relations).
    """
    snapshot = scorer.snapshot
    relations = to_directed_relation(np.arange(len(scorer.snapshot.graph.relations)))
    triples = np.empty((len(pairs), len(relations), 3), np.int64)
    triples[:, :, ::2], triples[:, :, 1] = pairs[:, None], relations
    if len(relations) <= MAX_EXHAUSTIVE_RELATION_COUNT:
        model_log_odds = score_triples(scorer, triples.reshape(-1, 3)).log_odds.reshape(
            triples.shape[:2]
        )
        return model_log_odds, np.ones(model_log_odds.shape, bool)
    log_priors = (
        np.log(snapshot.missing_answer_estimator(append_inverses(triples.reshape(-1, 3))))
        .reshape(2, *triples.shape[:2])
        .sum(0)
    )
    for row, pair in enumerate(pairs.tolist()):
        links = snapshot.adjacency.find_linking_relations(*pair)
        log_priors[row, [to_relation_index(link) for link in links if not is_inverse(link)]] = 0
    top_relations = np.argsort(-log_priors, axis=1, kind="stable")[:, :RELATION_CANDIDATE_COUNT]
    selected = np.arange(len(pairs))[:, None], top_relations
    model_log_odds = score_triples(scorer, triples[selected].reshape(-1, 3)).log_odds.reshape(
        top_relations.shape
    )
    log_odds = log_priors + (model_log_odds.min(1) - 1 - log_priors[selected].min(1))[:, None]
    is_scored = np.zeros(log_odds.shape, bool)
    log_odds[selected], is_scored[selected] = model_log_odds, True
    return log_odds, is_scored
