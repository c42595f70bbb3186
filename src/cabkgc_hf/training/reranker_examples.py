"""The reranker's training examples. Each is a candidate set with its features, computed once."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from cabkgc_hf.graph.csr import CsrGraph
from cabkgc_hf.graph.split_patterns import UnobservableAnswers
from cabkgc_hf.models.candidates import CandidateSet, iter_query_batches
from cabkgc_hf.models.context.snapshot import GraphSnapshot
from cabkgc_hf.models.modeling_cabkgc import CabKgcForTailPrediction
from cabkgc_hf.runtime import process_group
from cabkgc_hf.runtime.progress import Progress
from cabkgc_hf.training.calibration.probabilities import (
    CalibrationExamples,
    build_calibration_examples,
)
from cabkgc_hf.training.sampling import sample_training_queries

POSITIVE_LABEL, NEGATIVE_LABEL, IGNORED_LABEL = 1, 0, -1


class RerankerExamples:
    """Stores the reranker's examples and collates them. A dataset item is a row index.

    Attributes:
        train: The row indices of the training examples, which may repeat.
        positives: The (triples, 3) array of each fold.
    """

    def __init__(self) -> None:
        self._rows: list[dict[str, Tensor]] = []
        self.train: list[int] = []
        self.positives: list[np.ndarray] = []
        self._calibration_batches: list[tuple[range, tuple]] = []

    def collate(self, indices: list[int] | range, device: torch.device) -> dict[str, Tensor]:
        """Stack the rows at `indices` into a batch on `device`."""
        rows = [self._rows[index] for index in indices]
        return {name: torch.stack([row[name] for row in rows]).to(device) for name in rows[0]}

    def extend(self, other: "RerankerExamples") -> None:
        """Add the training examples of another fold."""
        offset = len(self._rows)
        self._rows += other._rows
        self.positives += other.positives
        self.train += [offset + index for index in other.train]
        self._calibration_batches += [
            (range(offset + indices.start, offset + indices.stop), metadata)
            for indices, metadata in other._calibration_batches
        ]

    def add_training_examples(
        self,
        model: CabKgcForTailPrediction,
        snapshot: GraphSnapshot,
        triples: np.ndarray,
        known: CsrGraph,
        max_answered: int,
        max_unanswered: int,
        seed: int,
    ) -> None:
        """Add training examples for held-out triples.

        Queries that none of `triples` answers give the reranker no signal, and are used only for
        calibration.

        Args:
            model: Builds the candidate sets.
            snapshot: A snapshot that does not contain `triples`.
            triples: (triples, 3), the positives.
            known: Other true triples, which calibration counts as neither positive nor negative.
            max_answered: The maximum number of queries that `triples` answer.
            max_unanswered: The approximate maximum number of other queries.
            seed: The seed for sampling queries.
        """
        self.positives.append(triples)
        held_out = snapshot.graph.build_adjacency(triples)
        is_unobservable = UnobservableAnswers(
            snapshot.graph, snapshot.triples, snapshot.adjacency, triples
        )
        for sample in sample_training_queries(
            snapshot, triples, max_answered, max_unanswered, seed
        ):
            for batch, arrays in _extract_batches(
                model, snapshot, sample.queries, held_out, known, is_unobservable
            ):
                is_labeled = arrays.pop("counted")
                tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
                indices, queries = self._append_rows(tensors), sample.queries[batch]
                self.train += list(indices) * sample.repeats
                metadata = (
                    queries,
                    snapshot.missing_answer_estimator(queries),
                    is_labeled * sample.weights[batch, None],
                )
                self._calibration_batches.append((indices, metadata))

    def get_indices_with_positives(self) -> list[int]:
        """Return the training indices with a positive candidate. Others give no gradient."""
        return [
            index for index in self.train if (self._rows[index]["labels"] == POSITIVE_LABEL).any()
        ]

    def sample_features(self) -> Tensor:
        """Return the (candidates, features) rows of up to 2,000 evenly spaced training examples."""
        batch = self.collate(self.train[:: len(self.train) // 2000 + 1], torch.device("cpu"))
        return batch["evidence"][batch["pool"]].float()

    def iter_calibration_examples(
        self, model: CabKgcForTailPrediction
    ) -> Iterator[CalibrationExamples]:
        """Score the training examples with the trained reranker, and yield calibration batches."""
        for indices, metadata in self._calibration_batches:
            batch = self.collate(indices, model.device)
            batch["evidence"] = batch["evidence"].float()
            yield build_calibration_examples(batch, rerank_batch(model, batch), metadata)

    def _append_rows(self, tensors: dict[str, Tensor]) -> range:
        offset, rows = len(self._rows), zip(*tensors.values(), strict=True)
        self._rows += [dict(zip(tensors, row, strict=True)) for row in rows]
        return range(offset, len(self._rows))


def rerank_batch(model: CabKgcForTailPrediction, batch: dict[str, Tensor]) -> Tensor:
    """Return the (queries, candidates) logits of a batch from `RerankerExamples.collate`."""
    return model.rerank_candidates(
        batch["relation"], batch["evidence"], batch["pool"], batch.get("shared")
    )


def _extract_batches(
    model: CabKgcForTailPrediction,
    snapshot: GraphSnapshot,
    queries: np.ndarray,
    held_out: CsrGraph,
    known: CsrGraph,
    is_unobservable: UnobservableAnswers,
) -> Iterator[tuple[slice, dict[str, np.ndarray]]]:
    """Return each batch's slice of `queries` and its arrays, dividing the work among processes."""

    def extract_shard(shard: list[slice]) -> list[dict[str, np.ndarray]]:
        # One allocation per input. Small ones, retained between the large temporary logits of each
        # batch, would fragment the heap and waste several times their size.
        blocks: dict[str, Tensor] = {}
        for index, batch in enumerate(shard):
            candidate_set = model.build_candidate_set(snapshot, queries[batch])
            is_positive = held_out.has_answers(candidate_set.queries, candidate_set.candidates)
            is_unlabeled = is_unobservable(candidate_set.queries, candidate_set.candidates)
            is_labeled = is_positive | ~(
                is_unlabeled | known.has_answers(candidate_set.queries, candidate_set.candidates)
            )
            inputs = build_reranker_inputs(
                candidate_set,
                np.select(
                    [is_positive, is_unlabeled], [POSITIVE_LABEL, IGNORED_LABEL], NEGATIVE_LABEL
                ),
            )
            for name, tensor in (inputs | {"counted": torch.from_numpy(is_labeled)}).items():
                if name not in blocks:
                    blocks[name] = tensor.new_zeros(len(shard), *tensor.shape)
                blocks[name][index, : len(tensor)] = tensor
            progress.update(len(is_labeled) * process_group.get_world_size())
        # Return arrays, since sending a tensor view to another process would send its whole block.
        return [
            {name: block[index, : len(queries[batch])].numpy() for name, block in blocks.items()}
            for index, batch in enumerate(shard)
        ]

    batches = list(iter_query_batches(snapshot, queries, score_known=False))
    with Progress("Extracting features", len(queries), "queries") as progress:
        return zip(
            batches, process_group.map_distributed_shards(extract_shard, batches), strict=True
        )


def build_reranker_inputs(candidate_set: CandidateSet, labels: np.ndarray) -> dict[str, Tensor]:
    """Return the batch of `candidate_set` on the CPU, with its (queries, candidates) `labels`."""
    candidate_mask = candidate_set.candidate_mask.cpu()
    inputs = {
        "relation": torch.from_numpy(candidate_set.queries[:, 1]),
        "evidence": candidate_set.features.half().cpu(),
        "pool": candidate_mask,
        "labels": torch.from_numpy(labels).to(torch.int8).where(candidate_mask, IGNORED_LABEL),
    }
    # The pretrained reranker is frozen, so cache its logits.
    if candidate_set.pretrained_logits is not None:
        inputs["shared"] = candidate_set.pretrained_logits.cpu()
    return inputs
