"""A `Trainer` subclass for this package. `training/trainer_hook.py` applies it automatically.

It does only what the model, the collator and the processor cannot: it keeps pushes private, tells
them when training begins and ends, and keeps both queries of a triple in an evaluation.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from accelerate.utils import recursively_apply
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import has_length

from cabkgc_hf.models.modeling_cabkgc import CabKgcForTailPrediction
from cabkgc_hf.models.processing_cabkgc import CabKgcProcessor
from cabkgc_hf.runtime.card_usage import add_usage_section
from cabkgc_hf.runtime.hub import check_push
from cabkgc_hf.training.metrics import TrainerMetrics
from cabkgc_hf.training.run import TrainingRunCallback, find_model


def use_single_gpu(args: TrainingArguments) -> None:
    """Disable `DataParallel`, which would split the names and negatives that a batch shares.

    Under torchrun each process already has one GPU. `n_gpu` has no public setter; the Trainer
    writes the same private field for models that do not support `DataParallel`.
    """
    if args.n_gpu > 1:
        args._n_gpu = 1


class CabKgcTrainer(Trainer):
    """The class of any `Trainer` with this package's model or processor. See `patch_trainer`."""

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        """Create or find the repository for all pushes, including checkpoints. Default: private."""
        repo_id = self.args.hub_model_id or Path(self.args.output_dir or "").absolute().name
        self._check_repo(repo_id, token, private)
        # Before Transformers 5.23, the base methods have no parameter `private`.
        with self._override_args(hub_private_repo=not self._is_public_requested(private)):
            super().init_hf_repo(token)

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card_kwargs: Any,
    ) -> Any:
        """Push to the Hub, refusing a public repository unless one was explicitly requested."""
        if self.hub_model_id is not None:  # otherwise `init_hf_repo` will run the check
            self._check_repo(self.hub_model_id, token, private)
        with self._override_args(
            hub_private_repo=not self._is_public_requested(private),
            hub_revision=revision or self.args.hub_revision,
        ):
            return super().push_to_hub(commit_message, blocking, token, **card_kwargs)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """Write the model card and add a usage example."""
        super().create_model_card(*args, **kwargs)
        if self.is_world_process_zero() and isinstance(self.model, CabKgcForTailPrediction):
            add_usage_section(
                self.args.output_dir or "", self.hub_model_id or ".", self.args.hub_revision
            )

    @contextmanager
    def _override_args(self, **values: Any) -> Iterator[None]:
        """Set fields of `self.args` for the duration of the block."""
        original_values = {name: getattr(self.args, name) for name in values}
        vars(self.args).update(values)
        try:
            yield
        finally:
            vars(self.args).update(original_values)

    def _is_public_requested(self, private: bool | None) -> bool:
        return (self.args.hub_private_repo if private is None else private) is False

    def _check_repo(self, repo_id: str, token: str | None, private: bool | None) -> None:
        """Refuse an existing public repository, which `private=True` would leave public."""
        if self.is_world_process_zero() and not self._is_public_requested(private):
            token = token or self.args.hub_token
            check_push(repo_id, "model", public=False, overwrite=True, token=token)

    def create_accelerator_and_postprocess(self) -> None:
        """Restrict the process to one GPU, then create the accelerator."""
        use_single_gpu(self.args)  # called this early because the batch size depends on it
        super().create_accelerator_and_postprocess()

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Train the whole model, as `training/run.py` describes."""
        processor: Any = getattr(self.data_collator, "processor", self.processing_class)
        callbacks, run_callback = self.callback_handler.callbacks, None
        if isinstance(processor, CabKgcProcessor) and find_model(self.model) is not None:
            run = getattr(self.data_collator, "run", None)
            run_callback = TrainingRunCallback(processor, self.train_dataset, run)
            # After the callback that decides to log or save, and before any that reads the model.
            callbacks.insert(1, run_callback)
        try:
            return super().train(*args, **kwargs)
        finally:
            if run_callback:
                processor.training_snapshot = None
                self.remove_callback(run_callback)
            # The wrapper references the process group, whose threads run until it is released.
            if isinstance(self.model_wrapped, DistributedDataParallel):
                self.model_wrapped = self.model_wrapped.module
                self.accelerator.free_memory()

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Let the model apply label smoothing, since the Trainer's needs every entity's logit."""
        if self.args.label_smoothing_factor and isinstance(self.model, CabKgcForTailPrediction):
            self.label_smoother = None
            inputs = {**inputs, "smoothing": self.args.label_smoothing_factor}
        return super().compute_loss(model, inputs, *args, **kwargs)

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        """Compute the gradient norm only on logged steps.

        Without clipping only the log uses it, and it costs two passes over the entity embeddings.
        """
        state, step = self.state, self.state.global_step + 1
        is_skipped = self.args.logging_strategy == "steps" and 1 < step < state.max_steps
        if is_skipped and step % state.logging_steps:
            return grad_norm
        return super()._get_grad_norm(model, grad_norm)

    def get_train_dataloader(self) -> Any:
        """Return the training loader, keeping an incomplete batch if it is the only one."""
        batch_size, examples = self.args.train_batch_size * self.args.world_size, self.train_dataset
        with self._disable_drop_last(has_length(examples) and len(examples) < batch_size):
            return super().get_train_dataloader()

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """Return the evaluation loader, keeping an incomplete last batch."""
        with self._disable_drop_last():
            return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """Return the test loader, keeping an incomplete last batch."""
        with self._disable_drop_last():
            return super().get_test_dataloader(test_dataset)

    def _disable_drop_last(self, keep_last_batch: bool = True) -> AbstractContextManager[None]:
        """Disable `dataloader_drop_last` for the duration of the block if `keep_last_batch`."""
        drop_last = self.args.dataloader_drop_last and not keep_last_batch
        return self._override_args(dataloader_drop_last=drop_last)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Return one row of logits and one label for each query, of which a triple may have two."""
        loss, logits, labels = super().prediction_step(model, inputs, *args, **kwargs)
        if isinstance(labels, Tensor) and labels.ndim == 3:  # (examples, directions, answers)
            gather = partial(self._gather_queries, len(labels), labels.shape[1], loss)
            self.gather_function = partial(recursively_apply, gather)
            labels = labels[..., 0].flatten()
            metrics, ranked_model = self.preprocess_logits_for_metrics, find_model(self.model)
            if isinstance(metrics, TrainerMetrics) and ranked_model and isinstance(logits, Tensor):
                columns = inputs["head"], inputs["relation"], labels
                triples = np.stack([column.cpu().numpy() for column in columns], 1)
                logits = metrics.compute_ranks(ranked_model, logits, triples)
        return loss, logits, labels

    def _gather_queries(
        self, example_count: int, direction_count: int, loss: Tensor | None, rows: Tensor
    ) -> Tensor:
        """Gather `rows` from all processes, grouped by example.

        The Trainer truncates the last batch to one row per example, but a triple may have two.
        """
        # The Trainer also gathers the loss, repeated for each example of a full batch.
        is_loss = loss is not None and rows.ndim == 1 and bool((rows == loss).all())
        is_loss &= rows.is_floating_point()
        if is_loss or len(rows) != example_count * direction_count:
            return self.accelerator.gather_for_metrics(rows)
        by_example = rows.unflatten(0, (example_count, direction_count))
        return self.accelerator.gather_for_metrics(by_example).flatten(0, 1)
