"""`add`: add triples and entities to a model without training."""

import logging
import os
import shlex
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from cabkgc_hf.checkpoint.files import check_model_output
from cabkgc_hf.data.graph_data import GraphData
from cabkgc_hf.data.loading import load_data
from cabkgc_hf.data.readers.tables import TRIPLE_ARROW_SCHEMA
from cabkgc_hf.data.writers.graph_files import has_file_suffix
from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.lookup import remap_entities
from cabkgc_hf.graph.merging import add_context_triples
from cabkgc_hf.graph.triples import subtract_triples
from cabkgc_hf.graph.verdicts import VerdictEffects
from cabkgc_hf.inference.loading import Checkpoint
from cabkgc_hf.tasks.data_input import READ_OPTIONS, select_options
from cabkgc_hf.tasks.model_card import save_with_card
from cabkgc_hf.tasks.model_input import resolve_model, warn_about_similar_ids
from cabkgc_hf.tasks.review import check_review_list, log_added_data, report_verdict_effects
from cabkgc_hf.training.calibration.triple_classification import fit_triple_classifier
from cabkgc_hf.training.untrained import adapt_calibration

logger = logging.getLogger(__name__)

DATA_ONLY_OPTIONS = ("entity_types", "false_facts", "attributes")
CheckpointT = TypeVar("CheckpointT", bound=Checkpoint)


def add(
    model: Any,
    data: Any,
    output: str | os.PathLike[str],
    *,
    replace: bool = False,
    accept_all: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Save a copy of a model with `data` added to its graph, without training.

    Args:
        model: A model or a data source, in any form that `load` accepts.
        data: The triples or the review list to add, in any form that `load_data` accepts. May be
            None, to add only `entity_types`, `false_facts` or `attributes`.
        output: The directory in which to save the new model.
        replace: Make `data` the whole graph, instead of adding it to the current graph.
        accept_all: Add every row of a review list that has no verdicts. Otherwise such a list is
            rejected.
        overwrite: Replace a model that already exists in `output`.
        **options: The options of `load`, and the keywords of `load_data` for `data`.

    Returns:
        What `cabkgc add --json` prints: `output`; the total, added and removed counts of triples
        and entities; `attribute_values`, a total; `first_new_entities`; and the triples that
        verdicts affected indirectly, under `equivalents_added`, `equivalents_removed` and
        `still_rejected`.
    """
    output = Path(output).expanduser()
    if has_file_suffix(output) and not output.is_dir():
        raise CabKgcError(
            f"`add` saves a model, which is a directory, but the output {output} is named like a "
            "file. For the corrected facts, run `cabkgc export SOURCE --verdicts FILE --output "
            f"{shlex.quote(str(output))}`. For a model, choose a name without {output.suffix}."
        )
    check_model_output(output, overwrite)
    read_options = select_options(options, READ_OPTIONS)
    model_options = {
        name: value for name, value in options.items() if name not in DATA_ONLY_OPTIONS
    }
    checkpoint = resolve_model(model, model_options, READ_OPTIONS)
    record = get_record_without_run_id(checkpoint)
    updated, effects = update_checkpoint(checkpoint, data, replace, accept_all, **read_options)
    save_with_card(updated, output, overwrite, record)

    old_graph, graph = checkpoint.graph, updated.graph
    old_context, old_known_triples = (
        remap_entities(triples, old_graph, graph)
        for triples in (old_graph.prediction_context, old_graph.known_triples)
    )
    removed_count = len(subtract_triples(old_known_triples, graph.known_triples))
    entity_indices = graph.entities.get_indices(old_graph.entities.ids)
    new_entities = np.setdiff1d(np.arange(len(graph.entities)), entity_indices)
    return {
        "output": str(output),
        "facts": len(graph.prediction_context),
        "facts_added": len(subtract_triples(graph.prediction_context, old_context)),
        "facts_removed": removed_count,
        "held_out_facts_removed": removed_count
        - len(subtract_triples(old_context, graph.known_triples)),
        "entities": len(graph.entities),
        "entities_added": len(new_entities),
        "entities_removed": len(old_graph.entities) + len(new_entities) - len(graph.entities),
        "attribute_values": len(graph.attributes),
        "first_new_entities": [graph.entities.ids[index] for index in new_entities[:5].tolist()],
    } | {
        key: list(map(graph.get_triple_ids, triples)) for key, triples in effects._asdict().items()
    }


def update_checkpoint(
    checkpoint: CheckpointT, data: Any, replace: bool, accept_all: bool, **read_options: Any
) -> tuple[CheckpointT, VerdictEffects]:
    """Build a recalibrated checkpoint whose graph includes `data`. `checkpoint` is not modified.

    Args:
        checkpoint: The model and processor to start from.
        data: As in `add`.
        replace: As in `add`.
        accept_all: As in `add`.
        **read_options: The keywords of `load_data`.

    Returns:
        The new checkpoint, and the triples that the verdicts in `data` affected indirectly.
    """
    if data is None:
        if replace or all(read_options.get(option) is None for option in DATA_ONLY_OPTIONS):
            raise CabKgcError(
                "Give DATA. Only --false-facts, --entity-types and --attributes can do without it."
            )
        data = GraphData("no file", {"train": TRIPLE_ARROW_SCHEMA.empty_table()})
    graph_data = load_data(data, **read_options)
    check_review_list(graph_data, replace, accept_all)
    if replace and not len(graph_data["train"]):
        raise CabKgcError(
            f"{graph_data.source} has no fact to replace the graph. Leave out --replace."
        )
    log_added_data(graph_data)
    graph = add_context_triples(checkpoint.graph, graph_data, replace)
    _check_new_relations(checkpoint, graph)
    effects = report_verdict_effects(checkpoint.graph, graph, graph_data)
    if len(graph.entities) != len(checkpoint.graph.entities) or replace:
        warn_about_similar_ids(graph)
    updated = checkpoint.adapt_to_graph(graph, graph_data.descriptions)
    if not updated.model.has_retriever:  # its graph statistics have been refitted
        updated.model.calibrator.negative_network.reset_weights()
        adapt_calibration(updated, updated.processor.get_statistics_snapshot())
        return updated, effects
    if graph.num_directed_relations > (
        old_relation_count := checkpoint.graph.num_directed_relations
    ):
        adapt_calibration(
            updated, updated.processor.get_statistics_snapshot(), first_relation=old_relation_count
        )
    if len(graph_data.false_facts) or len(graph_data.rejected_facts):
        fit_triple_classifier(updated.model, updated.processor)
    return updated, effects


def _check_new_relations(checkpoint: Checkpoint, graph: KnowledgeGraph) -> None:
    """Warn about new relations, or raise an error if no pretrained reranker can score them."""
    old_relations, model = checkpoint.graph.relations, checkpoint.model
    if not (new_relations := graph.relations.ids[len(old_relations) :]):
        return
    typo_hint = f"If it is a slip: {old_relations.format_suggestion(new_relations[0])}"
    if not (model.pretrained_reranker and model.uses_graph_features):
        raise CabKgcError(
            f"The model has not learned the relation {new_relations[0]!r} "
            f"(new relations: {len(new_relations)}), and has no shared gate to answer for it. "
            f"Run `cabkgc train DATA --from MODEL`. {typo_hint}"
        )
    logger.warning(
        "Adding new relations (%d), such as %r. %s", len(new_relations), new_relations[0], typo_hint
    )


def get_record_without_run_id(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the training record of `checkpoint` without its `run` key.

    A modified model is no longer the output of its run, so `train --resume` must not match it.
    """
    return {key: value for key, value in checkpoint.training_record.items() if key != "run"}
