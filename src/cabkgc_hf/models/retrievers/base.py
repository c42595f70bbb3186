"""The base class of retrievers, which embed queries and entities in one vector space."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from cabkgc_hf.features.schema import FeatureGroup
from cabkgc_hf.models.configuration_cabkgc import CabKgcConfig
from cabkgc_hf.models.retrievers.candidate_features import LOGIT_FEATURES, compute_logit_features
from cabkgc_hf.runtime.devices import DeviceTable
from cabkgc_hf.runtime.registry import Registry

RETRIEVERS: Registry[type["Retriever"]] = Registry("retriever", "cabkgc_hf.models.retrievers")
# Entities are processed in batches, so that the half-precision name embeddings are never all
# converted at once.
ENTITY_BATCH_SIZE = 2**13


class RetrieverInputs(NamedTuple):
    """A batch of queries, as built by the processor. Each retriever reads the fields it needs.

    The field names equal the parameter names of the model's `forward`.

    Attributes:
        head: (queries,), entity ids.
        relation: (queries,), directed relation ids.
        names: (entities, name_width), name embeddings.
        head_context: H_c as (queries, edges, 2) pairs of relation and neighbor, padded with -1.
        relation_context: R_c as (queries, n) entity ids, padded with -1.
        input_ids, attention_mask, token_type_ids: The tokenized text, for the paper recipe.
        neighbour_names: (entities, name_width), the sum of the neighbors' name embeddings.
        answers_nearby: (queries, 2, n), padded with -1. Row 0 has the query's known answers, and
            row 1 the answers of entities whose names are similar to the head's.
        answer_weights: The weights of `answers_nearby`, in the same shape.
        held_answers: In training, (queries, answers). The labels whose triples are included in
            `neighbour_names`, and -1 for the others.
    """

    head: Tensor
    relation: Tensor
    names: DeviceTable | None = None
    head_context: Tensor | None = None
    relation_context: Tensor | None = None
    input_ids: Tensor | None = None
    attention_mask: Tensor | None = None
    token_type_ids: Tensor | None = None
    neighbour_names: DeviceTable | None = None
    answers_nearby: Tensor | None = None
    answer_weights: Tensor | None = None
    held_answers: Tensor | None = None

    def select_rows(self, rows: Tensor) -> "RetrieverInputs":
        """Return the batch of the queries at the indices `rows`."""
        return self._map_tensors(lambda tensor: tensor[rows])

    def to(self, device: torch.device) -> "RetrieverInputs":
        """Return the batch with its tensors on `device`."""
        return (
            self
            if self.head.device == device
            else self._map_tensors(lambda tensor: tensor.to(device))
        )

    def _map_tensors(self, transform: Callable[[Tensor], Tensor]) -> "RetrieverInputs":
        fields: list[Any] = [
            transform(value) if isinstance(value, Tensor) else value for value in self
        ]
        return RetrieverInputs(*fields)


class RetrieverOutput(NamedTuple):
    """Query and entity embeddings. A logit is the dot product of one of each.

    Attributes:
        queries: (queries, embedding_dim).
        entities: (entities, embedding_dim).
        query_penalty: (queries,), a regularization term. The loss of a triple includes the
            penalties of its query and of its answer.
    """

    queries: Tensor
    entities: Tensor
    query_penalty: Tensor | None = None


class EntityEmbedding(nn.Module):
    """An embedding table, the only type of parameter that grows with the number of entities.

    Args:
        num_entities: The number of rows.
        embedding_dim: The number of columns.
        init_std: The standard deviation of the initial weights.
        new_row_init: How to initialize the row of an added entity: "zero", "mean" or "noise".
    """

    def __init__(
        self, num_entities: int, embedding_dim: int, init_std: float, new_row_init: str = "zero"
    ) -> None:
        super().__init__()
        self.entity_rows = {"weight": new_row_init}  # used for resizing in `modeling_cabkgc.py`
        self.weight = nn.Parameter(torch.empty(num_entities, embedding_dim).normal_(std=init_std))

    def forward(self, *ids: Tensor | None) -> list[Tensor]:
        """Return the embeddings for each tensor in `ids`, or the whole table for None.

        All rows come from a single lookup, since the gradient of each lookup costs time
        proportional to the size of the table.
        """
        id_tensors = [entity_ids for entity_ids in ids if entity_ids is not None]
        rows = iter(
            self.weight.index_select(0, torch.cat(id_tensors)).split(
                [len(entity_ids) for entity_ids in id_tensors]
            )
        )
        return [self.weight if entity_ids is None else next(rows) for entity_ids in ids]


class Retriever(nn.Module):
    """Base class of retrievers. Each is built from the config alone and has a separate loss.

    Attributes:
        name: The value that selects the retriever in the config's `parts`.
        is_transductive: Whether it memorizes entities. Such a retriever is ordered first, and its
            features are zeroed for entities unseen in training.
        uses_neighbors: Whether it reads the neighbors' names. Such a retriever trains on one triple
            per row, which it masks from both of its entities: `held_answers` has one answer per
            row, and `entities` starts with the rows' answers. It never scores the head as an
            answer.
        uses_contexts: Whether it reads the contexts H_c and R_c.
        candidate_weight: The retrieved candidates are divided among the retrievers in proportion to
            this weight.
        table: The entity embeddings, if the retriever has any.
    """

    name: ClassVar[str]
    is_transductive: ClassVar[bool] = False
    uses_neighbors: ClassVar[bool] = False
    uses_contexts: ClassVar[bool] = True
    candidate_weight: ClassVar[int] = 1
    table: EntityEmbedding

    def __init_subclass__(cls) -> None:
        RETRIEVERS.add(cls.name, cls)

    @staticmethod
    def is_default(config: CabKgcConfig) -> bool:
        """Return whether the retriever is used when `config.parts` is None."""
        return False

    def forward(self, inputs: RetrieverInputs, entities: Tensor | None) -> RetrieverOutput:
        """Embed the queries and the entity ids `entities`, or all entities if that is None."""
        raise NotImplementedError

    def compute_entity_embeddings(self, inputs: RetrieverInputs) -> Tensor:
        """Return the (entities, embedding_dim) embeddings of all entities."""
        return self.table.weight

    def compute_answer_penalty(self, embeddings: Tensor) -> Tensor | float:
        """Return the regularization term for each row of the answers' `embeddings`."""
        return 0.0

    @property
    def feature_group(self) -> FeatureGroup:
        """The features that `extract_features` returns. A subclass may add to them."""
        return FeatureGroup(self.name, LOGIT_FEATURES)

    def extract_features(
        self,
        inputs: RetrieverInputs,
        candidates: Tensor,
        candidate_logits: Tensor,
        entity_logits: Tensor,
    ) -> Tensor:
        """Compute the (queries, candidates, features) inputs of the reranker.

        Args:
            inputs: The batch of queries.
            candidates: (queries, candidates), entity ids.
            candidate_logits: (queries, candidates).
            entity_logits: (queries, entities), with -inf for known answers.
        """
        return compute_logit_features(candidate_logits, entity_logits)
