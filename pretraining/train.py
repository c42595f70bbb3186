"""Train the pretrained reranker, calibrator, direction fusion and error detector, and save them.

    python pretraining/train.py --data DIRECTORY

DIRECTORY contains fb15k-237, wn18rr and codex-m, of which only the `train` splits are used, and
codex-s, whose held-out triples are first removed from CoDEx-M. The output is the package's
pretrained weights file.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from corpus import (
    PretrainingGraph,
    generate_pretraining_graphs,
    generate_regular_graphs,
    to_knowledge_graph,
)
from direction_fusion import DirectionFusionExamples, build_fusion_examples, train_direction_fusion
from error_detector import MAX_GRAPH_TRIPLES, build_detector_examples, train_error_detector
from transformers import set_seed

from cabkgc_hf import CabKgcConfig, CabKgcForTailPrediction, CabKgcProcessor, load_data
from cabkgc_hf.checkpoint.pretrained_weights import load_pretrained_state, update_pretrained_weights
from cabkgc_hf.features.base import get_default_sources
from cabkgc_hf.features.extraction import get_feature_groups
from cabkgc_hf.features.schema import FeatureSchema
from cabkgc_hf.graph.construction import build_graph
from cabkgc_hf.graph.lookup import encode_triples
from cabkgc_hf.graph.triples import subtract_triples
from cabkgc_hf.inference.scorer import Scorer
from cabkgc_hf.models.reranker import QUERY_FEATURE_PREFIX
from cabkgc_hf.runtime.allocator import tune_allocator
from cabkgc_hf.training.calibration.probabilities import CalibrationExamples, fit_calibrator
from cabkgc_hf.training.reranker import optimize_reranker
from cabkgc_hf.training.reranker_examples import RerankerExamples

REAL_GRAPHS = ("fb15k-237", "wn18rr", "codex-m")
FEATURE_NAMES = sorted(
    FeatureSchema.from_groups(get_feature_groups(get_default_sources())).names,
    key=lambda name: name.startswith(QUERY_FEATURE_PREFIX),
)
CALIBRATION_STEPS = 4000
STAGES = ("gate", "mixer", "judge")  # the last two depend on the reranker


def read_real_graphs(directory: Path) -> dict[str, np.ndarray]:
    """Read the training triples of `REAL_GRAPHS`, without the held-out triples of CoDEx-S."""
    graphs, codex_s = {}, load_data(directory / "codex-s")
    for name in REAL_GRAPHS:
        graph = build_graph(load_data({"train": load_data(directory / name)["train"]}))
        triples = graph.splits["train"]
        for split in ("validation", "test"):
            triples = subtract_triples(
                triples, encode_triples(codex_s[split], graph.entities, graph.relations)
            )
        graphs[name] = triples.astype(np.int64)
    return graphs


def create_model(entity_count: int = 1, relation_count: int = 2) -> CabKgcForTailPrediction:
    """Create a model without retrievers or pretrained weights. Relations count as directed."""
    feature_options = {"evidence_columns": FEATURE_NAMES, "shared_columns": FEATURE_NAMES}
    sizes = {"num_entities": entity_count, "num_relations": relation_count}
    config = CabKgcConfig(parts=[], pretrained_shared_gate=False, **sizes, **feature_options)
    return CabKgcForTailPrediction(config)


def build_processor(pretraining_graph: PretrainingGraph) -> tuple[CabKgcProcessor, np.ndarray]:
    """Return a processor with the defaults for the graph's size, and the triples in its ids."""
    graph, triples = to_knowledge_graph(
        pretraining_graph.triples, pretraining_graph.category, pretraining_graph.is_held_out
    )
    processor = CabKgcProcessor.from_graph(
        graph, {}, name_encoder=None, **graph.size_defaults.untrained_settings
    )
    processor.set_statistics(processor.snapshot.fit_statistics())
    return processor, triples


def build_reranker_examples(pretraining_graph: PretrainingGraph, seed: int) -> RerankerExamples:
    """Build reranker examples whose positives are the graph's held-out triples."""
    processor, triples = build_processor(pretraining_graph)
    graph = processor.graph
    model = create_model(len(graph.entities), graph.num_directed_relations)
    examples = RerankerExamples()
    sizes = (pretraining_graph.max_queries, pretraining_graph.max_queries // 3)
    examples.add_training_examples(
        model,
        processor.snapshot,
        triples[pretraining_graph.is_held_out],
        graph.build_adjacency(triples),
        *sizes,
        seed,
    )
    return examples


def generate_usable_graphs(
    directory: Path, round_count: int, seed: int
) -> Iterator[PretrainingGraph]:
    """Yield the pretraining graphs that have both held-out and visible triples."""
    for pretraining_graph in generate_pretraining_graphs(
        read_real_graphs(directory), np.random.default_rng(seed), round_count
    ):
        if pretraining_graph.is_held_out.any() and not pretraining_graph.is_held_out.all():
            print(f"{pretraining_graph.category}: {len(pretraining_graph.triples):,} facts")
            yield pretraining_graph


def train_reranker(
    graph_examples: list[RerankerExamples], epochs: float, seed: int
) -> CabKgcForTailPrediction:
    """Create a model and train only its pretrained reranker, on the examples of all graphs."""
    set_seed(seed)
    model, examples = create_model(), RerankerExamples()
    for graph_part in graph_examples:
        examples.extend(graph_part)
    model.pretrained_reranker.fit_standardization(examples.sample_features())
    optimize_reranker(
        model,
        model.pretrained_reranker,
        examples,
        examples.get_indices_with_positives(),
        epochs,
        learning_rate=0.004,
        seed=seed,
        weight_decay=0.05,
        warmup_fraction=0.05,
    )
    return model


def pretrain_calibrator(
    model: CabKgcForTailPrediction, graph_examples: list[RerankerExamples]
) -> None:
    """Fit the calibrator of `model`, with the held-out triples as the only positives."""
    weighted_examples = []
    for examples in graph_examples:
        with torch.no_grad():
            calibration_examples = CalibrationExamples(
                *map(torch.cat, zip(*examples.iter_calibration_examples(model), strict=True))
            )
        calibration_examples.queries[:, 1] = 0  # there are no per-relation weights
        # A large graph would otherwise outweigh all the small ones.
        weighted_examples.append(
            calibration_examples._replace(
                weights=calibration_examples.weights / calibration_examples.weights.amax(1).median()
            )
        )
    calibration_examples = CalibrationExamples(
        *map(torch.cat, zip(*weighted_examples, strict=True))
    )
    fit_calibrator(model.calibrator, calibration_examples, torch.zeros(2, 2), CALIBRATION_STEPS)


def build_graph_fusion_examples(
    pretraining_graph: PretrainingGraph, model: CabKgcForTailPrediction, seed: int
) -> DirectionFusionExamples:
    """Score each query's top-k answers in both directions, with the weights of `model`."""
    processor, triples = build_processor(pretraining_graph)
    graph, held_out = processor.graph, triples[pretraining_graph.is_held_out]
    graph_model = create_model(len(graph.entities), graph.num_directed_relations).eval()
    graph_model.pretrained_reranker.load_state_dict(model.pretrained_reranker.state_dict())
    graph_model.calibrator.load_pretrained_weights(model.calibrator.state_dict())
    return build_fusion_examples(
        Scorer(graph_model, processor.snapshot), held_out, pretraining_graph.max_queries // 4, seed
    )


def save_pretrained_modules(modules: dict[str, torch.nn.Module]) -> None:
    """Write `modules` to the pretrained weights file, with each key as its weights' prefix."""
    weights = {
        f"{prefix}.{name}": weight
        for prefix, module in modules.items()
        for name, weight in module.state_dict().items()
    }
    update_pretrained_weights(FEATURE_NAMES, weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=12, help="of drawing small graphs")
    parser.add_argument("--epochs", type=float, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=STAGES, default=STAGES, help="keep the rest")
    arguments = parser.parse_args()
    tune_allocator()
    data_directory, round_count, seed = arguments.data, arguments.rounds, arguments.seed
    if "gate" in arguments.only:
        graph_examples = [
            build_reranker_examples(graph, seed)
            for graph in generate_usable_graphs(data_directory, round_count, seed)
        ]
        model = train_reranker(graph_examples, arguments.epochs, seed)
        pretrain_calibrator(model, graph_examples)
        save_pretrained_modules(
            {"pretrained_reranker": model.pretrained_reranker, "calibrator": model.calibrator}
        )
    if "mixer" in arguments.only:
        model = create_model().eval()
        for name in ("pretrained_reranker", "calibrator"):
            model.get_submodule(name).load_state_dict(load_pretrained_state(name))
        # Different graphs from the reranker's, and fewer, since each answer needs an extra query.
        graphs = generate_usable_graphs(data_directory, max(round_count // 4, 1), seed + 1)
        train_direction_fusion(
            model.direction_fusion,
            [build_graph_fusion_examples(graph, model, seed) for graph in graphs],
            seed,
        )
        save_pretrained_modules({"direction_fusion": model.direction_fusion})
    if "judge" in arguments.only:
        graphs = generate_usable_graphs(data_directory, round_count * 2 // 3, seed + 2)
        rng = np.random.default_rng(seed)
        detector_examples = [
            build_detector_examples(graph, rng)
            for graph in graphs
            if len(graph.triples) <= MAX_GRAPH_TRIPLES
        ]
        rng = np.random.default_rng(seed + 3)
        detector_examples += [
            build_detector_examples(graph, rng)
            for graph in generate_regular_graphs(rng, 5 * round_count)
        ]
        save_pretrained_modules({"error_detector": train_error_detector(detector_examples, seed)})


if __name__ == "__main__":
    main()
