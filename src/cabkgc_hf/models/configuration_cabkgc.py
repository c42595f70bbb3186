"""The model's configuration."""

from collections.abc import Sequence
from typing import Any, ClassVar

from transformers import AutoConfig, PreTrainedConfig

from cabkgc_hf.checkpoint.format import FORMAT_VERSION, MODEL_TYPE, check_format_version
from cabkgc_hf.checkpoint.migrations import ADDED_CONFIG_FIELDS, migrate_config
from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.models.entity_labels import EntityIndices, EntityLabels
from cabkgc_hf.runtime.hub import PrivateHubMixin

OBJECTIVES = ("softmax", "sampled_softmax", "margin")
FLOAT_FIELD_BOUNDS = {
    "complex_embedding_scale": (0.1, 100),
    "bi_encoder_input_scale": (0.1, 100),
    "initial_retriever_weight": (0, 100),
}


class CabKgcConfig(PrivateHubMixin, PreTrainedConfig):
    """The model's hyperparameters. `CabKgcProcessor.default_config()` sets them for a graph.

    `id2label` maps a column of the logits to its entity id, and `label2id` is its inverse. The ids
    are saved with the weights, so both are None in a config that is loaded without its model.
    """

    model_type: ClassVar[str] = MODEL_TYPE
    sub_configs: ClassVar[Any] = {"encoder_config": AutoConfig}

    format_version: int = FORMAT_VERSION
    weights_format: int = FORMAT_VERSION  # older until a migrated model is saved again
    num_entities: int = 1
    num_relations: int = 2  # inverses included
    # These identify the weights saved with this config, and the processor they were trained with.
    weights_fingerprint: int | None = None
    processor_fingerprint: int | None = None

    # The names of the retrievers (by default, those enabled by the fields below) and of the
    # features that they pass to the reranker. Both are set on saving.
    parts: list[str] | None = None
    encoder_columns: list[str] | None = None

    # The paper's text encoder. If it is set, the context encoder and ComplEx are not built.
    encoder_config: Any = None
    pretrained_encoder: str | None = None  # the checkpoint that initializes the text encoder

    # The dimensions of the name embeddings and of the default retrievers: the context encoder
    # (reader), ComplEx (product) and the text bi-encoder (matcher). 0 disables a retriever.
    name_width: int = 0
    reader_width: int = 64
    product_width: int = 256
    matcher_width: int = 0
    n3_weight: float = 0.05
    # ComplEx's embeddings are the stored weights times this factor. Under Adam that multiplies the
    # learning rate, so that one rate suits all retrievers.
    complex_embedding_scale: float = 6.0
    bi_encoder_input_scale: float = 10.0  # the same for the unit vectors that its MLPs read
    proposals: int = 36  # retrieved candidates with one retriever; each further one adds 12

    # The reranker's graph features and hidden size. Without features there is no reranker.
    evidence_columns: Sequence[str] = ()
    gate_width: int = 48
    initial_retriever_weight: float = 0.3  # in the prior, where the pretrained reranker's is 1
    # The same for the pretrained reranker, whose logits the trained reranker corrects.
    shared_columns: Sequence[str] = ()
    shared_gate_width: int = 64
    pretrained_shared_gate: bool = True  # whether a new model loads the bundled weights

    objective: str = "sampled_softmax"
    num_negatives: int = 1536  # sampled per batch
    negatives_by_popularity: float = 0.5  # the fraction sampled by degree; the rest is uniform
    margin: float = 1.0

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """Build a config from `config_dict`, migrating it if it has format version 1."""
        if config_dict.get("format_version") == 1:
            config_dict = migrate_config(config_dict)
        elif config_dict.get("format_version") == 2:
            config_dict = config_dict | {"format_version": FORMAT_VERSION}
        return super().from_dict(ADDED_CONFIG_FIELDS | config_dict, **kwargs)

    def __post_init__(self, **kwargs: Any) -> None:
        check_format_version(self.format_version)
        self.evidence_columns = list(self.evidence_columns or ())
        self.shared_columns = list(self.shared_columns) if self.evidence_columns else []
        if self.parts == [] and not self.shared_columns:
            raise CabKgcError("A model without an encoder needs evidence and the shared gate.")
        if self.objective not in OBJECTIVES:
            raise CabKgcError(
                f"Unknown objective {self.objective!r}. Choose from {', '.join(OBJECTIVES)}."
            )
        if self.num_negatives < 1:
            raise CabKgcError(f"num_negatives must be at least 1, not {self.num_negatives}.")
        if self.product_width % 2 or self.reader_width % 2:
            raise CabKgcError(
                f"product_width and reader_width must be even, not {self.product_width} and "
                f"{self.reader_width}."
            )
        if self.encoder_config is None and not (self.reader_width or self.product_width):
            raise CabKgcError("reader_width and product_width are both 0. Keep one of the two.")
        for name, minimum in ("matcher_width", 0), ("proposals", 4):
            if (value := getattr(self, name)) < minimum:
                raise CabKgcError(f"{name} must be at least {minimum}, not {value}.")
        for name, (low, high) in FLOAT_FIELD_BOUNDS.items():
            if not (isinstance(value := getattr(self, name), int | float) and low <= value <= high):
                raise CabKgcError(
                    f"{name} must be at least {low} and at most {high}, not {value!r}."
                )
        if isinstance(self.encoder_config, dict):
            self.encoder_config = AutoConfig.for_model(
                **{"model_type": "bert"} | self.encoder_config
            )
        # The base class would copy the labels to a dict, or create two placeholder labels.
        if isinstance(labels := self.id2label, dict):
            super().__post_init__(**kwargs)
        else:
            self.id2label = None
            super().__post_init__(**kwargs)
            self.label2id, self.id2label = None, labels

    def __setattr__(self, name: str, value: Any) -> None:
        # The base class accepts only dicts for these two fields.
        if name == "id2label" and isinstance(value, EntityLabels):
            vars(self).update(id2label=value, label2id=EntityIndices(value.ids))
        elif name == "label2id" and isinstance(value, EntityIndices):
            vars(self).update(label2id=value)
        else:
            super().__setattr__(name, value)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields, without `id2label` and `label2id` unless a user set them to dicts."""
        return {
            name: value
            for name, value in super().to_dict().items()
            if name not in ("id2label", "label2id") or isinstance(value, dict)
        }
