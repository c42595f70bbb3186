"""No sequence of `train`, `add` and `train --from` scores a trained triple as held out."""

from contextlib import suppress
from dataclasses import replace

import graphs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cabkgc_hf import CabKgcError, load_data
from cabkgc_hf.data.readers.tables import to_triple_table
from cabkgc_hf.graph.construction import build_graph
from cabkgc_hf.graph.merging import add_context_triples, add_training_triples
from cabkgc_hf.inference.held_out import select_evaluation_triples

ALL_TRIPLES = graphs.make_random_triples(7, 2, 70)
REQUIRED_TRIPLES = [("e0", "r0", "e0"), ("e0", "r1", "e0")]  # so that each file has both relations


def decode_triples(graph, triples):
    return {
        tuple(graph.get_triple_ids(triple).values()) for triple in triples if (triple >= 0).all()
    }


@st.composite
def draw_data_set(draw):
    """Draw an unsplit file, a training split alone, or three disjoint splits."""
    triples = [triple for triple in ALL_TRIPLES if triple not in REQUIRED_TRIPLES]
    draw(st.randoms(use_true_random=True)).shuffle(triples)
    triples = triples[: draw(st.sampled_from([4, 15, 40]))]
    layouts = [
        REQUIRED_TRIPLES + triples,
        {"train": REQUIRED_TRIPLES + triples},
        {
            "train": REQUIRED_TRIPLES + triples[2::2],
            "validation": triples[:2],
            "test": triples[3::2],
        },
    ]
    data = load_data(draw(st.sampled_from(layouts)))
    rejected = draw(
        st.lists(
            st.sampled_from([triple for triple in ALL_TRIPLES if triple not in REQUIRED_TRIPLES]),
            max_size=2,
        )
    )
    return replace(data, rejected_facts=to_triple_table(rejected)) if rejected else data


STEPS = st.tuples(
    st.sampled_from([add_context_triples, add_training_triples]), draw_data_set(), st.booleans()
)


@settings(max_examples=120)
@given(draw_data_set(), st.sampled_from([None, "r0"]), st.lists(STEPS, min_size=1, max_size=4))
@pytest.mark.slow
def test_no_update_sequence_scores_a_trained_triple(initial_data, target, steps):
    graph = build_graph(initial_data, target_relation=target)
    trained, sources = decode_triples(graph, graph.splits["train"]), [None, initial_data]
    for step, data, should_replace in steps:
        graph = step(graph, data, should_replace)
        sources.append(data)
        entity_ids = {graph.entities.ids[index] for index in range(len(graph.entities))}
        trained = {triple for triple in trained if entity_ids >= {*triple[::2]}}
        if step is add_training_triples:
            trained |= decode_triples(graph, graph.splits["train"])
        assert decode_triples(graph, graph.trained_triples) == trained
        known = decode_triples(graph, graph.known_triples)
        assert not known & decode_triples(graph, graph.known_negatives)
        assert not known & {tuple(row.values()) for row in data.rejected_facts.to_pylist()}
        for source in sources:
            for split in ("validation", "test"):
                with suppress(CabKgcError):  # nothing to score
                    selection = select_evaluation_triples(
                        graph, source, split, relations=["r0", "r1"]
                    )
                    assert (
                        selection.split == "all"
                        or not decode_triples(graph, selection.triples) & trained
                    )


def test_continued_training_file_is_scored_on_its_test_split_only():
    triples = graphs.make_random_triples(60, 2, 900)
    later_data = load_data(triples[:200])
    graph = add_training_triples(build_graph(load_data(triples[200:])), later_data, replace=False)
    expected = {tuple(row.values()) for row in later_data["test"].to_pylist()}
    assert (
        decode_triples(graph, select_evaluation_triples(graph, later_data, "test").triples)
        == expected
    )


def test_user_split_overlap_is_scored_but_earlier_training_overlap_is_excluded():
    splits = {"train": ALL_TRIPLES[:20], "test": ALL_TRIPLES[18:25]}
    graph = build_graph(load_data(splits))
    assert len(select_evaluation_triples(graph, None, "test").triples) == 7
    assert len(select_evaluation_triples(graph, load_data(splits), "test").triples) == 7
    resplit_data = load_data({"train": ALL_TRIPLES[:10], "test": ALL_TRIPLES[15:25]})
    for model_graph, data in (
        (graph, resplit_data),
        (add_training_triples(graph, resplit_data, False), None),
    ):
        selection = select_evaluation_triples(model_graph, data, "test")
        assert (decode_triples(model_graph, selection.triples), selection.excluded_count) == (
            set(ALL_TRIPLES[20:25]),
            5,
        )
