"""The CAB-KGC paper's input, `[CLS] h, H_c [SEP] r, R_c`, built from pretokenized names."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.graph.csr import CsrGraph, sample_edges_round_robin
from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.triples import append_inverses, hash_triples, invert_relation, is_inverse
from cabkgc_hf.models.context.settings import ContextSettings

SPECIAL_TOKEN_COUNT = 3


class TokenizedNames:
    """The token ids of the name of every entity and every directed relation."""

    def __init__(self, tokenizer: Any, graph: KnowledgeGraph) -> None:
        self.tokenizer = tokenizer
        self.entities = self._tokenize(graph.entities.names)
        self.relations = self._tokenize(
            [text for name in graph.relations.names for text in (name, f"inverse of {name}")]
        )
        self.comma_ids: list[int] = tokenizer.encode(",", add_special_tokens=False)

    def validate_lengths(self, max_length: int, max_positions: int) -> None:
        """Raise `CabKgcError` if an input could exceed the encoder's `max_positions`.

        The names of h and r are never truncated, so the longest of each must fit together.
        """
        longest = [max(names, key=len) for names in (self.entities, self.relations)]
        if max_length > max_positions:
            raise CabKgcError(
                f"max_length is {max_length}; the encoder reads {max_positions} at most."
            )
        if sum(map(len, longest)) + SPECIAL_TOKEN_COUNT > max_positions:
            prefix = self.tokenizer.decode(max(longest, key=len)[:12])
            raise CabKgcError(
                f"The name that starts {prefix!r} is too long for an encoder that reads "
                f"{max_positions} word pieces. Shorten it."
            )

    def _tokenize(self, names: Iterable[str]) -> list[list[int]]:
        # The leading space marks the start of a word for RoBERTa. A name such as "[SEP]" is
        # tokenized as plain text.
        texts = [" " + name.replace("_", " ") for name in names]
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        return self.tokenizer(texts, **options)["input_ids"]


class TextContextBuilder:
    """Builds the token ids of queries and their contexts.

    The second segment gets a quarter of `max_length`, and R(h) at most half of the first segment.
    Each list is filled with whole names up to the first that does not fit: R(h) in relation order,
    E(h) round-robin over the relations, and R_c triple by triple. Neighbors and triples are in a
    fixed random order.
    """

    def __init__(
        self,
        triples: np.ndarray,
        graph: CsrGraph,
        tokenized_names: TokenizedNames,
        settings: ContextSettings,
    ) -> None:
        self.tokenized_names, self.settings, self.graph = tokenized_names, settings, graph
        self.edge_relations = invert_relation(graph.group_relations[graph.reverse_groups])
        triples = append_inverses(triples)
        self.triples = triples[np.lexsort((hash_triples(triples), triples[:, 1]))]
        self.relation_indptr = np.searchsorted(
            self.triples[:, 1], np.arange(len(tokenized_names.relations) + 1)
        )

    def __call__(self, queries: np.ndarray) -> dict[str, np.ndarray]:
        """Build `input_ids`, `attention_mask` and `token_type_ids`, each (queries, length).

        `queries` has rows of (head, directed relation). An optional third column has the targets,
        which are masked from their own contexts.
        """
        segments = [self._build_segments(*query) for query in queries.tolist()]
        first_lengths, second_lengths = np.array(
            [[len(segment) for segment in pair] for pair in segments]
        ).T[:, :, None]
        positions = np.arange((first_lengths + second_lengths).max())
        mask = positions < first_lengths + second_lengths
        ids = np.full(mask.shape, self.tokenized_names.tokenizer.pad_token_id)
        ids[mask] = [token_id for pair in segments for segment in pair for token_id in segment]
        return {
            "input_ids": ids,
            "attention_mask": mask.astype(np.int64),
            "token_type_ids": (mask & (positions >= first_lengths)).astype(np.int64),
        }

    def _build_segments(
        self, head: int, relation: int, target: int = -1
    ) -> tuple[list[int], list[int]]:
        tokenized_names = self.tokenized_names
        limit = self.settings.max_length - SPECIAL_TOKEN_COUNT
        first = list(tokenized_names.entities[head])
        second = list(tokenized_names.relations[relation])
        if self.settings.relation_context:
            entities = self._iterate_relation_entities(head, relation, target)
            self._append_names(
                second, tokenized_names.entities, entities, min(limit // 4, limit - len(first))
            )
        if self.settings.head_context:
            first_limit = limit - max(len(second), limit // 4)
            edges = self._collect_head_edges(head, relation, target)
            self._append_names(
                first,
                tokenized_names.relations,
                sorted(edge_relation for edge_relation, _ in edges),
                first_limit // 2,
            )
            self._append_names(
                first, tokenized_names.entities, (entity for _, entity in edges), first_limit
            )
        cls_id = tokenized_names.tokenizer.cls_token_id
        sep_id = tokenized_names.tokenizer.sep_token_id
        return [cls_id, *first, sep_id], [*second, sep_id]

    def _append_names(
        self, segment: list[int], names: list[list[int]], items: Iterable[int], limit: int
    ) -> None:
        comma, seen = self.tokenized_names.comma_ids, set()
        for item in items:
            if item not in seen:
                if len(segment) + len(comma) + len(names[item]) > limit:
                    return
                seen.add(item)
                segment += comma + names[item]

    def _collect_head_edges(self, head: int, relation: int, target: int) -> list[tuple[int, int]]:
        """Return (relation, neighbor) pairs, only outgoing ones without `both_directions`."""
        # Many more edges than can fit, since incoming edges and duplicate neighbors are dropped.
        edges = np.empty(8 * self.settings.max_length, np.int64)
        edges = edges[: sample_edges_round_robin(self.graph, head, -1, edges)]
        edge_relations, neighbors = self.edge_relations[edges], self.graph.indices[edges]
        # The target's inverse edge starts at the head only if it is a self-loop.
        has_target_relation = (edge_relations == relation) | (
            (edge_relations == invert_relation(relation)) & (target == head)
        )
        is_visible = ~(has_target_relation & (neighbors == target))
        if not self.settings.both_directions:
            is_visible &= ~is_inverse(edge_relations)
        # Recompute the round-robin order, which would otherwise leak the masked target's position.
        edge_counts: Counter[int] = Counter()
        ordered = []
        for edge_relation, neighbor in zip(
            edge_relations[is_visible].tolist(), neighbors[is_visible].tolist(), strict=True
        ):
            edge_counts[edge_relation] += 1
            ordered.append((edge_counts[edge_relation], edge_relation, neighbor))
        return [(edge_relation, neighbor) for _, edge_relation, neighbor in sorted(ordered)]

    def _iterate_relation_entities(self, head: int, relation: int, target: int) -> Iterator[int]:
        for triple in self.triples[
            self.relation_indptr[relation] : self.relation_indptr[relation + 1]
        ]:
            triple_head, _, triple_tail = triple.tolist()
            if (triple_head, triple_tail) != (head, target):
                yield from (triple_head, triple_tail)
