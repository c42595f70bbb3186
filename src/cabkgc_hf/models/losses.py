"""Training objectives, computed on logits.

An example is a query with one or more answers. `positive_logits[i]` is the logit of an answer of
the query `query_indices[i]`. `negative_logits` is (queries, entities), with -inf or `MASKED_LOGIT`
for entities that are not negatives. Functions with these parameters return one loss for each
answer.
"""

import torch
from torch import Tensor
from torch.nn import functional

# Finite, so that a query without negatives has a gradient of 0 instead of NaN.
MASKED_LOGIT = -1e4


def softmax_loss(positive_logits: Tensor, query_indices: Tensor, negative_logits: Tensor) -> Tensor:
    """Compute the cross-entropy over a query's answers and its negatives.

    For a sampled softmax, first subtract each negative's log sampling probability from its logit.
    """
    negative_logsumexp = _LogSumExp.apply(negative_logits)
    max_logit = negative_logsumexp.detach().scatter_reduce(
        0, query_indices, positive_logits.detach(), "amax"
    )
    exp_sum = (
        (negative_logsumexp - max_logit)
        .exp()
        .index_add(0, query_indices, (positive_logits - max_logit[query_indices]).exp())
    )
    return (exp_sum.log() + max_logit)[query_indices] - positive_logits


def margin_loss(
    positive_logits: Tensor, query_indices: Tensor, negative_logits: Tensor, margin: float
) -> Tensor:
    """Compute the mean of max(0, margin + negative - positive) over the query's negatives."""
    negative_logits = negative_logits[query_indices]
    negative_count = (negative_logits > MASKED_LOGIT).sum(1).clamp(min=1)
    return (
        functional.relu(margin + negative_logits - positive_logits[:, None]).sum(1) / negative_count
    )


def reranking_loss(logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
    """Compute the softmax loss of each positive candidate against the negatives only.

    Args:
        logits: (queries, candidates).
        labels: (queries, candidates), 1 for a positive, 0 for a negative and -1 to ignore.
        smoothing: The label smoothing factor.

    Returns:
        The sum of the losses, divided by the number of queries.
    """
    negative_logsumexp = logits.masked_fill(labels != 0, MASKED_LOGIT).logsumexp(1, keepdim=True)
    losses = functional.softplus(negative_logsumexp - logits)
    if smoothing:
        negative_sum = logits.where(labels == 0, 0).sum(1, True)
        negative_count = (labels == 0).sum(1, True)
        losses = losses + smoothing * (logits - (negative_sum + logits) / (negative_count + 1))
    return (losses * (labels == 1)).sum() / len(labels)


def smooth_answer_labels(answers: Tensor, entities: Tensor, smoothing: float) -> Tensor:
    """Replace each answer by a random one of `entities` with probability `smoothing`.

    In expectation this equals label smoothing, without requiring a logit for every entity. Entries
    of -1 in `answers` are padding and stay unchanged.
    """
    is_replaced = (torch.rand(answers.shape, device=answers.device) < smoothing) & (answers >= 0)
    return entities[torch.randint_like(answers, len(entities))].where(is_replaced, answers)


class _LogSumExp(torch.autograd.Function):
    """`torch.logsumexp` over dimension 1, with half as many passes over the matrix."""

    @staticmethod
    def forward(ctx: torch.autograd.function.FunctionCtx, logits: Tensor) -> Tensor:
        probabilities = logits.softmax(1)
        ctx.save_for_backward(probabilities)
        return logits.amax(1) - probabilities.amax(1).log()

    @staticmethod
    def backward(ctx: torch.autograd.function.FunctionCtx, *gradients: Tensor) -> Tensor:
        return ctx.saved_tensors[0] * gradients[0][:, None]  # type: ignore[attr-defined]
