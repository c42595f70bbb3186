"""Entity types, labeled negatives and rejected triples."""

from dataclasses import replace

import pytest

from cabkgc_hf import CabKgcError, load_data
from cabkgc_hf.data.readers.tables import to_triple_table
from cabkgc_hf.graph.construction import build_graph
from cabkgc_hf.graph.merging import add_context_triples, add_training_triples

SPLITS = {
    "train": [("q1", "p", "q2"), ("q2", "p", "q3"), ("q4", "p", "q5")],
    "validation": [("q1", "p", "q3")],
    "test": [("q3", "p", "q1")],
}
NAMES = {"q1": "Ann", "q2": "Bob", "q3": "Cy", "q4": "Jo", "q5": "Jo"}
NAMED_DATA = replace(load_data(SPLITS), entity_names=NAMES, relation_names={"p": "likes"})


def decode_triples(graph, triples):
    return {tuple(graph.get_triple_ids(triple).values()) for triple in triples}


@pytest.fixture(params=[None, add_context_triples, add_training_triples])
def build_annotated_graph(request):
    """Return a factory that passes annotations as `train`, `add` or `train --from` does."""

    def build(rejected=(), **annotations):
        data = NAMED_DATA if request.param is None else {"train": SPLITS["train"][-1:]}
        data = replace(load_data(data, **annotations), rejected_facts=to_triple_table(rejected))
        if request.param is None:
            return build_graph(data)
        return request.param(build_graph(NAMED_DATA), data, replace=False)

    return build


def test_labeled_negatives_and_types_accept_names(build_annotated_graph):
    graph = build_annotated_graph(
        false_facts=[("Bob", "likes", "q1")], entity_types={"Ann": "A", "q2": "A"}
    )
    assert decode_triples(graph, graph.known_negatives) == {("q2", "p", "q1")}
    assert graph.types == {"A": [0, 1]}


@pytest.mark.parametrize(
    ("annotations", "message"),
    [
        ({"false_facts": [("Jo", "likes", "Ann")]}, "'Jo' is shared by 2 ids"),
        ({"false_facts": [("Anne", "loves", "Bobby")]}, "'Anne'. Did you mean 'Ann'"),
        ({"entity_types": {"Anne": "A"}}, "'Anne'. Did you mean 'Ann'"),
    ],
)
def test_ambiguous_or_unknown_name_raises_descriptive_error(
    build_annotated_graph, annotations, message
):
    with pytest.raises(CabKgcError, match=message):
        build_annotated_graph(**annotations)


@pytest.mark.parametrize("split", SPLITS)
def test_triple_in_any_split_overrides_labeled_negative(build_annotated_graph, split):
    graph = build_annotated_graph(false_facts=SPLITS[split][:1])
    assert SPLITS[split][0] in decode_triples(graph, graph.splits[split])
    assert len(graph.known_negatives) == len(graph.negative_adjacency.indices) == 0


def test_test_split_does_not_filter_labeled_negatives(build_annotated_graph):
    graph = build_annotated_graph(false_facts=SPLITS["test"])
    assert decode_triples(graph, graph.labeled_negatives) == set(SPLITS["test"])


@pytest.mark.parametrize("split", SPLITS)
def test_rejected_triple_is_removed_from_any_split_until_accepted(build_annotated_graph, split):
    triple = SPLITS[split][0]
    graph = build_annotated_graph(
        rejected=[(NAMES[triple[0]], "likes", triple[2]), ("x", "y", "z")]
    )
    assert decode_triples(graph, graph.known_negatives) == {triple}
    assert len(graph.known_triples) == 4 and triple not in decode_triples(
        graph, graph.known_triples
    )
    assert len(add_context_triples(graph, load_data([triple]), replace=False).known_triples) == 4
    review = [dict(zip(("head", "relation", "tail", "verdict"), (*triple, "accept"), strict=True))]
    accepted = add_context_triples(graph, load_data(review), replace=False)
    assert triple in decode_triples(accepted, accepted.prediction_context)
    assert len(accepted.labeled_negatives) == 0
