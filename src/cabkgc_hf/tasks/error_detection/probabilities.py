"""Estimate the probability that each triple of a graph is wrong."""

from dataclasses import replace

import numpy as np
import torch

from cabkgc_hf.checkpoint.pretrained_weights import load_pretrained_state
from cabkgc_hf.features.schema import FeatureSchema
from cabkgc_hf.features.text.name_embeddings import NameEmbeddings
from cabkgc_hf.graph.knowledge_graph import KnowledgeGraph
from cabkgc_hf.graph.triples import create_empty_triples
from cabkgc_hf.inference.loading import attach_pretrained_model
from cabkgc_hf.inference.probabilities import compute_sigmoid
from cabkgc_hf.inference.scorer import Scorer
from cabkgc_hf.models.context.settings import ContextSettings
from cabkgc_hf.models.error_detector import ErrorDetector
from cabkgc_hf.models.processing_cabkgc import CabKgcProcessor
from cabkgc_hf.runtime import process_group
from cabkgc_hf.tasks.error_detection.features import AuditFeatures, compute_comparison_features

# Only the top competitors matter, and the cost of a query grows with this count.
AUDIT_CANDIDATE_COUNT = 72
TRIPLES_PER_BATCH = 2**14
# A relation with this many triples gives an unreliable baseline, so its log likelihood ratios are
# halved.
SHRINKAGE_PSEUDOCOUNT = 30
OUTLIER_FRACTION = 0.01  # of true triples that are indistinguishable from errors
# A log likelihood ratio that few outliers reach, and the weight of the excess over it.
EXTREME_LOG_RATIO, EXTREME_RATIO_SLOPE = 5, 0.35
ERROR_RATE_GRID = np.geomspace(0.003, 0.4, 45)  # possible error rates of a relation
# The log-normal prior on a graph's typical error rate: its median, and the standard deviation of
# the log rate.
PRIOR_ERROR_RATE, GRAPH_LOG_RATE_STD = 0.01, 1.0
# Possible standard deviations of the log error rates among a graph's relations.
RELATION_LOG_RATE_STDS = 0.4, 0.7, 1.0
# The detector overstates the log ratios of rare relations, and a graph may have thousands of them.
# The fit of that prior subtracts this bias, which is halved at `RARE_TRIPLE_COUNT` triples, and
# gives a relation of `HALF_WEIGHT_TRIPLE_COUNT` triples half the weight of a large one.
RARE_RELATION_BIAS, RARE_TRIPLE_COUNT, HALF_WEIGHT_TRIPLE_COUNT = 2.0, 20, 100
# How far the detector may overstate log likelihood ratios in a relation at chance predictability.
MAX_CALIBRATION_BIAS = 1.5


def build_scorer(
    graph: KnowledgeGraph,
    triples: np.ndarray,
    name_embeddings: NameEmbeddings | None = None,
    distributed: bool = False,
    **overrides: int,
) -> Scorer:
    """Build a scorer with the pretrained reranker, using `triples` as context and for statistics.

    The error detector was trained on triples that are in both. A triple outside them, such as one
    of a test split, lacks support that the others have, and would look like an error.

    Args:
        graph: Supplies the vocabularies and the ontology. Its splits are replaced.
        triples: (triples, 3) context triples.
        name_embeddings: Used only if they include text edges.
        distributed: Whether one process fits the statistics for all.
        **overrides: Fields of `ContextSettings`.
    """
    splits = {
        "train": triples,
        "validation": create_empty_triples(),
        "test": create_empty_triples(),
    }
    graph = replace(graph, splits=splits, added_triples=create_empty_triples())
    setting_values = (
        graph.size_defaults.untrained_settings | {"shortlist": AUDIT_CANDIDATE_COUNT} | overrides
    )
    name_embeddings = (
        name_embeddings if name_embeddings and name_embeddings.edges is not None else None
    )
    encoder = name_embeddings.encoder.name if name_embeddings else None
    settings = ContextSettings.from_recipe(
        graph.size_defaults, None, name_encoder=encoder, **setting_values
    )
    processor = CabKgcProcessor(graph, settings, name_embeddings)
    fit_statistics = processor.snapshot.fit_statistics
    processor.set_statistics(
        process_group.run_on_main_process(fit_statistics) if distributed else fit_statistics()
    )
    return attach_pretrained_model(processor).scorer


def build_detector_inputs(audit_features: AuditFeatures, schema: FeatureSchema) -> np.ndarray:
    """Return the error detector's inputs, of shape (2, triples, features).

    `audit_features` covers the triples, followed by their inverses.
    """
    features = np.column_stack(
        [
            audit_features.graph_features,
            *compute_comparison_features(audit_features, schema).values(),
        ]
    )
    return features.reshape(2, -1, features.shape[1])


@torch.inference_mode()
def compute_error_log_odds(
    audit_features: AuditFeatures, schema: FeatureSchema, predictability: np.ndarray
) -> np.ndarray:
    """Return the (triples,) log-odds that each triple is wrong.

    Args:
        audit_features: Features of the triples, followed by those of their inverses.
        schema: The schema of `audit_features.graph_features`.
        predictability: The result of `measure_predictability` for the same triples.
    """
    inputs = torch.from_numpy(build_detector_inputs(audit_features, schema))
    with torch.device("meta"):
        detector = ErrorDetector(inputs.shape[2]).eval()
    detector.load_state_dict(load_pretrained_state("error_detector"), assign=True)
    log_ratios = torch.cat(
        [detector(batch).mean(0) for batch in inputs.split(TRIPLES_PER_BATCH, 1)]
    ).numpy()
    return compute_posterior_log_odds(
        log_ratios, audit_features.triples[: len(log_ratios)], predictability
    )


def compute_posterior_log_odds(
    log_ratios: np.ndarray, triples: np.ndarray, predictability: np.ndarray
) -> np.ndarray:
    """Combine `log_ratios` with estimated error rates into (triples,) posterior log-odds.

    In an unpredictable relation the likelihood is nearly flat in the error rate, so any upward bias
    of the ratios, summed over its triples, would drive the estimate to the maximum. There the rate
    is estimated from the ratios less `MAX_CALIBRATION_BIAS`, which clear errors still exceed.

    Args:
        log_ratios: (triples,) log likelihood ratios from the error detector.
        triples: (triples, 3) audited triples.
        predictability: The result of `measure_predictability` for the same triples.
    """
    _, relation_index, triple_counts = np.unique(
        triples[:, 1], return_inverse=True, return_counts=True
    )
    log_ratios = (
        log_ratios * (triple_counts / (triple_counts + SHRINKAGE_PSEUDOCOUNT))[relation_index]
    )
    unpredictability = 1 - predictability[relation_index]
    log_ratios = np.minimum(
        log_ratios, _bound_self_loop_ratios(triples, relation_index, unpredictability)
    )
    error_rates = estimate_error_rates(
        log_ratios - MAX_CALIBRATION_BIAS * unpredictability, relation_index
    )[relation_index]
    extreme_bonus = EXTREME_RATIO_SLOPE * (log_ratios - EXTREME_LOG_RATIO).clip(min=0)
    return _allow_for_outliers(log_ratios) + extreme_bonus + np.log(error_rates / (1 - error_rates))


def _allow_for_outliers(log_ratios: np.ndarray) -> np.ndarray:
    """Adjust `log_ratios` for the `OUTLIER_FRACTION` of true triples that look like errors."""
    return -np.logaddexp(np.log1p(-OUTLIER_FRACTION) - log_ratios, np.log(OUTLIER_FRACTION))


def _bound_self_loop_ratios(
    triples: np.ndarray, relation_index: np.ndarray, unpredictability: np.ndarray
) -> np.ndarray:
    """Return an upper bound on each triple's log likelihood ratio, finite only for self-loops.

    If heads and tails are independent, a true triple is a self-loop with the probability p that a
    random head equals a random tail, so the likelihood ratio of a self-loop is at most 1 / p.
    """
    head_keys, tail_keys = relation_index.astype(np.int64) << 32 | triples[:, ::2].T
    head_keys = np.sort(head_keys)
    matches = np.searchsorted(head_keys, tail_keys, "right") - np.searchsorted(head_keys, tail_keys)
    loop_probability = np.bincount(relation_index, matches) / np.bincount(relation_index) ** 2
    is_loop = triples[:, 0] == triples[:, 2]
    with np.errstate(divide="ignore"):
        return -np.log(is_loop * unpredictability * loop_probability[relation_index])


def estimate_error_rates(log_ratios: np.ndarray, relation_index: np.ndarray) -> np.ndarray:
    """Estimate each relation's error rate by empirical Bayes.

    A clean graph thus gets low error probabilities. Errors often come from one data source, and so
    concentrate in one relation, but the rate of a small relation is shrunk toward the others.

    Args:
        log_ratios: (triples,) log likelihood ratios from the error detector.
        relation_index: (triples,) consecutive index of each triple's relation.

    Returns:
        (relations,) posterior mean error rates.
    """
    log_rates, triple_counts = np.log(ERROR_RATE_GRID), np.bincount(relation_index)
    # One row per combination of standard deviation and typical error rate.
    priors = np.vstack(
        [
            np.exp(-((log_rates[:, None] - log_rates) ** 2) / (2 * std**2))
            for std in RELATION_LOG_RATE_STDS
        ]
    )
    priors /= priors.sum(1, keepdims=True)
    hyperprior_penalty = np.tile(
        (log_rates - np.log(PRIOR_ERROR_RATE)) ** 2 / (2 * GRAPH_LOG_RATE_STD**2),
        len(RELATION_LOG_RATE_STDS),
    )
    bias = RARE_RELATION_BIAS * RARE_TRIPLE_COUNT / (triple_counts + RARE_TRIPLE_COUNT)
    marginals = (
        _compute_rate_likelihoods(log_ratios - bias[relation_index], relation_index) @ priors.T
    )
    relation_weights = triple_counts / (triple_counts + HALF_WEIGHT_TRIPLE_COUNT)
    prior = priors[np.argmax(relation_weights @ np.log(marginals) - hyperprior_penalty)]
    posterior = _compute_rate_likelihoods(log_ratios, relation_index) * prior
    return posterior @ ERROR_RATE_GRID / posterior.sum(1)


def _compute_rate_likelihoods(log_ratios: np.ndarray, relation_index: np.ndarray) -> np.ndarray:
    """Return the (relations, rates) likelihoods over `ERROR_RATE_GRID`, with row maxima of 1."""
    error_likelihood = compute_sigmoid(_allow_for_outliers(log_ratios))
    log_likelihoods = np.column_stack(
        [
            np.bincount(
                relation_index,
                np.log(rate * error_likelihood + (1 - rate) * (1 - error_likelihood)),
            )
            for rate in ERROR_RATE_GRID
        ]
    )
    return np.exp(log_likelihoods - log_likelihoods.max(1, keepdims=True))
