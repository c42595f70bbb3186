"""The Transformers pipeline for the task "tail-prediction"."""

import logging
from typing import Any

import torch
from transformers import Pipeline

from cabkgc_hf.checkpoint.files import HUB_OPTIONS
from cabkgc_hf.graph.triples import EncodedTriple
from cabkgc_hf.inference.answers import PREDICTION_OPTIONS, Predictor
from cabkgc_hf.inference.loading import Checkpoint
from cabkgc_hf.inference.probabilities import format_cold_start_note
from cabkgc_hf.inference.results import Answer
from cabkgc_hf.models.context.queries import OPEN_SLOT, is_single_query, to_query_list
from cabkgc_hf.models.modeling_cabkgc import CabKgcForTailPrediction
from cabkgc_hf.models.processing_cabkgc import CabKgcProcessor
from cabkgc_hf.runtime.hub import PrivateHubMixin
from cabkgc_hf.tasks.model_input import DATA_SOURCE_OPTIONS, resolve_model

logger = logging.getLogger(__name__)

TASK = "tail-prediction"


class TailPredictionPipeline(PrivateHubMixin, Pipeline):
    """Rank the answers to link prediction queries.

    One query gives a list of answers, best first. A batch of queries gives a list of such lists.

    The call options are `batch_size` and these options of `predict`: `top_k`, `include_known`,
    `explain`, `one_end`, `candidates`, `types` and `match_types`.
    """

    model: CabKgcForTailPrediction
    processor: CabKgcProcessor
    _load_processor: Any = True
    _load_image_processor: Any = False
    _load_video_processor: Any = False
    _load_feature_extractor: Any = False
    _load_tokenizer: Any = False

    def __init__(self, model: Any, *args: Any, **options: Any) -> None:
        """Create the pipeline.

        Args:
            model: The model. Without the option `processor`, it may be anything that `load`
                accepts, including a data source.
            *args: Passed to `transformers.Pipeline`.
            **options: The options of `transformers.Pipeline`, defaults for the call options, and,
                without `processor`, the options of `load`.
        """
        if options.get("processor") is None:
            load_options = {
                name: options.pop(name)
                for name in ("revision", *DATA_SOURCE_OPTIONS)
                if name in options
            }
            checkpoint = resolve_model(model, load_options)
            model, options["processor"] = checkpoint.model, checkpoint.processor
        if options.get("device") is None and not torch.cuda.is_available():
            # Like the other commands, select no accelerator but CUDA. The base class would move
            # the model, which may be shared, to MPS. It must get no `device` with a device map.
            options["device"] = None if getattr(model, "hf_device_map", None) else model.device
        super().__init__(model, *args, **options)
        self._checkpoint = Checkpoint(self.model, self.processor)
        self._has_warned_cold_start = False

    def __call__(self, inputs: Any, *, batch_size: int | None = None, **options: Any) -> Any:  # type: ignore[override]
        """Answer one query or a batch of queries.

        Args:
            inputs: One query, as in `predict`, or a list, iterator, table or data set of queries.
            batch_size: The number of queries scored at once.
            **options: The call options that the class docstring lists.

        Returns:
            A list of `Answer`s for one query, or a list of such lists for a batch.
        """
        # All queries form one input. The base class would pad and stack them one by one,
        # whereas the predictor shares work between queries with the same head.
        options = self._forward_params | self._sanitize_parameters(**options)[1]
        options["batch_size"] = batch_size or self._batch_size
        answers = self.postprocess(self._forward(self.preprocess(inputs), **options))
        return answers[0] if is_single_query(inputs) else answers

    def _sanitize_parameters(self, **options: Any) -> tuple[dict, dict, dict]:
        for ignored_option in ("num_workers", *HUB_OPTIONS):  # `pipeline` forwards these too
            options.pop(ignored_option, None)
        if unknown := options.keys() - {*PREDICTION_OPTIONS}:
            raise TypeError(
                f"Unknown option {unknown.pop()!r}. Use {', '.join(PREDICTION_OPTIONS)}."
            )
        return {}, options, {}

    def preprocess(self, input_: Any, **_: Any) -> Any:
        """Convert each query to integer ids."""
        return [self.processor.encode_query(query) for query in to_query_list(input_)]

    def _forward(self, input_tensors: Any, **options: Any) -> Any:
        self._warn_cold_start(input_tensors)
        return Predictor(self._checkpoint, options.pop("one_end", False))(input_tensors, **options)

    def _warn_cold_start(self, queries: list[EncodedTriple]) -> None:
        """Log the first cold-start note only. The lists of answers have no field for a note."""
        for entity, relation, _ in () if self._has_warned_cold_start else queries:
            if relation != OPEN_SLOT and (
                note := format_cold_start_note(self.processor.snapshot, entity, relation)
            ):
                logger.warning("%s", note)
                self._has_warned_cold_start = True
                return

    def postprocess(self, model_outputs: Any, **_: Any) -> list[list[Answer]]:
        """Return `model_outputs` unchanged, since `_forward` already formats the answers."""
        return model_outputs

    def _save_locally(self, save_directory: Any, **kwargs: Any) -> None:
        """Save the model and processor. The base method omits the graph and adds remote code."""
        self.model.save_pretrained(save_directory, **kwargs)
        self.processor.save_pretrained(save_directory)
