"""The fused kernel, which selects each query's candidates and runs six feature extractors.

The six are fused because they share their buffers and one pass over a query's neighborhood. Any
other extractor runs separately, through `FeatureExtractor.extract_features`.
"""

from typing import NamedTuple

import numpy as np

from cabkgc_hf.features import degrees, ease, neighborhood
from cabkgc_hf.features.buffers import KernelBuffers, reset_top_k_list
from cabkgc_hf.features.degrees import DegreeRegression, write_degree_features
from cabkgc_hf.features.ease import EaseModel, accumulate_ease_features
from cabkgc_hf.features.neighborhood import (
    accumulate_similar_head_features,
    mark_neighbors,
    write_link_features,
    write_similar_answer_features,
)
from cabkgc_hf.features.paths import extractor as path_extractor
from cabkgc_hf.features.paths.enumeration import PathBuffer, enumerate_paths
from cabkgc_hf.features.paths.extractor import accumulate_path_features
from cabkgc_hf.features.paths.rules import RuleIndex
from cabkgc_hf.features.schema import FeatureSchema
from cabkgc_hf.graph.csr import CsrGraph
from cabkgc_hf.graph.triples import invert_relation
from cabkgc_hf.runtime.kernels import kernel, kernel_helper, unsigned_index
from cabkgc_hf.runtime.top_k import insert_top_k

FUSED_SOURCES = ("counts", "links", "paths", "peers", "similar_answers", "similar_heads")
# These groups are accumulated for every reached entity; the others are computed only for
# candidates.
_ACCUMULATED_GROUPS = (
    ease.EASE_FEATURES,
    path_extractor.PATH_FEATURES,
    neighborhood.SIMILAR_HEAD_FEATURES,
)
FUSED_FEATURE_GROUPS = (
    *_ACCUMULATED_GROUPS,
    neighborhood.SIMILAR_ANSWER_FEATURES,
    neighborhood.LINK_FEATURES,
    ease.SCALED_EASE_FEATURES,
    ease.NOVELTY_FEATURES,
    degrees.HEAD_DEGREE_FEATURES,
    degrees.CANDIDATE_DEGREE_FEATURES,
)
NUM_ACCUMULATED_FEATURES = sum(map(len, _ACCUMULATED_GROUPS))
# The first column of each group. Numba compiles these as constants.
(
    EASE_OFFSET,
    PATH_OFFSET,
    HEADS_OFFSET,
    ANSWERS_OFFSET,
    LINK_OFFSET,
    HEAD_DEGREE_OFFSET,
    CANDIDATE_DEGREE_OFFSET,
) = (
    FeatureSchema.from_groups(FUSED_FEATURE_GROUPS)[group].start
    for group in ("peers", "path", "heads", "answers", "link", "head", "candidate")
)
STRICT_CONFIDENCE_WEIGHT = 0.03
BISECTION_STEPS = 8
# The rows of `KernelBuffers.selection_scores`. `PATH_SCORE` omits a term that needs a logarithm,
# and `PATH_SCORE_BOUND` is an upper bound on the complete score.
PATH_SCORE, HEADS_SCORE, EASE_SCORE, PATH_SCORE_BOUND = range(4)


class KernelInputs(NamedTuple):
    """The read-only inputs of the fused kernel.

    Attributes:
        triples: The index of the triples.
        with_text_edges: The index of the triples and the text k-NN edges.
        group_table: The result of `build_group_table` for `with_text_edges`.
        log_sizes: A lookup table of log(1 + size).
        rules: The path rules.
        ease: The EASE weights.
        degree_regression: The model of expected degrees.
        num_relations: The number of directed relations.
        max_sampled_edges: The maximum number of the head's edges used to find similar heads.
        rule_pseudocount, similarity_pseudocount, nearest_head_count: As in `FeatureSettings`.
    """

    triples: CsrGraph
    with_text_edges: CsrGraph
    group_table: np.ndarray
    log_sizes: np.ndarray
    rules: RuleIndex
    ease: EaseModel
    degree_regression: DegreeRegression
    num_relations: int
    max_sampled_edges: int
    rule_pseudocount: float
    similarity_pseudocount: float
    nearest_head_count: int


@kernel
def run_fused_kernel(
    inputs: KernelInputs,
    queries: np.ndarray,
    retrieved: np.ndarray,
    allowed: np.ndarray,
    candidate_count: int,
    paths: PathBuffer,
    buffers: KernelBuffers,
    candidates: np.ndarray,
    features: np.ndarray,
) -> None:
    """Fill the candidate sets at the start of `candidates`, then the features of all candidates.

    Args:
        inputs: The graph and its fitted statistics.
        queries: Shape (queries, 2), as (head, relation).
        retrieved: Shape (queries, n), padded with -1. Entities to include in the first set.
        allowed: A mask of shape (queries, entities) for a second candidate set, or of shape
            (queries, 0) for none.
        candidate_count: The size of each candidate set.
        paths: The calling thread's path buffer.
        buffers: The calling thread's other buffers.
        candidates: Shape (queries, candidates): -1 for each set, then any requested entities.
        features: The zeroed output, of shape (queries, candidates, features).
    """
    triples, num_paths = inputs.triples, 0
    for i in range(len(queries)):
        head, relation = queries[i, 0], queries[i, 1]
        if i == 0 or head != queries[i - 1, 0]:
            num_paths = enumerate_paths(inputs.with_text_edges, head, inputs.num_relations, paths)
        mark_neighbors(triples, head, relation, 1, buffers)
        accumulate_path_features(
            paths, num_paths, relation, inputs.rules, inputs.rule_pseudocount, buffers, PATH_OFFSET
        )
        accumulate_similar_head_features(
            inputs.with_text_edges,
            inputs.group_table,
            inputs.max_sampled_edges,
            inputs.nearest_head_count,
            inputs.similarity_pseudocount,
            head,
            relation,
            buffers,
            HEADS_OFFSET,
        )
        accumulate_ease_features(
            inputs.with_text_edges,
            inputs.group_table,
            inputs.ease,
            head,
            relation,
            buffers,
            EASE_OFFSET,
        )
        _select_candidates(
            head, retrieved[i], allowed[i, :0], buffers, candidates[i, :candidate_count]
        )
        if allowed.shape[1]:
            second_set = candidates[i, candidate_count : 2 * candidate_count]
            _select_candidates(head, retrieved[i, :0], allowed[i, :], buffers, second_set)
        write_similar_answer_features(
            inputs.with_text_edges,
            inputs.similarity_pseudocount,
            head,
            relation,
            candidates[i],
            buffers,
            features[i],
            ANSWERS_OFFSET,
        )
        write_link_features(
            triples, head, relation, candidates[i], buffers, features[i], LINK_OFFSET
        )
        _finalize_features(inputs, head, relation, candidates[i], buffers, features[i])
        mark_neighbors(triples, head, relation, -1, buffers)


@kernel_helper
def _select_candidates(
    head: int,
    retrieved: np.ndarray,
    allowed: np.ndarray,
    buffers: KernelBuffers,
    candidates: np.ndarray,
) -> None:
    """Fill `candidates` with `head`, the `retrieved` entities, and then the top-scoring entities.

    Those are taken round-robin by path, similar-head and EASE score. An empty `allowed` mask allows
    all entities.
    """
    _compute_selection_scores(allowed, buffers)
    # Maintaining a top-k list is quadratic in its length, and short lists nearly always suffice.
    for list_length in (len(candidates) // 2 + 1, len(candidates)):
        _build_top_k_lists(list_length, buffers)
        count = _merge_top_k_lists(head, retrieved, list_length, buffers, candidates)
        if count == len(candidates) or buffers.reached[-1] <= list_length:
            break


@kernel_helper
def _compute_selection_scores(allowed: np.ndarray, buffers: KernelBuffers) -> None:
    features, selection_scores = buffers.features, buffers.selection_scores
    for i in range(buffers.reached[-1]):
        entity = unsigned_index(buffers.reached[i])
        is_eligible = not (buffers.is_known[entity] or (len(allowed) > 0 and not allowed[entity]))
        walk_score = 1e-3 * features[entity, PATH_OFFSET + path_extractor.WALK_PROBABILITY]
        path_score = (
            features[entity, PATH_OFFSET + path_extractor.BEST_CONFIDENCE]
            + 0.3 * features[entity, PATH_OFFSET + path_extractor.SECOND_CONFIDENCE]
        )
        path_score += features[entity, PATH_OFFSET + path_extractor.WEIGHTED_CONFIDENCE]
        heads_score = (
            features[entity, HEADS_OFFSET + neighborhood.HEADS_BEST]
            + features[entity, HEADS_OFFSET + neighborhood.HEADS_VOTE]
        )
        ease_score = (
            features[entity, EASE_OFFSET + ease.EASE_VOTE]
            + features[entity, EASE_OFFSET + ease.EASE_OF_ANSWERS]
        )
        upper_bound = (
            path_score
            + STRICT_CONFIDENCE_WEIGHT
            * features[entity, PATH_OFFSET + path_extractor.STRICT_CONFIDENCE_SUM]
            + 1e-6 * walk_score
        )
        selection_scores[PATH_SCORE, i] = path_score * is_eligible
        selection_scores[PATH_SCORE_BOUND, i] = upper_bound * is_eligible
        selection_scores[HEADS_SCORE, i] = (heads_score + walk_score) * is_eligible
        selection_scores[EASE_SCORE, i] = ease_score * is_eligible


@kernel_helper
def _find_score_threshold(
    selection_scores: np.ndarray, score_type: int, count: int, list_length: int
) -> float:
    """Return a score that at least `list_length` of the first `count` entities reach.

    If none is found, return a tiny positive value. Counting is vectorized, so a few bisection steps
    cost less than the top-k insertions that they avoid.
    """
    threshold, low, high = 1e-300, 1e-8, 10.0
    for _ in range(BISECTION_STEPS):
        middle, count_above = np.sqrt(low * high), 0
        for i in range(count):
            count_above += selection_scores[unsigned_index(score_type), i] >= middle
        threshold, low, high = (
            (middle, middle, high) if count_above >= list_length else (threshold, low, middle)
        )
    return threshold


@kernel_helper
def _build_top_k_lists(list_length: int, buffers: KernelBuffers) -> None:
    features = buffers.features
    selection_scores = buffers.selection_scores
    count = buffers.reached[-1]
    for score_type in range(PATH_SCORE_BOUND):
        bound_type = unsigned_index(PATH_SCORE_BOUND if score_type == PATH_SCORE else score_type)
        entities, scores = reset_top_k_list(buffers, score_type, list_length)
        threshold = _find_score_threshold(selection_scores, score_type, count, list_length)
        for i in range(count):
            if selection_scores[bound_type, i] >= threshold:
                entity, score = buffers.reached[i], selection_scores[score_type, i]
                if score_type == PATH_SCORE:
                    score += STRICT_CONFIDENCE_WEIGHT * np.log(
                        1.0 + features[entity, PATH_OFFSET + path_extractor.STRICT_CONFIDENCE_SUM]
                    )
                    score += 1e-6 * (
                        1e-3 * features[entity, PATH_OFFSET + path_extractor.WALK_PROBABILITY]
                    )
                insert_top_k(entities, scores, entity, score)
                threshold = max(threshold, scores[-1])


@kernel_helper
def _merge_top_k_lists(
    head: int,
    retrieved: np.ndarray,
    list_length: int,
    buffers: KernelBuffers,
    candidates: np.ndarray,
) -> int:
    count, size = 0, len(candidates)
    for i in range(-1 - len(retrieved), 3 * list_length):
        if i >= 0:
            entity = buffers.list_items[i % 3, i // 3]
        else:
            entity = retrieved[i] if i >= -len(retrieved) else head
        if (
            count < size
            and entity >= 0
            and not (buffers.is_known[entity] or buffers.is_selected[entity])
        ):
            buffers.is_selected[entity], candidates[count] = True, entity
            count += 1
    for entity in candidates[:count]:
        buffers.is_selected[entity] = False
    return count


@kernel_helper
def _finalize_features(
    inputs: KernelInputs,
    head: int,
    relation: int,
    candidates: np.ndarray,
    buffers: KernelBuffers,
    features: np.ndarray,
) -> None:
    """Copy the accumulated features to the candidates, add degree features, and clear `buffers`."""
    triples, log_sizes, regression = inputs.triples, inputs.log_sizes, inputs.degree_regression
    # The head's degree features differ only between new and known answers, so each variant is
    # computed once and copied.
    new_row, known_row = -1, -1
    for row, entity in enumerate(candidates):
        if entity < 0:
            continue
        is_known = int(buffers.is_known[entity])
        for column in range(NUM_ACCUMULATED_FEATURES):
            features[row, column] = buffers.features[entity, column]
        if (cached_row := known_row if is_known else new_row) < 0:
            write_degree_features(
                triples,
                log_sizes,
                regression,
                head,
                relation,
                is_known,
                features[row, HEAD_DEGREE_OFFSET:],
            )
            new_row, known_row = (new_row, row) if is_known else (row, known_row)
        else:
            for column in range(
                HEAD_DEGREE_OFFSET, HEAD_DEGREE_OFFSET + degrees.NUM_DEGREE_FEATURES
            ):
                features[row, column] = features[cached_row, column]
        candidate_features = features[row, CANDIDATE_DEGREE_OFFSET:]
        write_degree_features(
            triples,
            log_sizes,
            regression,
            entity,
            invert_relation(relation),
            is_known,
            candidate_features,
        )
    for entity in buffers.reached[: buffers.reached[-1]]:
        buffers.is_reached[unsigned_index(entity)] = False
        for column in range(NUM_ACCUMULATED_FEATURES):
            buffers.features[unsigned_index(entity), column] = 0
    buffers.reached[-1] = 0
