"""Run every benchmark, and rewrite the tables of the docs and the README, and the plots.

It takes about six hours on two cores, and needs the extra `benchmarks` and a quiet machine.
"""

import argparse
import re
from pathlib import Path

import accuracy
import completion
import curation
import genes
import last_release
import latency
import no_training
import one_run
import probability_steps
import race
import scale
import serving
from harness import (
    add_common_arguments,
    format_markdown_table,
    load_or_compute,
    resolve_data_source,
)

import cabkgc_hf

REPOSITORY_ROOT = Path(__file__).parents[1]


def build_headline_table(arguments: argparse.Namespace) -> str:
    """Tabulate test MRR and training time for the README."""
    rows = []
    for label, dataset, options, published_mrr in accuracy.BENCHMARK_RUNS:
        run = accuracy.train_and_evaluate(arguments, dataset, options)
        minutes = f"{run['train_seconds'] / 60:.1f}"
        rows.append([label, run["test"]["both"]["mrr"], minutes, published_mrr])
    return format_markdown_table(["Graph", "Test MRR", "Minutes to train", "Published MRR"], rows)


def warm_up_caches(arguments: argparse.Namespace) -> None:
    """Download the datasets and compile the kernels, so that no timed run includes either."""
    for _, dataset, *_ in accuracy.ALL_RUNS:
        cabkgc_hf.load_data(resolve_data_source(arguments, dataset))
    cabkgc_hf.train("countries", arguments.results / "warm-up", effort=0.1, overwrite=True)


TABLE_BUILDERS = {
    "suite": no_training.build_suite_table,
    "untrained-names": no_training.build_untrained_names_table,
    "untrained-lists": no_training.build_untrained_completion_table,
    "first-answer": no_training.build_first_answer_table,
    "release": last_release.build_release_table,
    "accuracy": accuracy.build_accuracy_table,
    "one-run": one_run.build_one_run_table,
    "cost": accuracy.build_cost_table,
    "effort": accuracy.build_effort_table,
    "joined": accuracy.build_joined_table,
    "tail": accuracy.build_tail_table,
    "subsets": accuracy.build_subsets_table,
    "seeds": accuracy.build_seeds_table,
    "ablation": accuracy.build_ablation_table,
    "race": race.build_race_table,
    "latency": latency.build_latency_table,
    "serving": serving.build_serving_table,
    "commands": completion.build_commands_table,
    "probabilities": completion.build_classification_table,
    "lists": completion.build_completion_table,
    "steps": probability_steps.build_steps_table,
    "reasons": completion.build_explanations_table,
    "adding": completion.build_new_entities_table,
    "audit": curation.build_audit_table,
    "clean-audit": curation.build_clean_audit_table,
    "false-alarms": curation.build_false_alarms_table,
    "cold-start": curation.build_cold_start_table,
    "neighbours": curation.build_neighbors_table,
    "scale": scale.build_scale_table,
    "genes": genes.build_genes_table,
    "headline": build_headline_table,
}
TABLE_PAGES = {"headline": "README.md", "steps": "docs/probabilities.md"}
PLOTS = {
    "race": (race.plot_race, "race.png"),
    "lists": (completion.plot_reliability, "reliability.png"),
    "scale": (scale.plot_growth, "growth.png"),
}


def main() -> None:
    """Run the selected benchmarks, and update their tables and plots."""
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_arguments(parser, "benchmarks")
    parser.add_argument("--tables", nargs="+", choices=TABLE_BUILDERS, default=list(TABLE_BUILDERS))
    parser.add_argument("--pykeen-minutes", type=int, default=20, help="for each graph")
    arguments = parser.parse_args()
    load_or_compute(arguments.results, "warm-up", lambda: warm_up_caches(arguments))
    for name in arguments.tables:
        table = TABLE_BUILDERS[name](arguments)
        print(table)
        page = REPOSITORY_ROOT / TABLE_PAGES.get(name, "docs/benchmarks.md")
        before, _, after = re.split(f"(?s)(<!-- {name} -->.*?<!-- end -->)", page.read_text())
        page.write_text(f"{before}<!-- {name} -->\n{table}<!-- end -->{after}")
        if name in PLOTS:
            draw_plot, file_name = PLOTS[name]
            draw_plot(arguments, REPOSITORY_ROOT / "docs" / file_name)


if __name__ == "__main__":
    main()
