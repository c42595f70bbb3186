"""Atomic writes of output files and directories, which never overwrite unrelated data."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.runtime.staging import (
    NEW_DIRECTORY,
    StagingDirectory,
    remove_abandoned_directories,
    replace_atomically,
)


def check_output_directory(
    path: str | os.PathLike[str], overwrite: bool, marker_file: str, owned_patterns: Sequence[str]
) -> None:
    """Raise a CabKgcError if the output directory cannot be written. This has no side effects.

    Call it before a long computation, so that it fails early.

    Args:
        path: The output directory.
        overwrite: Whether a previous output may be replaced.
        marker_file: The name of a file that every output of this type contains. A non-empty
            directory without it is never replaced, even with `overwrite`.
        owned_patterns: Glob patterns of the entries that may be deleted. A directory with any other
            entry is never replaced. "logs" matches that subdirectory with all of its contents, and
            "logs/*.txt" only those files.
    """
    target = _resolve_path(path)
    with _translate_write_errors(path):
        _check_existing_directory(target, str(path), overwrite, marker_file, owned_patterns)
        _check_parent(target, str(path))
    if Path.cwd().is_relative_to(target):
        raise CabKgcError(
            f"The output {path} holds the working directory, which cannot be replaced. "
            "Name a new directory inside it."
        )


@contextmanager
def write_directory_atomically(
    path: str | os.PathLike[str], overwrite: bool, marker_file: str, owned_patterns: Sequence[str]
) -> Iterator[Path]:
    """Yield an empty directory that is renamed to `path` if the block exits without an error.

    The parameters are those of `check_output_directory`.
    """
    check_output_directory(path, overwrite, marker_file, owned_patterns)

    def check_target(target: Path) -> None:
        _check_existing_directory(target, str(path), overwrite, marker_file, owned_patterns)

    with _stage_output(path, NEW_DIRECTORY, check_target) as staged_path:
        staged_path.mkdir()
        yield staged_path


def check_output_file(path: str | os.PathLike[str], overwrite: bool) -> None:
    """Raise a CabKgcError if the output file cannot be written. This has no side effects."""
    target = _resolve_path(path)
    with _translate_write_errors(path):
        if target.exists() and not target.is_file():
            raise CabKgcError(f"The output {path} exists and is not a file. Choose another name.")
        if target.exists() and not overwrite:
            raise CabKgcError(
                f"The output {path} exists. Choose another name, or replace it with --overwrite."
            )
        _check_parent(target, str(path))


@contextmanager
def write_file_atomically(
    path: str | os.PathLike[str],
    overwrite: bool,
    check_existing: Callable[[], object] | None = None,
) -> Iterator[Path]:
    """Yield a temporary file path that is renamed to `path` if the block exits without an error.

    Args:
        path: The output file.
        overwrite: Whether an existing file may be replaced.
        check_existing: Called just before an existing file is replaced. It raises to prevent that.
    """
    check_output_file(path, overwrite)

    def check_target(target: Path) -> None:
        check_output_file(path, overwrite)
        if check_existing and target.exists():
            check_existing()

    with (
        _stage_output(path, Path(path).name, check_target) as staged_path,
        _translate_write_errors(path),
    ):
        yield staged_path


def match_permissions(reference_file: Path, pattern: str) -> None:
    """Copy the mode of `reference_file` to the files in its directory that match `pattern`.

    safetensors writes through a temporary file, which only its owner may read.
    """
    for file in reference_file.parent.glob(pattern):
        shutil.copymode(reference_file, file)


@contextmanager
def _stage_output(
    path: str | os.PathLike[str], name: str, check_target: Callable[[Path], None]
) -> Iterator[Path]:
    """Yield a path called `name` in a staging directory, and move it to `path` after the block.

    `check_target` runs just before the move, since `path` may have been created in the meantime.
    """
    target = _resolve_path(path)
    with ExitStack() as stack:
        with _translate_write_errors(path):
            target.parent.mkdir(parents=True, exist_ok=True)
            remove_abandoned_directories(target.parent)
            # A sibling is on the same file system, so nothing is copied.
            staging = stack.enter_context(StagingDirectory(target.parent))
        staged_path = staging.path / name
        yield staged_path
        try:
            check_target(target)
            replace_atomically(staged_path, target)
        except (CabKgcError, OSError) as error:
            staging.keep()
            raise CabKgcError(
                f"The new output is kept in {staged_path}, not in {path}. {error}"
            ) from error


@contextmanager
def _translate_write_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise CabKgcError(f"Cannot write {path}: {reason}. Choose another.") from error


def _check_parent(target: Path, display_path: str) -> None:
    parent = next(directory for directory in target.parents if directory.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
        raise CabKgcError(
            f"Cannot write {display_path}: {parent} is not a writable directory. "
            "Choose another output."
        )


def _resolve_path(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.realpath(Path(path).expanduser()))


def _check_existing_directory(
    target: Path,
    display_path: str,
    overwrite: bool,
    marker_file: str,
    owned_patterns: Sequence[str],
) -> None:
    if not target.exists():
        return
    if not target.is_dir():
        raise CabKgcError(f"The output {display_path} exists and is a file. Name a directory.")
    if not any(target.iterdir()):
        return
    if not (target / marker_file).is_file():
        raise CabKgcError(
            f"The output {display_path} exists and is not an earlier output "
            f"(it has no {marker_file}), so even --overwrite does not replace it. "
            "Choose another directory."
        )
    if not overwrite:
        raise CabKgcError(
            f"The output {display_path} exists. "
            "Choose another directory, or replace it with --overwrite."
        )
    if unowned_entry := next(_iter_unowned_entries(target, owned_patterns), None):
        raise CabKgcError(
            f"Replacing {display_path} would delete {unowned_entry.relative_to(target)}, "
            "which is no part of an earlier output. Move it, or choose another output."
        )


def _iter_unowned_entries(directory: Path, owned_patterns: Sequence[str]) -> Iterator[Path]:
    split_patterns = [pattern.partition("/") for pattern in owned_patterns]
    for entry in directory.iterdir():
        subpatterns = [rest for first, _, rest in split_patterns if fnmatchcase(entry.name, first)]
        if "" in subpatterns:
            continue
        if subpatterns and entry.is_dir():
            yield from _iter_unowned_entries(entry, subpatterns)
        else:
            yield entry
