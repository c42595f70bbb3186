"""The retrieval stage's results for a batch of queries.

`RetrievalResult` holds the retrievers' logits, and derives candidates and reranker features from
them. `CandidateSet` holds the final candidates, and extends their logits to all other entities.
The `build_` functions create one, for each of the three types of model.

Logits stay on the model's device. Candidate ids and graph features are NumPy arrays on the CPU.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cabkgc_hf.features.extraction import CandidateFeatures
from cabkgc_hf.models.context.snapshot import GraphSnapshot
from cabkgc_hf.models.retrievers.base import RetrieverInputs
from cabkgc_hf.models.retrievers.candidate_features import MAX_COMPARED_ANSWERS
from cabkgc_hf.models.retrievers.ensemble import RetrieverEnsemble
from cabkgc_hf.runtime.top_k import select_top_k

# Retrieved for an unseen head. The feature extractors fill the rest of its candidate set.
UNSEEN_HEAD_CANDIDATE_COUNT = 16
ENTAILED_SCORE_BOOST = 100.0  # greater than the difference between any two logits
MAX_BATCH_SIZE, LOGITS_PER_BATCH, CANDIDATES_PER_BATCH = 256, 2**23, 2**16


class CandidateOptions(NamedTuple):
    """Additions to the candidate sets. They change no other candidate's logit.

    Attributes:
        requested: Shape (queries, n), entities to score in addition, padded with -1. An answer
            that the snapshot contains is a candidate only if it is requested.
        allowed_mask: Shape (queries, entities). Its best entities are added to the candidates.
        expand: Whether to compute a logit for every entity, or only for the candidates.
    """

    requested: np.ndarray
    allowed_mask: np.ndarray | None = None
    expand: bool = False


def get_batch_size(snapshot: GraphSnapshot) -> int:
    """Return the number of queries whose logits for all entities are computed at once."""
    return min(max(LOGITS_PER_BATCH // len(snapshot.graph.entities), 16), MAX_BATCH_SIZE)


def iter_query_batches(
    snapshot: GraphSnapshot, queries: np.ndarray, score_known: bool, batch_size: int | None = None
) -> Iterator[slice]:
    """Yield slices of `queries` that fit in memory, with known answers if `score_known`."""
    answer_counts = snapshot.adjacency.find_answer_ranges(queries)[1] * score_known
    start, batch_size = 0, batch_size or get_batch_size(snapshot)
    while start < len(queries):
        running_max = np.maximum.accumulate(answer_counts[start : start + batch_size])
        fits = running_max * np.arange(1, len(running_max) + 1) <= CANDIDATES_PER_BATCH
        yield slice(start, start := start + max(int(fits.sum()), 1))


def boost_entailed_answers(snapshot: GraphSnapshot, queries: np.ndarray, logits: Tensor) -> Tensor:
    """Raise the (queries, entities) `logits` of answers that the ontology entails to the top."""
    if (checker := snapshot.ontology_checker) is None:
        return logits
    positions = checker.entailed_adjacency.find_answers(queries)
    indices = tuple(_to_tensor(array, logits.device) for array in positions)
    return logits.index_put(indices, logits.new_tensor(ENTAILED_SCORE_BOOST), accumulate=True)


def list_known_answers(snapshot: GraphSnapshot, queries: np.ndarray) -> np.ndarray:
    """Return all answers that the snapshot has for each query, as (queries, n) padded with -1."""
    max_answer_count = int(snapshot.adjacency.find_answer_ranges(queries)[1].max())
    return snapshot.adjacency.sample_answers(queries, max_answer_count)


@dataclass(frozen=True)
class CandidateSet:
    """The candidates of a batch of queries, with their features.

    Attributes:
        queries: Shape (queries, 2).
        candidates: Shape (queries, candidates), padded with -1. The columns hold the entities in
            `candidate_mask`, then the best that the answer filter allows, then the requested ones.
        retrieved_count: The number of columns before the requested entities.
        candidate_mask: Marks the candidates that the query retrieves regardless of the answer
            filter and of requested entities.
        features: Shape (queries, candidates, features), the reranker's input. The last dimension
            is 0 without a reranker.
        compute_fallback_logits: Returns a new (queries, entities) tensor of logits that order all
            other entities, with -inf for known answers. They are the retriever's or, without one,
            answer frequencies. They are lazy because graph completion never needs them.
        allowed_mask: Shape (queries, entities), or None without an answer filter.
        pretrained_logits: The pretrained reranker's logits, if a trained reranker adds to them.
    """

    queries: np.ndarray
    candidates: np.ndarray
    retrieved_count: int
    candidate_mask: Tensor
    features: Tensor
    compute_fallback_logits: Callable[[], Tensor]
    allowed_mask: np.ndarray | None
    pretrained_logits: Tensor | None = None

    def find_positions(self, entities: np.ndarray) -> np.ndarray:
        """Return the first position in `candidates` of each of the (queries, n) entities, or -1."""
        row_offsets = np.arange(len(entities))[:, None] << 32
        keys, search_keys = (row_offsets + self.candidates).ravel(), row_offsets + entities
        order = np.argsort(keys, kind="stable")
        indices = order[np.searchsorted(keys[order], search_keys).clip(max=len(keys) - 1)]
        is_present = (keys[indices] == search_keys) & (entities >= 0)
        return np.where(is_present, indices % self.candidates.shape[1], -1)

    def find_lowest_position(self, logits: np.ndarray) -> np.ndarray:
        """Return the (queries, 1) position of the lowest logit, ignoring requested entities."""
        retrieved = np.s_[:, : self.retrieved_count]
        return np.where(self.candidates[retrieved] >= 0, logits[retrieved], np.inf).argmin(1)[
            :, None
        ]

    def expand_logits(self, logits: Tensor) -> Tensor:
        """Expand (queries, candidates) `logits` to (queries, entities) scores on the same device.

        All other entities rank below the retrieved candidates, in the order of the fallback logits.
        """
        scores, device = self.compute_fallback_logits(), logits.device
        if self.features.shape[2]:
            is_retrieved = _to_tensor(self.candidates[:, : self.retrieved_count] >= 0, device)
            min_logits = logits[:, : self.retrieved_count].where(is_retrieved, torch.inf).amin(1)
            scores += (min_logits - 1 - scores.amax(1)).nan_to_num_(0, 0, 0).unsqueeze(1)
        flat_positions = np.flatnonzero(self.candidates >= 0)
        flat_entities = np.arange(len(scores))[:, None] * scores.shape[1] + self.candidates
        scores.view(-1).index_copy_(
            0,
            _to_tensor(flat_entities.take(flat_positions), device),
            logits.flatten().index_select(0, _to_tensor(flat_positions, device)),
        )
        if self.allowed_mask is not None:
            scores.masked_fill_(_to_tensor(~self.allowed_mask, device), -torch.inf)
        return scores


class RetrievalResult:
    """The logits of each retriever for a batch of queries.

    Args:
        ensemble: The retrievers to run.
        snapshot: The graph snapshot that provides contexts and known answers.
        queries: Shape (queries, 2).
        requested: Shape (queries, n), entities that keep their logit even if they are known
            answers. Any other known answer has the logit -inf.
        for_reranker: Whether answer frequencies replace the logits of an unseen head.
    """

    def __init__(
        self,
        ensemble: RetrieverEnsemble,
        snapshot: GraphSnapshot,
        queries: np.ndarray,
        requested: np.ndarray,
        for_reranker: bool,
    ) -> None:
        self._ensemble, self._snapshot, self._queries = ensemble, snapshot, queries
        self._device = ensemble.seen.device
        inputs = snapshot.build_inputs(
            queries[:, :2], ensemble.uses_neighbors, ensemble.uses_contexts
        )
        self._contexts = RetrieverInputs(**inputs).to(self._device)
        self._retriever_logits = ensemble(
            self._contexts, ensemble.get_entity_tables(self._contexts)
        )
        self._is_unseen = ensemble.is_unseen(queries[:, 0]) & for_reranker
        if len(unseen_rows := np.flatnonzero(self._is_unseen)):
            counts = snapshot.answer_counts(queries[unseen_rows, 1])
            self._retriever_logits[0][unseen_rows] = _to_tensor(counts, self._device)
        requested_ids = _to_entity_ids(requested, self._device)
        self._requested_logits = [
            logits.gather(1, requested_ids) for logits in self._retriever_logits
        ]
        known_answers = snapshot.adjacency.find_answers(queries)
        for logits in self._retriever_logits:
            logits[known_answers] = -torch.inf

    def compute_mean_logits(self) -> Tensor:
        """Return the (queries, entities) logits, averaged over the retrievers."""
        return _average_logits(self._retriever_logits)

    def gather_mean_logits(self, candidates: np.ndarray) -> Tensor:
        """Return the mean logits of `candidates`, whose last columns are the requested entities.

        Padding gets 0.
        """
        return _average_logits(self._gather_logits(candidates))

    def retrieve_candidates(self) -> np.ndarray:
        """Return the top entities of each retriever, concatenated to shape (queries, n)."""
        pairs = zip(self._retriever_logits, self._ensemble.candidate_counts, strict=True)
        candidates = np.hstack([select_top_k(logits, count) for logits, count in pairs])
        candidates[self._is_unseen, UNSEEN_HEAD_CANDIDATE_COUNT:] = -1
        return candidates

    def extract_features(self, candidates: np.ndarray) -> Tensor:
        """Return (queries, candidates, features), in the order of the ensemble's feature schema."""
        known_answers = self._snapshot.adjacency.sample_answers(self._queries, MAX_COMPARED_ANSWERS)
        return self._ensemble.extract_features(
            self._contexts,
            _to_tensor(known_answers, self._device),
            _to_entity_ids(candidates, self._device),
            list(zip(self._gather_logits(candidates), self._retriever_logits, strict=True)),
        )

    def _gather_logits(self, candidates: np.ndarray) -> list[Tensor]:
        retrieved_count = candidates.shape[1] - self._requested_logits[0].shape[1]
        retrieved_ids = _to_entity_ids(candidates[:, :retrieved_count], self._device)
        is_padding = _to_tensor(candidates < 0, self._device)
        return [
            torch.cat([logits.gather(1, retrieved_ids), requested], 1).masked_fill_(is_padding, 0)
            for logits, requested in zip(
                self._retriever_logits, self._requested_logits, strict=True
            )
        ]


def _to_tensor(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device)


def _to_entity_ids(entities: np.ndarray, device: torch.device) -> Tensor:
    """Convert `entities` to an index tensor, in which the padding -1 is replaced by entity 0."""
    return _to_tensor(np.maximum(entities, 0, dtype=np.int64), device)


def _average_logits(retriever_logits: list[Tensor]) -> Tensor:
    if len(retriever_logits) == 1:
        return retriever_logits[0].clone()
    return reduce(torch.add, retriever_logits).div_(len(retriever_logits))


def build_from_retriever_and_graph(
    ensemble: RetrieverEnsemble,
    snapshot: GraphSnapshot,
    queries: np.ndarray,
    options: CandidateOptions,
    compute_pretrained_logits: Callable[[Tensor, Tensor], Tensor],
) -> CandidateSet:
    """Build the candidate sets of a trained model, with retriever features and graph features.

    `compute_pretrained_logits` takes the pretrained reranker's features and the candidate mask.
    """
    requested, allowed_mask, _ = options
    config, device = ensemble.config, ensemble.seen.device
    retrieval = RetrievalResult(ensemble, snapshot, queries, requested, for_reranker=True)
    size = snapshot.feature_pipeline.candidate_count
    extracted = snapshot.feature_pipeline(
        queries,
        retrieval.retrieve_candidates(),
        _select_extra_candidates(retrieval.compute_mean_logits, options, size),
        allowed_mask,
    )
    candidates, pretrained_logits = extracted.candidates, None
    candidate_mask = _build_candidate_mask(candidates, size, device)
    if config.shared_columns:
        pretrained_logits = compute_pretrained_logits(
            _select_features(snapshot, extracted, config.shared_columns, device), candidate_mask
        )
    graph_features = _select_features(snapshot, extracted, config.evidence_columns, device)
    return CandidateSet(
        queries,
        candidates,
        candidates.shape[1] - requested.shape[1],
        candidate_mask,
        torch.cat([retrieval.extract_features(candidates), graph_features], 2),
        retrieval.compute_mean_logits,
        allowed_mask,
        pretrained_logits,
    )


def build_from_graph(
    ensemble: RetrieverEnsemble,
    snapshot: GraphSnapshot,
    queries: np.ndarray,
    options: CandidateOptions,
) -> CandidateSet:
    """Build the candidate sets of an untrained model. Any features of `ensemble` are 0."""

    def compute_frequency_logits() -> Tensor:
        logits = snapshot.answer_counts(queries[:, 1])
        logits[snapshot.adjacency.find_answers(queries)] = -np.inf
        return _to_tensor(logits, device)

    requested, allowed_mask, _ = options
    size, device = snapshot.feature_pipeline.candidate_count, ensemble.seen.device
    extra_candidates = _select_extra_candidates(compute_frequency_logits, options, size)
    extracted = snapshot.feature_pipeline(queries, requested[:, :0], extra_candidates, allowed_mask)
    features = _select_features(snapshot, extracted, ensemble.config.evidence_columns, device)
    if retriever_feature_count := len(ensemble.schema):
        features = torch.nn.functional.pad(features, (retriever_feature_count, 0))
    return CandidateSet(
        queries,
        extracted.candidates,
        extracted.candidates.shape[1] - requested.shape[1],
        _build_candidate_mask(extracted.candidates, size, device),
        features,
        compute_frequency_logits,
        allowed_mask,
    )


def build_from_retriever(
    ensemble: RetrieverEnsemble,
    snapshot: GraphSnapshot,
    queries: np.ndarray,
    options: CandidateOptions,
) -> tuple[CandidateSet, Tensor]:
    """Build the candidate sets of a model without a reranker, and their final logits."""
    requested, device = options.requested, ensemble.seen.device
    retrieval = RetrievalResult(ensemble, snapshot, queries, requested, for_reranker=False)
    top_entities = select_top_k(retrieval.compute_mean_logits(), snapshot.settings.shortlist)
    size = top_entities.shape[1]
    candidates = np.hstack(
        [top_entities, _select_extra_candidates(retrieval.compute_mean_logits, options, size)]
    )
    candidate_set = CandidateSet(
        queries,
        candidates,
        candidates.shape[1] - requested.shape[1],
        _build_candidate_mask(candidates, size, device),
        torch.empty(*candidates.shape, 0, device=device),
        retrieval.compute_mean_logits,
        options.allowed_mask,
    )
    return candidate_set, retrieval.gather_mean_logits(candidates)


def _select_extra_candidates(
    compute_logits: Callable[[], Tensor], options: CandidateOptions, count: int
) -> np.ndarray:
    """Return the best `count` entities of any `allowed_mask`, followed by the requested ones."""
    if options.allowed_mask is None:
        return options.requested
    logits = compute_logits()
    allowed_logits = logits.where(_to_tensor(options.allowed_mask, logits.device), -torch.inf)
    return np.hstack([select_top_k(allowed_logits, count), options.requested])


def _select_features(
    snapshot: GraphSnapshot,
    extracted: CandidateFeatures,
    feature_names: Sequence[str],
    device: torch.device,
) -> Tensor:
    features = snapshot.feature_pipeline.schema.select_features(extracted.features, feature_names)
    return _to_tensor(features, device)


def _build_candidate_mask(candidates: np.ndarray, size: int, device: torch.device) -> Tensor:
    return _to_tensor((candidates >= 0) & (np.arange(candidates.shape[1]) < size), device)
