"""`cabkgc_hf.load`: an in-memory model, with the task functions as its methods."""

import os
from pathlib import Path
from typing import Any, Self

from cabkgc_hf.data.files import read_triples
from cabkgc_hf.data.graph_data import GraphData
from cabkgc_hf.data.readers.tables import TRIPLE_ARROW_SCHEMA, to_triple_table
from cabkgc_hf.inference.loading import Checkpoint
from cabkgc_hf.server.startup import explore, serve
from cabkgc_hf.tasks.add import get_record_without_run_id, update_checkpoint
from cabkgc_hf.tasks.audit import audit
from cabkgc_hf.tasks.complete import complete
from cabkgc_hf.tasks.embeddings import embeddings
from cabkgc_hf.tasks.evaluate import evaluate
from cabkgc_hf.tasks.export import export, to_dataset, to_networkx, to_pandas
from cabkgc_hf.tasks.model_card import save_with_card
from cabkgc_hf.tasks.model_input import resolve_model
from cabkgc_hf.tasks.pipeline import TASK, TailPredictionPipeline
from cabkgc_hf.tasks.predict import predict
from cabkgc_hf.tasks.push import push
from cabkgc_hf.tasks.rules import rules
from cabkgc_hf.tasks.score import score


class LoadedModel(Checkpoint):
    """An in-memory model. Its task methods take the keywords of the functions of the same name.

    It is immutable, so any number of threads may call it. `add` and `reject` return a new model.
    """

    # Each task function takes a model as its first argument, and does not reload a loaded one.
    predict = predict
    score = score
    complete = complete
    audit = audit
    embeddings = embeddings
    rules = rules
    evaluate = evaluate
    explore = explore
    serve = serve
    push = push
    export = export
    to_pandas = to_pandas
    to_dataset = to_dataset
    to_networkx = to_networkx

    def add(
        self,
        data: Any = None,
        *,
        replace: bool = False,
        accept_all: bool = False,
        **read_options: Any,
    ) -> Self:
        """Return a new model with `data` in its graph. It shares the weights, and is not saved.

        Args:
            data: The triples or the review list to add, in any form that `load_data` accepts. May
                be None, to add only `entity_types` or `false_facts`.
            replace: Make `data` the whole graph, instead of adding it to the current graph.
            accept_all: Add every row of a review list that has no verdicts.
            **read_options: The keywords of `load_data`.
        """
        return update_checkpoint(self, data, replace, accept_all, **read_options)[0]

    def reject(self, triples: Any) -> Self:
        """Return a new model in which `triples` are labeled false and removed from the graph.

        Args:
            triples: A list, table or file of triples. They need not be in the graph.
        """
        table = (
            read_triples(triples)
            if isinstance(triples, str | os.PathLike)
            else to_triple_table(triples)
        )
        empty_splits = {"train": TRIPLE_ARROW_SCHEMA.empty_table()}
        return self.add(
            GraphData("verdicts", empty_splits, false_facts=table, rejected_facts=table)
        )

    def pipeline(self, **options: Any) -> TailPredictionPipeline:
        """Create a `TailPredictionPipeline` for this model, with the constructor `options`."""
        return TailPredictionPipeline(self, task=TASK, **options)

    def save(self, output: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Save the model, its graph and a model card, atomically.

        Args:
            output: The model directory.
            overwrite: Replace a model that already exists in `output`.
        """
        save_with_card(self, Path(output).expanduser(), overwrite, get_record_without_run_id(self))


def load(model: Any, **options: Any) -> LoadedModel:
    """Load a model into memory once, for repeated use.

    Args:
        model: A model directory, a Hub repository, a loaded model, a pipeline, or a (model,
            processor) tuple. It may also be a data source that `load_data` accepts, in which case
            the pretrained reranker answers, with no training. `owner/name` always means a Hub
            model.
        **options: For a Hub repository, `revision`. For a data source, the keywords of `load_data`,
            `target_relation`, `split_by`, and the fields of `ContextSettings`.

    Returns:
        An immutable model, with the task functions as its methods.
    """
    checkpoint = resolve_model(model, options)
    return LoadedModel(checkpoint.model, checkpoint.processor, checkpoint.origin)
