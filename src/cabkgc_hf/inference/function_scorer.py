"""Adapt a user's scoring function, which takes string ids, to encoded queries."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.models.context.queries import OPEN_SLOT

ScoringFunction = Callable[[list[dict[str, Any]]], Any]

MAX_BATCH_SIZE = 256
SCORES_PER_BATCH = 2**24  # 128 MB of float64


@dataclass(frozen=True)
class FunctionScorer:
    """Calls the `scorer` argument of `evaluate`, and validates its result."""

    function: ScoringFunction
    graph: KnowledgeGraph

    @property
    def name(self) -> str:
        """The function's name, or the class name of a callable object."""
        function = self.function.func if isinstance(self.function, partial) else self.function
        return getattr(function, "__name__", type(function).__name__)

    @property
    def batch_size(self) -> int:
        """The default number of queries per call."""
        return max(1, min(MAX_BATCH_SIZE, SCORES_PER_BATCH // len(self.graph.entities)))

    def __call__(self, queries: np.ndarray) -> np.ndarray:
        """Return a new (queries, entities) float64 array for (entity, directed relation) rows."""
        triples = [(entity, relation, OPEN_SLOT) for entity, relation in queries.tolist()]
        result = self.function([self.graph.get_triple_ids(triple) for triple in triples])
        expected_shape = len(queries), len(self.graph.entities)
        try:
            if isinstance(result, torch.Tensor):  # NumPy has no bfloat16
                result = result.detach().cpu().to(torch.promote_types(result.dtype, torch.float64))
                result = result.numpy()
            scores = np.asarray(result).astype(np.float64, order="C", casting="same_kind")
        except (TypeError, ValueError, RuntimeError) as error:
            raise CabKgcError(
                f"The scorer {self.name} returned {result!r:.60}. Return a NumPy array or a "
                f"tensor of real numbers, of shape (queries, entities) = {expected_shape}."
            ) from error
        if scores.shape != expected_shape:
            raise CabKgcError(
                f"The scorer {self.name} returned the shape {scores.shape}, not (queries, "
                f"entities) = {expected_shape}. Return one column for each id in "
                "`load_splits(data).entities`."
            )
        if np.isnan(scores.max()):
            row, column = np.argwhere(np.isnan(scores))[0].tolist()
            raise CabKgcError(
                f"The scorer {self.name} returned NaN for the entity "
                f"{self.graph.entities.ids[column]!r} in the query "
                f"{self.graph.get_triple_ids(triples[row])}. Return -inf to rank an entity last."
            )
        return scores
