"""Loading of benchmarks by name, from their upstream files to triples, names and descriptions."""

import json
import tarfile
import tempfile
import zipfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa

from cabkgc_hf.data.assembly import RawGraphData, list_used_ids
from cabkgc_hf.data.benchmarks.downloads import Mirror, fetch_file
from cabkgc_hf.data.benchmarks.upstream import NEGATIVE_TRIPLE_FILES, UPSTREAM_FILES
from cabkgc_hf.data.files import read_texts, read_triples
from cabkgc_hf.data.readers.table_schemas import TRIPLE_COLUMNS
from cabkgc_hf.data.readers.tables import TRIPLE_ARROW_SCHEMA
from cabkgc_hf.data.splitting import SPLITS

BENCHMARKS = tuple(UPSTREAM_FILES)
_ARCHIVE_MEMBERS = {"train": "train.txt", "validation": "valid.txt", "test": "test.txt"}
_NELL_DIRECTORIES = {"nell-location": "data/location/", "nell-sport": "data/sports/"}

_Files = dict[str, Path]
_Splits = dict[str, pa.Table]
_Texts = dict[str, dict[str, str]]


def read_benchmark(name: str, descriptions: bool, mirror: Mirror = None) -> RawGraphData:
    """Read a benchmark, with its rows in upstream order and including duplicates.

    Args:
        name: One of `BENCHMARKS`.
        descriptions: Whether to fetch the entity descriptions too, if the benchmark has them.
        mirror: A directory or URL that replaces the base of the upstream URLs.
    """
    files = {
        role: fetch_file(file, mirror)
        for role, file in UPSTREAM_FILES[name].items()
        if descriptions or role != "entity_descriptions"
    }
    if name in _NELL_DIRECTORIES:
        swapped = _read_archive(files["archive"], _NELL_DIRECTORIES[name])  # head, tail, relation
        splits = {
            key: rows.select([0, 2, 1]).rename_columns(TRIPLE_COLUMNS)
            for key, rows in swapped.items()
        }
    elif "archive" in files:
        splits = _read_archive(files["archive"])
    else:
        splits = {split: read_triples(files[split]) for split in SPLITS}
    texts = _TEXT_READERS[name](files, splits) if name in _TEXT_READERS else {}
    return RawGraphData(
        splits,
        {
            text_field: _select_used_texts(texts[text_field], text_field, splits)
            for text_field in texts
        },
    )


def read_benchmark_negatives(name: str, mirror: Mirror = None) -> pa.Table:
    """Read the labeled negative triples of the benchmark `name`, or return an empty table."""
    if name not in NEGATIVE_TRIPLE_FILES:
        return TRIPLE_ARROW_SCHEMA.empty_table()
    return read_triples(fetch_file(NEGATIVE_TRIPLE_FILES[name], mirror))


def _read_archive(archive: Path, directory: str = "") -> _Splits:
    members = {split: directory + member for split, member in _ARCHIVE_MEMBERS.items()}
    with tempfile.TemporaryDirectory() as temporary_directory:
        if archive.suffix == ".zip":
            with zipfile.ZipFile(archive) as zip_file:
                zip_file.extractall(temporary_directory, members.values())
        else:
            with tarfile.open(archive) as tar_file:
                tar_file.extractall(temporary_directory, filter="data")
        return {
            split: read_triples(Path(temporary_directory, member))
            for split, member in members.items()
        }


def _select_used_texts(texts: dict[str, str], text_field: str, splits: _Splits) -> dict[str, str]:
    """Restrict `texts` to the ids that occur in `splits`.

    The upstream lists cover larger graphs, and any id with a name would become a candidate answer.
    """
    return {key: texts[key] for key in list_used_ids(text_field, splits)}


def _read_fb15k_237_texts(files: _Files, splits: _Splits) -> _Texts:
    names = read_texts(files["entity_names"])
    return {
        "entity_names": {key: name.replace("_", " ") for key, name in names.items()},
        "relation_names": read_texts(files["relation_names"]),
    }


def _read_wn18rr_texts(files: _Files, splits: _Splits) -> _Texts:
    # An offset has no part of speech, so a few denote several synsets. Each takes its most
    # frequent name in the first split that contains it, with ties broken alphabetically.
    names: dict[str, str] = {}
    for split in SPLITS:
        # This file has the same triples, in the same order.
        synset_triples = read_triples(files[f"{split}_synsets"])
        counts = Counter(
            zip(
                _list_heads_and_tails(splits[split]),
                _list_heads_and_tails(synset_triples),
                strict=True,
            )
        )
        for offset, synset in sorted(counts, key=lambda pair: (-counts[pair], pair)):
            names.setdefault(offset, synset)
    texts = {"entity_names": names, "relation_names": read_texts(files["relation_names"])}
    if "entity_descriptions" in files:
        entries = read_texts(files["entity_descriptions"])  # "lemma, definition"
        texts["entity_descriptions"] = {
            key: entry.partition(",")[2].strip() for key, entry in entries.items()
        }
    return texts


def _list_heads_and_tails(triples: pa.Table) -> list[str]:
    return triples["head"].to_pylist() + triples["tail"].to_pylist()


def _read_codex_s_texts(files: _Files, splits: _Splits) -> _Texts:
    labels = read_texts(files["entity_names"])  # labels that contain a comma are quoted
    relations = json.loads(files["relation_names"].read_bytes())
    return {
        "entity_names": {
            key: label.strip('"') if "," in label else label for key, label in labels.items()
        },
        "relation_names": {key: entry["label"] for key, entry in relations.items()},
    }


_TEXT_READERS: dict[str, Callable[[_Files, _Splits], _Texts]] = {
    "fb15k-237": _read_fb15k_237_texts,
    "wn18rr": _read_wn18rr_texts,
    "codex-s": _read_codex_s_texts,
}
