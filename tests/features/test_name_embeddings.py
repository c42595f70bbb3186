import graphs
import numpy as np
import pytest
import torch

from cabkgc_hf import CabKgcProcessor
from cabkgc_hf.features.text import name_encoder
from cabkgc_hf.features.text.name_embeddings import has_words
from cabkgc_hf.features.text.name_encoder import NameEncoder


def test_has_words_excludes_numbers_and_serial_identifiers():
    names = ["TP53", "B12", "C++", "水", "Apollo 11", "PMID"]
    codes = ["13563", "1990-05-01", *(f"PMID:{n}" for n in range(1000))]
    assert has_words(names + codes).tolist() == [True] * len(names) + [False] * len(codes)


@pytest.mark.parametrize("named_triples", [[], [("red apple", "is", "apple")]])
def test_name_without_words_has_no_embedding_or_text_edge(tiny_encoders, named_triples):
    numeric_triples = [(str(13_560 + n), "next", str(13_561 + n)) for n in range(9)]
    processor = CabKgcProcessor.from_triples(
        numeric_triples + named_triples, name_encoder=tiny_encoders["bert"]
    )
    names, ids = processor.name_embeddings, processor.graph.entities.ids
    embedded_ids = {ids[row] for row in np.flatnonzero(names.vectors.any(1))}
    assert embedded_ids == {ids[entity] for entity in names.edges[:, ::2].ravel()}
    assert embedded_ids == {entity for triple in named_triples for entity in triple[::2]}


def test_names_beyond_budget_are_approximated_in_same_space(tiny_encoders):
    encoder, texts = (
        NameEncoder(tiny_encoders["bert"]),
        [h for h, _, _ in graphs.make_variant_triples(500)],
    )
    exact, estimated = encoder(texts), encoder.encode_with_budget(texts, 400)
    assert torch.allclose(estimated[:400], exact[:400], atol=0.02)
    nearest_indices = torch.cdist(estimated[400:], exact[400:]).argmin(1)
    assert (nearest_indices == torch.arange(100)).float().mean() > 0.8


def test_bfloat16_embeddings_match_float32(tiny_encoders, monkeypatch):
    encoder, texts = (
        NameEncoder(tiny_encoders["bert"]),
        [h for h, _, _ in graphs.make_variant_triples(600)],
    )
    vectors = []
    for is_fast in (True, False):
        monkeypatch.setattr(name_encoder, "has_fast_bfloat16", lambda is_fast=is_fast: is_fast)
        vectors.append(encoder(texts))
    assert not vectors[0].equal(vectors[1])
    assert (vectors[0] * vectors[1]).sum(1).min() > 0.999
