"""Evaluate held-out triples.

`Ranker` ranks them by the model, by a user's scoring function or by the answer frequency baseline.
For AUROC, `score_pairs` scores every allowed (query, answer) pair of their queries.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.evaluation.ranks import (
    check_scores,
    rank_answers,
    rank_triples,
    rank_with_shared_scores,
)
from cabkgc_hf.graph.csr import CsrGraph
from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.split_patterns import LinkedPairs, find_excluded_pairs
from cabkgc_hf.graph.triples import (
    append_inverses,
    canonicalize_triples,
    find_unique_queries,
    is_inverse,
    to_relation_index,
)
from cabkgc_hf.inference.constraints import AnswerFilter
from cabkgc_hf.inference.direction_scores import DirectionScorer, map_query_batches
from cabkgc_hf.inference.function_scorer import FunctionScorer
from cabkgc_hf.inference.rescoring import RescoringBatch, prepare_rescoring, rescore_ranks
from cabkgc_hf.inference.scorer import Scorer
from cabkgc_hf.inference.triple_scoring import score_relations, score_triples
from cabkgc_hf.models.context.snapshot import GraphSnapshot
from cabkgc_hf.models.modeling_cabkgc import CabKgcForTailPrediction
from cabkgc_hf.runtime.progress import Progress

MAX_PAIR_COUNT = 20_000_000
PAIRS_PER_CHUNK = 1_000_000


RELATION_SCORES_PER_CHUNK = 2**20


def select_excluded_pairs(
    model: CabKgcForTailPrediction, graph: KnowledgeGraph
) -> LinkedPairs | None:
    """Return the entity pairs that the split of `graph` never holds out, if there are such."""
    # This uses validation triples, which counts as training, so an untrained model skips it.
    if model.uses_graph_features and model.retriever.seen.any():
        return find_excluded_pairs(graph, graph.splits["train"], graph.splits["validation"])
    return None


def build_allowed_pairs(
    triples: np.ndarray, known: CsrGraph, answer_filter: AnswerFilter
) -> tuple[np.ndarray, np.ndarray]:
    """List the held-out `triples`, then their queries with every allowed answer not in `known`.

    Returns:
        Directed triples of shape (pairs, 3), and a mask of the held-out ones.
    """
    queries, all_entities = (
        find_unique_queries(triples)[0],
        np.arange(len(answer_filter.graph.entities)),
    )
    answers = {
        relation: all_entities[answer_filter.get_relation_mask(relation)]
        if answer_filter
        else all_entities
        for relation in np.unique(queries[:, 1]).tolist()
    }
    if (
        pair_count := sum(len(answers[relation]) for relation in queries[:, 1].tolist())
    ) > MAX_PAIR_COUNT:
        raise CabKgcError(
            f"--auroc would score {pair_count:,} pairs, and the limit is {MAX_PAIR_COUNT:,}. "
            "Narrow them with --relation, --match-types, --type, --candidates or --max-facts."
        )
    chunks = [triples.astype(np.int32)]
    for query in queries:
        negatives = answers[query[1]][~known.has_answers(query[None], answers[query[1]][None])[0]]
        chunks.append(
            np.column_stack([np.tile(query, (len(negatives), 1)), negatives]).astype(np.int32)
        )
    pairs = np.concatenate(chunks)
    if len(pairs) == len(triples):
        raise CabKgcError(
            "Every allowed pair is a fact, so --auroc has no negative pairs. Allow more answers "
            "by relaxing --candidates, --type or --match-types."
        )
    return pairs, np.arange(len(pairs)) < len(triples)


def score_pairs(scorer: Scorer, pairs: np.ndarray, distributed: bool) -> np.ndarray:
    """Return the log-odds of the (pairs, 3) directed triples, as the `score` command does."""
    direction_scorer, triples = (
        DirectionScorer.from_caches(scorer, (), distributed),
        canonicalize_triples(pairs),
    )
    chunks = np.array_split(triples, 1 + len(triples) // PAIRS_PER_CHUNK)
    return np.concatenate(
        [score_triples(scorer, chunk, direction_scorer).log_odds for chunk in chunks]
    )


def rank_on_device(
    scores: Tensor, triples: np.ndarray, known: CsrGraph | None, score_rows: np.ndarray
) -> np.ndarray:
    """Return the result of `rank_triples`, without copying `scores` from their device."""
    if scores.is_cpu:
        return rank_triples(scores.numpy(), triples, known, score_rows)
    check_scores(scores.amax(1).cpu().numpy())
    # NaN is neither greater than nor equal to any score.
    competing_scores, answer_positions = scores.clone(), (score_rows, triples[:, 2])
    if known is not None:
        rows, first_triples = np.unique(score_rows, return_index=True)
        query_indices, known_answers = known.find_answers(triples[first_triples])
        competing_scores[rows[query_indices], known_answers] = torch.nan
    answer_scores, doubled_counts = scores[answer_positions].unsqueeze(1), []
    for start in range(0, len(triples), len(scores)):
        chunk = slice(start, start + len(scores))
        row_scores, thresholds = competing_scores[score_rows[chunk]], answer_scores[chunk]
        doubled_counts.append((row_scores > thresholds).sum(1) + (row_scores >= thresholds).sum(1))
    # An answer that is not filtered out has already added 1 for its tie with itself.
    doubled_ranks = torch.cat(doubled_counts) + 1 + competing_scores[answer_positions].isnan()
    return doubled_ranks.cpu().numpy() / 2


@dataclass(frozen=True)
class Ranker:
    """Compute one rank for each (head, relation, answer) row of a (triples, 3) array.

    A triple with an id that the model lacks still counts, and ranks below every entity.

    Attributes:
        snapshot: The triples that the model and the baseline may read.
        known: The triples to filter out, or None for raw ranks.
        answer_filter: The entities that it excludes rank below all others.
    """

    snapshot: GraphSnapshot
    known: CsrGraph | None
    answer_filter: AnswerFilter

    def rank_by_model(
        self,
        scorer: Scorer,
        triples: np.ndarray,
        batch_size: int | None,
        distributed: bool,
        excluded_pairs: LinkedPairs | None,
    ) -> np.ndarray:
        """Return each answer's rank in the list that `predict` prints.

        Args:
            scorer: The model, with `snapshot`.
            triples: Shape (triples, 3).
            batch_size: The number of queries scored at once.
            distributed: Whether to divide the queries among the processes.
            excluded_pairs: A new answer that forms one of these pairs with the query's entity ranks
                below the other candidates.
        """
        is_raw = self.known is None
        ranks, order = self._initialize_ranks(triples, len(self.snapshot.graph.entities))
        triples = triples[order]
        with Progress("Ranking", len(order), "queries") as progress:
            queries, rank_scores = self._group_by_query(triples, progress)

            @torch.inference_mode()
            def rank_batch(batch: slice) -> tuple[np.ndarray, RescoringBatch | None]:
                candidate_set, logits, scores = scorer.score_entities(
                    queries[batch], is_raw, self.answer_filter
                )
                if excluded_pairs:  # for ordering only: the calibrator reads the unchanged `logits`
                    excluded_pairs.demote_answers(scores, queries[batch], self.snapshot.adjacency)
                rescoring = None
                if scorer.uses_both_directions:
                    rescoring = prepare_rescoring(scorer, candidate_set, logits, scores, is_raw)
                return rank_scores(batch, scores), rescoring

            batches = scorer.iter_batches(queries, is_raw, batch_size)
            results = map_query_batches(rank_batch, batches, distributed)
        model_ranks = np.concatenate([np.empty(0), *(batch_ranks for batch_ranks, _ in results)])
        if rescoring_batches := [rescoring for _, rescoring in results if rescoring]:
            rescore_ranks(scorer, rescoring_batches, triples, self.known, model_ranks, distributed)
        ranks[order] = model_ranks
        return ranks

    def rank_by_function(
        self, scorer: FunctionScorer, triples: np.ndarray, batch_size: int | None
    ) -> np.ndarray:
        """Return each answer's rank by the scores of a user's function.

        The function need not be thread-safe, so the batches run sequentially in this thread.
        """
        ranks, order = self._initialize_ranks(triples, len(self.snapshot.graph.entities))
        batch_size, batch_ranks = batch_size or scorer.batch_size, [np.empty(0)]
        with Progress("Ranking", len(order), "queries") as progress:
            queries, rank_scores = self._group_by_query(triples[order], progress)
            for start in range(0, len(queries), batch_size):
                batch = slice(start, start + batch_size)
                scores = scorer(queries[batch])
                if self.answer_filter:
                    # An allowed entity with a score of -inf must not tie with the excluded ones.
                    scores.clip(min=np.finfo(scores.dtype).min, out=scores)
                    scores[~self.answer_filter.build_query_masks(queries[batch])] = -np.inf
                batch_ranks.append(rank_scores(batch, torch.from_numpy(scores)))
        ranks[order] = np.concatenate(batch_ranks)
        return ranks

    def rank_by_frequency(self, triples: np.ndarray) -> np.ndarray:
        """Return each answer's rank by how often it answers the relation in the snapshot."""
        entity_count, edges = (
            len(self.snapshot.graph.entities),
            append_inverses(self.snapshot.triples),
        )
        ranks, order = self._initialize_ranks(triples, entity_count)
        answers, triple_indices = (
            _group_by_relation(*pair)
            for pair in ((edges[:, 2], edges[:, 1]), (order, triples[order, 1]))
        )
        for relation, indices in triple_indices.items():
            counts = np.bincount(answers.get(relation, order[:0]), minlength=entity_count)
            if self.answer_filter:
                counts[~self.answer_filter.get_relation_mask(relation)] = -1
            ranks[indices] = rank_with_shared_scores(counts, triples[indices], self.known)
        return ranks

    def rank_relations(self, scorer: Scorer, triples: np.ndarray) -> np.ndarray:
        """Return the rank of each triple's relation among all relations, given its entities."""
        relation_count = len(self.snapshot.graph.relations)
        ranks, order = self._initialize_ranks(triples, relation_count)
        for indices in np.array_split(
            order, 1 + len(order) * relation_count // RELATION_SCORES_PER_CHUNK
        ):
            scores = score_relations(scorer, triples[indices, ::2])[0]
            for row, (head, relation, tail) in zip(scores, triples[indices].tolist(), strict=True):
                links = self.known.find_linking_relations(head, tail) if self.known else []
                filtered = [link for link in links if not is_inverse(link) and link != relation]
                row[to_relation_index(np.array(filtered, np.int64))] = -np.inf
            ranks[indices] = rank_answers(scores, to_relation_index(triples[indices, 1]))
        return ranks

    def _group_by_query(
        self, triples: np.ndarray, progress: Progress
    ) -> tuple[np.ndarray, Callable[[slice, Tensor], np.ndarray]]:
        """Return the distinct queries of `triples`, which are sorted by query, and a rank function.

        That takes a slice of the queries and their (queries, entities) scores, and returns the
        ranks of their triples.
        """
        queries, query_indices = find_unique_queries(triples)

        def rank_scores(batch: slice, scores: Tensor) -> np.ndarray:
            rows = slice(*np.searchsorted(query_indices, [batch.start, batch.stop]))
            score_rows = query_indices[rows] - batch.start
            progress.update(len(score_rows))
            return rank_on_device(scores, triples[rows], self.known, score_rows)

        return queries, rank_scores

    @staticmethod
    def _initialize_ranks(
        triples: np.ndarray, candidate_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the worst rank for each triple, and the rankable indices, sorted by query."""
        order = np.lexsort((triples[:, 1], triples[:, 0]))
        return np.full(len(triples), candidate_count + 1.0), order[(triples[order] >= 0).all(1)]


def _group_by_relation(values: np.ndarray, relations: np.ndarray) -> dict[int, np.ndarray]:
    order = np.argsort(relations)
    unique_relations, starts = np.unique(relations[order], return_index=True)
    return dict(zip(unique_relations.tolist(), np.split(values[order], starts[1:]), strict=False))
