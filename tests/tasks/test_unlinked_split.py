"""A split with no linked pair held out, like FB15k-237's, affects only its held-out triples."""

import random
from statistics import median

import pytest

import cabkgc_hf

pytestmark = pytest.mark.slow


def make_film_triples(indices):
    """Generate films often produced by their director, and by a producer from their studio."""
    generator, triples = random.Random(indices[0]), []
    for index in indices:
        film, studio, director = f"film {index}", index % 12, f"director {index % 97}"
        triples += [(film, "studio", f"studio {studio}"), (film, "director", director)]
        triples.append((film, "producer", f"producer {studio}-{generator.randrange(3)}"))
        triples += [(film, "producer", director)] * (generator.random() < 0.7)
    return triples


@pytest.fixture(scope="module")
def splits():
    triples = make_film_triples(range(500))
    unlinked = [triple for triple in triples if triple[2].startswith("producer")]
    train = [triple for triple in triples if triple not in unlinked[:160]]
    return {"train": train, "validation": unlinked[:100], "test": unlinked[100:160]}


@pytest.fixture(scope="module", params=[0, 1], ids=["untrained", "trained"])
def model(request, splits, tmp_path_factory):
    output = tmp_path_factory.mktemp("films") / "model"
    settings = {"epochs": 3, "folds": 3, "product_width": 16} if request.param else {}
    cabkgc_hf.train(splits, output, name_encoder=None, effort=request.param, **settings)
    return cabkgc_hf.load(output)


def test_new_linked_triples_are_probable(model):
    triples = make_film_triples(range(500, 560))
    linked = [
        triple for triple in triples if triple[1] == "producer" and triple[2].startswith("director")
    ]
    updated = model.add([triple for triple in triples if triple not in linked])
    assert median(row["probability"] for row in updated.score(linked)) > 0.15
    report = updated.evaluate(linked)
    assert report["tail"]["mrr"] > 0.6 and not report["protocol"]["linked_pairs_excluded"]


def test_only_trained_model_excludes_linked_pairs_on_its_test_split(model, splits):
    report = model.evaluate()
    assert report["protocol"]["linked_pairs_excluded"] == model.model.has_retriever
    mixed_report = model.evaluate([*splits["test"], ("film 1", "producer", "producer 5-0")])
    assert not mixed_report["protocol"]["linked_pairs_excluded"]
    assert (report["tail"]["mrr"] > mixed_report["tail"]["mrr"] + 0.03) == model.model.has_retriever
