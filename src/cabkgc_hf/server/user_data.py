"""Per-model data that persists between server runs: the token, the last port and the verdicts."""

import hashlib
import os
import re
import secrets
from pathlib import Path
from typing import Any

from filelock import FileLock
from platformdirs import user_data_path

from cabkgc_hf.checkpoint.format import contains_model
from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.inference.loading import Checkpoint

TOKEN_VARIABLE, HOME_VARIABLE = "CABKGC_TOKEN", "CABKGC_HOME"


class UserDataDirectory:
    """A directory that only its owner can access.

    It is keyed by the model's path or name, or else by the fingerprint of its triples.
    """

    def __init__(self, model: Any, checkpoint: Checkpoint) -> None:
        model_source = (
            model if isinstance(model, str | os.PathLike) else (checkpoint.origin or [None])[0]
        )
        self.model_source = None if model_source is None else os.path.expanduser(model_source)  # noqa: PTH111
        identity = self.model_source or str(checkpoint.processor.fingerprint)
        if self.model_source and Path(self.model_source).exists():
            identity = str(Path(self.model_source).resolve())
        name = re.sub(r"[^\w.-]+", "-", Path(identity).name, flags=re.ASCII)[:40]
        root = Path(os.environ.get(HOME_VARIABLE) or user_data_path("cabkgc")).expanduser()
        self._directory = root / f"{name}-{_hash_text(identity)}"

    def get_or_create_token(self) -> str:
        """Return the token from `TOKEN_VARIABLE`, or else the saved one, generated on first use."""
        if not (token := os.environ.get(TOKEN_VARIABLE, "")):
            with FileLock(self._prepare_path("token.lock")):
                if (
                    not (path := self._prepare_path("token")).exists()
                    or not path.read_text().strip()
                ):
                    path.touch(0o600)
                    path.write_text(secrets.token_urlsafe(24))
                token = path.read_text().strip()
        if not re.fullmatch("[!-~]+", token):
            raise CabKgcError(
                f"A token must be ASCII without spaces. Set {TOKEN_VARIABLE} to one that is."
            )
        return token

    def read_last_port(self) -> int:
        """Return the port of the previous run, or 0 if none is saved."""
        text = path.read_text() if (path := self._directory / "port").exists() else ""
        return int(text) if text.isdecimal() and int(text) < 2**16 else 0

    def save_port(self, port: int) -> None:
        """Save `port` as the preferred port for the next run."""
        self._prepare_path("port").write_text(str(port))

    def resolve_verdict_path(self, requested_path: str | os.PathLike[str] | None) -> Path:
        """Return the path of the verdict file, which must be outside the model directory."""
        if requested_path is None:
            return self._prepare_path("verdicts.csv")
        path = Path(requested_path).expanduser().resolve()
        if (
            self.model_source
            and contains_model(Path(self.model_source))
            and path.is_relative_to(Path(self.model_source).resolve())
        ):
            raise CabKgcError(
                f"The verdict file {requested_path} is in the model's directory, which is never "
                "modified. Give --verdicts a path outside it."
            )
        return path

    def get_history_path(self, verdict_path: Path) -> Path:
        """Return the path of the change log for the verdict file at `verdict_path`."""
        return self._prepare_path(f"history-{_hash_text(str(verdict_path))}.jsonl")

    def _prepare_path(self, name: str) -> Path:
        """Create the directory if necessary, and return the path of the file `name` in it."""
        try:
            self._directory.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise CabKgcError(
                f"Cannot make {self._directory}: {error.strerror}. Set {HOME_VARIABLE} to a "
                "directory that you can write to."
            ) from error
        return self._directory / name


def _hash_text(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:12]
