"""Conversion of older checkpoints to the current format at load time.

The processor's arrays are renamed and completed. The weights of a format 1 model keep their shapes,
and its config gains the names of the features that they were trained on.
"""

import json
import re
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cabkgc_hf.checkpoint.format import FORMAT_1_VOCABULARY, FORMAT_VERSION, GRAPH_FILE
from cabkgc_hf.checkpoint.pretrained_weights import load_pretrained_state
from cabkgc_hf.features.paths.rules import find_path_type_starts
from cabkgc_hf.graph.serialization import serialize_types
from cabkgc_hf.graph.vocabulary import Vocabulary
from cabkgc_hf.runtime.arrays import Arrays, add_prefix, require

_FORMAT_1_SOURCES = ["counts", "links", "paths", "peers", "similar_answers", "similar_heads"]
_RENAMED_ARRAYS = {
    "vocabulary_hash": "fingerprint",  # format 1 hashed only the entity and relation ids
    **{f"{split}_facts": f"facts.{split}" for split in ("train", "validation", "test")},
    **{key: f"facts.{key}" for key in ("added", "dropped", "false_facts")},
    **{f"name_{key}": f"names.{key}" for key in ("vectors", "mean", "edges")},
    "name_projection": "names.components",
    **{f"rules.{key}": f"statistics.paths.{key}" for key in ("keys", "counts")},
    **{f"expectations.{key}": f"statistics.counts.{key}" for key in ("slot", "weights")},
    **{
        f"peers.{key}": f"statistics.peers.{key}"
        for key in ("row", "entities", "weights", "novelty")
    },
}


# Patterns of the weight names in formats 1 and 2, with their replacements, applied in order.
_RENAMED_WEIGHTS = {
    "^vocabulary_hash$": "fingerprint",
    r"^encoder\.": "retriever.",
    r"^gate\.": "reranker.",
    r"^shared_gate\.": "pretrained_reranker.",
    r"^mixer\.": "direction_fusion.",
    r"^calibrator\.claims$": "calibrator.classifier_scaling",
    r"^calibrator\.ceiling$": "calibrator.max_log_odds",
    r"^calibrator\.overruled_above$": "calibrator.rejection_threshold",
    r"^calibrator\.adjustment$": "calibrator.relation_scaling",
    r"^calibrator\.from_hidden_facts\.": "calibrator.held_out_network.",
    r"^calibrator\.from_false_facts\.": "calibrator.negative_network.",
    r"^(calibrator\.\w+)\.by_relation$": r"\1.relation_bias",
    r"^(calibrator\.\w+|direction_fusion)\.first$": r"\1.hidden_weight",
    r"^(calibrator\.\w+|direction_fusion)\.last$": r"\1.output_weight",
    r"^direction_fusion\.bias$": "direction_fusion.hidden_bias",
    r"^direction_fusion\.direct$": "direction_fusion.linear_weight",
}
# It made labeled negatives shift link predictions too, which raised their log loss.
_DROPPED_WEIGHT = "calibrator.corrects_guesses"
_UNBOUNDED_LOG_ODDS = 1000.0  # format 1 had no maximum log-odds and no rejection threshold
# The processor settings that were constants in formats 1 and 2, with their values there.
ADDED_SETTINGS: dict[str, Any] = {
    "head_context_size": 8,
    "relation_context_size": 4,
    "rule_pseudocount": 8.0,
    "similarity_pseudocount": 4.0,
    "nearest_head_count": 48,
    "ease_ridge_penalty": 60.0,
    "ease_neighbor_count": 256,
    "degree_ridge_penalty": 10.0,
    "pagerank_restart_probability": 0.15,
    "pagerank_tolerance": 5e-5,
    "pagerank_candidate_count": 24,
    "frequent_candidate_count": 16,
    "min_name_cosine": 0.45,
}
# The same for the model's config.
ADDED_CONFIG_FIELDS = {
    "complex_embedding_scale": 6.0,
    "bi_encoder_input_scale": 10.0,
    "initial_retriever_weight": 0.3,
}

_DEGREE_FEATURES = "count has expected_count expected_has degree relations"
_FORMAT_1_FEATURES = {
    "peers": "vote of_answers of_head",
    "path": "best second third weighted hop1 hop2 hop3 longer strict_best strict_sum "
    "short_paths long_paths walk",
    "heads": "best second sum vote nearest voters",
    "answers": "best second sum mean overlap shared",
    "link": "any inverse self",
    "scaled_peers": "vote of_answers",
    "novelty": "head candidate",
    "head": _DEGREE_FEATURES,
    "candidate": _DEGREE_FEATURES,
}


def migrate_graph(
    manifest: dict[str, Any], old_arrays: Arrays, vocabulary: dict[str, Any]
) -> tuple[dict[str, Any], Arrays]:
    """Convert a format 1 processor, and return its new manifest and arrays.

    Args:
        manifest: The parsed processor config.
        old_arrays: The arrays of the graph file.
        vocabulary: The parsed `FORMAT_1_VOCABULARY` file.
    """
    ids = [vocabulary[item_type]["ids"] for item_type in ("entity", "relation")]
    vocabulary_hash = zlib.crc32(json.dumps(ids).encode())
    require(
        old_arrays["vocabulary_hash"].tolist() == [vocabulary_hash],
        f"{GRAPH_FILE} and {FORMAT_1_VOCABULARY} do not belong together",
    )
    arrays = {_RENAMED_ARRAYS[name]: array for name, array in old_arrays.items()}
    for item_type, prefix in (("entity", "entities"), ("relation", "relations")):
        arrays |= add_prefix(prefix, Vocabulary(item_type, **vocabulary[item_type]).to_arrays())
    arrays |= serialize_types(vocabulary["types"])
    if "rules.keys" in old_arrays:  # format 1 stored only hashes, so the paths are unknown
        path_type_count = len(find_path_type_starts(old_arrays["rules.keys"]))
        arrays["statistics.paths.paths"] = np.empty((path_type_count, 0), np.int32)
    return manifest | {
        "settings": manifest["settings"] | {"sources": _FORMAT_1_SOURCES},
        "fingerprint": vocabulary_hash,
        "names_mean_pooled": True,
        "has_statistics": any(name.startswith("statistics.") for name in arrays),
        "has_indexes": False,
    }, arrays


def add_rejections(arrays: Arrays) -> Arrays:
    """Mark every labeled negative as rejected, since formats 1 and 2 do not distinguish the two."""
    return arrays | {"facts.rejected": arrays["facts.false_facts"]}


def migrate_config(old_config: dict[str, Any]) -> dict[str, Any]:
    """Return the format 1 model config `old_config` in the current format."""
    config = dict(old_config)
    vocabulary_hash = config.pop("vocabulary_hash", None)
    retriever_names = [
        retriever_name
        for retriever_name in ("product", "reader")
        if config.get(f"{retriever_name}_width")
    ]
    feature_names = [
        f"{group}.{name}" for group, names in _FORMAT_1_FEATURES.items() for name in names.split()
    ]
    return config | {
        "format_version": FORMAT_VERSION,
        "weights_format": 1,
        "weights_fingerprint": vocabulary_hash,
        "processor_fingerprint": vocabulary_hash,
        "parts": ["text"] if config.get("encoder_config") else retriever_names,
        "evidence_columns": feature_names if config.get("evidence_columns") else [],
    }


def migrate_weights(
    saved_weights: Mapping[str, Tensor], cold_start: list[list[float]] | None
) -> dict[str, Tensor]:
    """Return the state dict `saved_weights` of any format in the current one.

    Args:
        saved_weights: The tensors of a weights file. Their names identify the format.
        cold_start: The (2, 2) cold-start scaling, which format 2 saved in the config.
    """
    weights = {migrate_weight_name(name): tensor for name, tensor in saved_weights.items()}
    weights.pop(_DROPPED_WEIGHT, None)
    if "calibrator.claims" in saved_weights:  # formats 1 and 2
        weights["calibrator.cold_start_scaling"] = torch.tensor(cold_start or [[1.0, 0.0]] * 2)
        if "reranker.trained" in weights:
            weights.setdefault("reranker.held_out_fold", torch.tensor(0))  # no fold is recorded
            weights["reranker.enabled"] = torch.tensor(True)
    if "vocabulary_hash" in saved_weights:  # format 1
        relation_count = len(weights.get("calibrator.held_out_network.relation_bias", ()))
        weights["calibrator.relation_scaling"] = torch.zeros(relation_count, 2)
        for name in ("max_log_odds", "rejection_threshold"):
            weights[f"calibrator.{name}"] = torch.tensor(_UNBOUNDED_LOG_ODDS)
        for name, tensor in load_pretrained_state("direction_fusion").items():
            weights[f"direction_fusion.{name}"] = tensor
    return weights


def migrate_weight_name(name: str) -> str:
    """Return the current name of a weight that any format calls `name`."""
    for pattern, replacement in _RENAMED_WEIGHTS.items():
        name = re.sub(pattern, replacement, name)
    return name
