"""Named features that describe a candidate to the reranker. Access them by name, not by index."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from cabkgc_hf.errors import CabKgcError


@dataclass(frozen=True)
class FeatureGroup:
    """A group of features, as declared by a feature extractor or a retriever.

    Attributes:
        group: The group's name, which prefixes each feature name.
        names: The feature names, without the prefix.
        scale: An elementwise function that brings raw values to a magnitude of about 1.
        explained_features: For each explanation type, the features whose supporting triples it
            cites. They are 0 if there are no such triples.
    """

    group: str
    names: tuple[str, ...]
    scale: Callable[[Any], Any] | None = None
    explained_features: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.names)

    def get_indices(self, *names: str) -> tuple[int, ...]:
        """Return the index of each named feature within the group."""
        return tuple(map(self.names.index, names))

    def get_qualified_names(self, names: Iterable[str] | None = None) -> list[str]:
        """Return "group.feature" for each of `names`, by default for all features of the group."""
        return [f"{self.group}.{name}" for name in (self.names if names is None else names)]


def get_scaling_slices(groups: Iterable[FeatureGroup]) -> list[tuple[Callable[[Any], Any], slice]]:
    """Return each scaling function with the feature slice of the adjacent groups that share it."""
    scaling_slices, stop = [], 0
    for scale, adjacent_groups in groupby(groups, lambda group: group.scale):
        start, stop = stop, stop + sum(map(len, adjacent_groups))
        if scale:
            scaling_slices.append((scale, slice(start, stop)))
    return scaling_slices


class FeatureSchema:
    """An ordered list of features. Only their names, as "group.feature", are saved.

    `schema["path"]` is a group's slice, and `schema["path.best"]` is a feature's index.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)
        self._index: dict[str, Any] = {}
        for index, name in enumerate(self.names):
            group = name.partition(".")[0]
            group_slice = self._index.get(group, slice(index, index))
            if name in self._index or group_slice.stop != index:
                raise CabKgcError(f"The feature {name} or its group is declared twice. Rename one.")
            self._index |= {name: index, group: slice(group_slice.start, index + 1)}

    @classmethod
    def from_groups(cls, groups: Iterable[FeatureGroup]) -> "FeatureSchema":
        """Build a schema from the features of `groups`, in order."""
        return cls(name for group in groups for name in group.get_qualified_names())

    def __len__(self) -> int:
        return len(self.names)

    def __contains__(self, name: str) -> bool:
        return name in self._index

    def __getitem__(self, name: str) -> Any:
        return self._index[name]

    def get_indices(self, names: Iterable[str]) -> list[int]:
        """Return the index of each named feature. Raise `CabKgcError` for an unknown name."""
        try:
            return [self._index[name] for name in names]
        except KeyError as error:
            raise CabKgcError(
                f"The model requires the feature {error}, which is not in the schema. Use the "
                "processor that gave the model its config, or upgrade cabkgc-hf."
            ) from None

    def select_features(self, values: Any, names: Iterable[str]) -> Any:
        """Select features by name from the last axis of an array or a tensor.

        Args:
            values: Shape (..., len(self)).
            names: Qualified feature names.

        Returns:
            Shape (..., names). It is a view, not a copy, if the features are contiguous.
        """
        indices = self.get_indices(names)
        is_contiguous = indices == list(range(indices[0], indices[0] + len(indices)))
        return values[..., slice(indices[0], indices[-1] + 1) if is_contiguous else indices]


@dataclass(frozen=True)
class FeatureTable:
    """An array whose last axis holds a schema's features, read and written by name.

    Attributes:
        schema: The order of the features.
        values: An array or a tensor of shape (..., len(schema)).
    """

    schema: FeatureSchema
    values: Any

    def __getitem__(self, name: str) -> Any:
        return self.values[..., self.schema[name]]

    def __setitem__(self, name: str, value: Any) -> None:
        self.values[..., self.schema[name]] = value
