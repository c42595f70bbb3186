"""Equivalent relations: inverses, synonyms, and relations that are stored in both directions.

A *directed relation* is 2k for the k-th relation and 2k + 1 for its inverse. A symmetric relation
is equivalent to its own inverse. An *equivalence* is a pair of directed relation ids.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# Low enough for a complete overlap from which 10% of the triples were held out.
MIN_OVERLAP_FRACTION = 0.8
# Between two relations. Rare relations of extracted graphs share fewer pairs by coincidence.
MIN_SHARED_PAIRS = 5

_SKOS_PREFIXES = "http://www.w3.org/2004/02/skos/core#", "skos:"
_SKOS_INVERSES = (
    ("broader", "narrower"),
    ("broaderTransitive", "narrowerTransitive"),
    ("broadMatch", "narrowMatch"),
    ("topConceptOf", "hasTopConcept"),
)
_SKOS_SYMMETRIC = "related", "relatedMatch", "closeMatch", "exactMatch"

Equivalence = tuple[int, int]


def find_skos_equivalences(relation_ids: Sequence[str]) -> list[Equivalence]:
    """Return the inverse and symmetric properties of SKOS among `relation_ids`.

    Inverses match without a prefix too. A symmetric property needs one, since a plain `related`
    may be directed.
    """
    indices = {relation_id: index for index, relation_id in enumerate(relation_ids)}
    symmetric = [(name, name) for name in _SKOS_SYMMETRIC]
    return [
        (2 * indices[prefix + name], 2 * indices[prefix + inverse] + 1)
        for prefix in (*_SKOS_PREFIXES, "")
        for name, inverse in (*_SKOS_INVERSES, *(symmetric if prefix else ()))
        if prefix + name in indices and prefix + inverse in indices
    ]


def infer_equivalences(
    heads: np.ndarray, relations: np.ndarray, tails: np.ndarray, relation_count: int
) -> list[Equivalence]:
    """Return the directed relations that each hold `MIN_OVERLAP_FRACTION` of the other's pairs.

    Args:
        heads, relations, tails: The columns of the triples, with undirected relation indices.
            Self-loops and repeated triples are not counted.
        relation_count: The number of undirected relations.
    """
    is_pair = heads != tails
    keys = np.minimum(heads, tails).astype(np.int64) << 32 | np.maximum(heads, tails)
    sorted_keys = np.sort(keys)
    duplicate_keys = pa.array(sorted_keys[1:][sorted_keys[1:] == sorted_keys[:-1]])
    is_shared = pc.is_in(keys, duplicate_keys).to_numpy(zero_copy_only=False) & is_pair

    # The edges of pairs with several triples, directed from the lower entity id, sorted by pair.
    directed = 2 * relations[is_shared] + (heads[is_shared] > tails[is_shared])
    pairs = np.unique(keys[is_shared], return_inverse=True)[1]
    # With `return_counts`, NumPy sorts, which is many times faster here than its hash table.
    edges = np.unique(pairs * 2 * relation_count + directed, return_counts=True)[0]
    relation_indices = edges % (2 * relation_count) >> 1
    shared_counts = np.bincount(relation_indices, minlength=relation_count)
    sizes = shared_counts + np.bincount(relations[is_pair & ~is_shared], minlength=relation_count)
    min_counts = MIN_OVERLAP_FRACTION * sizes.clip(min=1)

    has_reverse = edges[:-1] ^ 1 == edges[1:]
    reverse_counts = 2 * np.bincount(relation_indices[:-1][has_reverse], minlength=relation_count)
    symmetric = 2 * np.flatnonzero(reverse_counts >= min_counts)
    is_candidate = shared_counts >= min_counts.clip(min=MIN_SHARED_PAIRS)
    pairs, directed = np.divmod(edges[is_candidate[relation_indices]], 2 * relation_count)
    equivalences = [(relation, relation + 1) for relation in symmetric.tolist()]
    return equivalences + list(_match_relations(pairs, directed, sizes))


def _match_relations(
    pairs: np.ndarray, directed: np.ndarray, sizes: np.ndarray
) -> Iterator[Equivalence]:
    """Yield equivalences between different relations, from edges that are sorted by pair index."""
    offsets = np.append(0, np.bincount(pairs).cumsum())
    edges_by_pair = pa.LargeListArray.from_arrays(offsets, directed)
    edge_counts = np.bincount(directed >> 1, minlength=len(sizes))
    order, stops = np.argsort(directed >> 1), edge_counts.cumsum()
    # A copy of a relation has the same matches. Skipping it keeps many copies from costing n².
    is_copy = np.zeros(len(sizes), bool)
    for relation in np.flatnonzero(edge_counts).tolist():
        if is_copy[relation]:
            continue
        rows = order[stops[relation] - edge_counts[relation] : stops[relation]]
        parallel = edges_by_pair.take(pairs[rows])
        is_reversed = (directed[rows] & 1).repeat(parallel.value_lengths().to_numpy())
        others, counts = np.unique(parallel.flatten().to_numpy() ^ is_reversed, return_counts=True)
        larger_sizes = sizes[others >> 1].clip(min=sizes[relation])
        matches = counts >= (MIN_OVERLAP_FRACTION * larger_sizes).clip(min=MIN_SHARED_PAIRS)
        is_copy[others[counts == larger_sizes] >> 1] = True
        for other in others[matches & (others >> 1 > relation)].tolist():
            yield 2 * relation, other


def label_equivalence_classes(
    equivalences: Iterable[Equivalence], directed_relation_count: int
) -> np.ndarray:
    """Return the lowest equivalent of each directed relation, under the transitive closure."""
    adjacent = defaultdict(set)
    for first, second in equivalences:
        for is_inverse in (0, 1):
            adjacent[first ^ is_inverse].add(second ^ is_inverse)
            adjacent[second ^ is_inverse].add(first ^ is_inverse)
    labels = np.arange(directed_relation_count, dtype=np.int32)
    for lowest in sorted(adjacent):
        pending = [lowest]
        while pending:
            if (relation := pending.pop()) in adjacent:
                labels[relation] = lowest
                pending += adjacent.pop(relation)
    return labels
