"""The config's `id2label` and `label2id`, and their tensors in the weights file.

Both are read-only views of one Arrow array, so neither loading nor copying a config creates a
Python object per entity. The ids are saved with the weights, which keeps `config.json` small and
needs no further file: the Trainer and the Hub client copy only the standard ones.
"""

import operator
from collections.abc import Iterator, Mapping
from typing import Any, Self

import torch

from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.graph.vocabulary import StringArray, Vocabulary
from cabkgc_hf.runtime.arrays import add_prefix, require, select_by_prefix

TENSOR_PREFIX = "entity_ids"


class _EntityView:
    """Base class of the immutable views of `ids`."""

    def __init__(self, ids: StringArray) -> None:
        self.ids = ids

    def __len__(self) -> int:
        return len(self.ids)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self):,} entities>"


class EntityLabels(_EntityView, Mapping[int, str]):
    """Maps a column of the logits to its entity id."""

    def __getitem__(self, index: int) -> str:
        try:
            if 0 <= (position := operator.index(index)) < len(self):
                return self.ids[position]
        except TypeError:
            pass
        raise KeyError(index)

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def to_tensors(self) -> dict[str, torch.Tensor]:
        """Return the ids as tensors, keyed by their names in the weights file."""
        arrays = add_prefix(TENSOR_PREFIX, self.ids.to_arrays())
        return {name: torch.tensor(array) for name, array in arrays.items()}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Any], entity_count: int) -> Self | None:
        """Validate and load the output of `to_tensors`, or return None if `tensors` lack it."""
        selected = select_by_prefix(TENSOR_PREFIX, dict(tensors))
        arrays = {name: torch.as_tensor(tensor).cpu().numpy() for name, tensor in selected.items()}
        if not arrays:
            return None
        try:
            ids = StringArray.from_arrays(arrays)
            require(len(ids) == entity_count, f"{len(ids)} ids for num_entities={entity_count}")
        except (KeyError, ValueError) as error:
            raise CabKgcError(
                f"The entity ids in the weights file are corrupt or do not fit the config "
                f"({error}). Copy all of the model's files from one place."
            ) from error
        return cls(ids)


class EntityIndices(_EntityView, Mapping[str, int]):
    """Maps an entity id to its column of the logits."""

    def __init__(self, ids: StringArray) -> None:
        super().__init__(ids)
        self._vocabulary = Vocabulary("entity", ids, ids)

    def __getitem__(self, entity_id: str) -> int:
        index = self._vocabulary.get_index(entity_id) if isinstance(entity_id, str) else None
        if index is None:
            raise KeyError(entity_id)
        return index

    def __iter__(self) -> Iterator[str]:
        return iter(self.ids)


def drop_label_tensors(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Return `tensors` without those of `EntityLabels.to_tensors`, which no module owns."""
    return {
        name: tensor for name, tensor in tensors.items() if not name.startswith(f"{TENSOR_PREFIX}.")
    }
