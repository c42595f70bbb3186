"""`score`: compute the probabilities of given triples."""

from functools import partial
from typing import Any, overload

import numpy as np

from cabkgc_hf.graph.triples import is_triple_in
from cabkgc_hf.inference.explanations.attribution import explain_triples
from cabkgc_hf.inference.probabilities import compute_claim_probabilities, compute_sigmoid
from cabkgc_hf.inference.results import ScoredFact
from cabkgc_hf.inference.triple_scoring import score_triples
from cabkgc_hf.models.context.queries import Query, QueryCollection, encode_triple
from cabkgc_hf.tasks.model_input import resolve_model
from cabkgc_hf.tasks.query_input import FILE_OPTIONS, InputRows


@overload
def score(model: Any, triples: Query, **options: Any) -> ScoredFact: ...
@overload
def score(model: Any, triples: QueryCollection, **options: Any) -> list[ScoredFact]: ...
def score(
    model: Any,
    triples: Any,
    *,
    explain: bool = False,
    one_end: bool = False,
    **options: Any,
) -> Any:
    """Compute the probability of one triple or a batch of triples.

    A known triple is scored as if it were missing from the graph.

    Args:
        model: A model or a data source, in any form that `load` accepts.
        triples: One triple, or a list, table or file of triples. Values are ids or names.
        explain: Include the explanations of each triple, under `reasons`.
        one_end: Score each triple from one query direction only, without direction fusion. This is
            faster, but a triple's head and tail queries may then disagree.
        **options: The options of `load`. `columns` and `encoding` also apply to a file of triples.

    Returns:
        A `ScoredFact` for one triple, or a list of them in input order, as `cabkgc score --json`
        prints them. Each holds `head`, `relation`, `tail`, `names`, `score`, `probability` and
        `known`. Labeled negatives in the graph add `known_false`, and `claim_probability` if triple
        classification was calibrated on them. An invalid triple in a batch gets an `error` in its
        result, and the other triples are still scored.

    Raises:
        CabKgcError: If a single triple is invalid.
    """
    input_rows = InputRows(triples, model, options)
    checkpoint = resolve_model(model, options, FILE_OPTIONS)
    if len(checkpoint.graph.labeled_negatives):
        from cabkgc_hf.training.untrained import ensure_triple_classifier

        checkpoint = ensure_triple_classifier(checkpoint)
    graph, calibrator = checkpoint.graph, checkpoint.model.calibrator
    encoded_rows = input_rows.encode(graph, partial(encode_triple, graph=graph))
    encoded_triples = np.array(encoded_rows, np.int64).reshape(-1, 3)
    scorer = checkpoint.scorer.with_directions(one_end)
    log_odds, direction_scores = score_triples(scorer, encoded_triples)
    scores = log_odds if scorer.uses_both_directions else direction_scores[0]["logit"]
    columns = {
        "score": scores.tolist(),
        "probability": compute_sigmoid(log_odds).tolist(),
        "known": graph.known_adjacency.has_answers(encoded_triples, encoded_triples[:, 2:])[
            :, 0
        ].tolist(),
    }
    if len(graph.labeled_negatives):
        columns["known_false"] = is_triple_in(encoded_triples, graph.known_negatives).tolist()
    if calibrator.negative_network.fitted:
        claim_probabilities = compute_claim_probabilities(scorer, encoded_triples, direction_scores)
        columns["claim_probability"] = claim_probabilities.tolist()
    if explain:
        columns["reasons"] = explain_triples(scorer, encoded_triples)
    rows = zip(*columns.values(), strict=True)
    return input_rows.merge_results(dict(zip(columns, row, strict=True)) for row in rows)
