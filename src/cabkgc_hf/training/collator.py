"""Builds the Trainer's batches: queries with their contexts, answers and shared negatives."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from cabkgc_hf.graph.construction import encode_triples_strictly
from cabkgc_hf.graph.triples import expand_ranges, is_inverse
from cabkgc_hf.models.configuration_cabkgc import CabKgcConfig
from cabkgc_hf.models.context.snapshot import GraphSnapshot, SnapshotReference
from cabkgc_hf.models.processing_cabkgc import CabKgcProcessor
from cabkgc_hf.models.retrievers.ensemble import get_retriever_classes

MAX_ANSWERS_PER_EXAMPLE = 8
SAMPLE_ANSWERS = -1  # in an example's answer column, tells the collator to sample the answers


class IndexedTriples(np.ndarray):
    """Rows of entity and relation indices. Integers in any other array are treated as user ids."""

    def __getitems__(self, indices: list[int]) -> np.ndarray:
        """Let torch's `DataLoader` fetch a batch with one indexing operation."""
        return self[indices]


def build_retriever_examples(snapshot: GraphSnapshot) -> IndexedTriples:
    """Return (head, relation, answer) rows that cover the snapshot's triples once.

    Text contexts mask one target at a time, so an example is one triple. Pooled contexts mask all
    answers of a query, so one example covers up to `MAX_ANSWERS_PER_EXAMPLE` of them.
    """
    if snapshot.settings.encoder:
        return snapshot.build_queries(snapshot.triples).reshape(-1, 3).view(IndexedTriples)
    repeats = -(-np.diff(snapshot.adjacency.indptr) // MAX_ANSWERS_PER_EXAMPLE)
    queries = np.repeat(snapshot.adjacency.get_group_queries(), repeats, axis=0)
    if not snapshot.settings.both_directions:
        queries = queries[~is_inverse(queries[:, 1])]
    return np.insert(queries.astype(np.int32), 2, SAMPLE_ANSWERS, axis=1).view(IndexedTriples)


class CabKgcCollator:
    """Collates plain triples (dicts or tuples of ids) or rows from `build_retriever_examples`.

    Sampling depends only on the seed and the batch, so a resumed run reproduces it.

    Args:
        processor: The model's processor.
        config: The model's config, which sets the objective and the number of negatives.
        seed: The seed for sampling answers and negatives.

    Attributes:
        run: The `TrainingRun` of a stage of `training_stages`, otherwise None.
    """

    def __init__(
        self, processor: CabKgcProcessor, config: CabKgcConfig, *, seed: int | Sequence[int] = 0
    ) -> None:
        self.processor, self.config, self.seed = processor, config, np.ravel(seed).tolist()
        self.run: Any = None
        self._uses_contexts = any(
            retriever.uses_contexts for retriever in get_retriever_classes(config)
        )
        self._sampled_snapshot: GraphSnapshot | None = None
        self._graph = SnapshotReference(lambda: processor.evaluation_snapshot)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"run": None, "_graph": self._graph.key}

    def __setstate__(self, state: dict[str, Any]) -> None:
        processor = state["processor"]
        graph = SnapshotReference(lambda: processor.evaluation_snapshot, state["_graph"])
        vars(self).update(state, _graph=graph)

    @property
    def snapshot(self) -> GraphSnapshot:
        """The triples from which the retriever's contexts and negatives are drawn."""
        return self.processor.training_snapshot or self.processor.evaluation_snapshot

    def __call__(self, examples: list[Any]) -> dict[str, Any]:
        """Return the model's inputs, with labels of shape (examples, directions, answers)."""
        if isinstance(examples[0], IndexedTriples):
            rows = np.array(examples, np.int64)
        else:
            rows = self.snapshot.build_queries(
                encode_triples_strictly(examples, self.snapshot.graph)
            )
        rows = rows.reshape(-1, 3)
        rng = np.random.default_rng([*self.seed, zlib.crc32(rows.tobytes())])
        answers = self._sample_answers(rows, rng)
        # The Trainer counts examples along the first axis of the labels.
        arrays = {"labels": answers.reshape(len(examples), -1, answers.shape[1])}
        arrays |= self._sample_negatives(rows, rng)
        is_in_snapshot = np.ones(answers.shape, bool)
        if rows[0, 2] != SAMPLE_ANSWERS:
            is_in_snapshot = self.snapshot.adjacency.has_answers(rows, answers)
        if self.config.matcher_width:
            arrays["held_answers"] = np.where(is_in_snapshot, answers, -1)
        if self.processor.training_snapshot is not None and not is_in_snapshot.all():
            arrays["is_trainable"] = is_in_snapshot[:, 0]  # evaluation ignores it
        contexts = self.snapshot.build_inputs(rows, include_contexts=self._uses_contexts)
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        return contexts | tensors | {"graph": self._graph}

    def _sample_answers(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if rows[0, 2] != SAMPLE_ANSWERS:
            return rows[:, 2:]
        starts, counts = self.snapshot.adjacency.find_answer_ranges(rows)
        row, column = expand_ranges(np.zeros_like(starts), counts.clip(max=MAX_ANSWERS_PER_EXAMPLE))
        edge = starts[row] + (rng.integers(counts)[row] + column) % counts[row]
        answers = np.full((len(rows), MAX_ANSWERS_PER_EXAMPLE), -1)
        answers[row, column] = self.snapshot.adjacency.indices[edge]
        return answers

    def _sample_negatives(
        self, rows: np.ndarray, rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        if self.config.objective == "softmax":
            return {}
        if self._sampled_snapshot is not (snapshot := self.snapshot):
            degrees, weight = (
                snapshot.adjacency.compute_degrees(),
                self.config.negatives_by_popularity,
            )
            distribution = weight * degrees / degrees.sum() + (1 - weight) / len(degrees)
            self._inclusion_probabilities = np.minimum(self.config.num_negatives * distribution, 1)
            self._cumulative_probabilities = self._inclusion_probabilities.cumsum()
            self._sampled_snapshot = snapshot
        if self.config.num_negatives >= len(self._inclusion_probabilities):
            negatives = np.arange(len(self._inclusion_probabilities))
            probabilities = np.ones(len(self._inclusion_probabilities))
        else:
            # Systematic sampling gives exact inclusion probabilities at O(log(entities)) per draw.
            points = np.arange(rng.random(), self._cumulative_probabilities[-1], 1)
            negatives = np.unique(np.searchsorted(self._cumulative_probabilities, points))
            probabilities = self._inclusion_probabilities[negatives]
        if self.config.objective == "sampled_softmax":
            return {
                "negatives": negatives,
                "negative_log_chance": np.log(probabilities, dtype=np.float32),
            }
        excluded = self.snapshot.adjacency.has_answers(rows, negatives[None])
        return {"negatives": negatives, "negative_excluded": excluded}
