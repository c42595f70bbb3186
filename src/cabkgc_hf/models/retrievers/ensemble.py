"""The ensemble of retrievers, each of which computes a logit for every entity."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import reduce
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.features.schema import FeatureGroup, FeatureSchema
from cabkgc_hf.models.configuration_cabkgc import CabKgcConfig
from cabkgc_hf.models.losses import MASKED_LOGIT, margin_loss, softmax_loss
from cabkgc_hf.models.retrievers.base import RETRIEVERS, Retriever, RetrieverInputs
from cabkgc_hf.models.retrievers.candidate_features import (
    LOGIT_SCALE,
    SIMILARITY_FEATURES,
    compute_similarity_features,
)
from cabkgc_hf.runtime.cpu_backend import linear
from cabkgc_hf.runtime.devices import (
    DeviceTable,
    cpu_has_bfloat16,
    disable_autocast,
    has_fast_bfloat16,
)

ANSWER_WEIGHT_EXPONENT = 0.3  # an answer's loss weight is answer_count ** -exponent
# The fraction of heads and of candidates that are masked as unseen in reranker training.
UNSEEN_DROPOUT_FRACTION = 0.03
CANDIDATES_PER_EXTRA_RETRIEVER = 12
MIN_BFLOAT16_LOGITS = 2**18  # per batch; below this, conversion cancels the speedup
MAX_CACHED_TABLES = 2  # a model may predict on one snapshot while it is evaluated on another
SEEN_FEATURES = FeatureGroup("seen", ("both",))
# Cosine similarities of the first retriever's entity embeddings.
EMBEDDING_SIMILARITY_FEATURES = FeatureGroup("vector_likeness", SIMILARITY_FEATURES)
NAME_SIMILARITY_FEATURES = FeatureGroup("name_likeness", SIMILARITY_FEATURES)


class Negatives(NamedTuple):
    """The negative samples that all queries of a batch share.

    Attributes:
        entities: (negatives,), sorted entity ids, or None for all entities.
        log_probability: (negatives,), the log probability of sampling each.
        excluded: (queries, negatives), True where a negative is a known answer.
    """

    entities: Tensor | None = None
    log_probability: Tensor | None = None
    excluded: Tensor | None = None

    def select_rows(self, rows: Tensor) -> "Negatives":
        """Return the negatives for the queries at the indices `rows`."""
        return self if self.excluded is None else self._replace(excluded=self.excluded[rows])


class EntityTables(NamedTuple):
    """Precomputed entity embeddings, which do not depend on the query.

    Attributes:
        cache_key: The name embeddings, neighbor name embeddings, device and dtype that were used.
        embeddings: Each retriever's (entities, embedding_dim) table.
        similarity_inputs: (embeddings, norms) pairs for `compute_similarity_features`: the
            first retriever's, then those of the names, if any.
    """

    cache_key: tuple[DeviceTable | None, DeviceTable | None, torch.device, torch.dtype]
    embeddings: list[Tensor]
    similarity_inputs: list[tuple[Tensor, Tensor | None]]


class RetrieverEnsemble(nn.Module):
    """Retrievers whose logits are averaged. The ensemble of an untrained model is empty.

    Attributes:
        parts: The retrievers, by name.
        seen: (entities,), True for the entities that occurred in training. The first retriever's
            embedding of an unseen entity is meaningless, so the features derived from it are 0.
        schema: The features that `extract_features` returns.
    """

    seen: Tensor
    entity_rows: ClassVar = {"seen": "zero"}

    def __init__(self, config: CabKgcConfig) -> None:
        super().__init__()
        self.config = config
        self.parts = nn.ModuleDict(
            {
                retriever_class.name: retriever_class(config)
                for retriever_class in get_retriever_classes(config)
            }
        )
        self.register_buffer("seen", torch.zeros(config.num_entities, dtype=torch.bool))
        groups = [retriever.feature_group for retriever in self._get_retrievers()]
        self._seen_only_groups = (
            [SEEN_FEATURES, groups.pop(0), EMBEDDING_SIMILARITY_FEATURES] if groups else []
        )
        name_groups = [NAME_SIMILARITY_FEATURES] if config.name_width and self.parts else []
        self.schema = FeatureSchema.from_groups([*self._seen_only_groups, *groups, *name_groups])
        if config.encoder_columns not in (None, self.schema.names):
            raise CabKgcError(
                f"The config names the encoder's columns {config.encoder_columns}, and its parts "
                f"give {self.schema.names}. Use the config that the model was saved with."
            )
        self.uses_neighbors = any(retriever.uses_neighbors for retriever in self._get_retrievers())
        self.uses_contexts = any(retriever.uses_contexts for retriever in self._get_retrievers())
        self._is_transductive = all(
            retriever.is_transductive and not retriever.uses_contexts
            for retriever in self._get_retrievers()
        )
        self._tables: tuple[EntityTables, ...] = ()
        self._logit_dtype = torch.float32
        self.register_load_state_dict_post_hook(RetrieverEnsemble._clear_tables)

    def train(self, mode: bool = True) -> "RetrieverEnsemble":
        """Set the training mode. Enabling it clears the cached entity tables."""
        if mode:
            self._clear_tables()
        return super().train(mode)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_tables": ()}

    def _clear_tables(self, *_: Any) -> None:
        self._tables = ()

    @property
    def candidate_counts(self) -> list[int]:
        """The number of candidates that each retriever adds to the candidate set."""
        weights = [retriever.candidate_weight for retriever in self._get_retrievers()]
        total = self.config.proposals + CANDIDATES_PER_EXTRA_RETRIEVER * (len(weights) - 1)
        return [total * weight // sum(weights) for weight in weights]

    def is_unseen(self, heads: np.ndarray) -> np.ndarray:
        """Return True for each of `heads` that no retriever can embed, so its logits are noise."""
        return ~self.seen.cpu().numpy()[heads] & self._is_transductive

    @contextmanager
    def use_bfloat16_logits(self) -> Iterator[None]:
        """Compute logits in bfloat16 within the block, if the hardware supports it.

        Use this only for training examples, since final scores would tie in bfloat16.
        """
        self._logit_dtype = torch.bfloat16 if has_fast_bfloat16() else torch.float32
        try:
            yield
        finally:
            self._logit_dtype = torch.float32
            self._clear_tables()

    def get_entity_tables(self, inputs: RetrieverInputs) -> EntityTables:
        """Return the entity tables for `inputs`.

        Computing them takes a pass over all entities, so they are cached until the weights can
        change.
        """
        retrievers, cached = self._get_retrievers(), self._tables
        neighbor_names = inputs.neighbour_names if self.uses_neighbors else None
        cache_key = inputs.names, neighbor_names, self.seen.device, self._logit_dtype
        if matches := [tables for tables in cached if tables.cache_key == cache_key]:
            return matches[0]
        embeddings = [
            retriever.compute_entity_embeddings(inputs).detach().float() for retriever in retrievers
        ]
        norms = embeddings[0].norm(dim=1, keepdim=True).clamp(min=1e-12)
        similarity_inputs: list[tuple[Tensor, Tensor | None]] = [(embeddings[0], norms)]
        if inputs.names is not None:
            similarity_inputs.append((inputs.names.to_tensor(self.seen.device), None))
        tables = EntityTables(
            cache_key, [table.to(self._logit_dtype) for table in embeddings], similarity_inputs
        )
        self._tables = (tables, *cached)[:MAX_CACHED_TABLES]
        return tables

    def forward(self, inputs: RetrieverInputs, tables: EntityTables | None = None) -> list[Tensor]:
        """Return each retriever's (queries, entities) logits, using precomputed `tables` if any."""
        retrievers, no_entities = self._get_retrievers(), inputs.head[:0]
        embeddings = (
            tables.embeddings
            if tables
            else [retriever.compute_entity_embeddings(inputs).float() for retriever in retrievers]
        )
        queries = [retriever(inputs, no_entities).queries for retriever in retrievers]
        with disable_autocast(no_entities.device):
            logits = [
                linear(rows.to(table.dtype), table).float()
                for rows, table in zip(queries, embeddings, strict=True)
            ]
        for retriever, retriever_logits in zip(retrievers, logits, strict=True):
            if retriever.uses_neighbors:
                retriever_logits.scatter_(1, inputs.head[:, None], 0)
        return logits

    def compute_loss(
        self, inputs: RetrieverInputs, answers: Tensor, negatives: Negatives
    ) -> Tensor:
        """Return the sum of the retrievers' losses, which are separate to prevent co-adaptation.

        Args:
            inputs: The batch of queries.
            answers: (queries, answers), entity ids padded with -1.
            negatives: The negative samples.
        """
        self.seen[torch.cat([inputs.head, answers[answers >= 0]])] = True
        losses, negative_ids = ([], self.seen if negatives.entities is None else negatives.entities)
        for retriever in self._get_retrievers():
            batch = inputs, answers, negatives
            if retriever.uses_neighbors:
                batch = _sample_single_triples(*batch, len(self.seen))
            with self._get_training_autocast(len(answers) * len(negative_ids)):
                losses.append(self._compute_retriever_loss(retriever, *batch))
        return torch.stack(losses).sum()

    def _get_training_autocast(self, logit_count: int) -> AbstractContextManager[object]:
        """Return a bfloat16 autocast context if that speeds up the default retrievers on the CPU.

        The Trainer's `bf16` option would instead leave autocast on the model after training.
        """
        is_default_on_cpu = self.config.encoder_config is None and self.seen.is_cpu
        if is_default_on_cpu and logit_count >= MIN_BFLOAT16_LOGITS and cpu_has_bfloat16():
            return torch.autocast("cpu", torch.bfloat16)
        return nullcontext()

    def _compute_retriever_loss(
        self, retriever: Retriever, inputs: RetrieverInputs, answers: Tensor, negatives: Negatives
    ) -> Tensor:
        row, column = (answers >= 0).nonzero(as_tuple=True)
        target, sampled_ids = answers[row, column], negatives.entities
        if sampled_ids is None:
            queries, negative_embeddings, penalty = retriever(inputs, None)
            # A dense gradient for these few rows would cost two more passes over the table.
            answer_embeddings = functional.embedding(
                target,
                negative_embeddings,
                sparse=negative_embeddings.is_leaf and negative_embeddings.is_cpu,
            )
        else:
            queries, embeddings, penalty = retriever(inputs, torch.cat([target, sampled_ids]))
            answer_embeddings, negative_embeddings = embeddings.split(
                [len(target), len(sampled_ids)]
            )
        positive_logits = (queries.index_select(0, row) * answer_embeddings).sum(1).float()
        logits = (queries @ negative_embeddings.T).float()
        with torch.no_grad():  # constants, which autograd need not track
            if negatives.log_probability is not None:
                logits -= negatives.log_probability
            if negatives.excluded is not None:
                logits.masked_fill_(negatives.excluded, MASKED_LOGIT)
            logits[_find_logit_positions(row, target, sampled_ids)] = MASKED_LOGIT
            if retriever.uses_neighbors:
                logits[_find_logit_positions(row, inputs.head[row], sampled_ids)] = MASKED_LOGIT
        if self.config.objective == "margin":
            losses = margin_loss(positive_logits, row, logits, self.config.margin)
        else:
            losses = softmax_loss(positive_logits, row, logits)
        if penalty is not None:
            losses = losses + penalty[row] + retriever.compute_answer_penalty(answer_embeddings)
        weight = torch.bincount(row)[row] ** -ANSWER_WEIGHT_EXPONENT
        return (losses * weight).sum() / weight.sum()

    def extract_features(
        self,
        inputs: RetrieverInputs,
        known_answers: Tensor,
        candidates: Tensor,
        logits: list[tuple[Tensor, Tensor]],
    ) -> Tensor:
        """Return the (queries, candidates, features) reranker inputs, in the order of `schema`.

        Args:
            inputs: The batch of queries.
            known_answers: (queries, n), each query's known answers, padded with -1 at the end.
            candidates: (queries, candidates), entity ids.
            logits: For each retriever, the logits of the candidates and those of all entities.
        """
        similarities = compute_similarity_features(
            self.get_entity_tables(inputs).similarity_inputs,
            torch.column_stack([inputs.head, known_answers]),
            candidates,
        )
        pairs = zip(self._get_retrievers(), logits, strict=True)
        first, *others = (
            retriever.extract_features(inputs, candidates, *pair) for retriever, pair in pairs
        )
        seen = (self.seen[inputs.head].unsqueeze(1) & self.seen[candidates]).unsqueeze(2)
        return torch.cat(
            [seen.float(), first * seen, similarities[0] * seen, *others, *similarities[1:]], 2
        )

    def mask_as_unseen(self, features: Tensor) -> None:
        """Mask random heads and candidates in `features` as unseen entities, in place."""
        query_count, candidate_count, _ = features.shape
        keep_mask = (
            torch.rand(query_count, 1 + candidate_count, 1, device=features.device)
            >= UNSEEN_DROPOUT_FRACTION
        )
        for group in self._seen_only_groups:
            features[:, :, self.schema[group.group]] *= keep_mask[:, :1] & keep_mask[:, 1:]

    def extract_logits(self, features: Tensor) -> Tensor:
        """Recover the ensemble's (queries, candidates) logits from `extract_features` output."""
        indices = self.schema.get_indices(f"{retriever}.logit" for retriever in self.parts)
        total = reduce(torch.add, (features.select(2, index) for index in indices))
        return total * (LOGIT_SCALE / len(indices))

    def _get_retrievers(self) -> list[Retriever]:
        return [retriever for retriever in self.parts.values() if isinstance(retriever, Retriever)]


def _sample_single_triples(
    inputs: RetrieverInputs, answers: Tensor, negatives: Negatives, num_entities: int
) -> tuple[RetrieverInputs, Tensor, Negatives]:
    """Return a batch of the same size in which each row is one randomly sampled triple.

    Sampling one answer per query would oversample single-answer queries, which would be memorized.
    """
    positions = (answers >= 0).nonzero()
    row, column = positions[
        torch.randperm(len(positions), device=positions.device)[: len(answers)]
    ].T
    inputs, target = inputs.select_rows(row), answers[row, column]
    if (held_answers := inputs.held_answers) is not None:
        inputs = inputs._replace(
            held_answers=target.where((held_answers == target[:, None]).any(1), -1)
        )
    if negatives.entities is None:
        negatives = negatives._replace(entities=torch.arange(num_entities, device=row.device))
    return inputs, target[:, None], negatives.select_rows(row)


def _find_logit_positions(
    row: Tensor, entities: Tensor, sampled_ids: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the (row, column) logit indices of those `entities` that are among the negatives."""
    if sampled_ids is None:
        return row, entities
    column = torch.searchsorted(sampled_ids, entities).clamp(max=len(sampled_ids) - 1)
    is_sampled = sampled_ids[column] == entities
    return row[is_sampled], column[is_sampled]


def get_retriever_classes(config: CabKgcConfig) -> list[type[Retriever]]:
    """Return the classes named in `config.parts`, or else the defaults, transductive ones first."""
    if config.parts is not None:
        return RETRIEVERS.get_by_names(config.parts)
    defaults = (
        retriever_class
        for retriever_class in RETRIEVERS.get_all()
        if retriever_class.is_default(config)
    )
    return sorted(defaults, key=lambda retriever_class: not retriever_class.is_transductive)
