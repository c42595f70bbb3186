"""Rank the answers to entity queries and relation queries that are given as integer ids."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cabkgc_hf.errors import CabKgcError, check_counts
from cabkgc_hf.evaluation.ranks import check_scores
from cabkgc_hf.graph.triples import EncodedTriple, build_answer_triples, to_directed_relation
from cabkgc_hf.graph.vocabulary import Vocabulary
from cabkgc_hf.inference.constraints import AnswerFilter
from cabkgc_hf.inference.direction_scores import (
    DirectionScoreCache,
    DirectionScorer,
    cache_direction_scores,
)
from cabkgc_hf.inference.explanations.attribution import explain_triples
from cabkgc_hf.inference.loading import Checkpoint
from cabkgc_hf.inference.probabilities import (
    calibrate_candidates,
    compute_log_odds,
    compute_sigmoid,
    get_log_odds,
)
from cabkgc_hf.inference.rescoring import (
    build_descending_scores,
    rescore_answers,
    select_top_answers,
)
from cabkgc_hf.inference.results import Answer
from cabkgc_hf.inference.triple_scoring import score_relations, score_triples
from cabkgc_hf.models.candidates import CandidateSet
from cabkgc_hf.models.context.queries import OPEN_SLOT
from cabkgc_hf.runtime.progress import Progress
from cabkgc_hf.runtime.top_k import gather_scores, select_top_k

PREDICTION_OPTIONS = (
    "top_k",
    "include_known",
    "explain",
    "one_end",
    "candidates",
    "types",
    "match_types",
)


class _RankedLists(NamedTuple):
    """Ranked answers. Each array has shape (queries, answers), with the best answer first."""

    indices: np.ndarray  # entity or relation vocabulary indices, padded with -1
    scores: np.ndarray
    log_odds: np.ndarray


class Predictor:
    """Answer queries with a checkpoint. `one_end` scores only the direction of each query."""

    def __init__(self, checkpoint: Checkpoint, one_end: bool = False) -> None:
        self.graph, self._scorer = checkpoint.graph, checkpoint.scorer.with_directions(one_end)

    def __call__(
        self,
        queries: list[EncodedTriple],
        top_k: int = 10,
        include_known: bool = False,
        explain: bool = False,
        batch_size: int | None = None,
        **filter_options: Any,
    ) -> list[list[Answer]]:
        """Return the answers of each query, best first.

        Args:
            queries: (entity, directed relation, tail) ids. The tail is read only if the relation
                is the open slot.
            top_k: Maximum number of answers per query.
            include_known: Whether to rank the answers that the graph already contains.
            explain: Whether to add explanations to each answer.
            batch_size: Maximum number of entity queries per batch.
            **filter_options: Keyword arguments of `AnswerFilter`.
        """
        check_counts(top_k=top_k, batch_size=batch_size)
        answer_filter = AnswerFilter(self._scorer.snapshot, **filter_options)
        relation_queries = sorted({query for query in queries if query[1] == OPEN_SLOT})
        entity_queries = sorted({query for query in queries if query[1] != OPEN_SLOT})
        if relation_queries and answer_filter and not entity_queries:
            raise CabKgcError("Candidates and types restrict entities, and not relations.")
        answer_lists: list[list[Answer]] = []
        if entity_queries:
            query_array = np.array(entity_queries, np.int64)[:, :2]
            ranked = self._rank_entities(
                query_array, top_k, include_known, answer_filter, batch_size
            )
            triples = build_answer_triples(query_array, ranked.indices)
            answer_lists += self._format_answers(self.graph.entities, ranked, triples, explain)
        with Progress("Answering", len(relation_queries), "queries") as progress:
            for start in range(0, len(relation_queries), self._scorer.batch_size):
                pairs = np.array(relation_queries[start : start + self._scorer.batch_size])[:, ::2]
                ranked, triples = self._rank_relations(pairs, top_k, include_known)
                answer_lists += self._format_answers(self.graph.relations, ranked, triples, explain)
                progress.update(len(pairs))
        answers_by_query = dict(zip(entity_queries + relation_queries, answer_lists, strict=True))
        return [[answer.copy() for answer in answers_by_query[query]] for query in queries]

    @torch.inference_mode()
    def _rank_entities(
        self,
        queries: np.ndarray,
        top_k: int,
        include_known: bool,
        answer_filter: AnswerFilter,
        batch_size: int | None,
    ) -> _RankedLists:
        scorer, results, caches = self._scorer, [], []
        known = scorer.snapshot.adjacency if include_known else None
        with Progress("Answering", len(queries), "queries") as progress:
            for batch in scorer.iter_batches(queries, include_known, batch_size):
                candidate_set, logits, scores = scorer.score_entities(
                    queries[batch], include_known, answer_filter
                )
                self._exclude_answers(queries[batch], scores, include_known)
                if scorer.uses_both_directions:
                    entities, is_rescored = select_top_answers(scores, queries[batch], known, top_k)
                    results.append((entities, gather_scores(scores, entities), is_rescored))
                    caches.append(cache_direction_scores(scorer, candidate_set, logits, entities))
                else:
                    results.append(
                        self._rank_single_direction(candidate_set, logits, scores, top_k)
                    )
                progress.update(len(scores))
        arrays = list(map(np.concatenate, zip(*results, strict=True)))
        if scorer.uses_both_directions:
            arrays = [array[:, :top_k] for array in self._rescore_answers(queries, caches, *arrays)]
        return _RankedLists(*arrays)

    def _exclude_answers(self, queries: np.ndarray, scores: Tensor, include_known: bool) -> None:
        """Set the (queries, entities) `scores` of excluded answers to -inf, in place."""
        check_scores(scores.amax(1).cpu().numpy())
        if len(self.graph.labeled_negatives):
            scores[self.graph.negative_adjacency.find_answers(queries)] = -np.inf
        if not include_known:
            scores[self.graph.known_adjacency.find_answers(queries)] = -np.inf

    def _rank_single_direction(
        self, candidate_set: CandidateSet, logits: np.ndarray, scores: Tensor, top_k: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        entities = select_top_k(scores, top_k)
        top_scores = gather_scores(scores, entities)
        positions = candidate_set.find_positions(entities)
        # An entity outside the candidate set gets the log-odds of the lowest candidate, reduced by
        # the difference between their logits. Extracting its features would be many times slower.
        anchors = np.where(positions >= 0, positions, candidate_set.find_lowest_position(logits))
        direction_scores = calibrate_candidates(self._scorer, candidate_set, logits, anchors)
        logit_gaps = np.minimum(top_scores - direction_scores["logit"], 0)
        get_log_odds(direction_scores)[positions < 0] += logit_gaps[positions < 0]
        log_odds, is_valid = np.zeros(entities.shape, np.float32), entities >= 0
        triples = build_answer_triples(candidate_set.queries, entities)[is_valid]
        log_odds[is_valid] = compute_log_odds(
            self._scorer, triples, direction_scores[is_valid][None]
        )
        return entities, top_scores, log_odds

    def _rescore_answers(
        self, queries: np.ndarray, caches: list[DirectionScoreCache], *selection: np.ndarray
    ) -> _RankedLists:
        """Rescore the answers of all `queries` together, so that each reverse query runs once."""
        entities, logits, is_rescored = selection
        direction_scorer = DirectionScorer.from_caches(self._scorer, caches)
        entities, log_odds = rescore_answers(
            direction_scorer, queries, entities, is_rescored, is_required=entities >= 0
        )
        return _RankedLists(entities, build_descending_scores(log_odds, logits), log_odds)

    def _rank_relations(
        self, pairs: np.ndarray, top_k: int, include_known: bool
    ) -> tuple[_RankedLists, np.ndarray]:
        """Return the ranked relations of (head, tail) `pairs`, and the triple of each answer."""
        scores, is_scored = score_relations(self._scorer, pairs)
        for row, (head, tail) in zip(scores, pairs.tolist(), strict=True):
            excluded = self.graph.negative_adjacency.find_linking_relations(head, tail)
            excluded += (
                []
                if include_known
                else self.graph.known_adjacency.find_linking_relations(head, tail)
            )
            row[np.isin(to_directed_relation(np.arange(len(row))), excluded)] = -np.inf
        top_relations = select_top_k(scores, top_k)
        scores, is_scored = (
            np.take_along_axis(array, top_relations, 1) for array in (scores, is_scored)
        )
        triples = build_answer_triples(pairs, to_directed_relation(top_relations))[:, :, [0, 2, 1]]
        log_odds = scores.copy()
        needs_scoring = (top_relations >= 0) & ~is_scored & self._scorer.uses_both_directions
        log_odds[needs_scoring] = score_triples(self._scorer, triples[needs_scoring]).log_odds
        return _RankedLists(top_relations, scores, log_odds), triples

    def _format_answers(
        self, vocabulary: Vocabulary, ranked: _RankedLists, triples: np.ndarray, explain: bool
    ) -> list[list[Answer]]:
        is_valid = ranked.indices >= 0
        triples = triples[is_valid]
        indices, scores, log_odds = (array[is_valid] for array in ranked)
        known_mask = self.graph.known_adjacency.has_answers(triples, triples[:, 2:])[:, 0]
        columns = (
            array.tolist() for array in (indices, scores, compute_sigmoid(log_odds), known_mask)
        )
        answers = [
            Answer(
                entity=vocabulary.ids[index],
                name=vocabulary.names[index],
                score=score,
                probability=probability,
                known=is_known,
            )
            for index, score, probability, is_known in zip(*columns, strict=True)
        ]
        if explain:
            for answer, explanations in zip(
                answers, explain_triples(self._scorer, triples), strict=True
            ):
                answer["reasons"] = explanations
        stops = is_valid.sum(1).cumsum().tolist()
        return [answers[start:stop] for start, stop in zip([0, *stops], stops, strict=False)]
