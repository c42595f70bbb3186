"""The model card. User-supplied text appears only in code spans, so Markdown does not parse it."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import EvalResult, ModelCardData

from cabkgc_hf.checkpoint.files import get_public_name, write_model_atomically
from cabkgc_hf.errors import format_count
from cabkgc_hf.evaluation.metrics import DIRECTIONS
from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.triples import to_relation_index
from cabkgc_hf.inference.loading import Checkpoint
from cabkgc_hf.models.context.settings import ENCODER_SETTINGS
from cabkgc_hf.runtime.atomic_write import write_file_atomically
from cabkgc_hf.runtime.card_usage import LIBRARY_NAME, render_usage

_MAX_ATTRIBUTES_LISTED = 50
_CARD_TEMPLATE = """\
---
{metadata}
---

# CAB-KGC for {source}

Given `(head, relation, ?)`, this model ranks the missing entity.

**The graph is inside.** `graph.safetensors` holds all {facts:,} facts,
held-out ones included, and the names of {entities:,} entities and {relations:,} relations.
{attributes}Whoever can read this model can read them.

{usage}
## Results

{results}

## Settings

```json
{settings}
```
"""


def get_example_query(graph: KnowledgeGraph) -> dict[str, str]:
    """Return the head and relation ids of one triple, a held-out one if the graph has any."""
    triples = np.concatenate([*reversed(graph.splits.values()), graph.added_triples])
    head, relation, _ = triples[graph.has_target_relation(triples).argmax()]
    return {
        "head": graph.entities.ids[head],
        "relation": graph.relations.ids[to_relation_index(relation)],
    }


def save_with_card(
    checkpoint: Checkpoint, output: Path, overwrite: bool, record: dict[str, Any]
) -> None:
    """Save `checkpoint`, its training `record` and a model card to `output`, atomically."""
    with write_model_atomically(output, overwrite) as directory:
        checkpoint.write_files(directory, record)
        write_card(directory, checkpoint, None, record, ".")


def write_card(
    directory: Path,
    checkpoint: Checkpoint,
    report: Mapping[str, Any] | None,
    record: dict[str, Any],
    location: str,
    revision: str | None = None,
) -> None:
    """Write the model card to `README.md` in `directory`.

    Args:
        directory: The model directory.
        checkpoint: The model and processor to describe.
        report: The result of `evaluate`, or None if the model was not evaluated.
        record: The training record that `train` saved. May be empty.
        location: The directory or Hub repository that the usage snippet loads.
        revision: The Hub revision that the usage snippet loads.
    """
    model, graph = checkpoint.model, checkpoint.processor.graph
    metadata = ModelCardData(
        library_name=LIBRARY_NAME,
        pipeline_tag="graph-ml",
        tags=model.model_tags,
        model_name=f"CAB-KGC for {graph.source}",
        eval_results=_build_eval_results(report) if report else None,
    )
    text = _CARD_TEMPLATE.format(
        metadata=metadata.to_yaml(),
        source=_format_code_span(graph.source),
        facts=len(graph.known_triples),
        entities=len(graph.entities),
        relations=len(graph.relations),
        attributes=_describe_attributes(graph),
        usage=render_usage(location, revision, get_example_query(graph)),
        results=_format_results(report) if report else "It has not been scored on this graph.",
        settings=json.dumps(_get_effective_settings(checkpoint, record), indent=1),
    )
    with write_file_atomically(directory / "README.md", overwrite=True) as path:
        path.write_text(text, encoding="utf-8")


def _describe_attributes(graph: KnowledgeGraph) -> str:
    """Return the card's line about the attribute values, or "" if the graph has none."""
    if not len(values := graph.attributes):
        return ""
    names = ", ".join(map(_format_code_span, values.vocabulary.names[:_MAX_ATTRIBUTES_LISTED]))
    if (unlisted_count := len(values.vocabulary) - _MAX_ATTRIBUTES_LISTED) > 0:
        names += f" and {unlisted_count:,} more"
    count_text = format_count(len(values), "attribute value")
    return f"It also holds {count_text}, which may be personal data: {names}.\n"


def _get_effective_settings(checkpoint: Checkpoint, record: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that had an effect on this model."""
    context_settings, config = checkpoint.processor.settings, checkpoint.model.config
    settings = (
        {"recipe": context_settings.recipe}
        | context_settings.to_dict()
        | {"objective": config.objective}
    )
    for name in context_settings.unused_settings:
        del settings[name]
    for name in ("encoder", "name_encoder"):
        if settings.get(name):
            settings[name] = get_public_name(settings[name])
    if not checkpoint.model.has_retriever:
        for name in ("objective", *ENCODER_SETTINGS):
            settings.pop(name, None)
    elif config.objective != "softmax":
        settings["num_negatives"] = config.num_negatives
    if (target := checkpoint.processor.graph.target_relation) is not None:
        settings["target_relation"] = checkpoint.processor.graph.relations.ids[
            to_relation_index(target)
        ]
    if checkpoint.graph.split_by != "fact":
        settings["split_by"] = checkpoint.graph.split_by
    if record:
        stages = [
            {key: value for key, value in stage.items() if key != "log"}
            for stage in record["stages"]
        ]
        settings |= {"seed": record["seed"], "stages": stages}
    return settings


def _build_eval_results(report: Mapping[str, Any]) -> list[EvalResult]:
    """Convert the metrics of `report` to `model-index` entries."""
    protocol = report["protocol"]
    return [
        EvalResult(
            task_type="graph-ml",
            task_name="Knowledge graph completion",
            dataset_type=re.sub(r"[^\w./-]+", "-", protocol["data"], flags=re.ASCII),
            dataset_name=protocol["data"],
            dataset_split=protocol["split"],
            metric_type=metric,
            metric_name=f"{metric} (filtered, {direction})",
            metric_value=round(value, 4),
        )
        for direction in DIRECTIONS
        for metric, value in (report[direction] or {}).items()
        if metric != "count"
    ]


def _format_results(report: Mapping[str, Any]) -> str:
    """Format `report` as a Markdown table, followed by its evaluation protocol."""
    protocol, metrics = report["protocol"], [name for name in report["tail"] if name != "count"]
    rows = [["Queries", *metrics], ["---"] * (1 + len(metrics))]
    rows += [
        [direction, *(f"{report[direction][metric]:.4f}" for metric in metrics)]
        for direction in DIRECTIONS
        if report[direction]
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows) + (
        f"\n\nFiltered ranks for {protocol['facts']:,} of the {protocol['facts_in_split']:,} facts "
        f"in the split {protocol['split']} of {_format_code_span(protocol['data'])}. All "
        f"{protocol['entities']:,} entities are ranked, and {protocol['ties']}. The filter is "
        f"{protocol['filter']}. The context is {protocol['context']}. The model was trained on "
        f"{protocol['trained_on']:,} of the scored facts, and {protocol['unseen']:,} have an "
        "entity unseen in training."
    )


def _format_code_span(text: str) -> str:
    """Format `text` as a one-line code span, with a fence longer than its longest backtick run."""
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {' '.join(text.split())} {fence}"
