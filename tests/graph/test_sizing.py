"""Defaults that depend on the size of the graph."""

from dataclasses import asdict
from itertools import pairwise

import numpy as np

from cabkgc_hf.graph.sizing import SizeDefaults, compute_encoded_name_count


def test_size_defaults_change_gradually_with_entity_count():
    triples = np.random.default_rng(0).integers(1000, size=(30_000, 3))
    entity_counts = np.geomspace(20_000, 5_000_000, 200).astype(int).tolist()  # steps of 3%
    settings = [
        asdict(SizeDefaults.from_triples(triples, entity_count))
        | {"encoded_names": compute_encoded_name_count(entity_count)}
        for entity_count in entity_counts
    ]
    for before, after in pairwise(settings):
        assert all(0.74 < after[name] / before[name] < 1.26 for name in before)
    for name in ("complex_dim", "name_embedding_dim", "text_neighbor_count", "num_negatives"):
        assert settings[-1][name] <= settings[0][name] / 3
