"""The name embeddings that a model stores, with their PCA projection and their text edges.

Numbers and serial identifiers do not count as names, and get a zero embedding.
"""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from cabkgc_hf.features.text.knn_edges import (
    NUM_TEXT_EDGE_TYPES,
    build_text_edges,
    update_text_edges,
)
from cabkgc_hf.features.text.name_encoder import NameEncoder
from cabkgc_hf.graph.csr import CsrGraph
from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.serialization import validate_triples
from cabkgc_hf.graph.sizing import SizeDefaults, compute_encoded_name_count
from cabkgc_hf.graph.triples import to_directed_relation
from cabkgc_hf.graph.vocabulary import Vocabulary
from cabkgc_hf.runtime.arrays import Arrays, check_array
from cabkgc_hf.runtime.devices import DeviceTable

MAX_PCA_SAMPLES = 100_000


MIN_SERIES_LENGTH = 1000  # names that differ only in their digits


class PcaProjection(NamedTuple):
    """A projection onto the principal components of the name embeddings.

    Attributes:
        mean: (encoder dim,) mean embedding.
        components: (encoder dim, embedding dim) principal axes.
    """

    mean: np.ndarray
    components: np.ndarray

    @classmethod
    def fit(cls, vectors: torch.Tensor, embedding_dim: int) -> "PcaProjection":
        """Fit `embedding_dim` components to at most `MAX_PCA_SAMPLES` of the `vectors`."""
        mean = vectors.sum(0) / max(len(vectors), 1)
        centered = vectors[:: len(vectors) // MAX_PCA_SAMPLES + 1] - mean
        components = torch.linalg.eigh(centered.T @ centered).eigenvectors[:, -embedding_dim:]
        return cls(mean.numpy(), components.contiguous().numpy())

    def transform(self, vectors: torch.Tensor) -> np.ndarray:
        """Project (n, encoder dim) `vectors` to (n, embedding dim) unit vectors in float16."""
        mean, components = map(torch.from_numpy, self)
        chunks = ((chunk - mean) @ components for chunk in vectors.split(MAX_PCA_SAMPLES))
        return torch.cat([functional.normalize(chunk).half() for chunk in chunks]).numpy()


def has_words(texts: list[str]) -> np.ndarray:
    """Return a mask of the `texts` that are neither numbers nor members of a long series.

    Examples of a series are Q42 and PMID:8889548. The similarity of such a text to other names
    would only reflect its digits.
    """
    digits, letter = re.compile(r"\d+"), re.compile(r"[^\W\d_]")
    stems = [digits.sub("", text) for text in texts]
    stem_counts = Counter(stem for stem, text in zip(stems, texts, strict=True) if stem != text)
    is_informative = (
        stem == text or (stem_counts[stem] < MIN_SERIES_LENGTH and letter.search(stem) is not None)
        for stem, text in zip(stems, texts, strict=True)
    )
    return np.fromiter(is_informative, bool, len(texts))


class NameEncoderSpec(NamedTuple):
    """The arguments of `NameEncoder`, stored so that later names are embedded in the same space."""

    name: str
    revision: str | None = None
    static: bool = False
    mean_pooled: bool = False


@dataclass(frozen=True)
class NameEmbeddings:
    """The embedding of each entity's name, and the text edges between similar names.

    Attributes:
        encoder: The sentence encoder that produced the embeddings.
        projection: The PCA projection of that encoder's output.
        vectors: (entities, embedding dim) unit vectors in float16, zero for a name without words.
        edges: The result of `build_text_edges`, or None. Only feature extraction uses it.
    """

    encoder: NameEncoderSpec
    projection: PcaProjection
    vectors: np.ndarray
    edges: np.ndarray | None

    @classmethod
    def from_graph(
        cls,
        encoder_spec: NameEncoderSpec,
        graph: KnowledgeGraph,
        descriptions: Mapping[str, str],
        with_edges: bool,
        min_cosine: float,
    ) -> "NameEmbeddings":
        """Embed the entity names of `graph`.

        If there are too many to encode exactly, those of the lowest degree are approximated.

        Args:
            encoder_spec: The sentence encoder to load.
            graph: The graph whose entities are embedded.
            descriptions: Text to append to the names, by entity id.
            with_edges: Whether to build the text edges too.
            min_cosine: The minimum cosine of a k-NN edge.
        """
        encoder, size_defaults = NameEncoder(*encoder_spec), graph.size_defaults
        texts = _build_entity_texts(graph.entities, descriptions)
        named_entities = np.flatnonzero(has_words(texts))
        degrees = np.bincount(graph.splits["train"][:, ::2].ravel(), minlength=len(texts))
        order = named_entities[np.argsort(-degrees[named_entities], kind="stable")]
        encoded = encoder.encode_with_budget(
            [texts[i] for i in order], compute_encoded_name_count(len(order))
        )
        projection = PcaProjection.fit(encoded, size_defaults.name_embedding_dim)
        vectors = np.zeros((len(texts), projection.components.shape[1]), np.float16)
        vectors[order] = projection.transform(encoded)
        del encoded
        edges = (
            build_text_edges(torch.from_numpy(vectors), texts, size_defaults, min_cosine)
            if with_edges
            else None
        )
        return cls(encoder_spec._replace(revision=encoder.revision), projection, vectors, edges)

    def remap_entities(
        self,
        old_entities: Vocabulary,
        entities: Vocabulary,
        descriptions: Mapping[str, str],
        size_defaults: SizeDefaults,
        min_cosine: float,
    ) -> "NameEmbeddings":
        """Return the embeddings for `entities`, which replace the vocabulary `old_entities`.

        Only new or changed texts are encoded.
        """
        if entities is old_entities and not descriptions:
            return self
        texts, old_names = _build_entity_texts(entities, descriptions), list(old_entities.names)
        old_indices = old_entities.get_indices(entities.ids)
        is_unchanged = [
            old_index >= 0 and old_names[old_index] == text
            for old_index, text in zip(old_indices, texts, strict=True)
        ]
        old_indices = np.where(is_unchanged, old_indices, -1)
        vectors, new_entities = self.vectors[old_indices], np.flatnonzero(old_indices < 0)
        vectors[new_entities] = 0
        if len(new_entities := new_entities[has_words(texts)[new_entities]]):
            encoded = NameEncoder(*self.encoder)([texts[i] for i in new_entities])
            vectors[new_entities] = self.projection.transform(encoded)
        if self.edges is None:
            return replace(self, vectors=vectors)
        # The extra last element absorbs the new entities' -1.
        new_indices = np.full(len(old_entities) + 1, -1)
        new_indices[old_indices] = np.arange(len(old_indices))
        edges = self.edges.copy()
        edges[:, ::2] = new_indices[edges[:, ::2]]
        edges = update_text_edges(
            edges, torch.from_numpy(vectors), texts, new_entities, size_defaults, min_cosine
        )
        return replace(self, vectors=vectors, edges=edges)

    @property
    def embedding_dim(self) -> int:
        """The dimension of the projected embeddings."""
        return self.vectors.shape[1]

    @cached_property
    def device_table(self) -> DeviceTable:
        """The embeddings, as a table that is copied to each device on demand."""
        return DeviceTable(self.vectors.view)

    def sum_neighbor_embeddings(self, adjacency: CsrGraph) -> np.ndarray:
        """Return the (entities, embedding dim) sums of each entity's neighbors' embeddings."""
        starts = torch.from_numpy(adjacency.indptr[adjacency.group_indptr[:-1]]).long()
        neighbors = torch.tensor(adjacency.indices).long()
        vectors = torch.from_numpy(self.vectors)
        return functional.embedding_bag(neighbors, vectors.float(), starts, mode="sum").numpy()

    def to_arrays(self) -> Arrays:
        """Return the arrays to save, by key."""
        edges = {} if self.edges is None else {"edges": self.edges}
        mean, components = self.projection
        return {"mean": mean, "components": components, "vectors": self.vectors} | edges

    @classmethod
    def from_arrays(
        cls, arrays: Arrays, encoder: NameEncoderSpec, num_entities: int, with_edges: bool
    ) -> "NameEmbeddings":
        """Validate and restore the result of `to_arrays`."""
        vectors, mean, components = arrays["vectors"], arrays["mean"], arrays["components"]
        embedding_dim = check_array(
            "the names' vectors", vectors, np.float16, (num_entities, None)
        )[1]
        (encoder_dim,) = check_array("the names' mean", mean, np.float32, (None,))
        check_array("the names' projection", components, np.float32, (encoder_dim, embedding_dim))
        edges = arrays["edges"] if with_edges else None
        if edges is not None:
            validate_triples(
                "the name edges", edges, num_entities, to_directed_relation(NUM_TEXT_EDGE_TYPES)
            )
        return cls(encoder, PcaProjection(mean, components), vectors, edges)


def _build_entity_texts(entities: Vocabulary, descriptions: Mapping[str, str]) -> list[str]:
    return [
        f"{name}: {descriptions[entity_id]}" if entity_id in descriptions else name
        for entity_id, name in zip(entities.ids, entities.names, strict=True)
    ]
