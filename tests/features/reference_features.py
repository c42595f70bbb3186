"""A slow reference implementation of the graph features, for graphs within every budget."""

import math
from collections import Counter, defaultdict

import numpy as np


class ReferenceFeatures:
    def __init__(self, edges, text_edges, num_entities, num_relations, hops):
        self.triples, self.with_text_edges = edges, edges | text_edges
        self.num_entities, self.num_relations, self.hops = num_entities, num_relations, hops
        self.adjacency = defaultdict(lambda: defaultdict(set))
        for h, r, t in self.with_text_edges:
            self.adjacency[h][r].add(t)
        self.rules = self.count_rules()

    def get_answers(self, h, r):
        return self.adjacency[h].get(r, set())

    def get_linking_relations(self, h, t):
        return {r for r in range(self.num_relations) if (h, r, t) in self.triples}

    def enumerate_paths(self, head):
        """Return (end, relations, fan-out bucket, probability) for each simple path."""
        paths, level = [], [([head], (), 1, 1.0)]
        for _ in range(self.hops):
            level = [
                (
                    [*nodes, t],
                    (*relations, r),
                    fan_out * len(ends) if relations else 1,
                    probability / len(self.adjacency[nodes[-1]]) / len(ends),
                )
                for nodes, relations, fan_out, probability in level
                for r, ends in self.adjacency[nodes[-1]].items()
                for t in ends
                if t not in nodes
                and sum(k >= self.num_relations for k in (*relations, r)) <= 2
                and not (self.num_relations <= r < self.num_relations + 10 and r % 2)
            ]
            for nodes, relations, fan_out, probability in level:
                paths.append(
                    (nodes[-1], relations, sum(fan_out > n for n in (1, 4, 24, 200)), probability)
                )
        return paths

    def count_rules(self):
        hits, misses, weighted_misses = Counter(), Counter(), Counter()
        for h in range(self.num_entities):
            for end, relations, bucket, _ in self.enumerate_paths(h):
                for r in range(self.num_relations):
                    rule = relations, bucket, r, bool(self.get_linking_relations(h, end) - {r})
                    others = len(self.get_answers(h, r)) - (relations[0] == r)
                    if (h, r, end) in self.triples:
                        hits[rule] += relations != (r,)
                    elif others > 0:
                        misses[rule] += 1
                        weighted_misses[rule] += others
        return hits, misses, weighted_misses

    def compute_features(self, h, r, c):
        is_known = (h, r, c) in self.triples
        log_scaled = (
            self.compute_path_features(h, r, c)
            + self.compute_similar_head_features(h, r, c)
            + self.compute_similar_answer_features(h, r, c)
        )
        log_scaled += [
            len(self.get_linking_relations(h, c) - {r}),
            (h, r ^ 1, c) in self.triples,
            c == h,
        ]
        counts = self.compute_degree_features(h, r, is_known) + self.compute_degree_features(
            c, r ^ 1, is_known
        )
        ease_features, scaled = self.compute_ease_features(h, r, c)
        return (
            ease_features + [math.log1p(200 * value) / 3 for value in log_scaled] + scaled + counts
        )

    def compute_ease_features(self, h, r, c):
        """Fit each member's weights by a ridge regression of its edges on the other members'."""
        edges = [{(k, t) for s, k, t in self.triples if s == e} for e in range(self.num_entities)]
        members = [e for e in range(self.num_entities) if len(edges[e]) >= 5]
        shared = np.array(
            [[len(entity_edges & other) for other in edges] for entity_edges in edges], float
        )
        weight, novelty = np.zeros_like(shared), np.ones(self.num_entities)
        for e in members:
            others = [o for o in members if o != e]
            gram = shared[np.ix_(others, others)] + 60 * np.eye(len(others))
            fitted = np.linalg.solve(gram, shared[others, e])
            novelty[e] = 60 / (60 + shared[e, e] - fitted @ shared[others, e])
            weight[e, others] = fitted * novelty[e]
        vote = sum(weight[h, o] for o in members if (o, r, c) in self.triples)
        of_answers = sum(weight[t, c] for t in self.get_answers(h, r))
        signed = [vote, of_answers, weight[h, c], vote / novelty[h], of_answers / novelty[c]]
        signed = [math.asinh(50 * value) / 2 for value in signed]
        return signed[:3], signed[3:] + np.log(novelty[[h, c]]).tolist()

    def compute_path_features(self, h, r, c):
        hits, misses, weighted_misses = self.rules
        paths = [path for path in self.enumerate_paths(h) if path[0] == c]
        rules = [
            (relations, bucket, r, bool(self.get_linking_relations(h, c) - {r}))
            for _, relations, bucket, _ in paths
        ]
        confidences = [hits[rule] / (hits[rule] + misses[rule] + 8) for rule in rules]
        strict = [hits[rule] / (hits[rule] + weighted_misses[rule] + 8) for rule in rules]
        lengths = [min(len(path[1]), 4) for path in paths]
        return [
            *get_top_values(confidences, 3),
            sum(value * path[3] for value, path in zip(confidences, paths, strict=True)),
            *(
                sum(v for v, n in zip(confidences, lengths, strict=True) if n == k)
                for k in (1, 2, 3, 4)
            ),
            max(strict, default=0),
            sum(strict),
            lengths.count(2),
            sum(length > 2 for length in lengths),
            sum(path[3] for path in paths if len(path[1]) > 1),
        ]

    def compute_similar_head_features(self, h, r, c):
        fractions, similarities = [], Counter()
        for _, relation, end in (edge for edge in self.with_text_edges if edge[0] == h):
            co_neighbors = self.get_answers(end, relation ^ 1)
            voters = [other for other in co_neighbors - {h} if self.get_answers(other, r)]
            similarities.update(dict.fromkeys(voters, len(co_neighbors) ** -0.5))
            if (relation, end) != (r, c):
                fractions.append(
                    sum(c in self.get_answers(v, r) for v in voters) / (len(voters) + 4)
                )
        weight = {v: value**2 / (len(self.get_edges(v)) + 4) for v, value in similarities.items()}
        votes = [value for v, value in weight.items() if c in self.get_answers(v, r)]
        total = sum(weight.values()) or 1
        return [
            *get_top_values(fractions, 2),
            sum(fractions),
            sum(votes) / total,
            max([0, *votes]),
            len(votes),
        ]

    def compute_similar_answer_features(self, h, r, c):
        others, confidences, overlap = self.get_answers(h, r) - {c}, [], 0
        for relation, end in set(self.get_edges(c)) - {(r ^ 1, h)}:
            co_neighbors = self.get_answers(end, relation ^ 1)
            if shared := len(co_neighbors & others):
                confidences.append(shared / (len(co_neighbors) + 4))
                overlap += shared / len(others) / len(co_neighbors) ** 0.5
        edges = max(len(self.get_edges(c)), 1)
        return [
            *get_top_values(confidences, 2),
            sum(confidences),
            sum(confidences) / edges,
            overlap,
            len(confidences) / edges,
        ]

    def get_edges(self, entity):
        return [(r, t) for r, ends in self.adjacency[entity].items() for t in ends]

    def compute_degree_features(self, entity, relation, ignored_count):
        relations = range(self.num_relations)
        table = np.array(
            [[len(self.get_answers(e, r)) for r in relations] for e in range(self.num_entities)]
        )
        entity_counts = table[entity].copy()
        entity_counts[relation] -= ignored_count
        expected = []
        for values in (np.log1p(table), np.minimum(table, 1)):
            inputs = np.column_stack([np.delete(values, relation, 1), np.ones(len(table))])
            x, y = inputs[table.any(1)], values[table.any(1), relation]
            weights = np.linalg.solve(x.T @ x + 10 * np.eye(x.shape[1]), x.T @ y)
            expected.append(inputs[entity] @ weights)
        overall = np.log1p([entity_counts.sum(), np.count_nonzero(entity_counts)])
        return [
            math.log1p(entity_counts[relation]),
            entity_counts[relation] > 0,
            *expected,
            *overall,
        ]

    def compute_visits(self, h):
        """Return the expected visits from `h`, with shape (maximum walk lengths, entities)."""
        transition = np.zeros((self.num_entities, self.num_entities))
        for s, _, t in self.triples:
            transition[s, t] += 0.85 / len(self.get_edges(s))
        return np.cumsum([np.linalg.matrix_power(transition, n)[h] for n in range(201)], 0)

    def compute_relation_statistics(self, r):
        pairs = [(h, t) for h, k, t in self.triples if k == r]

        def compute_mean(value):
            return sum(value(h, t) for h, t in pairs) / max(len(pairs), 1)

        def compute_endpoint_statistics(get_endpoint, relation):
            return [
                math.log1p(len({get_endpoint(*pair) for pair in pairs})) / 4,
                compute_mean(
                    lambda *pair: len(self.get_answers(get_endpoint(*pair), relation)) == 1
                ),
                compute_mean(
                    lambda *pair: math.log(len(self.get_answers(get_endpoint(*pair), relation)))
                )
                / 2,
                compute_mean(lambda *pair: math.log(len(self.get_edges(get_endpoint(*pair))))) / 2,
            ]

        return [
            math.log1p(len(pairs)) / 4,
            *compute_endpoint_statistics(lambda h, t: h, r),
            *compute_endpoint_statistics(lambda h, t: t, r ^ 1),
            compute_mean(lambda h, t: (t, r, h) in self.triples),
            compute_mean(lambda h, t: bool(self.get_linking_relations(h, t) - {r, r ^ 1})),
            compute_mean(lambda h, t: h == t),
        ]

    def estimate_missing_probability(self, h, r, ignored_count):
        sizes = [len(self.get_answers(e, r)) for e in range(self.num_entities)]
        entity_count, multi_answer_count = (
            sum(size > 0 for size in sizes),
            sum(size > 1 for size in sizes),
        )
        log_count, has_relation, expected_count, expected_has = self.compute_degree_features(
            h, r, ignored_count
        )[:4]
        if has_relation:
            deficit = 3 * max(expected_count - log_count, 0) ** 2
            missing_rate = (multi_answer_count + 0.1) / (entity_count + 1) + min(deficit, 1)
            expected_missing = missing_rate * (sizes[h] - ignored_count + deficit)
        else:
            expected_missing = 5 * max(expected_has, 0) ** 1.5 + 0.1 * (entity_count + 1) / (
                self.num_entities + 1
            )
        return 1 - math.exp(-0.1 * expected_missing)


def get_top_values(values, count):
    return (sorted(set(values), reverse=True) + [0] * count)[:count]
