import errno
import multiprocessing
import os
import signal
import socket
import stat
import sys
from pathlib import Path

import pytest
from filelock import BaseFileLock

from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.runtime import staging
from cabkgc_hf.runtime.atomic_write import (
    check_output_directory,
    write_directory_atomically,
    write_file_atomically,
)

OUTPUT_PATTERNS = ("marker", "stale")


def read_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_text() for path in files}


@pytest.fixture
def existing_output(tmp_path):
    with write_directory_atomically(
        tmp_path / "runs" / "out", False, "marker", OUTPUT_PATTERNS
    ) as directory:
        (directory / "marker").write_text("old")
        (directory / "stale").write_text("old")
    return tmp_path / "runs" / "out"


def test_overwrite_replaces_entire_directory(existing_output):
    with pytest.raises(CabKgcError, match="--overwrite"):
        check_output_directory(existing_output, False, "marker", OUTPUT_PATTERNS)
    with write_directory_atomically(existing_output, True, "marker", OUTPUT_PATTERNS) as directory:
        (directory / "marker").write_text("new")
    assert read_files(existing_output) == {"marker": "new"}
    assert list(existing_output.parent.iterdir()) == [existing_output]


def test_interrupted_write_preserves_existing_output(existing_output):
    with (
        pytest.raises(KeyboardInterrupt),
        write_directory_atomically(existing_output, True, "marker", OUTPUT_PATTERNS) as directory,
    ):
        (directory / "marker").write_text("new")
        raise KeyboardInterrupt
    assert read_files(existing_output) == {"marker": "old", "stale": "old"}
    assert list(existing_output.parent.iterdir()) == [existing_output]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("..", "not an earlier output"),
        ("stale", "is a file"),
        ("stale/below", "not a writable directory"),
        (".", "working directory"),
    ],
)
def test_check_output_rejects_invalid_destination(existing_output, monkeypatch, path, message):
    monkeypatch.chdir(existing_output)
    with pytest.raises(CabKgcError, match=message):
        check_output_directory(path, True, "marker", OUTPUT_PATTERNS)


def test_concurrent_directory_write_preserves_both_outputs(tmp_path):
    output = tmp_path / "out"
    output.mkdir()
    staging = write_directory_atomically(output, True, "marker", OUTPUT_PATTERNS)
    with pytest.raises(CabKgcError, match="kept in"), staging as staged_path:
        (staged_path / "marker").write_text("ours")
        (output / "notes").write_text("theirs")
    assert (read_files(staged_path), read_files(output)) == (
        {"marker": "ours"},
        {"notes": "theirs"},
    )


def test_file_added_to_existing_output_during_write_is_preserved(tmp_path):
    output = tmp_path / "out"
    output.mkdir()
    (output / "ours").write_text("old")
    staging = write_directory_atomically(output, True, "ours", ["ours"])
    with pytest.raises(CabKgcError, match=r"would delete notes\.txt"), staging as directory:
        (directory / "ours").write_text("new")
        (output / "notes.txt").touch()
    assert (output / "notes.txt").exists() and (directory / "ours").read_text() == "new"


def test_output_pattern_matches_directory_or_individual_files(existing_output):
    (existing_output / "logs").mkdir()
    (existing_output / "logs" / "mine.md").touch()
    check_output_directory(existing_output, True, "marker", [*OUTPUT_PATTERNS, "log*"])
    with pytest.raises(CabKgcError, match=r"would delete logs.mine\.md"):
        check_output_directory(existing_output, True, "marker", [*OUTPUT_PATTERNS, "logs/*.txt"])


def test_concurrent_file_write_preserves_both_files(tmp_path):
    with (
        pytest.raises(CabKgcError, match="kept in"),
        write_file_atomically(tmp_path / "out", False) as staged_path,
    ):
        staged_path.write_text("ours")
        (tmp_path / "out").write_text("theirs")
    assert (staged_path.read_text(), (tmp_path / "out").read_text()) == ("ours", "theirs")


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_staging_is_private_and_replacement_inherits_permissions(existing_output):
    for path, permissions in (
        (existing_output, 0o750),
        (existing_output / "marker", 0o640),
        (existing_output / "stale", 0o600),
    ):
        path.chmod(permissions)
        os.utime(path, (0, 0))
    with write_directory_atomically(existing_output, True, "marker", OUTPUT_PATTERNS) as directory:
        assert get_mode(directory.parent) == 0o700
        (directory / "marker").write_text("new")
        (directory / "fresh").write_text("new")
    assert [get_mode(existing_output / name) for name in ("", "marker", "fresh")] == [
        0o750,
        0o640,
        0o600,
    ]
    assert (existing_output / "marker").stat().st_mtime > 0


def test_output_is_fsynced_before_rename(existing_output, monkeypatch):
    marker_at_fsync = {}

    def fake_fsync(descriptor):
        marker_at_fsync[os.fstat(descriptor).st_ino] = (existing_output / "marker").read_text()

    monkeypatch.setattr(os, "fsync", fake_fsync)
    with write_directory_atomically(existing_output, True, "marker", OUTPUT_PATTERNS) as directory:
        (directory / "marker").write_text("new")
    paths = existing_output / "marker", existing_output, existing_output.parent
    assert [marker_at_fsync[path.stat().st_ino] for path in paths] == ["old", "old", "new"]


def test_file_fsync_error_preserves_old_file_and_directory_fsync_error_is_ignored(
    existing_output, monkeypatch
):
    def replace_with_fsync_error(is_file_type, error_code):
        def fake_fsync(descriptor):
            if is_file_type(os.fstat(descriptor).st_mode):
                raise OSError(error_code, os.strerror(error_code))

        monkeypatch.setattr(os, "fsync", fake_fsync)
        with write_file_atomically(existing_output / "marker", True) as staged_path:
            staged_path.write_text("new")

    with pytest.raises(CabKgcError, match="kept in"):
        replace_with_fsync_error(stat.S_ISREG, errno.EIO)
    assert (existing_output / "marker").read_text() == "old"
    replace_with_fsync_error(stat.S_ISDIR, errno.EINVAL)
    assert (existing_output / "marker").read_text() == "new"


def kill_process():
    os.kill(os.getpid(), signal.SIGKILL)


def run_killed_save(output, before_commit):
    """Replace `output` in a child process, which `before_commit` kills or arranges to kill."""

    def save_output():
        with write_directory_atomically(output, True, "marker", OUTPUT_PATTERNS) as directory:
            (directory / "marker").write_text("new")
            before_commit()

    process = multiprocessing.get_context("fork").Process(target=save_output)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    (staging_directory,) = output.parent.glob(".cabkgc-*")
    return staging_directory


def write_sibling_file(output):
    with write_file_atomically(output.with_name("sibling"), True) as path:
        path.write_text("sibling")


def test_next_write_removes_staging_directory_of_killed_process(existing_output):
    run_killed_save(existing_output, kill_process)
    write_sibling_file(existing_output)
    assert {path.name for path in existing_output.parent.iterdir()} == {"out", "sibling"}
    assert read_files(existing_output) == {"marker": "old", "stale": "old"}


def test_staging_directory_of_live_writer_is_not_removed(existing_output):
    with write_directory_atomically(existing_output, True, "marker", OUTPUT_PATTERNS) as directory:
        (directory / "marker").write_text("new")
        write_sibling_file(existing_output)
        process = multiprocessing.get_context("fork").Process(
            target=write_sibling_file, args=(existing_output,)
        )
        process.start()
        process.join()
    assert process.exitcode == 0 and read_files(existing_output) == {"marker": "new"}


def test_staging_directory_of_another_host_is_removed_only_when_old(existing_output, monkeypatch):
    staging_directory = run_killed_save(existing_output, kill_process)
    monkeypatch.setattr(socket, "gethostname", lambda: "another-node")
    write_sibling_file(existing_output)
    assert (staging_directory / "new" / "marker").exists()
    for path in staging_directory.iterdir():
        os.utime(path, (0, 0))
    write_sibling_file(existing_output)
    assert not staging_directory.exists()


def test_kill_between_renames_preserves_old_and_new_output(existing_output, monkeypatch, caplog):
    monkeypatch.setattr(staging, "_exchange_paths", lambda *paths: False)  # as on macOS and Windows

    def kill_after_first_rename():
        Path.rename = lambda source, target: (os.replace(source, target), kill_process())  # noqa: PTH105

    staging_directory = run_killed_save(existing_output, kill_after_first_rename)
    for _ in range(2):
        write_sibling_file(existing_output)
    expected = {"old/marker": "old", "old/stale": "old", "new/marker": "new"}
    assert read_files(staging_directory) == expected
    assert caplog.text.count("An interrupted save") == 1 and str(staging_directory) in caplog.text


def test_kept_output_and_unmarked_directory_are_not_removed(tmp_path):
    (tmp_path / ".cabkgc-notes").mkdir()
    with (
        pytest.raises(CabKgcError, match="kept in"),
        write_file_atomically(tmp_path / "out", False) as staged_path,
    ):
        staged_path.write_text("ours")
        (tmp_path / "out").touch()
    write_sibling_file(tmp_path / "out")
    assert staged_path.read_text() == "ours" and (tmp_path / ".cabkgc-notes").exists()


def test_write_succeeds_without_file_lock_support(existing_output, monkeypatch):
    def acquire_lock(lock):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(BaseFileLock, "acquire", acquire_lock)
    write_sibling_file(existing_output)
    assert {path.name for path in existing_output.parent.iterdir()} == {"out", "sibling"}


def test_staging_directory_inherits_acl_on_windows(tmp_path, monkeypatch):
    """On Windows, `os.mkdir` ignores every mode except 0o700, which sets an owner-only ACL."""
    modes, make_directory = [], os.mkdir
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr(os, "mkdir", lambda path, mode: (modes.append(mode), make_directory(path)))
        patch.setattr(staging, "_fsync_path", lambda path: None)
        write_sibling_file(tmp_path / "out")
    assert modes and 0o700 not in modes
