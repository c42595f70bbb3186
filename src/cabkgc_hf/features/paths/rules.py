"""Path rule statistics: how often a type of path from h ends at an answer of (h, r).

They are estimated for millions of rules at once, from sampled paths, and are parameters of the
model. The counts that a user sees come from `features/paths/instances.py`.
"""

from typing import NamedTuple

import numpy as np

from cabkgc_hf.features.base import FeatureGraph
from cabkgc_hf.features.paths.enumeration import (
    PATH_END,
    PATH_FIRST_RELATION,
    PATH_LENGTH,
    PATH_PARENT,
    PATH_SIGNATURE,
    PATH_TYPE,
    PATH_TYPE_BITS,
    PathBuffer,
    allocate_path_buffer,
    enumerate_paths,
)
from cabkgc_hf.graph.csr import CsrGraph, lower_bound
from cabkgc_hf.runtime.arrays import Arrays
from cabkgc_hf.runtime.kernels import inline, kernel, kernel_helper, unsigned_index
from cabkgc_hf.runtime.parallel import BufferPool, map_slices
from cabkgc_hf.runtime.progress import Progress

RELATION_BITS = 20
RULE_HITS, RULE_MISSES, RULE_WEIGHTED_MISSES = range(3)
MAX_RULES = 3_000_000
HEADS_PER_SLICE = 256


class RuleIndex(NamedTuple):
    """The counts of all path rules, indexed by (path type, relation).

    Only heads that have the relation are counted, and a triple is never a path for itself.

    Attributes:
        keys: Shape (rules,), sorted. Each is `path_type << RELATION_BITS | relation`.
        counts: Shape (rules, 2, 3). `counts[rule, is_linked]` holds the hits, the misses, and the
            misses weighted by the head's answer count. `is_linked` means that another relation
            connects the path's two ends.
        bucket_offsets: The first rule for each value of a path type's top bits. Path types are
            hashes, so the buckets are balanced.
        shift: The right shift that maps a path type to its bucket.
    """

    keys: np.ndarray
    counts: np.ndarray
    bucket_offsets: np.ndarray
    shift: int


def build_rule_index(keys: np.ndarray, counts: np.ndarray) -> RuleIndex:
    """Index the sorted `keys`, of shape (rules,), and their `counts`, of shape (rules, 2, 3)."""
    bits = len(keys).bit_length()
    sizes = np.bincount(keys >> PATH_TYPE_BITS + RELATION_BITS - bits, minlength=1 << bits)
    return RuleIndex(
        keys, counts, np.append(0, sizes.cumsum()).astype(np.int32), PATH_TYPE_BITS - bits
    )


@inline
def search_rule(rules: RuleIndex, path_type: int, relation: int) -> int:
    """Return the index of the rule (path_type, relation), or its insertion point if absent."""
    bucket = path_type >> rules.shift
    key = path_type << RELATION_BITS | relation
    return lower_bound(
        rules.keys, rules.bucket_offsets[bucket], rules.bucket_offsets[bucket + 1], key
    )


@inline
def find_rule(rules: RuleIndex, path_type: int, relation: int) -> int:
    """Return the index of the rule (path_type, relation), or -1 if there is none."""
    rule = search_rule(rules, path_type, relation)
    key = path_type << RELATION_BITS | relation
    return rule if rule < len(rules.keys) and rules.keys[rule] == key else -1


@inline
def compute_rule_confidence(
    rules: RuleIndex, rule: int, is_linked: bool, miss_column: int, pseudocount: float
) -> float:
    """Return hits / (hits + misses + `pseudocount`), with the misses of `miss_column`."""
    row, column = unsigned_index(rule), unsigned_index(is_linked)
    hits = rules.counts[row, column, RULE_HITS]
    return hits / (hits + rules.counts[row, column, miss_column] + pseudocount)


def find_path_type_starts(keys: np.ndarray) -> np.ndarray:
    """Return the index of the first rule of each path type in the sorted `keys`."""
    return np.flatnonzero(np.diff(keys >> RELATION_BITS, prepend=-1))


def get_rule_paths(state: Arrays) -> tuple[np.ndarray, np.ndarray]:
    """Decode each rule's relation and path from `state`, the result of `count_rules`.

    Rules from a checkpoint of format 1 have empty paths until they are counted again.

    Returns:
        The relations, of shape (rules,), and the paths, of shape (rules, hops), padded with -1.
    """
    keys = state["keys"]
    rules_per_type = np.diff(find_path_type_starts(keys), append=len(keys))
    return keys & (1 << RELATION_BITS) - 1, state["paths"].repeat(rules_per_type, 0)


class _MissAccumulator(NamedTuple):
    """One thread's miss counts. They are integers, so their sum is independent of the order.

    Attributes:
        misses: Shape (rules, 2, 2). Plain and weighted misses, for unlinked and linked ends.
        signature: Shape (rules,). The signature of `path`.
        path: Shape (rules, hops). At the first rule of each type, a path of that type. On a hash
            collision the higher signature is kept, whichever thread found it.
    """

    misses: np.ndarray
    signature: np.ndarray
    path: np.ndarray


def count_rules(feature_graph: FeatureGraph, /) -> Arrays:
    """Count the hits and misses of path rules on a sample of heads.

    Paths are enumerated twice from each head: first to find the rules that have a hit, and then to
    count their misses.

    Returns:
        "keys" and "counts", as in `RuleIndex`, and "paths", of shape (path types, hops): the
        relations of each path type, padded with -1.
    """
    graph, num_relations = feature_graph.with_text_edges, feature_graph.num_relations
    hops, budget = feature_graph.hops, feature_graph.path_budget
    has_groups = np.flatnonzero(np.diff(graph.group_indptr))
    heads = has_groups[graph.group_relations[graph.group_indptr[has_groups]] < num_relations]
    heads = np.sort(np.random.default_rng(0).permutation(heads)[: feature_graph.max_rule_heads])
    progress = Progress("Counting rules", 2 * len(heads), "walks")

    def find_hits(head_slice: slice) -> tuple[np.ndarray, np.ndarray]:
        hits = _find_hits(
            graph, heads[head_slice], num_relations, allocate_path_buffer(hops, budget)
        )
        progress.update(len(heads[head_slice]))
        return np.unique(hits, return_counts=True)

    def create_accumulator() -> _MissAccumulator:
        size = len(rules.keys)
        signatures, paths = np.full(size, -(2**63)), np.full((size, hops), -1, np.int32)
        return _MissAccumulator(np.zeros((size, 2, 2), np.int64), signatures, paths)

    buffer_pool = BufferPool(create_accumulator)

    def count_misses(head_slice: slice) -> None:
        with buffer_pool.acquire_buffer() as accumulator:
            paths = allocate_path_buffer(hops, budget)
            _count_misses(graph, heads[head_slice], num_relations, paths, rules, accumulator)
        progress.update(len(heads[head_slice]))

    with progress:
        rules = _build_rules_from_hits(map_slices(find_hits, len(heads), HEADS_PER_SLICE))
        map_slices(count_misses, len(heads), HEADS_PER_SLICE)
    accumulators = buffer_pool.idle_buffers or [create_accumulator()]
    rules.counts[:, :, RULE_MISSES:] = sum(accumulator.misses for accumulator in accumulators)
    type_starts = find_path_type_starts(rules.keys)
    best_accumulator = np.argmax(
        [accumulator.signature[type_starts] for accumulator in accumulators], 0
    )
    thread_paths = np.stack([accumulator.path[type_starts] for accumulator in accumulators])
    paths = thread_paths[best_accumulator, np.arange(len(type_starts))]
    return {"keys": rules.keys, "counts": rules.counts, "paths": paths}


def _build_rules_from_hits(parts: list[tuple[np.ndarray, np.ndarray]]) -> RuleIndex:
    hit_keys, hit_counts = (np.concatenate(column) for column in zip(*parts, strict=True))
    keys, rule = np.unique(hit_keys >> 1, return_inverse=True)
    hits = np.bincount(2 * rule + (hit_keys & 1), hit_counts, 2 * len(keys)).reshape(-1, 2)
    if len(keys) > MAX_RULES:
        top_rules = np.sort(np.argsort(-hits.sum(1), kind="stable")[:MAX_RULES])
        keys, hits = keys[top_rules], hits[top_rules]
    counts = np.zeros((len(keys), 2, 3), np.float32)
    counts[:, :, RULE_HITS] = hits
    return build_rule_index(keys, counts)


@kernel
def _build_link_lists(
    graph: CsrGraph, head: int, num_relations: int, latest_link: np.ndarray
) -> np.ndarray:
    """Build a linked list of the triples of `head` for each of its neighbors.

    Returns:
        Rows of (neighbor, relation, previous row with that neighbor). Each list starts at
        `latest_link[neighbor]`, which this function sets, and ends at row 0.
    """
    groups = range(graph.group_indptr[head], graph.group_indptr[head + 1])
    edge_count = graph.indptr[groups.stop] - graph.indptr[groups.start]
    links, count = np.zeros((edge_count + 1, 3), np.int64), 1
    for group in groups:
        if graph.group_relations[group] < num_relations:
            for edge in range(graph.indptr[group], graph.indptr[group + 1]):
                neighbor = graph.indices[edge]
                links[count, 0], links[count, 1] = neighbor, graph.group_relations[group]
                links[count, 2], latest_link[neighbor] = latest_link[neighbor], count
                count += 1
    return links[:count]


@kernel
def _find_hits(
    graph: CsrGraph, heads: np.ndarray, num_relations: int, paths: PathBuffer
) -> np.ndarray:
    """Return `rule_key << 1 | is_linked` for each path from `heads` that ends at an answer."""
    latest_link, rows = np.zeros(len(graph.group_indptr), np.int32), paths.rows
    hits = []
    for head in heads:
        links = _build_link_lists(graph, head, num_relations, latest_link)
        for path in range(1, enumerate_paths(graph, head, num_relations, paths)):
            link = latest_link[rows[path, PATH_END]]
            is_linked = links[link, 2] > 0
            while link:
                relation, link = links[link, 1], links[link, 2]
                if rows[path, PATH_LENGTH] > 1 or rows[path, PATH_FIRST_RELATION] != relation:
                    hits.append(
                        (rows[path, PATH_TYPE] << RELATION_BITS | relation) << 1 | is_linked
                    )
        for link in range(len(links)):
            latest_link[links[link, 0]] = 0
    return np.array(hits, np.int64)


@kernel_helper
def _record_example_path(
    paths: PathBuffer, path: int, rule: int, accumulator: _MissAccumulator
) -> None:
    if paths.rows[path, PATH_SIGNATURE] > accumulator.signature[rule]:
        accumulator.signature[rule] = paths.rows[path, PATH_SIGNATURE]
        length = paths.rows[path, PATH_LENGTH]
        for step in range(accumulator.path.shape[1] - 1, -1, -1):
            accumulator.path[rule, step] = paths.last_relation[path] if step < length else -1
            path = paths.rows[path, PATH_PARENT] if step < length else path


@kernel
def _count_misses(
    graph: CsrGraph,
    heads: np.ndarray,
    num_relations: int,
    paths: PathBuffer,
    rules: RuleIndex,
    accumulator: _MissAccumulator,
) -> None:
    latest_link, rows = np.zeros(len(graph.group_indptr), np.int32), paths.rows
    answer_counts, hits = np.zeros(num_relations, np.int64), np.zeros(num_relations, np.int64)
    for head in heads:
        links = _build_link_lists(graph, head, num_relations, latest_link)
        for link in range(1, len(links)):
            answer_counts[links[link, 1]] += 1
        start, path_count = 1, enumerate_paths(graph, head, num_relations, paths)
        while start < path_count:
            # Paths of one type are consecutive, so each run needs only one rule lookup.
            path_type, stop, linked_count = rows[start, PATH_TYPE], start, 0
            while stop < path_count and rows[stop, PATH_TYPE] == path_type:
                link = latest_link[rows[stop, PATH_END]]
                linked_count += link > 0
                while link:
                    hits[links[link, 1]] += 1
                    link = links[link, 2]
                stop += 1
            rule = search_rule(rules, path_type, 0)
            if (
                linked_count
                and rule < len(rules.keys)
                and rules.keys[rule] >> RELATION_BITS == path_type
            ):
                _record_example_path(paths, start, rule, accumulator)
            while rule < len(rules.keys) and rules.keys[rule] >> RELATION_BITS == path_type:
                relation = rules.keys[rule] & (1 << RELATION_BITS) - 1
                # A path cannot outrank the answer that is its own first step.
                outranked = answer_counts[relation] - (rows[start, PATH_FIRST_RELATION] == relation)
                if outranked > 0:
                    for is_linked, misses in enumerate(
                        (stop - start - linked_count, linked_count - hits[relation])
                    ):
                        accumulator.misses[rule, is_linked, 0] += misses
                        accumulator.misses[rule, is_linked, 1] += misses * outranked
                rule += 1
            for path in range(start, stop if linked_count else start):
                link = latest_link[rows[path, PATH_END]]
                while link:
                    hits[links[link, 1]], link = 0, links[link, 2]
            start = stop
        for link in range(len(links)):
            latest_link[links[link, 0]], answer_counts[links[link, 1]] = 0, 0
