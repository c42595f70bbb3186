"""Train PyKEEN's ComplEx for a given time, and print its validation curve as JSON.

It uses inverse triples, 1-N training with cross-entropy, and all cores. Only training is timed, not
imports, loading or evaluation.
"""

import argparse
import json
import logging
import sys
import time
from typing import Any

import numpy as np
import torch
from harness import sample_race_triples
from pykeen.evaluation import RankBasedEvaluator
from pykeen.models import ComplEx
from pykeen.regularizers import PowerSumRegularizer
from pykeen.training import LCWATrainingLoop
from pykeen.triples import TriplesFactory

from cabkgc_hf import load_data
from cabkgc_hf.runtime.allocator import tune_allocator


def build_triples_factories(source: str) -> dict[str, TriplesFactory]:
    """Build a factory for each split of `source`, and one for the validation sample "race".

    Ids cover the entities of all splits, so that PyKEEN drops no triple and ranks every entity.
    """
    data = load_data(source)
    tables = data.splits | {"race": sample_race_triples(data)}
    rows = {name: np.column_stack(table.columns).astype(str) for name, table in tables.items()}
    known_triples = np.concatenate(list(rows.values()))
    ids = {
        "entity_to_id": {
            label: index for index, label in enumerate(np.unique(known_triples[:, [0, 2]]).tolist())
        },
        "relation_to_id": {
            label: index for index, label in enumerate(np.unique(known_triples[:, 1]).tolist())
        },
    }
    return {
        name: TriplesFactory.from_labeled_triples(triples, create_inverse_triples=True, **ids)
        for name, triples in rows.items()
    }


def build_model(settings: dict[str, Any], train: TriplesFactory) -> Any:
    """Build ComplEx with N3 regularization. `settings["width"]` counts real dimensions."""

    def initialize_weights(weights: torch.Tensor) -> torch.Tensor:
        return torch.nn.init.normal_(weights, std=0.01)

    return ComplEx(
        triples_factory=train,
        embedding_dim=settings["width"] // 2,
        regularizer=PowerSumRegularizer(p=3, weight=settings["n3"]),
        entity_initializer=initialize_weights,
        relation_initializer=initialize_weights,
        loss="crossentropy",
        random_seed=0,
    )


def evaluate_mrr(model: Any, splits: dict[str, TriplesFactory], name: str) -> float:
    """Return the filtered MRR of `model` on the split `name`, over both query directions."""
    known_triples = [splits[split].mapped_triples for split in ("train", "validation", "test")]
    result = RankBasedEvaluator().evaluate(
        model,
        splits[name].mapped_triples,
        256,
        use_tqdm=False,
        additional_filter_triples=known_triples,
    )
    return result.get_metric("both.realistic.inverse_harmonic_mean_rank")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("settings", type=json.loads)
    parser.add_argument("seconds", type=float)
    parser.add_argument("--test", action="store_true", help="only time ranking the test split")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    settings, splits = arguments.settings, build_triples_factories(arguments.source)
    model = build_model(settings, splits["train"])
    optimizer = torch.optim.Adagrad(model.parameters(), settings["rate"])
    loop = LCWATrainingLoop(
        model=model,
        triples_factory=splits["train"],
        optimizer=optimizer,
        automatic_memory_optimization=False,
    )
    curve: list[tuple[float, float]] = []
    elapsed_seconds, epochs, epoch_increment = 0.0, 0, 1
    tune_allocator()  # the same allocator settings as the `cabkgc` command
    result: dict[str, Any] = {"curve": curve}
    if arguments.test:  # the weights do not affect the time
        started, epoch_increment = time.monotonic(), 0
        evaluate_mrr(model, splits, "test")
        result["seconds"] = time.monotonic() - started
    while epoch_increment:
        started = time.monotonic()
        loop.train(
            splits["train"],
            num_epochs=epochs + epoch_increment,
            batch_size=settings["batch"],
            continue_training=epochs > 0,
            use_tqdm=False,
            pin_memory=False,
        )
        elapsed_seconds += time.monotonic() - started
        epochs += epoch_increment
        curve.append((elapsed_seconds, evaluate_mrr(model, splits, "race")))
        print(json.dumps(result), file=sys.stderr)
        epoch_increment = max(epochs // 4, 1)  # evaluate after each 25% increase in time
        epoch_increment = max(
            min(
                epoch_increment,
                int((arguments.seconds - elapsed_seconds) * epochs / elapsed_seconds),
            ),
            0,
        )
        # Stop early after twice the time of the best point, plus 60 seconds.
        if elapsed_seconds > 60 + 2 * max(curve, key=lambda point: point[1])[0]:
            break
    print(json.dumps(result))


if __name__ == "__main__":
    main()
