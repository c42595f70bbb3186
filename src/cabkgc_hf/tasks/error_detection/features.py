"""Compute the error detector's input features.

Each triple is scored in both query directions, as if it were missing from the graph. The pretrained
reranker scores the triple, the competing candidates of its query, and a few corrupted triples. The
latter take their answers from other queries of the same relation, and show how a plausible error
would score.

Each triple is then compared with its query's other answers, its relation's triples, and the
corrupted triples. A low score means little by itself, because the lowest belong to true triples of
unpredictable relations. It indicates an error where the relation's other triples score higher and
the corrupted triples do not.
"""

from typing import NamedTuple

import numpy as np

from cabkgc_hf.features.schema import FeatureSchema
from cabkgc_hf.graph.triples import build_answer_triples, find_unique_queries, hash_triples
from cabkgc_hf.inference.direction_scores import ScoredBatch, map_scored_batches
from cabkgc_hf.inference.probabilities import is_irreflexive_self_loop
from cabkgc_hf.inference.scorer import Scorer

CORRUPTIONS_PER_QUERY = 3
NO_COMPETITOR_LOGIT = -30.0
COMPETITOR_FEATURES = (
    "path.best",
    "path.strict_best",
    "heads.best",
    "answers.best",
    "link.inverse",
)
# The triple's logit; the log-sum-exp and the top two of the competing candidates' logits; the
# number of competitors that outscore the triple; and graph features of the best competitor.
SCORE_STATISTICS = (
    "logit",
    "rivals",
    "best_rival",
    "second_rival",
    "beaten_by",
    *COMPETITOR_FEATURES,
)


MAX_ABS_LOGIT = 25
COMPARED_FEATURES = (
    *("path.best", "path.strict_best", "heads.best", "answers.best", "peers.vote"),
    *("candidate.has", "candidate.expected_has", "head.has"),
)


class AuditFeatures(NamedTuple):
    """The features and scores of directed triples, each scored as if it were missing.

    Attributes:
        triples: (triples, 3) rows of (entity, directed relation, answer).
        graph_features: (triples, features) inputs of the pretrained reranker, in float16.
        score_statistics: (triples, statistics) values named by `SCORE_STATISTICS`.
        best_competitor: (triples,) best answer that the graph does not contain, or -1.
        corrupted_logits: (triples, CORRUPTIONS_PER_QUERY) logits, NaN where the corrupted triple is
            in the graph.
    """

    triples: np.ndarray
    graph_features: np.ndarray
    score_statistics: np.ndarray
    best_competitor: np.ndarray
    corrupted_logits: np.ndarray

    def get_statistic(self, name: str) -> np.ndarray:
        """Return the (triples,) values of the statistic `name` in `SCORE_STATISTICS`."""
        return self.score_statistics[:, SCORE_STATISTICS.index(name)]


def extract_audit_features(
    scorer: Scorer, triples: np.ndarray, distributed: bool = False
) -> AuditFeatures:
    """Score the (triples, 3) directed `triples`, their competitors and their corruptions.

    `scorer` must have no retriever, because a trained retriever has memorized the triples.
    """
    queries, query_indices = find_unique_queries(triples)
    corrupted_answers = _sample_corrupted_answers(triples, queries)
    is_negative = ~scorer.snapshot.adjacency.has_answers(queries, corrupted_answers)
    scored_triples = np.concatenate(
        [triples, build_answer_triples(queries, corrupted_answers)[is_negative]]
    )
    competitor_columns = scorer.model.schema.get_indices(COMPETITOR_FEATURES)

    def summarize_batch(batch: ScoredBatch) -> tuple[np.ndarray, ...]:
        candidate_set = batch.candidate_set
        candidate_features = batch.candidate_set.features.cpu().numpy()
        is_competitor = candidate_set.candidate_mask.cpu().numpy()
        is_competitor = is_competitor & ~is_irreflexive_self_loop(
            scorer.snapshot, candidate_set.queries, candidate_set.candidates
        )
        row, column = np.nonzero(batch.triple_indices >= 0)
        position, triple_indices = batch.positions[row, column], batch.triple_indices[row, column]
        logits = np.where(is_competitor, batch.logits, NO_COMPETITOR_LOGIT)[
            row, : candidate_set.retrieved_count
        ]
        triple_logits = batch.logits[row, position]
        best_position = logits.argmax(1)
        sorted_logits = np.sort(logits, 1)
        log_sum_exp = sorted_logits[:, -1] + np.log(
            np.exp(sorted_logits - sorted_logits[:, -1:]).sum(1)
        )
        score_statistics = [
            triple_logits,
            log_sum_exp,
            sorted_logits[:, -1],
            sorted_logits[:, -2:][:, 0],
            (logits > triple_logits[:, None]).sum(1),
        ]
        score_statistics.append(candidate_features[row, best_position][:, competitor_columns])
        best_competitor = np.where(
            sorted_logits[:, -1] > NO_COMPETITOR_LOGIT,
            candidate_set.candidates[row, best_position],
            -1,
        )
        graph_features = candidate_features[row, position][triple_indices < len(triples)].astype(
            np.float16
        )
        return (
            triple_indices,
            graph_features,
            np.column_stack(score_statistics).astype(np.float32),
            best_competitor,
        )

    graph_features = np.empty((len(triples), len(scorer.model.schema)), np.float16)
    score_statistics = np.empty((len(scored_triples), len(SCORE_STATISTICS)), np.float32)
    best_competitor = np.empty(len(scored_triples), np.int32)
    batches = map_scored_batches(scorer, scored_triples, summarize_batch, distributed)
    while batches:
        triple_indices, *batch_outputs = batches.pop()
        (
            graph_features[triple_indices[triple_indices < len(triples)]],
            score_statistics[triple_indices],
            best_competitor[triple_indices],
        ) = batch_outputs
    corrupted_logits = np.full(corrupted_answers.shape, np.nan, np.float32)
    corrupted_logits[is_negative] = score_statistics[
        len(triples) :, SCORE_STATISTICS.index("logit")
    ]
    return AuditFeatures(
        triples,
        graph_features,
        score_statistics[: len(triples)],
        best_competitor[: len(triples)],
        corrupted_logits[query_indices],
    )


def _sample_corrupted_answers(triples: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Sample (queries, CORRUPTIONS_PER_QUERY) answers from the triples of each query's relation.

    Sampling is by hash, so it depends neither on other relations nor on the order of `triples`.
    """
    triples = triples[np.lexsort((hash_triples(triples), triples[:, 1]))]
    starts, stops = (
        np.searchsorted(triples[:, 1], queries[:, 1:], side) for side in ("left", "right")
    )
    sample_indices = np.tile(np.arange(CORRUPTIONS_PER_QUERY), (len(queries), 1))
    hashes = (
        hash_triples(build_answer_triples(queries, sample_indices).reshape(-1, 3)).reshape(
            sample_indices.shape
        )
        >> 1
    )
    return triples[starts + hashes.astype(np.int64) % (stops - starts), 2].astype(np.int64)


class GroupedDistribution:
    """The empirical distribution of `values` within each group, stored as one sorted array."""

    def __init__(self, groups: np.ndarray, values: np.ndarray, num_groups: int) -> None:
        self._keys = np.append(np.sort(self._compute_keys(groups, values)), np.inf)
        self.sizes = np.bincount(groups, minlength=num_groups)
        self._starts = self.sizes.cumsum() - self.sizes

    @staticmethod
    def _compute_keys(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
        return 4.0 * MAX_ABS_LOGIT * groups + values.astype(float).clip(
            -MAX_ABS_LOGIT, MAX_ABS_LOGIT
        )

    def compute_percentile_ranks(self, groups: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return the fraction of its group that lies below each of `values`.

        Ties count half. Laplace smoothing pulls the fractions of a small group toward 0.5.
        """
        keys = self._compute_keys(groups, values)
        # `searchsorted` is much faster on sorted keys.
        order, ranks = np.argsort(keys), np.zeros(len(keys))
        for side in ("left", "right"):
            ranks[order] += np.searchsorted(self._keys, keys[order], side) / 2
        return (ranks - self._starts[groups] + 1) / (self.sizes[groups] + 2)

    def compute_quantiles(self, fraction: float) -> np.ndarray:
        """Return the `fraction` quantile of each group, or 0 for an empty group."""
        keys = self._keys[self._starts + (fraction * self.sizes).astype(int)]
        return np.where(self.sizes > 0, keys - 4.0 * MAX_ABS_LOGIT * np.arange(len(keys)), 0)


def compute_comparison_features(
    audit_features: AuditFeatures, schema: FeatureSchema
) -> dict[str, np.ndarray]:
    """Return the comparison features by name, each of shape (triples,) in float16."""
    logit = audit_features.get_statistic("logit")
    competitor_log_sum_exp = audit_features.get_statistic("rivals")
    margin = (logit - competitor_log_sum_exp).clip(-MAX_ABS_LOGIT, MAX_ABS_LOGIT)
    features = {
        "own.logit": logit,
        "own.lead": margin,
        "own.beaten_by": np.log1p(audit_features.get_statistic("beaten_by")),
        "rival.share": (audit_features.get_statistic("best_rival") - competitor_log_sum_exp).clip(
            -MAX_ABS_LOGIT
        ),
        "rival.logit": audit_features.get_statistic("best_rival"),
        "rival.lead": (
            audit_features.get_statistic("best_rival")
            - audit_features.get_statistic("second_rival")
        ).clip(max=8),
        **{f"rival.{name}": audit_features.get_statistic(name) for name in COMPETITOR_FEATURES},
    }
    features |= _compare_with_other_answers(
        audit_features.triples, margin
    ) | _compare_with_corruptions(audit_features, margin)
    features |= _compare_with_relation(audit_features, schema, margin)
    return {name: values.astype(np.float16) for name, values in features.items()}


def _compare_with_other_answers(triples: np.ndarray, margin: np.ndarray) -> dict[str, np.ndarray]:
    queries, query_indices = find_unique_queries(triples)
    answer_margins = GroupedDistribution(query_indices, margin, len(queries))
    other_count = answer_margins.sizes[query_indices] - 1
    mean = (np.bincount(query_indices, margin)[query_indices] - margin) / other_count.clip(min=1)
    return {
        "others.mean": mean,
        "others.over_mean": (margin - mean) * (other_count > 0),
        "others.behind_best": margin - answer_margins.compute_quantiles(0.999)[query_indices],
        "others.below": _compute_clipped_log_odds(
            answer_margins.compute_percentile_ranks(query_indices, margin)
        ),
    }


def _compare_with_corruptions(
    audit_features: AuditFeatures, margin: np.ndarray
) -> dict[str, np.ndarray]:
    relation, is_negative = audit_features.triples[:, 1], ~np.isnan(audit_features.corrupted_logits)
    corrupted_margins = np.nan_to_num(
        audit_features.corrupted_logits - audit_features.get_statistic("rivals")[:, None]
    ).clip(min=-MAX_ABS_LOGIT)
    corrupted_relations = np.broadcast_to(relation[:, None], corrupted_margins.shape)[is_negative]
    corrupted_distribution = GroupedDistribution(
        corrupted_relations, corrupted_margins[is_negative], relation.max() + 1
    )
    negative_count = is_negative.sum(1)
    percentile_ranks = corrupted_distribution.compute_percentile_ranks(relation, margin)
    return {
        "decoys.count": negative_count,
        "decoys.over_mean": (margin - corrupted_margins.sum(1) / negative_count.clip(min=1))
        * (negative_count > 0),
        "decoys.over_best": np.where(
            negative_count,
            margin - np.where(is_negative, corrupted_margins, -MAX_ABS_LOGIT).max(1),
            0,
        ),
        "decoys.below": _compute_clipped_log_odds(percentile_ranks),
        "decoys.usually_below": _compute_clipped_log_odds(
            _compute_group_means(relation, percentile_ranks)
        ),
        "decoys.median": corrupted_distribution.compute_quantiles(0.5)[relation],
        "decoys.high": corrupted_distribution.compute_quantiles(0.9)[relation],
    }


def _compare_with_relation(
    audit_features: AuditFeatures, schema: FeatureSchema, margin: np.ndarray
) -> dict[str, np.ndarray]:
    relation, num_groups = audit_features.triples[:, 1], audit_features.triples[:, 1].max() + 1
    triple_margins = GroupedDistribution(relation, margin, num_groups)
    features = {
        "usual.low": triple_margins.compute_quantiles(0.12)[relation],
        "usual.median": triple_margins.compute_quantiles(0.5)[relation],
        "usual.below": _compute_clipped_log_odds(
            triple_margins.compute_percentile_ranks(relation, margin)
        ),
        "usual.logit": _compute_group_means(relation, audit_features.get_statistic("logit")),
    }
    for name in COMPARED_FEATURES:
        values = audit_features.graph_features[:, schema[name]].astype(np.float32)
        percentile_ranks = GroupedDistribution(
            relation, values, num_groups
        ).compute_percentile_ranks(relation, values)
        features[f"usual.{name}"] = _compute_group_means(relation, values).astype(np.float16)
        features[f"usual.{name}.below"] = _compute_clipped_log_odds(percentile_ranks).astype(
            np.float16
        )
    return features


def _compute_group_means(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    return (np.bincount(groups, values) / np.bincount(groups).clip(min=1))[groups]


def _compute_clipped_log_odds(fractions: np.ndarray) -> np.ndarray:
    return np.log(fractions / (1 - fractions)).clip(-6, 6)
