"""Shared benchmark utilities: data lookup, result caching, timing and table formatting."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

# The interpreter arguments that are equivalent to the `cabkgc` script.
CABKGC_COMMAND = "-c", "import sys; from cabkgc_cli.main import main; sys.exit(main())"


def add_data_argument(parser: argparse.ArgumentParser) -> None:
    """Add the `--data` option to `parser`."""
    parser.add_argument(
        "--data",
        default=os.environ.get("CABKGC_DATA"),
        help="a directory with one subdirectory per benchmark (default: CABKGC_DATA, or download)",
    )


def add_common_arguments(parser: argparse.ArgumentParser, results_name: str) -> None:
    """Add `--data` and `--results`, which defaults to `runs/<results_name>`."""
    add_data_argument(parser)
    parser.add_argument(
        "--results",
        type=Path,
        default=Path("runs") / results_name,
        help="where finished runs are kept, so that they are not repeated (default: %(default)s)",
    )


def resolve_data_source(arguments: argparse.Namespace, name: str) -> str:
    """Return the directory `name` in `--data` if it exists, or else `name`, to be downloaded."""
    is_local = arguments.data and (Path(arguments.data) / name).is_dir()
    return str(Path(arguments.data).resolve() / name) if is_local else name


def load_or_compute(cache_directory: Path, key: str, compute: Callable[[], Any]) -> Any:
    """Return the JSON result cached under `key`, calling `compute` on a cache miss."""
    path = cache_directory / f"{key.replace('/', '_')}.json"
    if not path.exists():
        print(f"Running {key}", file=sys.stderr)
        text = json.dumps(compute(), indent=1)
        cache_directory.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return json.loads(path.read_text())


class TimedRun(NamedTuple):
    """The standard output and resource usage of a finished subprocess."""

    output: str
    seconds: float
    peak_memory_gib: float  # peak resident memory
    mean_busy_cores: float  # mean number of busy cores


# A child inherits its parent's peak memory, so a small intermediate process starts the command.
_MEASUREMENT_SCRIPT = """
import json, resource, subprocess, sys, time
started = time.monotonic()
output = subprocess.check_output([sys.executable, *sys.argv[1:]], text=True)
seconds, usage = time.monotonic() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
gibibytes = usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
print(json.dumps([output, seconds, gibibytes, (usage.ru_utime + usage.ru_stime) / seconds]))
"""


def run_timed(*command: str | Path) -> TimedRun:
    """Run a Python command line in a subprocess and measure it, including its imports."""
    process = subprocess.run(
        [sys.executable, "-c", _MEASUREMENT_SCRIPT, *command], stdout=subprocess.PIPE
    )
    if process.returncode:
        raise SystemExit(f"Failed: {' '.join(map(str, command))}")
    return TimedRun(*json.loads(process.stdout))


def format_markdown_table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Format a Markdown table. Floats get three decimals and no leading zero; None is blank."""

    def format_cell(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:.3f}".removeprefix("0")
        return "" if value is None else str(value)

    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join(f"| {' | '.join(map(format_cell, line))} |" for line in lines) + "\n"


def sample_race_triples(data: Any) -> Any:
    """Return up to 2,000 evenly spaced validation triples, for the comparison with PyKEEN."""
    table = data["validation"]
    return table.take(list(range(0, len(table), -(-len(table) // 2000))))
