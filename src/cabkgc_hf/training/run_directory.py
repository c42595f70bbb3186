"""The directory next to the output that holds the state of an unfinished, resumable run."""

import hashlib
import json
import logging
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from cabkgc_hf.checkpoint.files import write_model_atomically
from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.serialization import serialize_graph
from cabkgc_hf.inference.loading import Checkpoint, load_checkpoint
from cabkgc_hf.runtime import process_group
from cabkgc_hf.runtime.arrays import compute_fingerprint
from cabkgc_hf.runtime.atomic_write import write_file_atomically

logger = logging.getLogger(__name__)

RUN_FILE, LOCK_FILE = "run.json", "lock"
# Distinguishes a run directory from a user's. The lock file cannot: Windows deletes it on release.
MARKER_FILE = "cabkgc-workspace"


def build_run_signature(
    graph: KnowledgeGraph,
    descriptions: Mapping[str, str],
    settings: dict[str, Any],
    start_from: Checkpoint | None,
) -> dict[str, str]:
    """Return the values that must match, as strings, for one run to resume another."""
    serialized_inputs = json.dumps([sorted(descriptions.items()), graph.target_relation])
    data_fingerprint = compute_fingerprint([serialized_inputs, *serialize_graph(graph).values()])
    signature = {
        "data": data_fingerprint,
        "number of processes": process_group.get_world_size(),
    } | settings
    if signature.get("recipe") in (None, "default"):
        signature.pop("recipe", None)
    if start_from:
        signature["the --from weights"] = start_from.model.compute_weights_fingerprint()
    # Treat 1.0 and 1 as the same value.
    integers = {
        name: int(v) for name, v in signature.items() if isinstance(v, float) and v.is_integer()
    }
    return {name: str(value) for name, value in (signature | integers).items()}


def compute_run_id(signature: dict[str, str]) -> str:
    """Return the SHA-256 digest of a run signature."""
    return hashlib.sha256(json.dumps(signature, sort_keys=True).encode()).hexdigest()


class RunDirectory:
    """The directory `<output>.unfinished`, which holds the state of a run.

    Incomplete files are ignored, since a state file is written after the files that it refers to.
    """

    def __init__(self, output: Path) -> None:
        output = output.resolve()
        self.path = output.with_name(f"{output.name}.unfinished")
        self._lock = FileLock(self.path / LOCK_FILE, timeout=0)

    @contextmanager
    def lock_for_run(
        self, signature: dict[str, str], resume: bool, overwrite: bool
    ) -> Iterator[None]:
        """Lock the directory for the block, then delete it unless a failure left reusable work.

        Args:
            signature: The result of `build_run_signature` for this run.
            resume: Whether to continue an unfinished run, which must have the same signature.
            overwrite: Whether to discard an unfinished run, if not resuming.
        """
        process_group.run_on_main_process(lambda: self._acquire_lock(signature, resume, overwrite))
        keep_files = False
        try:
            yield
        except BaseException as error:
            is_user_error = isinstance(error, CabKgcError)
            keep_files = any(self.path.glob("stage-*.json" if is_user_error else "start"))
            if keep_files and not is_user_error:
                logger.warning("\nTo go on from here, run the same command with --resume.")
            raise
        finally:
            if process_group.is_main_process():
                self._release_lock(keep_files or (self.path / "best").exists())

    def get_initial_checkpoint(self, create_checkpoint: Callable[[], Checkpoint]) -> Checkpoint:
        """Load the run's initial checkpoint, creating and saving it first if necessary.

        Embedding names is slow, so `create_checkpoint` is called once, by one process.
        """
        created: list[Checkpoint] = []

        def create_and_save() -> None:
            if not (self.path / "start").exists():
                created.append(create_checkpoint())
                self.save_checkpoint("start", created[0])

        process_group.run_on_main_process(create_and_save)
        return created[0] if created else load_checkpoint(self.path / "start")

    def save_checkpoint(self, name: str, checkpoint: Checkpoint) -> None:
        """Save `checkpoint` atomically in the subdirectory `name`."""
        with write_model_atomically(self.path / name, overwrite=True) as directory:
            checkpoint.write_files(directory, {})

    def read_json(self, name: str) -> Any:
        """Return the contents of the JSON file `name`, or None if it does not exist."""
        path = self.path / name
        return json.loads(path.read_bytes()) if path.exists() else None

    def write_json(self, name: str, value: Any) -> None:
        """Write `value` atomically to the JSON file `name`."""
        with write_file_atomically(self.path / name, overwrite=True) as path:
            path.write_text(json.dumps(value), encoding="utf-8")

    def _acquire_lock(self, signature: dict[str, str], resume: bool, overwrite: bool) -> None:
        names = {path.name for path in self.path.glob("*")}
        if names and names.isdisjoint((MARKER_FILE, LOCK_FILE)):
            raise CabKgcError(
                f"{self.path} is in the way: it is not a run directory. "
                "Move it, or choose another output."
            )
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)  # it contains the graph
        try:
            self._lock.acquire()
        except Timeout as error:
            raise CabKgcError(
                f"Another run is using {self.path}. Wait for it, or choose another output."
            ) from error
        (self.path / MARKER_FILE).touch()
        saved_signature = self.read_json(RUN_FILE)
        if saved_signature and (saved_signature != signature if resume else not overwrite):
            self._lock.release()
            raise self._build_conflict_error(saved_signature, signature, resume)
        if not (saved_signature and resume):
            if resume:
                logger.info("There is nothing to resume, so training starts from the beginning.")
            self._clear_contents()
            self.write_json(RUN_FILE, signature)

    def _build_conflict_error(
        self, saved_signature: dict[str, str], signature: dict[str, str], resume: bool
    ) -> CabKgcError:
        if not resume:
            return CabKgcError(
                f"{self.path} holds an unfinished run. Go on with --resume, or start again "
                "with --overwrite."
            )
        name = next(
            name
            for name in saved_signature | signature
            if saved_signature.get(name) != signature.get(name)
        )
        values = (
            str(settings.get(name, "the default")) for settings in (saved_signature, signature)
        )
        difference = "other data" if name == "data" else "{} {}, not {}".format(name, *values)
        return CabKgcError(
            f"The unfinished run in {self.path} had {difference}. Resume it as it was, or start "
            "again with --overwrite in place of --resume."
        )

    def _clear_contents(self) -> None:
        """Delete the contents, `RUN_FILE` first so that a kill leaves nothing resumable."""
        (self.path / RUN_FILE).unlink(missing_ok=True)
        for path in self.path.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
            elif path.name not in (MARKER_FILE, LOCK_FILE):
                path.unlink()

    def _release_lock(self, keep_files: bool) -> None:
        if not keep_files:
            self._clear_contents()
        self._lock.release()
        if not keep_files:
            shutil.rmtree(self.path, ignore_errors=True)
