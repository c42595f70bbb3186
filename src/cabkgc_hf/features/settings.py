"""The hyperparameters of the feature extractors."""

from dataclasses import dataclass, field, fields
from typing import Any

from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.graph.sizing import MAX_SAMPLED_EDGES


def create_bounded_field(
    minimum: float, maximum: float, *, defines_features: bool = False, **options: Any
) -> Any:
    """Return a dataclass field for a number that `FeatureSettings` validates.

    Args:
        minimum, maximum: The inclusive bounds.
        defines_features: Whether another value than the default changes what a feature means.
        **options: Passed to `dataclasses.field`.
    """
    metadata = {"bounds": (minimum, maximum), "defines_features": defines_features}
    return field(metadata=metadata, **options)


def _create_definition_field(default: float, minimum: float, maximum: float) -> Any:
    return create_bounded_field(minimum, maximum, defines_features=True, default=default)


@dataclass(frozen=True, kw_only=True)
class FeatureSettings:
    """Hyperparameters of graph features. The pretrained reranker was trained with the defaults.

    Attributes:
        rule_pseudocount: The misses added to each path rule, so that a rare one has low confidence.
        similarity_pseudocount: The same for an edge shared with similar heads or similar answers.
        nearest_head_count: The number of most similar heads that vote for their answers.
        ease_ridge_penalty: EASE's lambda.
        ease_neighbor_count: The number of EASE weights kept for each entity.
        degree_ridge_penalty: The L2 penalty of the regression that predicts degrees.
        pagerank_restart_probability: The probability that the random walk returns to the head.
        pagerank_tolerance: The residual per edge below which forward push stops. A head costs at
            most 1 / (pagerank_restart_probability * pagerank_tolerance) steps.
        pagerank_candidate_count: The number of candidates that PageRank generates.
        frequent_candidate_count: The number of candidates that answer frequency generates.
        min_name_cosine: The minimum cosine similarity of two names that a text k-NN edge links.
    """

    rule_pseudocount: float = _create_definition_field(8.0, 0.01, 1000)
    similarity_pseudocount: float = _create_definition_field(4.0, 0.01, 1000)
    # The nearest heads use the buffer of the sampled edges.
    nearest_head_count: int = _create_definition_field(48, 1, MAX_SAMPLED_EDGES)
    ease_ridge_penalty: float = _create_definition_field(60.0, 10, 10_000)
    ease_neighbor_count: int = _create_definition_field(256, 1, 1024)
    degree_ridge_penalty: float = _create_definition_field(10.0, 0.01, 10_000)
    pagerank_restart_probability: float = _create_definition_field(0.15, 0.01, 0.9)
    pagerank_tolerance: float = _create_definition_field(5e-5, 1e-6, 0.01)
    pagerank_candidate_count: int = create_bounded_field(1, 1000, default=24)
    frequent_candidate_count: int = create_bounded_field(1, 1000, default=16)
    min_name_cosine: float = create_bounded_field(0.01, 1, default=0.45)

    def __post_init__(self) -> None:
        for setting in fields(self):
            if "bounds" not in setting.metadata:
                continue
            value, (minimum, maximum) = getattr(self, setting.name), setting.metadata["bounds"]
            is_float = setting.type is float
            is_number = type(value) is int or (is_float and isinstance(value, float))
            if not (is_number and minimum <= value <= maximum):
                raise CabKgcError(
                    f"{setting.name} must be at least {minimum} and at most {maximum:,}"
                    f"{'' if is_float else ', and an integer'}, not {value!r}."
                )
            if is_float:  # an int would compile the kernels again, and change the fingerprint
                object.__setattr__(self, setting.name, float(value))

    @property
    def changed_definitions(self) -> list[str]:
        """The settings that give a feature another meaning than the pretrained reranker expects."""
        return [
            setting.name
            for setting in fields(self)
            if setting.metadata.get("defines_features")
            and getattr(self, setting.name) != setting.default
        ]
