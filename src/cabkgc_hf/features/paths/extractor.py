"""Path features: the confidences of the rules whose paths lead from h to each entity."""

import numpy as np

from cabkgc_hf.features.base import FeatureExtractor, apply_log_scale
from cabkgc_hf.features.buffers import KernelBuffers, insert_top_value, mark_reached
from cabkgc_hf.features.paths.enumeration import (
    PATH_END,
    PATH_LENGTH,
    PATH_TYPE,
    PATH_TYPE_BITS,
    PathBuffer,
)
from cabkgc_hf.features.paths.rules import (
    RELATION_BITS,
    RULE_MISSES,
    RULE_WEIGHTED_MISSES,
    RuleIndex,
    compute_rule_confidence,
    count_rules,
    find_path_type_starts,
    find_rule,
)
from cabkgc_hf.features.schema import FeatureGroup
from cabkgc_hf.features.text.knn_edges import NUM_TEXT_EDGE_TYPES
from cabkgc_hf.graph.triples import to_directed_relation
from cabkgc_hf.runtime.arrays import Arrays, check_array, require
from cabkgc_hf.runtime.kernels import kernel, kernel_helper, prefetch, unsigned_index

PREFETCH_DISTANCE = 12  # in paths; processing them takes about one memory latency

_PATH_FEATURE_NAMES = (
    *("best", "second", "third"),  # the confidences of the three best rules that reach the entity
    "weighted",  # the sum of confidences, weighted by each path's random-walk probability
    *("hop1", "hop2", "hop3", "longer"),  # the sums of confidences by path length
    *("strict_best", "strict_sum"),  # with a miss counted for each answer that it could outrank
    # The counts of two-hop and of longer paths, and their total probability.
    *("short_paths", "long_paths", "walk"),
)
PATH_FEATURES = FeatureGroup(
    "path", _PATH_FEATURE_NAMES, apply_log_scale, {"path": _PATH_FEATURE_NAMES}
)
BEST_CONFIDENCE, SECOND_CONFIDENCE, WEIGHTED_CONFIDENCE, ONE_HOP_CONFIDENCE = (
    PATH_FEATURES.get_indices("best", "second", "weighted", "hop1")
)
BEST_STRICT_CONFIDENCE, STRICT_CONFIDENCE_SUM = PATH_FEATURES.get_indices(
    "strict_best", "strict_sum"
)
SHORT_PATH_COUNT, WALK_PROBABILITY = PATH_FEATURES.get_indices("short_paths", "walk")


class PathRuleExtractor(FeatureExtractor):
    """Features from the path rules that connect the head to the candidate."""

    name, feature_groups = "paths", (PATH_FEATURES,)
    fit_statistics = staticmethod(count_rules)

    @staticmethod
    def validate_state(state: Arrays, num_entities: int, num_relations: int) -> None:
        """Validate the type, shape, range and order of the saved rules."""
        keys = state["keys"]
        check_array("the rules", keys, np.int64, (None,), 0, 1 << PATH_TYPE_BITS + RELATION_BITS)
        require((keys[1:] > keys[:-1]).all(), "the rules are out of order")
        check_array("the rules' counts", state["counts"], np.float32, (len(keys), 2, 3), 0)
        shape = len(find_path_type_starts(keys)), None
        num_edge_types = num_relations + to_directed_relation(NUM_TEXT_EDGE_TYPES)
        check_array("the rules' paths", state["paths"], np.int32, shape, -1, num_edge_types)


@kernel
def compute_path_confidences(
    rules: RuleIndex, path_types: np.ndarray, relation: int, is_linked: bool, pseudocount: float
) -> np.ndarray:
    """Return the confidence that each of `path_types` adds to a candidate's features, or 0.

    Args:
        rules: The counted rules.
        path_types: Shape (paths,).
        relation: The query's directed relation.
        is_linked: Whether a triple of another relation links the head and the candidate.
        pseudocount: The misses added to each rule.
    """
    confidences = np.zeros(len(path_types))
    for path in range(len(path_types)):
        rule = find_rule(rules, path_types[path], relation)
        if rule >= 0:
            confidences[path] = compute_rule_confidence(
                rules, rule, is_linked, RULE_MISSES, pseudocount
            )
    return confidences


@kernel_helper
def _find_rules(paths: PathBuffer, path_count: int, relation: int, rules: RuleIndex) -> None:
    """Fill `paths.rule_indices`, with prefetching because the rules far exceed the CPU cache."""
    rows, path_type, rule = paths.rows, -1, -1
    for path in range(1, path_count):
        prefetch(
            rules.bucket_offsets,
            rows[min(path + 2 * PREFETCH_DISTANCE, path_count - 1), PATH_TYPE] >> rules.shift,
        )
        bucket = rows[min(path + PREFETCH_DISTANCE, path_count - 1), PATH_TYPE] >> rules.shift
        prefetch(rules.keys, (rules.bucket_offsets[bucket] + rules.bucket_offsets[bucket + 1]) >> 1)
        if rows[path, PATH_TYPE] != path_type:
            path_type = rows[path, PATH_TYPE]
            rule = find_rule(rules, path_type, relation)
            prefetch(rules.counts, 6 * rule)
        paths.rule_indices[path] = rule


@kernel_helper
def accumulate_path_features(
    paths: PathBuffer,
    path_count: int,
    relation: int,
    rules: RuleIndex,
    pseudocount: float,
    buffers: KernelBuffers,
    offset: int,
) -> None:
    """Accumulate the path features of one query in `buffers.features`.

    Args:
        paths: The paths enumerated from the query's head.
        path_count: The number of rows of `paths` in use.
        relation: The query's directed relation.
        rules: The counted rules.
        pseudocount: The misses added to each rule.
        buffers: The calling thread's buffers, after `mark_neighbors`.
        offset: The first column of `PATH_FEATURES`.
    """
    rows, features = paths.rows, buffers.features
    _find_rules(paths, path_count, relation, rules)
    for path in range(1, path_count):
        end = unsigned_index(rows[path, PATH_END])
        length = rows[path, PATH_LENGTH]
        probability = paths.probabilities[path]
        mark_reached(buffers.is_reached, buffers.reached, end)
        if length > 1:
            features[end, offset + SHORT_PATH_COUNT + (length > 2)] += 1
            features[end, offset + WALK_PROBABILITY] += probability
        if paths.rule_indices[path] >= 0:
            rule, is_linked = paths.rule_indices[path], buffers.link_counts[end] > 0
            confidence = compute_rule_confidence(rules, rule, is_linked, RULE_MISSES, pseudocount)
            strict_confidence = compute_rule_confidence(
                rules, rule, is_linked, RULE_WEIGHTED_MISSES, pseudocount
            )
            insert_top_value(features, end, offset + BEST_CONFIDENCE, 3, confidence)
            features[end, offset + WEIGHTED_CONFIDENCE] += confidence * probability
            features[end, offset + ONE_HOP_CONFIDENCE + min(length, 4) - 1] += confidence
            features[end, offset + BEST_STRICT_CONFIDENCE] = max(
                features[end, offset + BEST_STRICT_CONFIDENCE], strict_confidence
            )
            features[end, offset + STRICT_CONFIDENCE_SUM] += strict_confidence
