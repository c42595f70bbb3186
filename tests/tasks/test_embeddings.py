import graphs
import numpy as np
import pandas as pd
import pytest

from cabkgc_hf import CabKgcError, embeddings

TRIPLES = graphs.make_people_triples()
LANGUAGE_BY_PERSON = {head: tail for head, relation, tail in TRIPLES if relation == "speaks"}


@pytest.mark.parametrize("source", ["graph", "encoder"])
def test_nearest_neighbor_of_person_has_same_country(source, people_model):
    result = (
        embeddings(TRIPLES, name_encoder=None) if source == "graph" else embeddings(people_model)
    )
    ids, vectors = (
        result["table"]["id"].to_pylist(),
        np.array(result["table"]["vector"].to_pylist()),
    )
    assert result["source"] == source and np.allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-4)
    nearest = dict(zip(ids, np.array(ids)[np.argsort(-vectors @ vectors.T)[:, 1]], strict=True))
    assert (
        np.mean(
            [
                LANGUAGE_BY_PERSON.get(nearest[person]) == LANGUAGE_BY_PERSON[person]
                for person in LANGUAGE_BY_PERSON
            ]
        )
        > 0.85
    )


def test_parquet_matches_tsv_and_invalid_outputs_are_rejected(cabkgc, tmp_path):
    triples_file = graphs.write_tsv(tmp_path / "facts.tsv", [*TRIPLES, ("=1+1", "knows", "p1")])
    types_file = graphs.write_tsv(tmp_path / "types.tsv", [("p1", "person"), ("p1", "poet")])
    for name in ("vectors.parquet", "vectors.tsv") * 2:
        options = "--no-names", "--entity-types", types_file, "--overwrite"
        assert cabkgc("embeddings", triples_file, "--output", tmp_path / name, *options)[0] == 0
    parquet_table, tsv_table = (
        pd.read_parquet(tmp_path / "vectors.parquet"),
        pd.read_csv(tmp_path / "vectors.tsv", sep="\t"),
    )
    assert list(parquet_table) == list(tsv_table) == ["id", "name", "types", "vector"]
    assert (parquet_table["id"][0], tsv_table["id"][0]) == ("=1+1", "'=1+1")
    assert list(parquet_table.set_index("id")["types"]["p1"]) == ["person", "poet"]
    assert tsv_table.set_index("id")["types"]["p1"] == "person|poet"
    assert np.allclose(
        np.stack(parquet_table["vector"]), np.loadtxt(tsv_table["vector"]), atol=1e-6
    )
    for output, cause in (
        (triples_file, "even --overwrite"),
        (tmp_path / "vectors.npy", ".parquet or .tsv"),
    ):
        with pytest.raises(CabKgcError, match=cause):
            embeddings(triples_file, output, overwrite=True)


@pytest.mark.network
def test_similar_names_have_similar_embeddings():
    pairs = [("physician", "doctor"), ("automobile", "car"), ("ocean", "sea"), ("sofa", "couch")]
    triples = [(name, "in", "dictionary") for pair in pairs for name in pair]
    table = embeddings(triples)["table"].to_pydict()
    vectors = dict(zip(table["id"], np.array(table["vector"]), strict=True))
    for name, synonym in pairs:
        others = vectors.keys() - {name}
        assert max(others, key=lambda other: vectors[other] @ vectors[name]) == synonym


def test_embeddings_of_single_triple_graph():
    assert embeddings([("a", "r", "b")], name_encoder=None)["entities"] == 2
