"""Export of a benchmark as Parquet files and a dataset card that `load_dataset` reads."""

import json
import os
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from cabkgc_hf.data.assembly import TEXT_FIELDS, RawGraphData
from cabkgc_hf.data.benchmarks.dataset_card import (
    BENCHMARK_METADATA,
    get_data_file_path,
    render_dataset_card,
)
from cabkgc_hf.data.benchmarks.downloads import Mirror
from cabkgc_hf.data.benchmarks.loading import read_benchmark
from cabkgc_hf.data.readers.repositories import CARD_FILENAME
from cabkgc_hf.data.splitting import SPLITS
from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.runtime.atomic_write import check_output_directory, write_directory_atomically
from cabkgc_hf.runtime.hub import check_push, push_directory

# Marks a directory as an earlier output, safe to overwrite. A README.md is too common for that.
SUMMARY_FILE = "cabkgc_dataset.json"
_OUTPUT_FILES = (
    CARD_FILENAME,
    SUMMARY_FILE,
    *(get_data_file_path("default", split) for split in SPLITS),
    *(get_data_file_path(text_field, "train") for text_field in TEXT_FIELDS),
)


def publish_benchmark(
    name: str,
    output: str | os.PathLike[str],
    *,
    mirror: Mirror = None,
    push: str | None = None,
    public: bool = False,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write a benchmark as a Hub dataset, and optionally upload it.

    Args:
        name: The name of the benchmark.
        output: The directory to write.
        mirror: A directory or URL that replaces the base of the upstream URLs.
        push: The Hub repository to upload to, if any.
        public: Whether to create a public repository, or allow a push to an existing public one.
        overwrite: Whether to replace an earlier output, locally and on the Hub.

    Returns:
        The entity, relation and row counts, the `output` directory, and the repository's `url`
        (None without `push`).
    """
    if name not in BENCHMARK_METADATA:
        raise CabKgcError(
            f"There is no publisher for {name!r}. Choose from {', '.join(BENCHMARK_METADATA)}."
        )
    check_output_directory(output, overwrite, SUMMARY_FILE, _OUTPUT_FILES)
    repo = None if push is None else check_push(push, "dataset", public, overwrite)
    raw_data = read_benchmark(name, descriptions=True, mirror=mirror)
    configs = _build_configs(raw_data)
    summary = _summarize_dataset(name, configs)
    with write_directory_atomically(output, overwrite, SUMMARY_FILE, _OUTPUT_FILES) as directory:
        for config, splits in configs.items():
            for split, table in splits.items():
                path = directory / get_data_file_path(config, split)
                path.parent.mkdir(exist_ok=True)
                parquet.write_table(table, path)
        (directory / CARD_FILENAME).write_text(
            render_dataset_card(name, summary, repo), encoding="utf-8"
        )
        (directory / SUMMARY_FILE).write_text(json.dumps(summary, indent=2), encoding="utf-8")
    url = (
        None if repo is None else push_directory(Path(output).expanduser(), repo, "dataset", public)
    )
    return {**summary, "output": os.fspath(output), "url": url}


def _build_configs(raw_data: RawGraphData) -> dict[str, dict[str, pa.Table]]:
    """Return the tables by config and split.

    The splits of a config share one schema, so each text field is a separate config.
    """
    configs = {"default": dict(raw_data.splits)}
    for text_field, texts in raw_data.texts.items():
        column = "description" if text_field == "entity_descriptions" else "name"
        configs[text_field] = {"train": pa.table({"id": list(texts), column: list(texts.values())})}
    return configs


def _summarize_dataset(name: str, configs: dict[str, dict[str, pa.Table]]) -> dict[str, Any]:
    triples = pa.concat_tables(configs["default"].values())
    return {
        "dataset": name,
        "entities": len(pa.chunked_array(triples["head"].chunks + triples["tail"].chunks).unique()),
        "relations": len(triples["relation"].unique()),
        "rows": {
            config: {split: len(table) for split, table in splits.items()}
            for config, splits in configs.items()
        },
    }
