"""Staging directories for outputs, and durable replacement that preserves permissions.

An output is written in a temporary `.cabkgc-*` directory and then moved to its target. The writer
holds a file lock, which the operating system releases when the process dies, so that directories
left by killed processes can be removed. While it holds the lock, the writer creates a marker file
with its host name. A directory without that marker is never removed by another process.
"""

import ctypes
import errno
import logging
import os
import secrets
import shutil
import socket
import stat
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

from filelock import FileLock

logger = logging.getLogger(__name__)


NEW_DIRECTORY, OLD_DIRECTORY = "new", "old"  # in the staging directory
AT_FDCWD, RENAME_EXCHANGE = -100, 2  # from Linux's fcntl.h and fs.h
# Windows cannot open a directory, and some file systems cannot fsync one.
_DIRECTORY_FSYNC_ERRNOS = errno.EACCES, errno.EBADF, errno.EINVAL, errno.ENOTSUP


STAGING_PREFIX = ".cabkgc-"
# Some network file systems keep locks per host, so another host's writer may seem to be dead.
MIN_REMOTE_AGE_SECONDS = 24 * 3600


def replace_atomically(new: Path, target: Path) -> None:
    """Move `new` to `target` durably, keeping the permissions of an existing `target`.

    Args:
        new: A file or directory in a staging directory on the same file system as `target`. The
            previous `target` may be moved into that staging directory.
        target: The destination path.
    """
    if target.exists():
        _inherit_permissions(new, target)
    for path in (*new.rglob("*"), new):
        _fsync_path(path)
    if new.is_dir():
        _replace_directory(new, target, new.parent / OLD_DIRECTORY)
    else:
        new.replace(target)
    _fsync_path(target.parent)


def _inherit_permissions(new: Path, old: Path) -> None:
    """Copy permissions recursively from `old` to `new`, matching entries by name.

    An entry that `old` lacks gets the permissions of the most restricted file in `old`.
    """
    if new.is_dir():
        files = [entry for entry in old.iterdir() if entry.is_file()]
        most_restricted_file = min(files, key=lambda file: _get_mode(file) & 0o077, default=None)
        for entry in new.iterdir():
            old_entry = old / entry.name
            if old_entry.exists() and old_entry.is_dir() == entry.is_dir():
                _inherit_permissions(entry, old_entry)
            elif most_restricted_file:
                for file in filter(Path.is_file, (entry, *entry.rglob("*"))):
                    _copy_permissions(most_restricted_file, file)
    _copy_permissions(old, new)


def _copy_permissions(old: Path, new: Path) -> None:
    shutil.copystat(old, new)  # on Linux, with the access control list
    os.utime(new)  # copystat also copied the timestamps
    if (group := old.stat().st_gid) != new.stat().st_gid:
        try:
            shutil.chown(new, group=group)
        except OSError:  # do not grant the old group's permissions to a different group
            new.chmod(_get_mode(new) & ~stat.S_IRWXG)


def _get_mode(path: Path) -> int:
    return stat.S_IMODE(path.stat().st_mode)


def _fsync_path(path: Path) -> None:
    try:
        # Windows flushes only what is open for writing.
        descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if not (path.is_dir() and error.errno in _DIRECTORY_FSYNC_ERRNOS):
            raise


def _exchange_paths(first: Path, second: Path) -> bool:
    """Swap two paths atomically, and return False if the OS or the file system cannot."""
    if sys.platform != "linux" or not hasattr(libc := ctypes.CDLL(None), "renameat2"):
        return False
    return not libc.renameat2(AT_FDCWD, bytes(first), AT_FDCWD, bytes(second), RENAME_EXCHANGE)


def _replace_directory(new: Path, target: Path, old: Path) -> None:
    if _exchange_paths(new, target):
        return
    try:
        if target.exists():
            target.rename(old)
        new.rename(target)
    except BaseException:
        if old.exists() and not target.exists():
            old.rename(target)
        raise


class StagingDirectory:
    """A locked directory in `parent`, which is removed on exit unless `keep` was called."""

    def __init__(self, parent: Path, name: str | None = None) -> None:
        self.path = parent / (name or STAGING_PREFIX + secrets.token_hex(6))
        # The random stem cannot collide with the name of a staged file.
        self._marker_path = self.path / f"{self.path.name}.host"
        self._lock_path = self.path / f"{self.path.name}.lock"
        self._lock = FileLock(self._lock_path, timeout=0)
        self._is_kept = False

    def __enter__(self) -> Self:
        # On Windows, mode 0o700 sets an owner-only ACL, which files keep when they are moved out.
        self.path.mkdir(0o777 if sys.platform == "win32" else 0o700)
        with suppress(OSError, NotImplementedError):  # the file system may not support locks
            self._lock.acquire()
            self._marker_path.write_bytes(os.fsencode(socket.gethostname()))
        return self

    def __exit__(self, *_: object) -> None:
        self._release(remove_contents=not self._is_kept)

    def keep(self) -> None:
        """Exempt the contents from removal, by this process and by any other."""
        self._is_kept = True
        with suppress(OSError):
            self._marker_path.unlink()

    def remove_if_abandoned(self) -> None:
        """Remove the directory if its writer has died.

        Raises:
            OSError: If the directory has no marker, or if its writer holds the lock.
        """
        is_local = self._marker_path.read_bytes() == os.fsencode(socket.gethostname())
        if is_local or time.time() - self._marker_path.stat().st_mtime > MIN_REMOTE_AGE_SECONDS:
            self._lock.acquire()
            self._release(remove_contents=self._marker_path.exists())  # `keep` may have run

    def _release(self, remove_contents: bool) -> None:
        with suppress(OSError):
            if remove_contents:
                self._remove_contents()
        self._lock.release()
        with suppress(OSError):
            self._lock_path.unlink(missing_ok=True)
            self.path.rmdir()  # fails unless it is empty

    def _remove_contents(self) -> None:
        old, new = self.path / OLD_DIRECTORY, self.path / NEW_DIRECTORY
        if old.is_dir() and new.is_dir():  # interrupted between the two renames of a replacement
            logger.warning(
                "An interrupted save left the previous output in %s and its replacement in %s. "
                "Move out the one that you need, and delete %s.",
                old,
                new,
                self.path,
            )
            self.keep()
            return
        for entry in set(self.path.iterdir()) - {self._marker_path, self._lock_path}:
            if entry.is_dir():
                shutil.rmtree(entry)
            else:
                entry.unlink()
        self._marker_path.unlink(missing_ok=True)  # last, so an interrupted removal is retried


def remove_abandoned_directories(parent: Path) -> None:
    """Remove the current user's staging directories in `parent` whose writers have died."""
    for path in parent.glob(f"{STAGING_PREFIX}*"):
        with suppress(OSError, NotImplementedError):
            # Another user could replace their directory with a symbolic link during the removal.
            is_owner = sys.platform == "win32" or path.lstat().st_uid == os.geteuid()
            if is_owner and not path.is_symlink():
                StagingDirectory(parent, path.name).remove_if_abandoned()
