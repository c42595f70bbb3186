"""A checkpoint's files, in a local directory or on the Hub."""

import json
import os
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, RemoteEntryNotFoundError
from safetensors import SafetensorError, safe_open

from cabkgc_hf.checkpoint.format import (
    GRAPH_FILE,
    MODEL_FILES,
    MODEL_MANIFEST,
    TRAINING_RECORD,
    contains_model,
)
from cabkgc_hf.errors import CabKgcError, get_first_line
from cabkgc_hf.runtime.atomic_write import check_output_directory, write_directory_atomically

HUB_OPTIONS = ("revision", "token", "cache_dir", "subfolder", "local_files_only", "force_download")


def select_hub_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return the items of `options` that are in `HUB_OPTIONS` and are not None."""
    return {key: options[key] for key in HUB_OPTIONS if options.get(key) is not None}


def locate_model(name: str | os.PathLike[str]) -> str:
    """Resolve `name` to a model directory or a possible Hub repository id, or raise an error."""
    name, path = os.fspath(name), Path(name).expanduser()
    if contains_model(path):
        return str(path)
    if path.exists() or name.count("/") != 1 or name.startswith((".", "/", "~")):
        raise CabKgcError(
            f"There is no model in {name}. Give a directory that `cabkgc train` wrote, "
            "a Hub repository as owner/name, or a file or directory of facts."
        )
    return name


def find_file(name: str | os.PathLike[str], file_name: str, **hub_options: Any) -> Path | None:
    """Return the local path of `file_name` in the directory or repository `name`, or None."""
    if Path(name).is_dir():
        path = Path(name, hub_options.get("subfolder", ""), file_name)
        return path if path.is_file() else None
    try:
        return Path(hf_hub_download(os.fspath(name), file_name, **hub_options))
    except RemoteEntryNotFoundError:
        return None


def get_cached_commit(repo: str, revision: str | None) -> str:
    """Return the commit that `revision` resolved to when the model in `repo` was last loaded."""
    path = hf_hub_download(repo, MODEL_MANIFEST, revision=revision, local_files_only=True)
    return Path(path).parent.name  # the cache's layout is snapshots/COMMIT/FILE


def read_tensors(path: str | os.PathLike[str]) -> dict[str, torch.Tensor]:
    """Read a safetensors file into private memory, and keep neither a mapping nor a descriptor.

    Memory-mapped tensors change or raise SIGBUS when their file is overwritten in place, and
    Windows can neither rename nor delete a mapped file. The library's `pread` backend aligns
    tensors differently on each load, which changes the rounding of matrix products.
    """
    get_version = attrgetter("st_ino", "st_size", "st_mtime_ns")
    version = get_version(Path(path).stat())
    with Path(path).open("rb") as stream, safe_open(path, "pt") as header:
        # `safe_open` has checked that the tensors follow the header without gaps.
        tensors = {key: torch.empty_like(header.get_tensor(key)) for key in header.offset_keys()}
        stream.seek(8 + int.from_bytes(stream.read(8), "little"))
        for tensor in tensors.values():
            stream.readinto(tensor.flatten().view(torch.uint8).numpy().data)
    if get_version(Path(path).stat()) != version:
        raise CabKgcError(f"{path} was modified while it was being read. Load the model again.")
    return tensors


def get_public_name(name: str) -> str:
    """Return a repository id unchanged, or the base name of a path, so that no path is exposed."""
    return Path(name).resolve().name if Path(name).exists() or Path(name).is_absolute() else name


def check_model_output(output: Path, overwrite: bool) -> None:
    """Raise a CabKgcError if a model cannot be saved to the directory `output`."""
    check_output_directory(output, overwrite, GRAPH_FILE, MODEL_FILES)


def write_model_atomically(output: Path, overwrite: bool) -> AbstractContextManager[Path]:
    """Return a context that yields a staging directory and then renames it to `output`."""
    return write_directory_atomically(output, overwrite, GRAPH_FILE, MODEL_FILES)


@contextmanager
def translate_serialization_errors(directory: Path) -> Iterator[None]:
    """Convert the errors of safetensors and PyTorch for a failed write in `directory` to OSError.

    PyTorch raises a plain RuntimeError without an errno, so it is identified by a `torch.save`
    frame in its traceback.
    """
    try:
        yield
    except (SafetensorError, RuntimeError) as error:
        frames = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
        if isinstance(error, RuntimeError) and torch.save.__code__ not in frames:
            raise
        raise OSError(
            f"Cannot write in {directory} ({get_first_line(error)}). Is the disk full?"
        ) from error


def write_training_record(directory: Path, record: dict[str, Any]) -> None:
    """Write `record` as JSON in `directory`, unless it is empty."""
    if record:
        (directory / TRAINING_RECORD).write_text(json.dumps(record, indent=1), encoding="utf-8")


def read_training_record(
    name: str | os.PathLike[str], revision: str | None = None
) -> dict[str, Any]:
    """Return the settings and logs that `train` saved with the model `name`, or an empty dict."""
    try:
        path = find_file(name, TRAINING_RECORD, revision=revision)
    except EntryNotFoundError:  # offline, and not in the cache
        return {}
    try:
        record = json.loads(path.read_bytes()) if path else {}
        return record and record | {
            "seed": record["seed"],
            "stages": [*map(dict, record["stages"])],
        }
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise CabKgcError(f"{path} is damaged ({error}). The model works without it.") from error
