"""The processor's settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from cabkgc_hf.checkpoint.format import SETTING_KEYS
from cabkgc_hf.checkpoint.migrations import ADDED_SETTINGS
from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.features.base import FEATURE_EXTRACTORS, get_default_sources
from cabkgc_hf.features.fused_kernel import FUSED_SOURCES
from cabkgc_hf.features.settings import FeatureSettings, create_bounded_field
from cabkgc_hf.features.text.name_encoder import DEFAULT_NAME_ENCODER
from cabkgc_hf.graph.sizing import (
    DEFAULT_CANDIDATE_COUNT,
    MAX_EASE_ENTITIES,
    MAX_RULE_HEADS,
    MAX_SAMPLED_EDGES,
    SizeDefaults,
)

PAPER_ENCODER = "google-bert/bert-base-uncased"
ENCODER_SETTINGS = (
    *("encoder", "max_length", "head_context", "relation_context"),
    *("head_context_size", "relation_context_size"),
)


@dataclass(frozen=True)
class ContextSettings(FeatureSettings):
    """Settings for building retriever contexts and extracting graph features.

    The fields of `FeatureSettings` are inherited.

    Attributes:
        encoder: The pretrained text encoder of the paper recipe. With None, contexts are pooled.
        evidence: Whether to extract graph features.
        both_directions: Whether to support head queries as well as tail queries.
        hops: The maximum path length.
        path_budget: The maximum number of paths of each length per query.
        name_encoder: The sentence encoder for entity names, or None to ignore names.
        static_names: Embed a name as the mean of its token embeddings, without running any layer.
        head_context: Whether to include H_c, the head's relations and neighbors.
        relation_context: Whether to include R_c, the entities that have the query's relation.
        max_length: The maximum number of tokens per query.
        shortlist: The size of the candidate set, for which features are extracted.
        rule_heads: The number of head entities sampled to estimate rule confidences.
        most_peers: The maximum number of entities in the EASE model.
        polled_edges: The maximum number of the head's edges used to find similar heads.
        sources: The names of the feature extractors.
        head_context_size: The number of edges of H_c that the context encoder pools.
        relation_context_size: The number of triples of R_c that it pools.
    """

    encoder: str | None
    evidence: bool
    both_directions: bool
    hops: int = create_bounded_field(1, 16)
    path_budget: int = create_bounded_field(1, 10**6)
    name_encoder: str | None = DEFAULT_NAME_ENCODER
    static_names: bool = False
    head_context: bool = True
    relation_context: bool = True
    max_length: int = create_bounded_field(8, 10**5, default=128)
    shortlist: int = create_bounded_field(1, 10**4, default=DEFAULT_CANDIDATE_COUNT)
    rule_heads: int = create_bounded_field(1, 10**8, default=MAX_RULE_HEADS)
    most_peers: int = create_bounded_field(1, MAX_EASE_ENTITIES, default=MAX_EASE_ENTITIES)
    polled_edges: int = create_bounded_field(1, MAX_SAMPLED_EDGES, default=MAX_SAMPLED_EDGES)
    sources: Sequence[str] = field(default_factory=get_default_sources)
    head_context_size: int = create_bounded_field(1, 256, default=8)
    relation_context_size: int = create_bounded_field(1, 256, default=4)

    def __post_init__(self) -> None:
        FEATURE_EXTRACTORS.get_by_names(self.sources)
        if missing_sources := set(FUSED_SOURCES) - set(self.sources):
            raise CabKgcError(f"sources must include {', '.join(sorted(missing_sources))}.")
        super().__post_init__()

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "ContextSettings":
        """Restore the result of `to_dict`, or the settings of an older checkpoint."""
        return cls(**ADDED_SETTINGS | dict(values))

    def to_dict(self) -> dict[str, Any]:
        """Return the settings that a checkpoint stores."""
        return {key: getattr(self, key) for key in SETTING_KEYS}

    def get_fingerprint_values(self) -> dict[str, Any]:
        """Return the settings to hash, so that one at its former fixed value changes no hash."""
        return {
            key: value
            for key, value in self.to_dict().items()
            if key not in ADDED_SETTINGS or value != ADDED_SETTINGS[key]
        }

    @property
    def recipe(self) -> str:
        """The recipe's name: "paper" with a pretrained `encoder`, otherwise "default"."""
        return "paper" if self.encoder else "default"

    @property
    def unused_settings(self) -> dict[str, str]:
        """Map each setting that has no effect, given the other settings, to what it requires."""
        unused = {} if self.encoder else {"max_length": "the paper recipe"}
        for context in ("head_context", "relation_context"):
            if self.encoder or not getattr(self, context):
                unused[f"{context}_size"] = "the default recipe" if self.encoder else context
        if not self.name_encoder:
            unused["min_name_cosine"] = "names"
        if not self.evidence:
            names = [
                *("hops", "path_budget", "shortlist", "sources"),
                *("rule_heads", "most_peers", "polled_edges"),
                *(setting.name for setting in fields(FeatureSettings)),
                *["name_encoder"] * bool(self.encoder),
            ]
            unused |= dict.fromkeys(names, "evidence")
        return unused

    @classmethod
    def from_recipe(
        cls, size_defaults: SizeDefaults, recipe: str | None = None, **overrides: object
    ) -> "ContextSettings":
        """Create a recipe's settings for a graph.

        Args:
            size_defaults: The defaults that depend on the size of the graph.
            recipe: "default" or "paper". None means "paper" if `overrides` has an `encoder`.
            **overrides: The fields that the user set. Setting one that has no effect is an error.
        """
        if recipe not in (None, "default", "paper"):
            raise CabKgcError(f"Unknown recipe {recipe!r}. Choose 'default' or 'paper'.")
        if recipe == "default" and overrides.get("encoder"):
            raise CabKgcError(
                f"The default recipe has no pretrained encoder to replace with "
                f"{overrides['encoder']!r}. Choose the recipe 'paper', or give a name encoder."
            )
        is_paper_recipe = recipe == "paper" or bool(overrides.get("encoder"))
        settings: dict = {
            "encoder": PAPER_ENCODER if is_paper_recipe else None,
            "evidence": not is_paper_recipe,
            "both_directions": not is_paper_recipe,
            "hops": size_defaults.hops,
            "path_budget": size_defaults.path_budget,
            "shortlist": DEFAULT_CANDIDATE_COUNT
            if is_paper_recipe
            else size_defaults.candidate_count,
            "polled_edges": size_defaults.sampled_edge_count,
        } | overrides
        unused = cls(**settings).unused_settings
        for name, requirement in unused.items():
            if overrides.get(name) is not None:
                raise CabKgcError(f"{name} has no effect without {requirement}. Leave it out.")
        if "name_encoder" in unused:
            settings["name_encoder"] = None
        return cls(**settings)


SETTING_NAMES = tuple(setting.name for setting in fields(ContextSettings))
