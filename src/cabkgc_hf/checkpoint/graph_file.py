"""The processor's files in a checkpoint: a manifest and one file of named arrays."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub.errors import EntryNotFoundError
from safetensors import SafetensorError
from safetensors.numpy import save_file

from cabkgc_hf.checkpoint.files import find_file, read_tensors
from cabkgc_hf.checkpoint.format import (
    FORMAT_1_VOCABULARY,
    GRAPH_FILE,
    PROCESSOR_MANIFEST,
    check_format_version,
)
from cabkgc_hf.checkpoint.migrations import migrate_graph
from cabkgc_hf.errors import CabKgcError, get_first_line
from cabkgc_hf.graph.vocabulary import StringArray
from cabkgc_hf.runtime.arrays import Arrays, check_array, require, select_by_prefix
from cabkgc_hf.runtime.atomic_write import match_permissions


def write_graph_file(directory: Path, arrays: Arrays, fingerprint: int) -> None:
    """Save `arrays` and `fingerprint` in `directory`, where Transformers wrote the manifest."""
    arrays = arrays | {"fingerprint": np.array([fingerprint], np.int64)}
    # safetensors would silently write a strided array's memory in the wrong order.
    save_file(
        {key: np.ascontiguousarray(array) for key, array in arrays.items()}, directory / GRAPH_FILE
    )
    match_permissions(directory / PROCESSOR_MANIFEST, GRAPH_FILE)
    (directory / FORMAT_1_VOCABULARY).unlink(missing_ok=True)  # left by an overwritten graph


@contextmanager
def open_graph_file(
    name: str | os.PathLike[str], **hub_options: Any
) -> Iterator[tuple[dict[str, Any], Arrays]]:
    """Yield the manifest and the arrays of the checkpoint `name`, migrating them from format 1.

    Args:
        name: A model directory or a Hub repository id.
        **hub_options: Passed to `hf_hub_download`.

    Raises:
        CabKgcError: If a file is missing or corrupt. A validation error raised in the block is also
            reported as corruption.
    """

    def fetch_file(file_name: str) -> Path:
        if (path := find_file(name, file_name, **hub_options)) is None:
            raise CabKgcError(
                f"{name} has no {file_name}, so it lacks the graph that the model reads. "
                "The processor stores it: call its save_pretrained or push_to_hub with the same "
                "destination."
            )
        return path

    manifest_file = fetch_file(PROCESSOR_MANIFEST)
    try:
        manifest = json.loads(manifest_file.read_bytes())
        check_format_version(manifest.get("format_version"))
        arrays = {
            key: tensor.numpy() for key, tensor in read_tensors(fetch_file(GRAPH_FILE)).items()
        }
        if manifest["format_version"] == 1:
            vocabulary = json.loads(fetch_file(FORMAT_1_VOCABULARY).read_bytes())
            manifest, arrays = migrate_graph(manifest, arrays, vocabulary)
        check_array("the fingerprint", arrays["fingerprint"], np.int64, (1,))
        require(
            arrays["fingerprint"][0] == manifest["fingerprint"],
            f"{GRAPH_FILE} and {PROCESSOR_MANIFEST} come from different runs",
        )
        yield manifest, arrays
    except CabKgcError:
        raise
    except (ValueError, SafetensorError, LookupError, TypeError, AttributeError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else get_first_line(error)
        raise CabKgcError(
            f"The graph in {name} is damaged: {reason}. Copy or train it again."
        ) from error


def read_entity_ids(
    name: str | os.PathLike[str], fingerprint: int | None, **hub_options: Any
) -> StringArray | None:
    """Return the entity ids of the processor in `name`, if it is readable and has `fingerprint`.

    Formats 1 and 2 store the ids only there, and their models must also load without a processor.
    """
    with (
        suppress(CabKgcError, EntryNotFoundError),
        open_graph_file(name, **hub_options) as (manifest, arrays),
    ):
        if manifest["fingerprint"] == fingerprint:
            return StringArray.from_arrays(select_by_prefix("entities.ids", arrays))
    return None
