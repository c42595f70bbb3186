"""Keep process-wide locks usable in the child of `os.fork`."""

import os
import sys
from functools import cached_property
from threading import RLock
from typing import Any


def hold_during_fork(lock: Any) -> None:
    """Make a fork wait for `lock`, so that no child inherits it in the locked state.

    Locks are acquired in reverse order of registration: register an inner lock first.
    """
    if sys.platform != "win32":
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )


def _reset_cached_property_locks() -> None:
    """Replace the lock of each `cached_property`, which in Python 3.11 all instances share."""
    for name, module in list(sys.modules.items()):
        for member in vars(module).values() if name.startswith("cabkgc_hf.") else ():
            for attribute in vars(member).values() if isinstance(member, type) else ():
                if isinstance(attribute, cached_property):
                    vars(attribute)["lock"] = RLock()


if sys.platform != "win32" and sys.version_info < (3, 12):
    os.register_at_fork(after_in_child=_reset_cached_property_locks)
