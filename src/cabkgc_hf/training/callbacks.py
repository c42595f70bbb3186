"""`Trainer` callbacks for early stopping and progress reporting."""

import logging
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
from transformers import TrainerCallback

from cabkgc_hf.runtime.progress import DISPLAY_DELAY_SECONDS, create_progress_bar

logger = logging.getLogger(__name__)


# In its first epochs a model predicts the most frequent answers for every query, so its ranks
# plateau long before it converges. Only the loss shows that, so it is monitored too.
MONITORED_METRICS = ("eval_mrr", "eval_hits@1", "eval_hits@3", "eval_hits@10", "eval_loss")
CONVERGENCE_TOLERANCE, CONVERGENCE_WINDOW = 1e-3, 3


ESTIMATE_AFTER_SECONDS = 5
LONG_RUN_SECONDS = 120


class ConvergenceCallback(TrainerCallback):
    """Implements the paper's stopping rule: stop once the metrics are stable to three decimals.

    It is stateless and reads the Trainer's log, so a resumed run stops at the same epoch.
    """

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Stop if the last `CONVERGENCE_WINDOW` evaluations are within `CONVERGENCE_TOLERANCE`."""
        latest = [entry for entry in state.log_history if "eval_loss" in entry][
            -CONVERGENCE_WINDOW:
        ]
        values = [[entry.get(name, 0.0) for name in MONITORED_METRICS] for entry in latest]
        if (
            len(latest) == CONVERGENCE_WINDOW
            and np.ptp(values, axis=0).max() < CONVERGENCE_TOLERANCE
        ):
            control.should_training_stop = True


@dataclass(eq=False)
class StageProgressCallback(TrainerCallback):
    """Replaces the Trainer's default reporters, which write to standard output.

    Attributes:
        name: The stage's name.
    """

    name: str

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Open the progress bar at the current step."""
        self.bar = create_progress_bar(
            f"Training the {self.name}", state.max_steps, "steps", delay=DISPLAY_DELAY_SECONDS
        )
        self.bar.n = state.global_step
        self.first_step = state.global_step + 1  # this step includes setup time, so it is not timed

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Advance the bar, and log one time estimate if the stage exceeds `LONG_RUN_SECONDS`."""
        self.bar.update()
        if state.global_step == self.first_step:
            self.start_time: float | None = time.monotonic()
        elif (
            self.start_time
            and (elapsed := time.monotonic() - self.start_time) > ESTIMATE_AFTER_SECONDS
        ):
            self.start_time = None
            total_seconds = elapsed * state.max_steps / (state.global_step - self.first_step)
            if total_seconds > LONG_RUN_SECONDS:
                epochs = state.num_train_epochs
                logger.info(
                    "\nThis stage takes about %s an epoch, so %s for all %d.",
                    _format_duration(total_seconds / epochs),
                    _format_duration(total_seconds),
                    epochs,
                )
                if epochs > 1:
                    logger.info(
                        "To shorten it, stop with Ctrl-C and give fewer --epochs, with --overwrite."
                    )

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Show the validation MRR next to the bar."""
        self.bar.set_postfix_str(f"validation MRR {kwargs['metrics']['eval_mrr']:.3f}", False)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Close the progress bar."""
        self.bar.close()


def _format_duration(seconds: float) -> str:
    for unit, unit_seconds in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.0f} {unit}"
    return f"{seconds:.0f} seconds"
