"""Progress bars, with a time estimate, on standard error. TQDM_DISABLE=1 hides them."""

import sys
import time
from collections.abc import Callable
from contextvars import ContextVar
from threading import Lock
from typing import Any, Self

from tqdm.auto import tqdm

DISPLAY_DELAY_SECONDS = 1
# If set, it is called with (label, completed, total, unit) instead of drawing the bars of the
# current thread's jobs. It may raise to cancel a job.
PROGRESS_CALLBACK: ContextVar[Callable[[str, int, int, str], None] | None] = ContextVar(
    "watcher", default=None
)


def create_progress_bar(label: str, total: int, unit: str, **options: Any) -> "tqdm[Any]":
    """Create a tqdm bar for `total` steps of `unit`. `options` are passed to tqdm."""
    # A log file records every redraw, so it is refreshed less often.
    interval_seconds = 0.2 if sys.stderr.isatty() else 15
    return tqdm(desc=label, total=total, unit=f" {unit}", mininterval=interval_seconds, **options)


class Progress:
    """A thread-safe progress counter that shows a bar only after `DISPLAY_DELAY_SECONDS`.

    Creating the bar immediately would add latency to a single query.
    """

    def __init__(self, label: str, total: int, unit: str) -> None:
        self._bar_arguments = label, total, unit
        self._start_time = time.monotonic()
        self._lock = Lock()
        self._completed_steps, self._callback = 0, PROGRESS_CALLBACK.get()
        self._bar: tqdm[Any] | None = None

    def update(self, steps: int) -> None:
        """Record that `steps` more steps have completed."""
        with self._lock:
            self._completed_steps += steps
            if self._callback:
                label, total, unit = self._bar_arguments
                self._callback(label, self._completed_steps, total, unit)
            elif self._bar is not None:
                self._bar.update(steps)
            elif time.monotonic() - self._start_time > DISPLAY_DELAY_SECONDS:
                self._bar = create_progress_bar(*self._bar_arguments, initial=self._completed_steps)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
