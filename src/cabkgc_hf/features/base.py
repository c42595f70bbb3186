"""The feature extractor interface, and the statistics that extractors fit on a graph.

To add an extractor, subclass `FeatureExtractor` in a module of this package.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from cabkgc_hf.features.paths.instances import RuleCounter
from cabkgc_hf.features.schema import FeatureGroup, FeatureTable
from cabkgc_hf.features.settings import FeatureSettings
from cabkgc_hf.graph.csr import CsrGraph
from cabkgc_hf.graph.sizing import MAX_EASE_ENTITIES, MAX_RULE_HEADS, MAX_SAMPLED_EDGES
from cabkgc_hf.runtime.arrays import Arrays, add_prefix, select_by_prefix
from cabkgc_hf.runtime.registry import Registry

FEATURE_EXTRACTORS: Registry[type["FeatureExtractor"]] = Registry(
    "feature extractor", "cabkgc_hf.features"
)


@dataclass(frozen=True)
class FeatureGraph:
    """The triples that feature extractors may read, the limits on their work, and their settings.

    Attributes:
        triples: The index of the triples.
        with_text_edges: The index of the triples and the text k-NN edges, whose relation ids start
            at `num_relations`.
        num_relations: The number of directed relations.
        hops: The maximum path length.
        path_budget: The approximate number of paths of each length per head.
        max_rule_heads: The maximum number of heads sampled to count path rules.
        max_ease_entities: The maximum number of entities in the EASE model.
        max_sampled_edges: The maximum number of the head's edges used to find similar heads.
        settings: The extractors' hyperparameters.
    """

    triples: CsrGraph
    with_text_edges: CsrGraph
    num_relations: int
    hops: int
    path_budget: int
    max_rule_heads: int = MAX_RULE_HEADS
    max_ease_entities: int = MAX_EASE_ENTITIES
    max_sampled_edges: int = MAX_SAMPLED_EDGES
    settings: FeatureSettings = field(default_factory=FeatureSettings)

    @property
    def num_entities(self) -> int:
        """The number of entities."""
        return len(self.triples.group_indptr) - 1

    @cached_property
    def log_sizes(self) -> np.ndarray:
        """A lookup table of log(1 + size) for each possible size of an (entity, relation) group."""
        return np.log1p(np.arange(self.num_entities + 1), dtype=np.float32)

    @cached_property
    def rule_counter(self) -> RuleCounter:
        """The counter of the rules that explanations cite."""
        return RuleCounter(self.with_text_edges)


class RetrievedCandidates(NamedTuple):
    """The entities that an extractor contributes to the candidate sets.

    Attributes:
        entities: Shape (queries, n), best first, padded with -1.
        cache: Intermediate results that `extract_features` would otherwise recompute.
    """

    entities: np.ndarray
    cache: Any = None


class FeatureExtractor:
    """Base class that computes named features of candidates, and may generate candidates.

    An extractor's fitted state is a dict of arrays, which is saved with the model and then applies
    to any set of triples. An instance is bound to one set, and is called from several threads
    concurrently.

    Attributes:
        name: The value that selects this extractor in the `sources` setting.
        feature_groups: The features that it computes.
        enabled_by_default: If false, it is used only when `sources` names it.
        graph: The triples that it reads.
        state: The result of `fit_statistics`.
    """

    name: ClassVar[str]
    feature_groups: ClassVar[tuple[FeatureGroup, ...]]
    enabled_by_default: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        FEATURE_EXTRACTORS.add(cls.name, cls)

    def __init__(self, graph: FeatureGraph, state: Arrays) -> None:
        self.graph, self.state = graph, state

    @staticmethod
    def fit_statistics(graph: FeatureGraph, /) -> Arrays:
        """Fit the extractor's state on `graph`."""
        return {}

    @staticmethod
    def validate_state(state: Arrays, num_entities: int, num_relations: int) -> None:
        """Raise `ValueError` if a loaded `state` could make a kernel read out of bounds."""

    @staticmethod
    def remap_entities(state: Arrays, old_entity_ids: np.ndarray, graph: FeatureGraph) -> Arrays:
        """Return the state for a modified graph.

        Args:
            state: The state for the previous graph.
            old_entity_ids: Shape (entities,). Each entity's previous id, or -1 if it is new.
            graph: The modified graph.
        """
        return state

    def generate_candidates(self, queries: np.ndarray) -> RetrievedCandidates:
        """Generate candidates for `queries`, the (head, relation) rows of shape (queries, 2)."""
        return RetrievedCandidates(np.empty((len(queries), 0), np.int64))

    def extract_features(
        self, queries: np.ndarray, candidates: np.ndarray, cache: Any, features: FeatureTable
    ) -> None:
        """Write this extractor's features into `features`.

        A known answer must get the features that it would have if its triple were absent.

        Args:
            queries: Shape (queries, 2), as (head, relation).
            candidates: Shape (queries, candidates), padded with -1.
            cache: The `cache` that `generate_candidates` returned for these queries.
            features: Shape (queries, candidates, features). It already holds the unscaled features
                of the fused kernel (`features/fused_kernel.py`).
        """


def get_default_sources() -> tuple[str, ...]:
    """Return the names of the extractors that are enabled by default."""
    return tuple(
        extractor.name for extractor in FEATURE_EXTRACTORS.get_all() if extractor.enabled_by_default
    )


def apply_log_scale(confidences: np.ndarray) -> np.ndarray:
    """Scale non-negative values logarithmically, for features whose order of magnitude matters."""
    return np.log(1 + 200 * confidences) / 3


@dataclass(frozen=True)
class GraphStatistics:
    """The fitted state of all extractors. It is fitted on one set of triples and applies to any.

    Attributes:
        states: Each extractor's arrays, by extractor name.
    """

    states: Mapping[str, Arrays]

    @classmethod
    def fit(cls, graph: FeatureGraph, sources: Iterable[str]) -> "GraphStatistics":
        """Fit the extractors named in `sources` on `graph`."""
        return cls(
            {
                extractor.name: extractor.fit_statistics(graph)
                for extractor in FEATURE_EXTRACTORS.get_by_names(sources)
            }
        )

    def remap_entities(self, old_entity_ids: np.ndarray, graph: FeatureGraph) -> "GraphStatistics":
        """Return the statistics for a modified graph.

        Args:
            old_entity_ids: Shape (entities,). Each entity's previous id, or -1 if it is new.
            graph: The modified graph.
        """
        return GraphStatistics(
            {
                extractor.name: extractor.remap_entities(
                    self.states[extractor.name], old_entity_ids, graph
                )
                for extractor in FEATURE_EXTRACTORS.get_by_names(self.states)
            }
        )

    def to_arrays(self) -> Arrays:
        """Flatten the states into one dict with keys of the form "extractor.array"."""
        prefixed_states = (add_prefix(name, state) for name, state in self.states.items())
        return {
            name: array
            for prefixed_state in prefixed_states
            for name, array in prefixed_state.items()
        }

    @classmethod
    def from_arrays(
        cls, arrays: Arrays, sources: Iterable[str], num_entities: int, num_relations: int
    ) -> "GraphStatistics":
        """Restore and validate the output of `to_arrays`.

        Args:
            arrays: The saved arrays.
            sources: The names of the extractors to restore.
            num_entities: The number of entities in the graph.
            num_relations: The number of directed relations in the graph.

        Raises:
            ValueError: If an array has an invalid type, shape or value.
        """
        states = {name: select_by_prefix(name, arrays) for name in sources}
        for extractor in FEATURE_EXTRACTORS.get_by_names(sources):
            extractor.validate_state(states[extractor.name], num_entities, num_relations)
        return cls(states)
