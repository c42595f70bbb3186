"""Resolve a task's `model` argument, which is a saved model or a data source."""

import logging
import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from cabkgc_hf.errors import CabKgcError, format_count
from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.inference.loading import Checkpoint, load_checkpoint
from cabkgc_hf.models.context.settings import SETTING_NAMES
from cabkgc_hf.models.processing_cabkgc import CabKgcProcessor
from cabkgc_hf.tasks.data_input import (
    READ_OPTIONS,
    is_data_source,
    log_data_summary,
    select_options,
)

logger = logging.getLogger(__name__)


SPLIT_OPTIONS = ("target_relation", "split_by", "time_column")
DATA_SOURCE_OPTIONS = (*READ_OPTIONS, *SPLIT_OPTIONS, *SETTING_NAMES)


def log_graph_summary(graph: KnowledgeGraph) -> None:
    """Log the entity and relation counts, the split sizes and the split method of `graph`."""
    split_sizes = ", ".join(f"{len(triples):,} {split}" for split, triples in graph.splits.items())
    split_description = (
        f", split by {'time' if graph.split_by == 'time' else f'a hash of each {graph.split_by}'}"
    )
    split_description *= graph.split_by_hash
    entities = format_count(len(graph.entities), "entity", "entities")
    relations = format_count(len(graph.relations), "relation")
    logger.info("%s, %s; %s facts%s.", entities, relations, split_sizes, split_description)
    warn_about_similar_ids(graph)


def warn_about_similar_ids(graph: KnowledgeGraph) -> None:
    """Warn if distinct entity or relation ids look alike, such as `Lyon` and `lyon`."""
    if (
        groups := graph.entities.find_near_duplicate_ids()
        + graph.relations.find_near_duplicate_ids()
    ):
        logger.warning(
            "Ids are exact text, so %s stay apart (cases like it: %d). "
            "If they mean one thing, spell it one way.",
            " and ".join(map(ascii, groups[0])),
            len(groups),
        )


def resolve_model(
    model: Any, options: dict[str, Any], task_options: Collection[str] = ()
) -> Checkpoint:
    """Load a saved model, or build an untrained one if `model` is a data source.

    Args:
        model: A model or a data source, in any form that `load` accepts.
        options: `revision` for a Hub model, or `DATA_SOURCE_OPTIONS` for a data source.
        task_options: The names of the options that the task also uses for its other input files.
            These are allowed with a saved model too.
    """
    if _check_source_options(model, options, task_options):
        from cabkgc_hf.training.untrained import build_untrained_checkpoint

        return build_untrained_checkpoint(
            *_load_graph(model, options), **_select_context_settings(options)
        )
    return load_checkpoint(model, options.get("revision"))


def resolve_processor(
    model: Any, options: dict[str, Any], embed_names: bool = True
) -> CabKgcProcessor:
    """Like `resolve_model`, but return only the processor, and fit no graph statistics.

    This serves tasks that need only the graph and its name embeddings. If `embed_names` is False,
    the names of a data source are not embedded either.
    """
    if not _check_source_options(model, options, ()):
        return load_checkpoint(model, options.get("revision")).processor
    settings = _select_context_settings(options) | ({} if embed_names else {"name_encoder": None})
    graph, descriptions = _load_graph(model, options)
    return CabKgcProcessor.from_graph(graph, descriptions if embed_names else {}, **settings)


def resolve_data_processor(data: Any, options: dict[str, Any]) -> CabKgcProcessor:
    """Return a processor with only the graph of `data`, for use with a user's own model.

    It loads no name encoder and fits no statistics, so `options` that configure those are rejected.
    """
    if not is_data_source(data):
        raise CabKgcError(
            f"`scorer` and `load_splits` need a data source, but {data!r:.80} is not one. Give a "
            "file, a directory of triples or a table; for a Hub dataset, `load_data('owner/name')`."
        )
    reject_model_options(name for name in options if name in ("descriptions", *SETTING_NAMES))
    return resolve_processor(data, options, embed_names=False)


def reject_model_options(names: Iterable[str]) -> None:
    """Raise `CabKgcError` if there are any `names` of options that need this package's model."""
    if name := next(iter(names), None):
        raise CabKgcError(
            f"The option {name} applies only to this package's model, not to `scorer` or "
            "`load_splits`. Leave it out."
        )


def _check_source_options(
    model: Any, options: dict[str, Any], task_options: Collection[str]
) -> bool:
    """Validate `options` for `model`, and return whether `model` is a data source."""
    if unknown := options.keys() - {"revision", *DATA_SOURCE_OPTIONS}:
        raise TypeError(f"Unknown option {unknown.pop()!r}.")
    if is_data_source(model):
        if options.get("revision"):
            raise CabKgcError("Only a model on the Hub has a revision. Leave --revision out.")
        return True
    if unused := [
        name for name in select_options(options, DATA_SOURCE_OPTIONS) if name not in task_options
    ]:
        name = "that chooses or turns off names" if unused[0] == "name_encoder" else unused[0]
        raise CabKgcError(
            f"The option {name} applies only when MODEL is a data source. A saved model "
            "keeps the settings that it was created with. Leave it out."
        )
    return False


def _select_context_settings(options: dict[str, Any]) -> dict[str, Any]:
    return select_options(options, SETTING_NAMES)


def resolve_split_options(
    split_by: str | None, time_column: str | int | None
) -> tuple[str | None, str | int | None]:
    """Return `split_by` for `build_graph` and `time_column` for `load_data`.

    A `time_column` implies a split by time. A split by time with no `time_column` gives "", which
    makes the reader detect the column.
    """
    if time_column is None:
        return split_by, "" if split_by == "time" else None
    if split_by not in (None, "time"):
        raise CabKgcError(f"--time-column has no effect with --split-by {split_by}. Leave one out.")
    return "time", time_column


def _load_graph(data: Any, options: dict[str, Any]) -> tuple[KnowledgeGraph, dict[str, str]]:
    """Read `data`, and return its graph and its entity descriptions."""
    # These imports are slow, and a saved model does not need them.
    from cabkgc_hf.data.loading import load_data
    from cabkgc_hf.graph.construction import build_graph

    split_by, time_column = resolve_split_options(
        options.get("split_by"), options.get("time_column")
    )
    try:
        graph_data = load_data(
            data, time_column=time_column, **select_options(options, READ_OPTIONS)
        )
    except CabKgcError as error:
        if isinstance(data, str | os.PathLike) and Path(data).expanduser().is_dir():
            raise CabKgcError(f"There is no model in {data}. Read as facts: {error}") from error
        raise
    log_data_summary(graph_data)
    graph = build_graph(graph_data, (), options.get("target_relation"), split_by)
    log_graph_summary(graph)
    return graph, graph_data.descriptions
