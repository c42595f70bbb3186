"""Normalized and fuzzy lookup of ids and names."""

import logging

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cabkgc_hf import load_data
from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.graph.vocabulary import NormalizedTextIndex, Vocabulary, normalize_text
from cabkgc_hf.tasks.data_input import log_data_summary

TEXTS = st.text("aAsSß\ufb01fi\u00e9e\u0301\U0001d400 \t\n\x1c\x7f\u00a0", min_size=1, max_size=3)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.dictionaries(TEXTS, TEXTS, min_size=1, max_size=30), TEXTS)
def test_text_index_matches_brute_force_normalization(names, query):
    vocabulary = Vocabulary.build("entity", names, names)
    ids = list(vocabulary.ids)
    text_index = NormalizedTextIndex(vocabulary.ids, vocabulary.names)
    for text in (query, *ids, *names.values()):
        expected = [
            index
            for index, item_id in enumerate(ids)
            if normalize_text(text) in (normalize_text(item_id), normalize_text(names[item_id]))
        ]
        assert text_index.find_matches(text) == expected
    groups = {
        normalize_text(item_id): [
            other_id for other_id in ids if normalize_text(other_id) == normalize_text(item_id)
        ]
        for item_id in ids
    }
    assert vocabulary.find_near_duplicate_ids() == [
        group for group in groups.values() if len(group) > 1
    ]


def test_transposition_match_is_suggested_first():
    genes = Vocabulary.build("entity", ["RTP3", "RTP5", "TPM3P5", "TP53", "TPT3P5"], {})
    with pytest.raises(CabKgcError, match="Did you mean 'TP53' or"):
        genes.resolve("TP35")


def test_blank_name_is_not_counted(tmp_path, caplog):
    (tmp_path / "edges.csv").write_text("head,relation,tail\nINS,mentioned_in,PMID:1\n")
    (tmp_path / "nodes.csv").write_text("id,name\nINS,insulin\nPMID:1,\n")
    with caplog.at_level(logging.INFO, "cabkgc_hf"):
        log_data_summary(load_data(tmp_path))
    assert "Entities with a name: 1." in caplog.messages
