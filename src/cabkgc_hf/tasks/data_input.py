"""Recognize and summarize a task's data source, without importing torch.

Data that is read is summarized in the log, so that the user notices a misparsed file before any
slow work starts.
"""

import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from cabkgc_hf.checkpoint.format import contains_model
from cabkgc_hf.data.graph_data import GraphData
from cabkgc_hf.data.readers.tables import is_instance
from cabkgc_hf.errors import format_count

logger = logging.getLogger(__name__)

# The keywords of `load_data`.
READ_OPTIONS = (
    *("columns", "nodes", "encoding", "entity_types", "false_facts", "descriptions", "mirror"),
    *("attributes", "mapping"),
)
_MODEL_CLASSES = ("torch.nn", "Module"), ("cabkgc_hf.models.processing_cabkgc", "CabKgcProcessor")


def log_data_summary(data: GraphData) -> None:
    """Log the reader's notes, the first three training triples and the nonzero counts of `data`."""
    triple_count = sum(map(len, data.splits.values()))
    counts = {
        "Repeated facts dropped": data.repeats_dropped,
        "Attribute values": len(data.attributes),
        "Entities with a name": sum(
            name != entity_id for entity_id, name in data.entity_names.items()
        ),
        "Entities with a type": len(data.entity_types),
        "Entities with a description": len(data.descriptions),
        "False facts": len(data.false_facts),
        "Of those, rejected by a verdict": len(data.rejected_facts),
    }
    for note in data.notes:
        logger.info("%s", note)
    if triple_count:
        logger.info("Read %s from %s. The first:", format_count(triple_count, "fact"), data.source)
    for triple in data["train"].slice(0, 3).to_pylist():
        logger.info("  head %r, relation %r, tail %r", *triple.values())
    for label, count in counts.items():
        if count:
            logger.info("%s: %s.", label, f"{count:,}")


def select_options(options: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Return the items of `options` whose keys are in `names`."""
    return {name: options[name] for name in names if name in options}


def is_data_source(source: Any) -> bool:
    """Return whether a `model` argument is a data source. `owner/name` always means a Hub model."""
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises for an unknown user)
        if name and os.path.exists(path):  # noqa: PTH110 (Path's raises for a name too long)
            return not contains_model(path)
        from cabkgc_hf.data.loading import is_data_source_name

        return is_data_source_name(name)
    components = source if isinstance(source, tuple) else [source]
    is_model = any(
        is_instance(component, module, class_name)
        for component in components
        for module, class_name in _MODEL_CLASSES
    )
    return not (is_model or hasattr(source, "processor"))
