"""Reranker features that the retrievers compute for each candidate.

Similarity features are the cosine similarities of a candidate to the query's head and known
answers. Logit features compare a candidate's logit with those of all entities.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from cabkgc_hf.runtime.devices import disable_autocast

SIMILARITY_FEATURES = ("to_head", "to_answers", "to_nearest_answer")
MAX_COMPARED_ANSWERS = 32  # known answers per query that candidates are compared with
LOGIT_FEATURES = ("logit", "behind_best", "log_share")
# A divisor that keeps these features accurate in half precision and similar in magnitude to the
# others.
LOGIT_SCALE = 4
MAX_LOGIT_GAP = 25
# On a CPU, a batch is processed in chunks whose intermediate tensors fit in the cache.
CANDIDATES_PER_CPU_CHUNK, LOGITS_PER_CPU_CHUNK = 2**11, 2**17
LOG2_E = math.log2(math.e)


def compute_similarity_features(
    tables: Sequence[tuple[Tensor, Tensor | None]], anchors: Tensor, candidates: Tensor
) -> Tensor:
    """Compute each candidate's cosine similarity to the head and to the other known answers.

    Args:
        tables: Pairs of (entities, embedding_dim) embeddings and their (entities, 1) L2 norms,
            or None for unit vectors.
        anchors: (queries, n), each query's head followed by its known answers, padded with -1.
        candidates: (queries, candidates), entity ids.

    Returns:
        (tables, queries, candidates, 3): the similarity to the head, the mean similarity to the
        answers, and the maximum similarity to an answer, which is at least 0.
    """
    chunk_size = CANDIDATES_PER_CPU_CHUNK // candidates.shape[1] + 1
    if len(candidates) <= chunk_size or not candidates.is_cpu:
        return _compare_with_anchors(tables, anchors, candidates)
    order = (anchors >= 0).sum(1).argsort()  # so that each chunk has little padding
    chunks = [
        _compare_with_anchors(tables, anchors[rows], candidates[rows])
        for rows in order.split(chunk_size)
    ]
    return torch.cat(chunks, 1).index_select(1, order.argsort())


def _compare_with_anchors(
    tables: Sequence[tuple[Tensor, Tensor | None]], anchors: Tensor, candidates: Tensor
) -> Tensor:
    anchor_count = int(anchors.amax(0).ge(0).count_nonzero())
    anchors = anchors[:, :anchor_count]
    ids = torch.cat([anchors.clamp(min=0), candidates], 1)

    def compute_cosines(embeddings: Tensor, norms: Tensor | None) -> Tensor:
        rows = functional.embedding(ids, embeddings).float()
        products = rows[:, :anchor_count].bmm(rows[:, anchor_count:].mT)
        if norms is None:
            return products
        row_norms = functional.embedding(ids, norms)
        return products.div_(row_norms[:, :anchor_count] * row_norms[:, anchor_count:].mT)

    with disable_autocast(candidates.device):
        cosines = torch.stack([compute_cosines(*table) for table in tables])
    anchors = anchors.unsqueeze(2)
    is_answer = (anchors != candidates.unsqueeze(1)) & (anchors >= 0)
    is_answer[:, 0] = False
    weights = is_answer.float()
    to_answers = cosines * weights
    means = to_answers.sum(2).div_(weights.sum(1).clamp_(min=1))
    return torch.stack([cosines[:, :, 0], means, to_answers.amax(2)], 3)


def compute_logit_features(candidate_logits: Tensor, entity_logits: Tensor) -> Tensor:
    """Compute each candidate's logit, its gap to the maximum logit, and its log-softmax.

    Args:
        candidate_logits: (queries, candidates).
        entity_logits: (queries, entities), with -inf for known answers.

    Returns:
        A (queries, candidates, 3) tensor, divided by `LOGIT_SCALE`. If every entity is a known
        answer, the last two features are 0.
    """
    max_logits = entity_logits.amax(1, keepdim=True)
    references = torch.stack([max_logits, _compute_logsumexp(entity_logits, max_logits)], 2)
    gaps = (candidate_logits[:, :, None] - references).clamp_(-MAX_LOGIT_GAP, MAX_LOGIT_GAP)
    gaps.masked_fill_(max_logits[:, :, None].isneginf(), 0)
    return torch.cat([candidate_logits[:, :, None], gaps], 2).div_(LOGIT_SCALE)


def _compute_logsumexp(logits: Tensor, max_logits: Tensor) -> Tensor:
    """Return `logits.logsumexp(1, keepdim=True)`. Chunks and `exp2` halve its time on a CPU."""
    chunks = logits.split(LOGITS_PER_CPU_CHUNK // len(logits) + 1, 1) if logits.is_cpu else [logits]
    offsets = max_logits * -LOG2_E
    sums = [offsets.add(chunk, alpha=LOG2_E).exp2_().sum(1) for chunk in chunks]
    return torch.stack(sums, 1).sum(1, keepdim=True).log_().add_(max_logits)
