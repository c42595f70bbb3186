"""The format version of a checkpoint, and the names of its files.

The model and the processor can be saved separately. Each has a manifest that records the format
version and the fingerprint of its data file. The model's manifest also records the fingerprint of
its processor. Since format 3, the weights file also contains the entity ids.
"""

from pathlib import Path

from cabkgc_hf.errors import CabKgcError

MODEL_TYPE = "cab-kgc"
FORMAT_VERSION = 3

MODEL_MANIFEST, WEIGHTS_FILE = "config.json", "model.safetensors"
PROCESSOR_MANIFEST, GRAPH_FILE = "processor_config.json", "graph.safetensors"
TRAINING_RECORD = "training.json"
FORMAT_1_VOCABULARY = "graph_vocabulary.json"
# Glob patterns of all entries that overwriting a model directory may delete.
MODEL_FILES = (
    *(MODEL_MANIFEST, "model*.safetensors*", PROCESSOR_MANIFEST, GRAPH_FILE, FORMAT_1_VOCABULARY),
    *("tokenizer*.json", TRAINING_RECORD, "README.md", ".DS_Store", ".cabkgc-*"),
)
# The keys of "settings" in the processor's manifest, in the order in which they are hashed.
SETTING_KEYS = (
    *("encoder", "evidence", "both_directions", "hops", "path_budget", "name_encoder"),
    *("static_names", "head_context", "relation_context", "max_length", "shortlist"),
    *("rule_heads", "most_peers", "polled_edges", "sources"),
    *("head_context_size", "relation_context_size"),
    *("rule_pseudocount", "similarity_pseudocount", "nearest_head_count"),
    *("ease_ridge_penalty", "ease_neighbor_count", "degree_ridge_penalty"),
    *("pagerank_restart_probability", "pagerank_tolerance"),
    *("pagerank_candidate_count", "frequent_candidate_count", "min_name_cosine"),
)


def contains_model(directory: Path) -> bool:
    """Return whether `directory` contains a graph file, a model config or weights."""
    return any(
        (directory / file_name).exists() for file_name in (GRAPH_FILE, MODEL_MANIFEST, WEIGHTS_FILE)
    )


def check_format_version(version: object) -> None:
    """Raise a CabKgcError unless this release can read the format `version`."""
    if version not in range(1, FORMAT_VERSION + 1):
        raise CabKgcError(
            f"This checkpoint has format version {version!r}, and this release of cabkgc-hf reads "
            f"versions up to {FORMAT_VERSION}. Upgrade cabkgc-hf."
        )
