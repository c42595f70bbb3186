"""Calls the model's `forward` on batches of encoded queries. Every task scores here."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from cabkgc_hf.inference.constraints import AnswerFilter
from cabkgc_hf.models.candidates import (
    CandidateOptions,
    CandidateSet,
    get_batch_size,
    iter_query_batches,
    list_known_answers,
)
from cabkgc_hf.models.context.snapshot import GraphSnapshot
from cabkgc_hf.models.modeling_cabkgc import CabKgcForTailPrediction, TailPredictionOutput


class Scorer:
    """Score (entity, directed relation) queries with one model on one graph snapshot.

    Args:
        model: The model to score with.
        snapshot: The triples that contexts and graph features are computed from.
        one_end: Whether to score each triple from one query direction only.
    """

    def __init__(
        self, model: CabKgcForTailPrediction, snapshot: GraphSnapshot, one_end: bool = False
    ) -> None:
        self.model, self.snapshot = model, snapshot
        self._device = model.retriever.seen.device  # `model.device` would traverse the modules
        self.uses_both_directions = snapshot.settings.both_directions and not one_end
        self.batch_size = get_batch_size(snapshot)

    def with_directions(self, one_end: bool) -> "Scorer":
        """Return a scorer that differs only in `one_end`."""
        return Scorer(self.model, self.snapshot, one_end)

    @property
    def uses_graph_features(self) -> bool:
        """Whether the model reranks candidates by their graph features."""
        return self.model.uses_graph_features

    def iter_batches(
        self, queries: np.ndarray, score_known: bool = False, batch_size: int | None = None
    ) -> Iterator[slice]:
        """Yield slices of `queries` that fit in memory, with known answers if `score_known`."""
        return iter_query_batches(self.snapshot, queries, score_known, batch_size)

    def __call__(
        self,
        queries: np.ndarray,
        requested: np.ndarray | None = None,
        score_known: bool = False,
        answer_filter: AnswerFilter | None = None,
    ) -> tuple[CandidateSet, np.ndarray]:
        """Retrieve and score the candidates of a batch of queries.

        Args:
            queries: Shape (queries, 2).
            requested: Shape (queries, n), entities to score in addition, padded with -1. An
                answer that the snapshot contains is a candidate only if it is requested.
            score_known: Whether to request all known answers instead of `requested`.
            answer_filter: Its best allowed entities are added to the candidates.

        Returns:
            The candidate set, and its logits of shape (queries, candidates).
        """
        output = self._run_model(queries, requested, score_known, answer_filter, expand=False)
        assert output.candidate_set is not None
        return output.candidate_set, _to_array(output.logits)

    def score_entities(
        self, queries: np.ndarray, score_known: bool, answer_filter: AnswerFilter | None
    ) -> tuple[CandidateSet, np.ndarray, Tensor]:
        """Return the results of `__call__`, and the (queries, entities) logits on the device.

        Those are -inf for entities that `answer_filter` excludes and, unless `score_known`, for the
        snapshot's answers. Modifying them in place requires `torch.inference_mode`.
        """
        output = self._run_model(queries, None, score_known, answer_filter, expand=True)
        assert output.candidate_set is not None and output.logits is not None
        return output.candidate_set, _to_array(output.candidate_logits), output.logits

    @torch.inference_mode()
    def rerank_candidates(
        self,
        queries: np.ndarray,
        features: Tensor,
        candidate_mask: Tensor,
        pretrained_logits: Tensor | None = None,
    ) -> np.ndarray:
        """Return the (queries, candidates) reranker logits for these fields of a `CandidateSet`."""
        logits = self.model.rerank_candidates(
            self.to_tensor(queries[:, 1]), features, candidate_mask, pretrained_logits
        )
        return _to_array(logits)

    @torch.inference_mode()
    def _run_model(
        self,
        queries: np.ndarray,
        requested: np.ndarray | None,
        score_known: bool,
        answer_filter: AnswerFilter | None,
        expand: bool,
    ) -> TailPredictionOutput:
        if score_known:
            requested = list_known_answers(self.snapshot, queries)
        options = CandidateOptions(
            np.empty((len(queries), 0), np.int64) if requested is None else requested,
            answer_filter.build_query_masks(queries) if answer_filter else None,
            expand,
        )
        if self.model.training:
            self.model.eval()
        head, relation = self.to_tensor(queries[:, :2].astype(np.int64)).unbind(1)
        return self.model(
            head=head, relation=relation, graph=self.snapshot, candidate_options=options
        )

    def to_tensor(self, array: np.ndarray) -> Tensor:
        """Convert `array` to a tensor on the model's device."""
        return torch.from_numpy(array).to(self._device)


def _to_array(logits: Tensor | None) -> np.ndarray:
    assert logits is not None
    return logits.float().cpu().numpy()
