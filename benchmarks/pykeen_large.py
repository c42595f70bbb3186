"""Train PyKEEN on the gene graph for a given CPU time, and print its ranking metrics as JSON.

With 845,000 entities 1-N training is infeasible, so this uses negative sampling, and updates only
the embeddings that a batch used. Only training is timed, not imports, loading or evaluation.
"""

import argparse
import json
import logging
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from genes import PYKEEN_INTERVAL_SECONDS, sample_test_triples
from pykeen.models import model_resolver
from pykeen.regularizers import PowerSumRegularizer
from pykeen.sampling import BasicNegativeSampler
from pykeen.training import SLCWATrainingLoop, TrainingCallback
from pykeen.triples import CoreTriplesFactory

from cabkgc_hf import load_data
from cabkgc_hf.evaluation.ranks import rank_triples
from cabkgc_hf.graph.construction import build_graph
from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.lookup import encode_triples
from cabkgc_hf.graph.triples import append_inverses, find_unique_queries, to_relation_index
from cabkgc_hf.runtime.allocator import tune_allocator
from cabkgc_hf.runtime.cpu_backend import linear

VALIDATION_TRIPLE_COUNT = 1000
TESTED_POINT_COUNT = 3  # the last points; a test costs 7 times as much as a validation
QUERY_BLOCK_SIZE = 64


class MixedNegativeSampler(BasicNegativeSampler):
    """Draws half of the negative tails from the relation's tails, and half from all entities.

    90% of the entities are papers, so PyKEEN's basic sampler rarely draws a gene or a GO term. With
    its pseudo-typed sampler, a model never learns to rank papers below genes.
    """

    def __init__(self, *, mapped_triples: torch.Tensor, **options: Any) -> None:
        super().__init__(mapped_triples=mapped_triples, **options)
        pairs = find_unique_queries(mapped_triples[:, 1:].numpy())[0]  # sorted (relation, tail)
        self.tails = torch.from_numpy(pairs[:, 1].astype(np.int64))
        self.counts = torch.from_numpy(np.bincount(pairs[:, 0]))
        self.starts = self.counts.cumsum(0) - self.counts

    def corrupt_batch(self, positive_batch: torch.Tensor) -> torch.Tensor:
        """Return (batch, negatives, 3) corrupted triples for the (batch, 3) `positive_batch`."""
        negatives, relations = super().corrupt_batch(positive_batch), positive_batch[:, 1:2]
        offsets = torch.randint(2**62, negatives[:, ::2, 2].shape) % self.counts[relations]
        negatives[:, ::2, 2] = self.tails[self.starts[relations] + offsets]
        return negatives


def build_training_loop(settings: dict[str, Any], graph: KnowledgeGraph) -> tuple[Any, Any]:
    """Return the triples factory and the training loop for `settings`.

    The factory includes inverse triples, so that every query is a tail query.
    """

    def initialize_weights(weights: torch.Tensor) -> torch.Tensor:
        return torch.nn.init.normal_(weights, std=0.03)

    train = CoreTriplesFactory(
        torch.from_numpy(append_inverses(graph.splits["train"])).long(),
        len(graph.entities),
        graph.num_directed_relations,
    )
    is_complex = settings["model"] == "ComplEx"
    model = model_resolver.make(
        settings["model"],
        triples_factory=train,
        embedding_dim=settings["width"] // (2 if is_complex else 1),
        regularizer=PowerSumRegularizer(p=3, weight=settings["n3"]) if settings["n3"] else None,
        entity_initializer=initialize_weights,
        relation_initializer=torch.nn.init.normal_,
        loss="crossentropy",
        random_seed=0,
        **({} if is_complex else {"entity_constrainer": None}),  # it would read every embedding
    )
    for module in model.entity_representations.modules():
        if isinstance(module, torch.nn.Embedding):
            module.sparse = True
    sampler = MixedNegativeSampler if settings["sampler"] == "mixed" else settings["sampler"]
    corruption_options = {} if sampler == "pseudotyped" else {"corruption_scheme": ["tail"]}
    return train, SLCWATrainingLoop(
        model=model,
        triples_factory=train,
        optimizer=torch.optim.Adagrad(model.parameters(), settings["rate"]),
        negative_sampler=sampler,
        negative_sampler_kwargs={"num_negs_per_pos": settings["negatives"], **corruption_options},
        automatic_memory_optimization=False,
    )


def compute_score_blocks(model: Any, queries: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the scores of `model.score_t` as (up to `QUERY_BLOCK_SIZE`, entities) arrays.

    One matrix product per block is many times faster. These models are linear in the tail, so a
    query's vector is the gradient of any tail's score.
    """

    def to_real(vectors: torch.Tensor) -> torch.Tensor:
        return torch.view_as_real(vectors).flatten(1) if vectors.is_complex() else vectors

    query_tensor = torch.from_numpy(queries[:, :2].astype(np.int64))
    entities = model.entity_representations[0]().detach()
    relations = model.relation_representations[0]().detach()
    tails = torch.zeros_like(entities[query_tensor[:, 0]], requires_grad=True)
    model.interaction(
        entities[query_tensor[:, 0]], relations[query_tensor[:, 1]], tails
    ).sum().backward()
    for start in range(0, len(query_tensor), QUERY_BLOCK_SIZE):
        block = slice(start, start + QUERY_BLOCK_SIZE)
        scores = linear(to_real(tails.grad[block].resolve_conj()), to_real(entities))
        with torch.no_grad():
            best_tails = torch.from_numpy(scores.numpy().argmax(1))[:, None]
            expected_scores = model.score_hrt(torch.hstack([query_tensor[block], best_tails]))
        torch.testing.assert_close(
            scores.gather(1, best_tails), expected_scores, rtol=1e-3, atol=1e-3
        )
        yield scores.numpy()


def compute_reciprocal_ranks(model: Any, triples: np.ndarray, known: Any) -> np.ndarray:
    """Return each triple's reciprocal rank, averaged over its two query directions.

    Filtering by the index `known` and tie handling are the same as in `evaluate`.
    """
    directed_triples = append_inverses(triples)
    queries, query_indices = find_unique_queries(directed_triples)
    ranks = np.empty(len(directed_triples))
    model.eval()
    for block_index, scores in enumerate(compute_score_blocks(model, queries)):
        in_block = query_indices // QUERY_BLOCK_SIZE == block_index
        ranks[in_block] = rank_triples(
            scores, directed_triples[in_block], known, query_indices[in_block] % QUERY_BLOCK_SIZE
        )
    model.train()
    return (1 / ranks).reshape(2, -1).mean(0)


class TimeLimitReachedError(Exception):
    """Interrupts training, since PyKEEN can stop itself only at the end of an epoch."""


class TimedEvaluationCallback(TrainingCallback):
    """Evaluates at each of `evaluation_times`, in CPU seconds, excluding evaluation time.

    A point's test metrics are those of the best weights so far, which are saved at `best_path`.
    """

    def __init__(
        self, graph: KnowledgeGraph, test: np.ndarray, evaluation_times: list, best_path: Path
    ) -> None:
        super().__init__()
        self.graph = graph
        self.test = test
        self.evaluation_times = evaluation_times
        self.best_path = best_path
        self.known = graph.build_adjacency(graph.known_triples)
        self.validation = np.random.default_rng(0).permutation(graph.splits["validation"])
        self.points: list[dict[str, Any]] = []
        self.test_metrics: dict[str, Any] | None = None
        self.example_count, self.started = 0, time.process_time()

    def post_batch(self, epoch: int, batch: Any, **_: Any) -> None:
        """Record a point if one is due, and raise `TimeLimitReachedError` after the last."""
        self.example_count += len(batch["positives"])
        seconds = time.process_time() - self.started
        if seconds < self.evaluation_times[len(self.points)]:
            return
        mrr = compute_reciprocal_ranks(
            self.model, self.validation[:VALIDATION_TRIPLE_COUNT], self.known
        ).mean()
        if all(mrr > point["validation"] for point in self.points):
            torch.save(self.model.state_dict(), self.best_path)
            self.test_metrics = None
        epochs = self.example_count / (2 * len(self.graph.splits["train"]))
        self.points.append({"seconds": seconds, "epochs": epochs, "validation": mrr})
        if len(self.test) and len(self.points) > len(self.evaluation_times) - TESTED_POINT_COUNT:
            self.points[-1]["relations"] = self.test_metrics = (
                self.test_metrics or self._evaluate_best_weights()
            )
        print(json.dumps(self.points[-1]), file=sys.stderr, flush=True)
        if len(self.points) == len(self.evaluation_times):
            raise TimeLimitReachedError
        self.started = time.process_time() - seconds

    def _evaluate_best_weights(self) -> dict[str, Any]:
        torch.save(self.model.state_dict(), latest_path := self.best_path.with_name("latest"))
        self.model.load_state_dict(torch.load(self.best_path, mmap=True))
        reciprocal_ranks = compute_reciprocal_ranks(self.model, self.test, self.known)
        self.model.load_state_dict(torch.load(latest_path, mmap=True))
        relation_indices = to_relation_index(self.test[:, 1])
        return {
            self.graph.relations.ids[index]: reciprocal_ranks[relation_indices == index].mean()
            for index in np.unique(relation_indices).tolist()
        }


def train_and_evaluate(
    graph: KnowledgeGraph, test: np.ndarray, settings: dict[str, Any], evaluation_times: list
) -> list:
    """Train until the last of `evaluation_times`, and return the point recorded at each."""
    train, loop = build_training_loop(settings, graph)
    with tempfile.TemporaryDirectory() as directory:
        callback = TimedEvaluationCallback(graph, test, evaluation_times, Path(directory, "best"))
        try:
            loop.train(
                train,
                num_epochs=10**6,
                batch_size=settings["batch"],
                callbacks=callback,
                use_tqdm=False,
                pin_memory=False,
            )
        except TimeLimitReachedError:
            return callback.points
    raise SystemExit("PyKEEN stopped before the time limit.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("settings", type=json.loads)
    parser.add_argument("seconds", type=int)
    parser.add_argument("--trial", action="store_true", help="rank no test fact")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)  # so that no CPU time is spent on thread synchronization
    tune_allocator()  # the same allocator settings as the `cabkgc` command
    data = load_data(arguments.source)
    graph = build_graph(data)
    test = encode_triples(sample_test_triples(data), graph.entities, graph.relations)
    del data
    evaluation_times = [
        *range(PYKEEN_INTERVAL_SECONDS, arguments.seconds, PYKEEN_INTERVAL_SECONDS),
        arguments.seconds,
    ]
    print(
        json.dumps(
            train_and_evaluate(
                graph, test[:0] if arguments.trial else test, arguments.settings, evaluation_times
            )
        )
    )


if __name__ == "__main__":
    main()
