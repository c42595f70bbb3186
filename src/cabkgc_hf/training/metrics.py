"""Filtered ranking metrics inside the `Trainer`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import EvalPrediction

from cabkgc_hf.data.assembly import SPLIT_ALIASES
from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.evaluation.metrics import compute_ranking_metrics
from cabkgc_hf.graph.construction import encode_triples_strictly
from cabkgc_hf.graph.csr import CsrGraph
from cabkgc_hf.graph.triples import (
    canonicalize_triples,
    deduplicate_triples,
    is_triple_in,
    subtract_triples,
    to_forward_relation,
)
from cabkgc_hf.inference.ranking import rank_on_device, select_excluded_pairs
from cabkgc_hf.models.modeling_cabkgc import CabKgcForTailPrediction
from cabkgc_hf.models.processing_cabkgc import CabKgcProcessor


class TrainerMetrics:
    """Base class that reduces each batch's logits to ranks, so that the Trainer stores no logits.

    A rank needs the query, which the Trainer passes to no metric. So `CabKgcTrainer` calls
    `compute_ranks` if an instance is its `preprocess_logits_for_metrics`.
    """

    def __init__(self, processor: CabKgcProcessor) -> None:
        self.processor = processor

    def trainer_options(self) -> dict[str, Any]:
        """Return the `Trainer` keyword arguments that enable these metrics."""
        return {"preprocess_logits_for_metrics": self, "compute_metrics": self.compute_metrics}

    def __call__(self, ranks: Tensor, labels: Tensor) -> Tensor:
        """Return the output of `compute_ranks`, which has replaced the logits."""
        return ranks

    def compute_ranks(
        self, model: CabKgcForTailPrediction, logits: Tensor, triples: np.ndarray
    ) -> Tensor:
        """Return the (queries,) ranks of directed `triples`, from (queries, entities) `logits`."""
        ranks = self._rank_triples(model, logits.float(), triples)
        return torch.from_numpy(ranks).float().to(logits.device)

    def compute_metrics(self, prediction: EvalPrediction) -> dict[str, float]:
        """Compute MRR, mean rank and Hits@k from the output of `compute_ranks`."""
        return compute_ranking_metrics(np.ravel(prediction.predictions))

    def _rank_triples(
        self, model: CabKgcForTailPrediction, scores: Tensor, triples: np.ndarray
    ) -> np.ndarray:
        raise NotImplementedError


class EncoderMetrics(TrainerMetrics):
    """Metrics for use during training: `Trainer(..., **metrics.trainer_options())`.

    The filter contains training and validation triples. It excludes test triples, since these
    metrics may select a checkpoint.

    Args:
        processor: The model's processor.
        validation: Validation triples. Defaults to the processor's validation split.

    Attributes:
        triples: (triples, 3), the validation triples that the model has not been trained on.
        known: The index of the triples that are filtered out of the ranking.
    """

    def __init__(self, processor: CabKgcProcessor, validation: Any = None) -> None:
        super().__init__(processor)
        graph = processor.graph
        self.triples = graph.splits["validation"]
        if validation is not None:
            self.triples = deduplicate_triples(encode_triples_strictly(validation, graph))
        self.known: CsrGraph = graph.build_adjacency(
            deduplicate_triples(np.concatenate([graph.evaluation_context, self.triples]))
        )
        self.triples = subtract_triples(
            self.triples[graph.has_target_relation(self.triples)],
            np.concatenate([graph.dropped_triples, graph.added_triples]),
        )

    def _rank_triples(
        self, model: CabKgcForTailPrediction, scores: Tensor, triples: np.ndarray
    ) -> np.ndarray:
        return rank_on_device(scores, triples, self.known, np.arange(len(triples)))


class RankingMetrics(TrainerMetrics):
    """The figures of `evaluate --one-end`: `Trainer(..., **metrics.trainer_options())`.

    The filter contains the triples of all splits. As in `evaluate`, the figures omit held-out
    triples that the model was trained on, relations other than a target relation, and rdf:type
    triples if there are others. In the predictions, the first two have the rank 0, and an rdf:type
    triple has its rank negated.

    Args:
        processor: The model's processor.
        split: "test" or "validation", the split that `dataset` lists.
    """

    def __init__(self, processor: CabKgcProcessor, split: str = "test") -> None:
        super().__init__(processor)
        if SPLIT_ALIASES.get(split) not in ("test", "validation"):
            raise CabKgcError(f"split must be 'test' or 'validation', not {split!r}.")
        self.split = SPLIT_ALIASES[split]

    @property
    def dataset(self) -> list[dict[str, str | None]]:
        """The split's triples, for `trainer.evaluate` if the processor made the splits."""
        graph = self.processor.graph
        return [graph.get_triple_ids(triple) for triple in graph.splits[self.split]]

    def compute_metrics(self, prediction: EvalPrediction) -> dict[str, float]:
        """Compute MRR, mean rank and Hits@k from the output of `compute_ranks`."""
        ranks = np.ravel(prediction.predictions)
        if not ranks.any():
            raise CabKgcError(
                f"None of these {len(ranks)} queries can measure the model: it was trained on "
                "their triples, or they lack its target relation. Evaluate on other triples."
            )
        return compute_ranking_metrics(ranks[ranks > 0] if ranks.max() > 0 else -ranks[ranks < 0])

    def _rank_triples(
        self, model: CabKgcForTailPrediction, scores: Tensor, triples: np.ndarray
    ) -> np.ndarray:
        graph = self.processor.graph
        if graph is not getattr(self, "_graph", None):  # training may have changed it
            self._graph, self._excluded_pairs = graph, select_excluded_pairs(model, graph)
        forward_triples = canonicalize_triples(triples)
        if self._excluded_pairs and is_triple_in(forward_triples, graph.held_out_triples).all():
            scores = scores.clone()
            known = self.processor.evaluation_snapshot.adjacency
            self._excluded_pairs.demote_answers(scores, triples, known)
        ranks = rank_on_device(scores, triples, graph.known_adjacency, np.arange(len(triples)))
        ranks[np.isin(to_forward_relation(triples[:, 1]), graph.find_term_relations("type"))] *= -1
        is_trained = is_triple_in(forward_triples, graph.dropped_triples)
        return np.where(is_trained | ~graph.has_target_relation(triples), 0, ranks)
