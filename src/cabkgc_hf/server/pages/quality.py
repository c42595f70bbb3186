"""The Quality page: the saved model's ranking metrics on held-out triples, and training curves."""

import shlex
from typing import Any, NamedTuple

import numpy as np
from fastapi import APIRouter, Response
from markupsafe import Markup

from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.graph.triples import to_relation_index
from cabkgc_hf.inference.loading import Checkpoint
from cabkgc_hf.inference.results import Report
from cabkgc_hf.server.pages.markup import render_tag
from cabkgc_hf.server.pages.rendering import PageRenderer
from cabkgc_hf.tasks.evaluate import evaluate

_PLOT_WIDTH, _PLOT_HEIGHT = 560, 230
_MARGIN_LEFT, _MARGIN_RIGHT, _MARGIN_TOP, _MARGIN_BOTTOM = 52, 14, 12, 42
STAGE_COLOR_COUNT = 6  # defined in the style sheet


MAX_EVALUATED_TRIPLES = 30_000  # reduced on a large graph; a larger split is sampled
# A rare relation is evaluated in full, even if the split is sampled.
MAX_RARE_RELATION_TRIPLES = 200
CURVE_TITLES = {"loss": "Training loss", "eval_mrr": "Validation MRR"}


def draw_curves(title: str, curves: list[list[tuple[float, float]]]) -> Markup:
    """Draw one SVG plot with a curve per training stage.

    Args:
        title: The plot's accessible label.
        curves: The (epoch, value) points of each stage. Each stage counts its epochs from 0.
    """
    epochs, values = np.array([point for curve in curves for point in curve]).T
    x_ticks, y_ticks = _compute_ticks(0, epochs.max()), _compute_ticks(values.min(), values.max())

    def scale_x(epoch: float) -> float:
        return float(
            np.interp(epoch, x_ticks[[0, -1]], (_MARGIN_LEFT, _PLOT_WIDTH - _MARGIN_RIGHT))
        )

    def scale_y(value: float) -> float:
        return float(
            np.interp(value, y_ticks[[0, -1]], (_PLOT_HEIGHT - _MARGIN_BOTTOM, _MARGIN_TOP))
        )

    elements = [
        render_tag(
            "text", "Epoch of the stage", x=(_MARGIN_LEFT + _PLOT_WIDTH) / 2, y=_PLOT_HEIGHT - 8
        )
    ]
    elements += [
        render_tag("text", f"{epoch:g}", x=scale_x(epoch), y=_PLOT_HEIGHT - _MARGIN_BOTTOM + 14)
        for epoch in x_ticks
    ]
    for value in y_ticks:
        elements.append(
            render_tag(
                "line",
                x1=_MARGIN_LEFT,
                x2=_PLOT_WIDTH - _MARGIN_RIGHT,
                y1=scale_y(value),
                y2=scale_y(value),
            )
        )
        elements.append(
            render_tag("text.value", f"{value:g}", x=_MARGIN_LEFT - 8, y=scale_y(value))
        )
    for stage_index, curve in enumerate(curves):
        points = " ".join(f"{scale_x(epoch):.1f},{scale_y(value):.1f}" for epoch, value in curve)
        markers = (
            render_tag("circle", cx=scale_x(epoch), cy=scale_y(value), r=2.5)
            for epoch, value in curve[:: max(len(curve) // 20, 1)]
        )
        elements.append(
            render_tag(
                f"g.stage-{stage_index % STAGE_COLOR_COUNT}",
                render_tag("polyline", points=points),
                *markers,
            )
        )
    return render_tag(
        "svg.curve",
        *elements,
        viewBox=f"0 0 {_PLOT_WIDTH} {_PLOT_HEIGHT}",
        role="img",
        aria_label=title,
    )


def _compute_ticks(low: float, high: float) -> np.ndarray:
    """Return a few evenly spaced round values that cover the range from `low` to `high`."""
    min_step = max(high - low, 1e-3) / 4
    step = next(
        size
        for size in 10 ** np.floor(np.log10(min_step)) * np.array([1, 2, 5, 10])
        if size >= min_step
    )
    first_multiple = np.floor(low / step)
    return step * np.arange(first_multiple, max(np.ceil(high / step), first_multiple + 1) + 1)


class QualityReport(NamedTuple):
    """The evaluation results that the Quality page shows."""

    report: Report
    options: dict[str, Any]  # the options of `evaluate` that reproduce `report`
    rare_relations: list[str]  # the relations whose metrics come from a separate evaluation
    triple_counts: dict[str, int]  # the number of triples in the split, by relation id


def create_router(renderer: PageRenderer) -> APIRouter:
    """Create the router for `/quality`."""
    router, checkpoint = APIRouter(), renderer.app_state.base_checkpoint

    @router.get("/quality")
    def show_quality() -> Response:
        split = checkpoint.graph.select_evaluation_split()
        source, load_options = renderer.app_state.load_arguments
        quality_report = (
            renderer.app_state.jobs.get_result(
                "quality", lambda: _evaluate_split(checkpoint, split)
            )
            if split
            else None
        )
        command = quality_report and _format_evaluate_command(
            source or "MODEL", load_options | quality_report.options
        )
        return renderer.render_page(
            "quality",
            quality=quality_report,
            command=command,
            **_build_training_context(checkpoint),
        )

    return router


def _evaluate_split(checkpoint: Checkpoint, split: str) -> QualityReport:
    graph, options = checkpoint.graph, dict[str, Any](per_relation=True, split=split)
    triples = graph.splits[split][graph.has_target_relation(graph.splits[split])]
    relation_indices, counts = np.unique(to_relation_index(triples[:, 1]), return_counts=True)
    triple_counts = dict(
        zip(
            (graph.relations.ids[relation_index] for relation_index in relation_indices),
            counts.tolist(),
            strict=True,
        )
    )
    if len(triples) <= (
        max_triples := graph.size_defaults.scale_query_count(MAX_EVALUATED_TRIPLES)
    ):
        return QualityReport(evaluate(checkpoint, **options), options, [], triple_counts)
    report = evaluate(checkpoint, max_facts=max_triples, **options)
    if rare_relations := [
        relation
        for relation, triple_count in triple_counts.items()
        if triple_count <= MAX_RARE_RELATION_TRIPLES
    ]:
        report["relations"] |= evaluate(checkpoint, relations=rare_relations, **options)[
            "relations"
        ]
    return QualityReport(
        report, options | {"max_facts": max_triples}, rare_relations, triple_counts
    )


def _format_evaluate_command(source: str, options: dict[str, Any]) -> str:
    arguments = ["cabkgc", "evaluate", source]
    for name, value in options.items():
        if (name, value) == ("name_encoder", None):
            arguments.append("--no-names")
        elif value is not None and value is not False and (name, value) != ("split", "test"):
            values = [] if value is True else value if isinstance(value, list | tuple) else [value]
            arguments += [f"--{name.replace('_', '-')}", *map(str, values)]
    return shlex.join(arguments)


def _build_training_context(checkpoint: Checkpoint) -> dict[str, Any]:
    """Build the template context: nonempty curves, stage names, and whether the log is corrupt."""
    try:
        stages = checkpoint.training_record.get("stages", [])
        curves: dict[str, Markup] = {
            title: draw_curves(title, stage_points)
            for key, title in CURVE_TITLES.items()
            if any(stage_points := [_extract_points(stage["log"], key) for stage in stages])
        }
        return {
            "curves": curves,
            "stages": [str(stage["name"]) for stage in stages],
            "is_damaged": False,
        }
    except (CabKgcError, OSError, AttributeError, KeyError, TypeError, ValueError):
        return {"curves": {}, "stages": [], "is_damaged": True}


def _extract_points(log: list[dict[str, Any]], key: str) -> list[tuple[float, float]]:
    points = ((float(entry["epoch"]), float(entry[key])) for entry in log if key in entry)
    return [point for point in points if np.isfinite(point).all()]
