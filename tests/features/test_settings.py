import json
from pathlib import Path

import graphs
import numpy as np
import pytest

from cabkgc_hf import CabKgcError, CabKgcProcessor, load
from cabkgc_hf.checkpoint.format import SETTING_KEYS
from cabkgc_hf.checkpoint.migrations import ADDED_SETTINGS
from cabkgc_hf.features.text.knn_edges import NUM_KNN_EDGE_TYPES
from cabkgc_hf.models.context.settings import SETTING_NAMES

TRIPLES = graphs.make_random_triples(200, 3, 1500)
# For each setting, another value than the default, and the outputs that it must change.
CHANGES = {
    "rule_pseudocount": (2, {"path"}),
    "similarity_pseudocount": (1, {"heads", "answers"}),
    "nearest_head_count": (2, {"heads"}),
    "ease_ridge_penalty": (20, {"peers", "scaled_peers", "novelty"}),
    "ease_neighbor_count": (3, {"peers", "scaled_peers"}),
    "degree_ridge_penalty": (1000, {"head", "candidate"}),
    "pagerank_restart_probability": (0.5, {"nearby"}),
    "pagerank_tolerance": (0.01, {"nearby"}),
    "pagerank_candidate_count": (2, set()),
    "frequent_candidate_count": (2, set()),
    "head_context_size": (2, {"head_context"}),
    "relation_context_size": (2, {"relation_context"}),
}


def build_processor(**settings):
    processor = CabKgcProcessor.from_triples(TRIPLES, name_encoder=None, hops=2, **settings)
    processor.set_statistics(processor.snapshot.fit_statistics())
    return processor


def compute_outputs(processor):
    """Return the candidate sets, the contexts, and each feature group for fixed entities."""
    queries, entities = processor.graph.splits["train"][:20, :2], np.tile(np.arange(50), (20, 1))
    pipeline = processor.snapshot.feature_pipeline
    result = pipeline(queries, entities[:, :0], entities)
    groups = {name.partition(".")[0] for name in pipeline.schema.names}
    outputs = {group: result.features[:, -50:, pipeline.schema[group]] for group in groups}
    inputs = processor.snapshot.build_inputs(queries)
    outputs |= {name: inputs[name] for name in ("head_context", "relation_context")}
    return outputs | {"candidates": result.candidates}


def find_differences(outputs, other_outputs):
    return {name for name in outputs if not np.array_equal(outputs[name], other_outputs[name])}


@pytest.mark.parametrize("name", CHANGES)
def test_setting_changes_only_its_features_and_survives_saving(name, tmp_path):
    value, expected = CHANGES[name]
    default, processor = build_processor(), build_processor(**{name: value})
    outputs = compute_outputs(processor)
    differences = find_differences(outputs, compute_outputs(default))
    assert differences and differences - {"candidates"} == expected
    assert processor.fingerprint != default.fingerprint
    changes_features = bool(expected) and not name.endswith("context_size")
    assert bool(processor.default_config().shared_columns) != changes_features
    processor.save_pretrained(tmp_path)
    assert not find_differences(outputs, compute_outputs(CabKgcProcessor.from_pretrained(tmp_path)))


def test_every_setting_has_a_saved_key():
    assert sorted(SETTING_KEYS) == sorted(SETTING_NAMES)


def test_format_2_settings_get_their_former_values_and_hash_as_before():
    directory = Path(__file__).parents[1] / "checkpoints" / "format-2-untrained"
    saved = json.loads((directory / "processor_config.json").read_bytes())["settings"]
    settings = CabKgcProcessor.from_pretrained(directory).settings
    assert settings.to_dict() == saved | ADDED_SETTINGS
    assert settings.get_fingerprint_values() == saved


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rule_pseudocount": 2}, "needs the default rule_pseudocount, not 2.0"),
        ({"pagerank_tolerance": float("nan")}, "pagerank_tolerance must be at least"),
        ({"ease_ridge_penalty": "60"}, "at most 10,000, not '60'"),
        ({"nearest_head_count": 97}, "at most 96"),
        ({"ease_neighbor_count": 2.5}, "an integer, not 2.5"),
        ({"head_context_size": 2}, "head_context_size cannot be used"),
    ],
)
def test_invalid_setting_is_rejected_without_training(settings, message):
    with pytest.raises(CabKgcError, match=message):
        load(TRIPLES, name_encoder=None, **settings)


def test_feature_setting_is_rejected_without_graph_features():
    with pytest.raises(CabKgcError, match="rule_pseudocount has no effect without evidence"):
        CabKgcProcessor.from_triples(TRIPLES, evidence=False, rule_pseudocount=2)


def test_min_name_cosine_applies_to_initial_and_added_names(tiny_encoders):
    triples = graphs.make_variant_triples(40)
    models = (
        load(triples[:30], name_encoder=tiny_encoders["bert"], min_name_cosine=threshold)
        for threshold in (0.1, 0.7)
    )
    for model, (low, high) in zip(models, ((0.099, 0.45), (0.699, 1)), strict=True):
        for processor in (model.processor, model.add(triples[30:]).processor):
            edges, vectors = processor.name_embeddings.edges, processor.name_embeddings.vectors
            heads, _, tails = edges[edges[:, 1] < 2 * NUM_KNN_EDGE_TYPES].T
            assert low < (vectors[heads].astype(float) * vectors[tails]).sum(1).min() < high
