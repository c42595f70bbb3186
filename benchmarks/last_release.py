"""Compare default training with the last release, alternating the two on one machine."""

import argparse
import json
import subprocess
from pathlib import Path

from harness import (
    CABKGC_COMMAND,
    format_markdown_table,
    load_or_compute,
    resolve_data_source,
    run_timed,
)

RELEASE_COMMIT = "434282d"
ROOT = Path(__file__).parents[1]


def _extract_release(arguments: argparse.Namespace) -> Path:
    directory = (arguments.results / RELEASE_COMMIT).resolve()
    directory.mkdir(parents=True, exist_ok=True)
    archive = subprocess.check_output(["git", "archive", RELEASE_COMMIT, "src"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", directory], input=archive, check=True)
    return directory / "src"


def _train_and_evaluate(
    arguments: argparse.Namespace, source: Path, dataset: str, *options: str
) -> list[float]:
    """Return the `train` command's seconds, its seconds excluding imports, and the test MRR."""
    program = (
        CABKGC_COMMAND[0],
        f"import sys; sys.path.insert(0, {str(source)!r}); {CABKGC_COMMAND[1]}",
    )
    model = arguments.results / "models" / f"{dataset} by {source.parent.name}"
    dataset_source = resolve_data_source(arguments, dataset)
    train = run_timed(
        *program, "train", dataset_source, "--output", model, "--overwrite", "--json", *options
    )
    report = json.loads(run_timed(*program, "evaluate", model, "--json").output)
    return [train.seconds, json.loads(train.output)["seconds"], report["both"]["mrr"]]


def build_release_table(arguments: argparse.Namespace) -> str:
    """Tabulate training time and test MRR for `RELEASE_COMMIT` and the working tree."""

    def compute() -> list[list[object]]:
        sources, rows = (_extract_release(arguments), ROOT / "src"), []
        for source in sources:  # warm-up, which compiles the kernels
            _train_and_evaluate(arguments, source, "countries", "--effort", "0.1")
        for dataset in ("fb15k-237", "codex-s", "countries"):
            old, new = (_train_and_evaluate(arguments, source, dataset) for source in sources)
            times = [f"{old[i]:.1f} to {new[i]:.1f} ({old[i] / new[i]:.1f} times)" for i in (0, 1)]
            rows.append([dataset, *times, old[2], new[2]])
        return rows

    columns = ["Graph", "The command, s", "Beyond imports, s", "MRR before", "MRR now"]
    return format_markdown_table(columns, load_or_compute(arguments.results, "release", compute))
