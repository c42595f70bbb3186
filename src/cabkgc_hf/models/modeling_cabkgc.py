"""The Transformers model: its forward pass, saving and loading, and resizing for a new graph."""

from collections.abc import Mapping
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from cabkgc_hf.checkpoint.files import read_tensors, select_hub_options
from cabkgc_hf.checkpoint.format import FORMAT_VERSION, MODEL_MANIFEST
from cabkgc_hf.checkpoint.graph_file import read_entity_ids
from cabkgc_hf.checkpoint.migrations import migrate_weights
from cabkgc_hf.checkpoint.pretrained_weights import load_pretrained_state
from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.features.schema import FeatureSchema
from cabkgc_hf.models import candidates
from cabkgc_hf.models.calibrator import Calibrator
from cabkgc_hf.models.candidates import CandidateOptions, CandidateSet
from cabkgc_hf.models.configuration_cabkgc import CabKgcConfig
from cabkgc_hf.models.context.snapshot import GraphSnapshot, SnapshotReference
from cabkgc_hf.models.direction_fusion import DirectionFusion
from cabkgc_hf.models.entity_labels import EntityLabels, drop_label_tensors
from cabkgc_hf.models.losses import smooth_answer_labels
from cabkgc_hf.models.reranker import PretrainedReranker, Reranker
from cabkgc_hf.models.retrievers.base import RetrieverInputs
from cabkgc_hf.models.retrievers.ensemble import Negatives, RetrieverEnsemble
from cabkgc_hf.runtime import process_group
from cabkgc_hf.runtime.arrays import compute_fingerprint
from cabkgc_hf.runtime.atomic_write import match_permissions
from cabkgc_hf.runtime.devices import disable_autocast
from cabkgc_hf.runtime.hub import PrivateHubMixin

NEW_ROW_NOISE_STD = 1e-4


class CabKgcPreTrainedModel(PrivateHubMixin, PreTrainedModel):
    """Base class that saves and loads the weights, and verifies that they match the config."""

    config: CabKgcConfig
    retriever: RetrieverEnsemble
    calibrator: Calibrator
    fingerprint: Tensor
    # These modules are small, and in half precision their scores would tie.
    _keep_in_fp32_modules_strict: ClassVar[Any] = ["reranker", "calibrator", "direction_fusion"]  # type: ignore[misc]

    def __init__(self, config: CabKgcConfig) -> None:
        super().__init__(config)
        # It is also saved in the config, to detect weights and a config from different runs.
        self.register_buffer("fingerprint", torch.tensor(0))

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Load a model from safetensors, raising a CabKgcError if it does not match its config."""
        name = pretrained_model_name_or_path
        return_loading_info = kwargs.pop("output_loading_info", False)
        kwargs.setdefault("use_kernels", False)  # on CUDA, it would download code from the Hub
        # No pickle is read. Weights with mismatched shapes are reported, and rejected below.
        kwargs |= {"use_safetensors": True, "ignore_mismatched_sizes": True}
        kwargs |= {"output_loading_info": True}
        loaded: Any = super().from_pretrained(name, *args, **kwargs)
        model, loading_info = loaded
        unloaded_keys = [
            *loading_info["missing_keys"],
            *(key for key, *_ in loading_info["mismatched_keys"]),
        ]
        expected = model.config.weights_fingerprint
        if "fingerprint" not in unloaded_keys and expected not in (None, int(model.fingerprint)):
            raise CabKgcError(
                f"The weights in {name} come from another run than its config. Copy all of the "
                "model's files from one place."
            )
        if unloaded_keys:
            raise CabKgcError(
                f"The weights in {name} do not fit the config: {unloaded_keys[0]} is missing or "
                "has the wrong shape. Use the config that the checkpoint was saved with."
            )
        config = model.config
        if config.weights_format < 3 and model.reranker and not model.reranker.trained:
            model.remove_reranker()  # formats 1 and 2 ranked such a model by its retriever alone
        if config.id2label is None and config.weights_format < 3 and name is not None:
            ids = read_entity_ids(name, config.processor_fingerprint, **select_hub_options(kwargs))
            config.id2label = None if ids is None else EntityLabels(ids)
        return (model, loading_info) if return_loading_info else model

    @staticmethod
    def _load_pretrained_model(
        model: Any, state_dict: Any, checkpoint_files: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Read `checkpoint_files`, which Transformers would leave memory-mapped.

        Its `disable_mmap` option holds each file in memory twice while loading. The entity ids
        among the tensors fill `config.id2label`, unless that is already set.
        """
        if state_dict is None:
            state_dict = {}
            for path in checkpoint_files:
                state_dict |= read_tensors(path)
        state_dict = migrate_weights(state_dict, vars(model.config).pop("cold_start", None))
        if model.config.id2label is None:
            model.config.id2label = EntityLabels.from_tensors(state_dict, model.config.num_entities)
        return PreTrainedModel._load_pretrained_model(
            model, drop_label_tensors(state_dict), checkpoint_files, *args, **kwargs
        )

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Accept any weights file's tensors, since a resuming Trainer skips `from_pretrained`."""
        weights = migrate_weights(state_dict, self.calibrator.cold_start_scaling.tolist())
        return super().load_state_dict(drop_label_tensors(weights), *args, **kwargs)

    def compute_weights_fingerprint(self) -> int:
        """Hash all tensors of the state dict, except the fingerprint itself."""
        weights = (tensor for name, tensor in self.state_dict().items() if name != "fingerprint")
        return compute_fingerprint(
            tensor.cpu().flatten().view(torch.uint8).numpy() for tensor in weights
        )

    def _save_locally(self, save_directory: Any, *args: Any, **options: Any) -> None:
        weights_fingerprint = self.compute_weights_fingerprint()
        self.fingerprint = torch.tensor(weights_fingerprint, device=self.fingerprint.device)
        tensors = {**(options.get("state_dict") or self.state_dict())}
        tensors["fingerprint"] = self.fingerprint
        if isinstance(labels := self.config.id2label, EntityLabels):
            tensors |= labels.to_tensors()
        options["state_dict"] = tensors
        self.config.weights_format, self.config.weights_fingerprint = (
            FORMAT_VERSION,
            weights_fingerprint,
        )
        self.config.parts = list(self.retriever.parts)
        self.config.encoder_columns = self.retriever.schema.names
        super()._save_locally(save_directory, *args, **options | {"save_original_format": False})
        if process_group.is_main_process():  # the other ranks write no files
            match_permissions(Path(save_directory, MODEL_MANIFEST), "model*.safetensors")


@dataclass
class TailPredictionOutput(ModelOutput):
    """The output of `CabKgcForTailPrediction`.

    Attributes:
        loss: A scalar, if `labels` were given.
        logits: (queries, entities), the final logits. Under `candidate_options` that do not
            `expand`, they are the `candidate_logits`.
        candidate_set: Under `candidate_options`, the candidates and their features.
        candidate_logits: Under `candidate_options`, (queries, candidates).
    """

    loss: Tensor | None = None
    logits: Tensor | None = None
    candidate_set: CandidateSet | None = None
    candidate_logits: Tensor | None = None


class CabKgcForTailPrediction(CabKgcPreTrainedModel):
    """Retrieves candidates, extracts their graph features and reranks them. See `forward`."""

    config_class = CabKgcConfig
    main_input_name = "head"
    accepts_loss_kwargs = False
    model_tags: ClassVar[list[str]] = ["cabkgc", "knowledge-graph-completion"]  # type: ignore[misc]
    _supports_sdpa = True

    def __init__(self, config: CabKgcConfig) -> None:
        super().__init__(config)
        self.retriever = RetrieverEnsemble(config)
        # The features of a candidate. Without graph features there is no reranker to read any.
        graph_features = config.evidence_columns
        self.schema = FeatureSchema(
            [*self.retriever.schema.names, *graph_features] if graph_features else []
        )
        feature_count, num_relations = len(self.schema), config.num_relations
        self.pretrained_reranker = None
        if config.shared_columns:
            # An untrained model must not consume the global random number generator.
            skip_init = config.pretrained_shared_gate and not self.has_retriever
            with torch.device("meta") if skip_init else nullcontext():
                self.pretrained_reranker = PretrainedReranker(
                    config.shared_columns, config.shared_gate_width
                )
        self.reranker = None
        if graph_features and self.has_retriever:
            self.reranker = Reranker(
                feature_count,
                num_relations,
                config.gate_width,
                adapts_pretrained=bool(self.pretrained_reranker),
                initial_retriever_weight=config.initial_retriever_weight,
            )
        self.calibrator, self.direction_fusion = (
            Calibrator(feature_count, num_relations),
            DirectionFusion(),
        )
        # `from_pretrained` builds on the meta device and then loads the checkpoint's weights.
        if config.pretrained_shared_gate and not torch.empty(0).is_meta:
            self.direction_fusion.load_state_dict(load_pretrained_state("direction_fusion"))
            if self.pretrained_reranker:
                self.pretrained_reranker.to_empty(device=torch.get_default_device())
                self.pretrained_reranker.load_state_dict(
                    load_pretrained_state("pretrained_reranker")
                )
            if not self.has_retriever:
                self.calibrator.load_pretrained_weights(load_pretrained_state("calibrator"))
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """Do nothing: each module initializes itself, and `from_pretrained` loads every weight."""

    @property
    def has_retriever(self) -> bool:
        """Whether the model has a retriever. An untrained model has none."""
        return bool(self.retriever.parts)

    @property
    def uses_retriever(self) -> bool:
        """Whether the retriever affects the logits. With a pretrained reranker it need not."""
        if self.pretrained_reranker is None:
            return True
        return bool(self.reranker and self.reranker.enabled and self.retriever.seen.any())

    @property
    def uses_graph_features(self) -> bool:
        """Whether candidates are reranked. If not, the retriever's logits are final."""
        return bool(self.pretrained_reranker or self.reranker)

    def remove_reranker(self) -> None:
        """Make the retriever's logits final, and reset the calibrator, which reads the features."""
        self.reranker, self.pretrained_reranker, self.schema = None, None, FeatureSchema([])
        self.config.update({"evidence_columns": [], "shared_columns": []})
        self.calibrator = Calibrator(0, self.config.num_relations).to(self.device)

    def compute_pretrained_logits(self, features: Tensor, candidate_mask: Tensor) -> Tensor:
        """Compute the (queries, candidates) logits of the pretrained reranker.

        Args:
            features: (queries, candidates, features), in the order of `config.shared_columns`.
            candidate_mask: (queries, candidates), True for the members of the candidate set.
        """
        assert self.pretrained_reranker is not None
        with disable_autocast(features.device):
            return self.pretrained_reranker(
                features.to(self.pretrained_reranker.mean.dtype), candidate_mask
            )

    def forward(
        self,
        head: Tensor | None = None,
        relation: Tensor | None = None,
        graph: GraphSnapshot | SnapshotReference | None = None,
        tail: Tensor | None = None,
        labels: Tensor | None = None,
        candidate_options: CandidateOptions | None = None,
        **batch: Any,
    ) -> TailPredictionOutput:
        """Compute the final logits or, in training mode with `labels`, the retriever's loss.

        `CabKgcProcessor` builds the arguments for queries, and `CabKgcCollator` those for triples.
        A known answer gets the logit that it would have if its triple were missing. Reranked logits
        have no gradient, since the graph features are not differentiable.

        Args:
            head: (queries,), entity ids.
            relation: (queries,), directed relation ids.
            graph: The triples that contexts and graph features are computed from.
            tail: (queries, n), the entities whose logits to return. The default is all entities.
            labels: (examples, directions, answers), each query's answers, padded with -1.
            candidate_options: Score only the known answers that these request, and return the
                candidate set too. This package's own functions pass them.
            **batch: The other fields of `RetrieverInputs`, and in training the keywords of
                `compute_retriever_loss`. A model that reranks predicts from `graph` alone.
        """
        if head is None or relation is None:
            raise CabKgcError("The model needs head and relation. Call the processor on queries.")
        answers = None if labels is None else labels.flatten(0, -2)
        if self.training and answers is not None:
            return TailPredictionOutput(
                self.compute_retriever_loss(head, relation, answers, **batch)
            )
        snapshot = graph.get_snapshot() if isinstance(graph, SnapshotReference) else graph
        queries = torch.stack([head, relation], 1).cpu().numpy()
        if snapshot is not None and candidate_options:
            return self._score_candidates(snapshot, queries, candidate_options)
        if self.uses_graph_features:
            if snapshot is None:
                raise CabKgcError("The model needs `graph`. Pass all that the processor returns.")
            logits = self._score_all_entities(snapshot, queries)
        else:
            inputs = _select_retriever_inputs(head, relation, batch)
            if snapshot is not None and not batch:
                inputs = RetrieverInputs(**snapshot.build_inputs(queries)).to(head.device)
            logits = torch.stack(self.retriever(inputs)).mean(0)
            if snapshot is not None:
                logits = candidates.boost_entailed_answers(snapshot, queries, logits)
        loss = None
        if answers is not None:
            loss = -logits.log_softmax(1).gather(1, answers.clamp(min=0))[answers >= 0].mean()
        return TailPredictionOutput(loss, logits if tail is None else logits.gather(1, tail))

    def compute_retriever_loss(
        self,
        head: Tensor,
        relation: Tensor,
        answers: Tensor,
        negatives: Tensor | None = None,
        negative_log_chance: Tensor | None = None,
        negative_excluded: Tensor | None = None,
        is_trainable: Tensor | None = None,
        smoothing: float = 0.0,
        **contexts: Any,
    ) -> Tensor:
        """Return the retriever's training loss.

        Args:
            head: (queries,), entity ids.
            relation: (queries,), directed relation ids.
            answers: (queries, answers), entity ids padded with -1.
            negatives: (negatives,), the sorted entity ids that the batch shares as negatives.
            negative_log_chance: (negatives,), their log sampling probabilities.
            negative_excluded: (queries, negatives), True where a negative is a known answer.
            is_trainable: (queries,), False for the triples that are held out for the reranker.
            smoothing: The label smoothing factor.
            **contexts: The other fields of `RetrieverInputs`.
        """
        if not self.has_retriever:
            raise CabKgcError(
                "This model was made without training, so it has no retriever to train. Train "
                "CabKgcForTailPrediction(processor.default_config()), or use `train --from`."
            )
        inputs = _select_retriever_inputs(head, relation, contexts)
        negative_samples = Negatives(negatives, negative_log_chance, negative_excluded)
        if is_trainable is not None:
            if not len(rows := is_trainable.nonzero()[:, 0]):
                # Distributed training expects a gradient for every weight.
                return 0 * torch.stack([x.sum() for x in self.retriever.parameters()]).sum()
            inputs, answers = inputs.select_rows(rows), answers[rows]
            negative_samples = negative_samples.select_rows(rows)
        if smoothing:
            # Smooth over seen entities only, so that no unseen entity is marked as seen.
            self.retriever.seen[answers[answers >= 0]] = True
            answers = smooth_answer_labels(answers, self.retriever.seen.nonzero()[:, 0], smoothing)
        return self.retriever.compute_loss(inputs, answers, negative_samples)

    def build_candidate_set(
        self, snapshot: GraphSnapshot, queries: np.ndarray, options: CandidateOptions | None = None
    ) -> CandidateSet:
        """Retrieve the candidates of (queries, 2) rows, and extract the reranker's features."""
        options = options or CandidateOptions(np.empty((len(queries), 0), np.int64))
        with torch.no_grad(), disable_autocast(self.retriever.seen.device):
            if not self.uses_retriever:
                return candidates.build_from_graph(self.retriever, snapshot, queries, options)
            return candidates.build_from_retriever_and_graph(
                self.retriever, snapshot, queries, options, self.compute_pretrained_logits
            )

    def _score_all_entities(self, snapshot: GraphSnapshot, queries: np.ndarray) -> Tensor:
        """Return the (queries, entities) logits, known answers included, in evaluation mode."""
        logits = torch.empty(
            len(queries), len(self.retriever.seen), device=self.retriever.seen.device
        )
        # Queries with similar numbers of known answers share a batch, to minimize padding.
        order = np.argsort(snapshot.adjacency.find_answer_ranges(queries)[1], kind="stable")
        was_training = self.training
        try:
            self.eval()
            for batch in candidates.iter_query_batches(snapshot, queries[order], score_known=True):
                rows = order[batch]
                known_answers = candidates.list_known_answers(snapshot, queries[rows])
                options = CandidateOptions(known_answers, expand=True)
                logits[rows] = self._score_candidates(snapshot, queries[rows], options).logits  # type: ignore[assignment]
        finally:
            if was_training:
                self.train()
        return logits

    @torch.no_grad()
    def _score_candidates(
        self, snapshot: GraphSnapshot, queries: np.ndarray, options: CandidateOptions
    ) -> TailPredictionOutput:
        device = self.retriever.seen.device
        if self.uses_graph_features:
            candidate_set = self.build_candidate_set(snapshot, queries, options)
            candidate_logits = self.rerank_candidates(
                torch.from_numpy(queries[:, 1]).to(device),
                candidate_set.features,
                candidate_set.candidate_mask,
                candidate_set.pretrained_logits,
            )
        else:
            with disable_autocast(device):
                candidate_set, candidate_logits = candidates.build_from_retriever(
                    self.retriever, snapshot, queries, options
                )
        logits = candidate_logits = candidate_logits.float()
        if options.expand:
            logits = candidate_set.expand_logits(candidate_logits)
            logits = candidates.boost_entailed_answers(snapshot, queries, logits)
        return TailPredictionOutput(None, logits, candidate_set, candidate_logits)

    def rerank_candidates(
        self,
        relation: Tensor,
        features: Tensor,
        candidate_mask: Tensor,
        pretrained_logits: Tensor | None,
    ) -> Tensor:
        """Compute the final (queries, candidates) logits.

        Args:
            relation: (queries,), directed relation ids.
            features: (queries, candidates, features), in the order of `schema`.
            candidate_mask: (queries, candidates), True for the members of the candidate set.
            pretrained_logits: (queries, candidates), or None to compute them here.
        """
        if pretrained_logits is None and self.pretrained_reranker:
            pretrained_features = self.schema.select_features(features, self.config.shared_columns)
            pretrained_logits = self.compute_pretrained_logits(pretrained_features, candidate_mask)
        if (reranker := self.reranker) is None:
            assert pretrained_logits is not None
            return pretrained_logits
        inputs = features.to(reranker.mean.dtype, copy=self.training)
        if self.training:
            self.retriever.mask_as_unseen(inputs)
        with disable_autocast(inputs.device):
            return reranker(
                relation,
                inputs,
                self.retriever.extract_logits(inputs),
                candidate_mask,
                pretrained_logits,
            )


def _select_retriever_inputs(
    head: Tensor, relation: Tensor, batch: dict[str, Any]
) -> RetrieverInputs:
    contexts = {name: batch[name] for name in RetrieverInputs._fields if name in batch}
    return RetrieverInputs(head, relation, **contexts)


def resize_model(
    model: CabKgcForTailPrediction, source_ids: Tensor, num_relations: int, share_weights: bool
) -> CabKgcForTailPrediction:
    """Return a copy of `model` for a graph with other entities or more relations.

    Each module lists its per-entity and per-relation tensors in `entity_rows` and `relation_rows`.
    These map a tensor's name to the initialization of new rows: "zero", the "mean" of the existing
    rows, or "noise".

    Args:
        model: The trained model.
        source_ids: (new entities,), each entity's id in `model`, or -1 for an unseen entity.
        num_relations: The new number of directed relations.
        share_weights: Whether the retriever's tensors whose rows are unchanged are shared instead
            of copied. A Trainer then copies them before it trains either model.
    """
    shared_tensors = model.retriever.state_dict(keep_vars=True).values() if share_weights else ()
    views = {
        id(tensor): nn.Parameter(tensor.data) if isinstance(tensor, nn.Parameter) else tensor.data
        for tensor in shared_tensors
    }
    model = deepcopy(model, views)
    relation_ids, generator = torch.arange(num_relations), torch.Generator().manual_seed(0)
    relation_ids[model.config.num_relations :] = -1
    for module in model.modules():
        for attribute, rows in (("entity_rows", source_ids), ("relation_rows", relation_ids)):
            for name, init_method in getattr(module, attribute, {}).items():
                old_tensor = getattr(module, name)
                if not rows.equal(torch.arange(len(old_tensor))):
                    new_tensor = _gather_rows(old_tensor.detach(), rows, init_method, generator)
                    setattr(
                        module,
                        name,
                        nn.Parameter(new_tensor)
                        if isinstance(old_tensor, nn.Parameter)
                        else new_tensor,
                    )
    model.config.update({"num_entities": len(source_ids), "num_relations": num_relations})
    return model


def _gather_rows(
    old_tensor: Tensor, rows: Tensor, init_method: str, generator: torch.Generator
) -> Tensor:
    new_tensor, is_new = old_tensor[rows], rows < 0
    if init_method == "noise":
        new_tensor[is_new] = NEW_ROW_NOISE_STD * torch.randn(
            new_tensor[is_new].shape, generator=generator
        ).to(new_tensor)
    else:
        new_tensor[is_new] = old_tensor.mean(0) if init_method == "mean" else 0
    return new_tensor
