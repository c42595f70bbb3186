"""Tests of each Numba kernel against a slow reference implementation."""

import itertools
from collections import Counter

import numpy as np
import pytest
from features.reference_features import ReferenceFeatures
from graphs import draw_integer_graph, get_directed_edges
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from cabkgc_hf.features.base import FeatureGraph, GraphStatistics, get_default_sources
from cabkgc_hf.features.degrees import MissingAnswerPrior, fit_degree_regression
from cabkgc_hf.features.extraction import FeaturePipeline
from cabkgc_hf.features.fused_kernel import FUSED_SOURCES
from cabkgc_hf.features.paths.enumeration import (
    PATH_END,
    PATH_LENGTH,
    PATH_PARENT,
    allocate_path_buffer,
    enumerate_paths,
)
from cabkgc_hf.features.paths.rules import RULE_HITS, get_rule_paths
from cabkgc_hf.features.schema import FeatureTable
from cabkgc_hf.features.statistics import AnswerFrequencyScorer
from cabkgc_hf.graph.csr import build_csr_graph, merge_csr_graphs
from cabkgc_hf.graph.sizing import SizeDefaults
from cabkgc_hf.models.context.pooled import PooledContextBuilder
from cabkgc_hf.models.context.settings import ContextSettings
from cabkgc_hf.runtime.top_k import select_top_k


def build_all_queries(num_entities, num_relations):
    return np.array(list(itertools.product(range(num_entities), range(num_relations))))


def build_pipeline(
    triples,
    with_text_edges,
    num_entities,
    num_relations,
    hops=3,
    path_budget=2000,
    candidate_count=128,
):
    indexes = build_csr_graph(triples, num_entities), build_csr_graph(with_text_edges, num_entities)
    graph = FeatureGraph(*indexes, num_relations, hops, path_budget)
    return FeaturePipeline(graph, GraphStatistics.fit(graph, FUSED_SOURCES), candidate_count)


@given(draw_integer_graph())
def test_csr_graph_stores_each_triple_in_both_directions(graph):
    triples, num_entities, num_relations = graph
    adjacency, queries = (
        build_csr_graph(triples, num_entities),
        build_all_queries(num_entities, num_relations),
    )
    row, answer = adjacency.find_answers(queries)
    actual = [tuple(edge) for edge in np.column_stack([queries[row], answer]).tolist()]
    assert sorted(actual) == sorted(get_directed_edges(triples))
    reverse_queries = adjacency.get_group_queries()[adjacency.reverse_groups].tolist()
    assert reverse_queries == [[t, r ^ 1] for _, r, t in actual]


@given(draw_integer_graph(), st.integers(0, 4))
def test_merged_csr_graphs_equal_csr_graph_of_all_triples(graph, boundary):
    triples, num_entities, _ = graph
    is_low = triples[:, 1] < 2 * boundary
    parts = (build_csr_graph(triples[mask], num_entities) for mask in (is_low, ~is_low))
    for joined, built in zip(
        merge_csr_graphs(*parts), build_csr_graph(triples, num_entities), strict=True
    ):
        assert joined.tolist() == built.tolist()


@settings(max_examples=25)
@given(draw_integer_graph(), st.integers(1, 4), st.data())
def test_fused_kernel_features_match_reference(graph, hops, data):
    triples, num_entities, num_relations = graph
    entity = st.integers(0, num_entities - 1)
    text_relation = st.sampled_from([num_relations, num_relations + 12])
    text_edges = np.array(
        sorted(data.draw(st.sets(st.tuples(entity, text_relation, entity), max_size=4)))
    )
    text_edges = text_edges.reshape(-1, 3).astype(np.int32)
    with_text_edges = np.concatenate([triples, text_edges])
    pipeline = build_pipeline(
        triples, with_text_edges, num_entities, num_relations, hops=hops, path_budget=200_000
    )
    reference = ReferenceFeatures(
        get_directed_edges(triples),
        get_directed_edges(text_edges),
        num_entities,
        num_relations,
        hops,
    )
    queries = build_all_queries(num_entities, num_relations)
    all_entities = np.tile(np.arange(num_entities), (len(queries), 1))
    actual = pipeline(queries, all_entities[:, :0], all_entities)
    for row in data.draw(st.lists(st.integers(0, len(queries) - 1), min_size=4, max_size=4)):
        for candidate, features in zip(
            actual.candidates[row].tolist(), actual.features[row], strict=True
        ):
            if candidate >= 0:
                expected = reference.compute_features(*queries[row].tolist(), candidate)
                assert dict(zip(pipeline.schema.names, features, strict=True)) == pytest.approx(
                    dict(zip(pipeline.schema.names, map(float, expected), strict=True)), abs=1e-4
                )


@given(draw_integer_graph(), st.integers(1, 6))
def test_candidates_start_with_head_and_retrieved_entities_and_exclude_known_answers(graph, size):
    triples, num_entities, num_relations = graph
    pipeline, edges = (
        build_pipeline(triples, triples, num_entities, num_relations, candidate_count=size),
        get_directed_edges(triples),
    )
    queries = build_all_queries(num_entities, num_relations)
    retrieved = np.tile([num_entities - 1, -1, 0], (len(queries), 1))
    batched = pipeline(queries, retrieved, retrieved[:, :0])
    for row, (h, r) in enumerate(queries.tolist()):
        selected = [c for c in batched.candidates[row].tolist() if c >= 0]
        expected_prefix = [
            c for c in dict.fromkeys([h, num_entities - 1, 0]) if (h, r, c) not in edges
        ][:size]
        assert selected[: len(expected_prefix)] == expected_prefix
        assert len(set(selected)) == len(selected) and not any((h, r, c) in edges for c in selected)
        single = pipeline(queries[[row]], retrieved[:1], retrieved[:1, :0])
        assert np.array_equal(single.features[0], batched.features[row])


@given(draw_integer_graph(), st.integers(1, 3))
def test_rule_paths_and_hits_match_reference(graph, hops):
    triples, num_entities, num_relations = graph
    csr_graph = build_csr_graph(triples, num_entities)
    statistics = GraphStatistics.fit(
        FeatureGraph(csr_graph, csr_graph, num_relations, hops, 200_000), ["paths"]
    )
    rules, hits, expected = statistics.states["paths"], Counter(), Counter()
    for relation, path, counts in zip(*get_rule_paths(rules), rules["counts"], strict=True):
        hits[tuple(path[path >= 0]), relation] += counts[:, RULE_HITS].sum()
    reference = ReferenceFeatures(
        get_directed_edges(triples), set(), num_entities, num_relations, hops
    )
    for (path, _, relation, _), count in reference.rules[0].items():
        expected[path, relation] += count
    assert hits == +expected


@settings(max_examples=15)
@given(draw_integer_graph())
def test_missing_answer_prior_matches_reference(graph):
    triples, num_entities, num_relations = graph
    csr_graph, queries = (
        build_csr_graph(triples, num_entities),
        build_all_queries(num_entities, num_relations),
    )
    feature_graph = FeatureGraph(csr_graph, csr_graph, num_relations, 1, 1)
    prior = MissingAnswerPrior(feature_graph, fit_degree_regression(feature_graph))
    reference = ReferenceFeatures(
        get_directed_edges(triples), set(), num_entities, num_relations, 1
    )
    for ignored_count, query_subset in enumerate(
        (queries, queries[csr_graph.find_answer_ranges(queries)[1] > 0])
    ):
        expected = [
            reference.estimate_missing_probability(h, r, ignored_count)
            for h, r in query_subset.tolist()
        ]
        assert prior(query_subset, ignored_count) == pytest.approx(expected, abs=1e-4)
    blocks = prior.estimate_all_pairs(np.arange(num_entities), np.arange(num_relations))
    assert np.concatenate([block for _, block in blocks]).tolist() == prior(queries).tolist()


@given(draw_integer_graph())
def test_unfused_extractors_match_reference(graph):
    triples, num_entities, num_relations = graph
    csr_graph, queries = (
        build_csr_graph(triples, num_entities),
        build_all_queries(num_entities, num_relations),
    )
    feature_graph = FeatureGraph(csr_graph, csr_graph, num_relations, 1, 100)
    pipeline = FeaturePipeline(
        feature_graph, GraphStatistics.fit(feature_graph, get_default_sources()), 128
    )
    all_entities = np.tile(np.arange(num_entities), (len(queries), 1))
    actual = FeatureTable(
        pipeline.schema,
        pipeline(queries, all_entities[:, :0], all_entities).features[:, -num_entities:],
    )
    reference = ReferenceFeatures(
        get_directed_edges(triples), set(), num_entities, num_relations, 1
    )
    frequency_logits = AnswerFrequencyScorer(csr_graph)(queries[:, 1])
    for row, (h, r) in enumerate(queries.tolist()):
        assert actual["relation"][row, 0] == pytest.approx(
            reference.compute_relation_statistics(r), abs=1e-5
        )
        visits, size = reference.compute_visits(h), sum(k == r for _, k, _ in reference.triples)
        for c in range(num_entities):
            is_known, count = (h, r, c) in reference.triples, len(reference.get_answers(c, r ^ 1))
            fraction = (count - is_known + 0.1) / (size + 1)
            assert actual["popular.log_share"][row, c] == pytest.approx(
                np.log(fraction) / 4, abs=1e-4
            )
            assert frequency_logits[row, c] == pytest.approx(count and 1 + np.log(count), abs=0.05)
            actual_visits = np.expm1(4 * actual["nearby.visits"][row, c]) / 0.15e5
            # Ten push rounds propagate at least as much as ten steps, and less than the limit.
            min_visits = 0 if is_known else visits[10][c] - 0.01
            assert min_visits <= actual_visits <= visits[200][c] + 1e-4


def test_pagerank_of_known_answer_excludes_query_triple():
    triples = np.array([[0, 0, 1], [1, 2, 2], [0, 2, 3], [3, 2, 4], [0, 0, 4]])
    feature_graph = FeatureGraph(*[build_csr_graph(triples, 5)] * 2, 4, 1, 100)
    pipeline = FeaturePipeline(
        feature_graph, GraphStatistics.fit(feature_graph, get_default_sources()), 128
    )
    requested = np.array([[1, 4], [1, 4]])
    actual = pipeline(np.array([[0, 0], [0, 1]]), requested[:, :0], requested).features[:, -2:]
    known, unknown = np.expm1(4 * FeatureTable(pipeline.schema, actual)["nearby.visits"])
    assert known[0] < 0.02 * unknown[0] and known[1] > 0.2 * unknown[1]


def test_path_enumeration_from_hub_respects_budget_at_every_length():
    leaves = np.arange(1, 5000)
    triples = np.concatenate(
        [
            np.column_stack([0 * leaves, 0 * leaves, leaves]),
            np.column_stack([leaves, 0 * leaves + 2, leaves % 97 + 1]),
        ]
    )
    paths, edges = allocate_path_buffer(3, 100), {(h, t) for h, _, t in get_directed_edges(triples)}
    rows = paths.rows[: enumerate_paths(build_csr_graph(triples, 5000), 0, 4, paths)]
    assert all(50 <= count <= 130 for count in np.bincount(rows[:, PATH_LENGTH])[1:])
    assert all(
        (rows[parent, PATH_END], end) in edges for end, parent in rows[1:, [PATH_END, PATH_PARENT]]
    )


@given(draw_integer_graph())
def test_pooled_contexts_include_head_edges_and_exclude_query_answers(graph):
    triples, num_entities, num_relations = graph
    build_contexts = PooledContextBuilder(
        build_csr_graph(triples, num_entities),
        num_relations,
        ContextSettings.from_recipe(SizeDefaults.from_triples(triples, num_entities)),
    )
    queries, edges = build_all_queries(num_entities, num_relations), get_directed_edges(triples)
    contexts = build_contexts(queries)
    for (h, r), head_context, relation_context in zip(
        queries.tolist(), *contexts.values(), strict=True
    ):
        allowed = {(k, t) for s, k, t in edges if s == h and k != r}
        context_edges = {(k, t) for k, t in head_context.tolist() if k >= 0}
        assert context_edges <= allowed - {(r ^ 1, h)}
        assert len(context_edges) >= min(len(allowed), ContextSettings.head_context_size) - (
            (r ^ 1, h) in allowed
        )
        pairs = [pair for pair in relation_context.reshape(-1, 2).tolist() if pair[0] >= 0]
        assert all(s != h and (s, r, t) in edges for s, t in pairs)
        assert len(pairs) == min(len({s for s, k, _ in edges if k == r} - {h}), 4)


@given(
    arrays(
        np.float32,
        st.tuples(st.just(3), st.sampled_from([1, 7, 300])),
        elements=st.sampled_from([-np.inf, -1, 0, 2.5]),
    ),
    st.sampled_from([1, 4, 280]),
)
def test_top_k_breaks_ties_by_index(scores, count):
    for row, actual in zip(scores.tolist(), select_top_k(scores, count).tolist(), strict=True):
        order = sorted(range(len(row)), key=lambda column: (-row[column], column))[:count]
        assert actual == [column if row[column] > -np.inf else -1 for column in order]


@pytest.fixture(scope="module")
def dense_graph():
    rng = np.random.default_rng(0)
    triples = np.unique(rng.integers([150, 3, 150], size=(1200, 3)) * [1, 2, 1], axis=0)
    return triples.astype(np.int32), build_all_queries(20, 6), np.empty((120, 0), np.int64)


def test_small_candidate_set_is_prefix_of_full_candidate_set(dense_graph):
    triples, queries, no_entities = dense_graph
    small_set, full_set = (
        build_pipeline(triples, triples, 150, 6, candidate_count=size)(
            queries, no_entities, no_entities
        ).candidates
        for size in (20, 150)
    )
    assert np.array_equal(small_set, full_set[:, :20])


def test_features_are_identical_without_group_table(dense_graph, monkeypatch):
    triples, queries, no_entities = dense_graph
    with_table = build_pipeline(triples, triples, 150, 6)
    monkeypatch.setattr("cabkgc_hf.features.buffers.MAX_GROUP_TABLE_ENTRIES", 0)
    without_table = build_pipeline(triples, triples, 150, 6)
    assert (
        with_table.kernel_inputs.group_table.size
        and not without_table.kernel_inputs.group_table.size
    )
    expected, actual = (
        pipeline(queries, no_entities, no_entities).features
        for pipeline in (with_table, without_table)
    )
    assert np.array_equal(expected, actual)
