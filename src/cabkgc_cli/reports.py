"""Print an evaluation report as tables."""

from collections.abc import Mapping
from typing import Any

from cabkgc_cli.output import Cell, escape_unprintable, print_table

HEADINGS = {"mrr": "MRR", "mr": "Mean rank", "map": "MAP", "count": "Queries"}
SUBSET_LABELS = {
    "linked": "entities already linked",
    "unlinked": "entities not yet linked",
    "unseen": "an entity unseen in training",
    "cold": "an entity with no fact of the relation",
}


def print_report(report: Mapping[str, Any]) -> None:
    """Print the result of `evaluate` as metric tables, followed by notes on the protocol."""
    from cabkgc_hf.evaluation.metrics import DIRECTIONS

    protocol = report["protocol"]
    rank_type = "Filtered" if protocol["filtered"] else "Raw"
    sample_suffix = f" of {protocol['facts_in_split']:,}" * (
        protocol["facts"] < protocol["facts_in_split"]
    )
    title = f"{rank_type} ranks on {protocol['data']}, split {protocol['split']}: "
    title += f"{protocol['facts']:,}{sample_suffix} facts"
    main_direction = next(direction for direction in ("both", *DIRECTIONS) if report[direction])
    rows = [(direction, report[direction]) for direction in DIRECTIONS]
    rows += [
        (f"{main_direction}, {SUBSET_LABELS[name]}", metrics[main_direction])
        for name, metrics in report["subsets"].items()
        if metrics[main_direction]
        and metrics[main_direction]["count"] < report[main_direction]["count"]
    ]
    rows.append((f"{main_direction}, popularity baseline", report["baseline"][main_direction]))
    if "types" in report:
        rows.append(
            (f"{main_direction}, rdf:type (in no other row)", report["types"][main_direction])
        )
    rows.append(("relation", report.get("relation")))
    _print_metrics(title, rows)
    if "per_query" in report:
        _print_metrics("Per query", list(report["per_query"].items()))
    if "relations" in report:
        relations = report["relations"].values()
        rows = [
            (f"{relation['name']}, {direction}", relation[direction])
            for relation in relations
            for direction in DIRECTIONS
        ]
        _print_metrics("Per relation", rows)
    if "auroc" in report:
        metrics = (
            f"AUROC {report['auroc']:.4f}, average precision {report['average_precision']:.4f}"
        )
        print(f"{metrics}, over {protocol['pairs']:,} pairs ({protocol['true_pairs']:,} true).")
    low, high = report["mrr_interval"][main_direction]
    interval = f"95% bootstrap interval of the MRR ({main_direction}): {low:.3f} to {high:.3f}."
    print(interval, *map(escape_unprintable, _format_protocol_notes(protocol)), "", sep="\n")


def _print_metrics(title: str, rows: list[tuple[str, dict[str, float] | None]]) -> None:
    nonempty_rows = [(label, metrics) for label, metrics in rows if metrics]
    columns = [
        HEADINGS.get(name, name.replace("_", " ").capitalize()) for name in nonempty_rows[0][1]
    ]
    cells: list[list[Cell]] = [
        [
            label,
            *(
                round(value) if name == "mr" and value >= 1000 else value
                for name, value in metrics.items()
            ),
        ]
        for label, metrics in nonempty_rows
    ]
    print_table(title, ["", *columns], cells)


def _describe_ranked_entities(protocol: Mapping[str, Any]) -> str:
    answer_filter, all_entities = protocol["restriction"], f"{protocol['entities']:,} entities"
    if not answer_filter:
        return f"All {all_entities}"
    text = f"{answer_filter['candidates']:,} of the {all_entities}"
    return f"Of {text}, those of the relation's types" if answer_filter["match_types"] else text


def _format_protocol_notes(protocol: Mapping[str, Any]) -> list[str]:
    notes = [
        f"{_describe_ranked_entities(protocol)} are ranked; {protocol['ties']}.",
        f"Context: {protocol['context']}. Filter: {protocol['filter'] or 'none'}.",
        f"Scored facts that the model was trained on: {protocol['trained_on']:,}. "
        f"With an entity unseen in training: {protocol['unseen']:,}.",
    ]
    if protocol["split_by"] != "fact":
        notes.append(f"The model's facts were split by {protocol['split_by']}.")
    if protocol["linked_pairs_excluded"]:
        notes.append("This split holds out no pair that training links, so such pairs rank lower.")
    if skipped_triple_count := protocol["left_out_as_trained_on"]:
        notes.append(f"Facts left out, as an earlier training saw them: {skipped_triple_count:,}.")
    if protocol["relations"]:
        notes.append(f"Only these relations are scored: {', '.join(protocol['relations'])}.")
    if skipped_query_count := protocol["queries_left_out"]:
        notes.append(
            f"Queries left out, as their answers are not candidates: {skipped_query_count:,}."
        )
    if protocol["unknown"]:
        notes.append(
            f"With an id that the model lacks, and so ranked last: {protocol['unknown']:,}."
        )
    if absent_relations := protocol["relations_without_facts"]:
        overflow_suffix = f" and {len(absent_relations) - 5} more" * (len(absent_relations) > 5)
        notes.append(
            f"Relations with no scored fact: {', '.join(absent_relations[:5])}{overflow_suffix}."
        )
    return notes
