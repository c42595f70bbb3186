"""A custom feature extractor and a custom retriever work without changes to the package."""

from dataclasses import replace
from typing import ClassVar

import graphs
import numpy as np
import pytest
import torch

import cabkgc_hf
from cabkgc_hf.features.base import FeatureExtractor, RetrievedCandidates, get_default_sources
from cabkgc_hf.features.schema import FeatureGroup, FeatureSchema
from cabkgc_hf.models.retrievers.base import EntityEmbedding, Retriever, RetrieverOutput

ENTITY_COUNT = 400


class SuccessorExtractor(FeatureExtractor):
    """Flag the entity whose index follows the head's, which no path feature can detect."""

    name, enabled_by_default = "next_in_line", False
    feature_groups = (FeatureGroup("line", ("is_next", "edges"), scale=np.log1p),)

    @staticmethod
    def fit_statistics(graph):
        return {"edges": np.array([len(graph.triples.indices)])}

    def generate_candidates(self, queries):
        successor_ids = (queries[:, :1] + 1 - 2 * (queries[:, 1:] % 2)) % ENTITY_COUNT
        return RetrievedCandidates(successor_ids, cache=successor_ids)

    def extract_features(self, queries, candidates, cache, features):
        features["line.is_next"], features["line.edges"] = (
            candidates == cache,
            self.state["edges"],
        )


class PopularityRetriever(Retriever):
    """A retriever whose scores depend only on the relation and the candidate."""

    name = "popularity"
    relation_rows: ClassVar = {"asked": "mean"}

    def __init__(self, config):
        super().__init__()
        self.table = EntityEmbedding(config.num_entities, 2, init_std=0.1)
        self.asked = torch.nn.Parameter(torch.ones(config.num_relations, 2))

    def forward(self, inputs, entities):
        return RetrieverOutput(self.asked[inputs.relation], self.table(inputs.head, entities)[1])

    @property
    def feature_group(self):
        return FeatureGroup(self.name, (*super().feature_group.names, "length"))

    def extract_features(self, inputs, candidates, candidate_logits, entity_logits):
        embedding_norm = self.table.weight[candidates].norm(dim=2, keepdim=True)
        return torch.cat(
            [
                super().extract_features(inputs, candidates, candidate_logits, entity_logits),
                embedding_norm,
            ],
            2,
        )


@pytest.mark.slow
def test_custom_extractor_and_retriever_support_train_save_and_add(train_quickly):
    ring = [
        (f"e{index:03}", "before", f"e{(index + 1) % ENTITY_COUNT:03}")
        for index in range(ENTITY_COUNT)
    ]
    parts, sources = ["product", "reader", "popularity"], [*get_default_sources(), "next_in_line"]
    loaded_model = cabkgc_hf.load(train_quickly(ring, parts=parts, sources=sources, folds=5))
    assert loaded_model.evaluate()["both"]["mrr"] > 0.9
    assert cabkgc_hf.evaluate(train_quickly(ring))["both"]["mrr"] < 0.3

    candidate_set, _ = loaded_model.scorer(np.array([[7, 1]]), requested=np.array([[6]]))
    features, schema = candidate_set.features[0, -1], loaded_model.model.schema
    edge_count = 2 * len(loaded_model.graph.splits["train"])
    assert features[schema["line"]].tolist() == pytest.approx(np.log1p([1, edge_count]))
    embedding_norm = loaded_model.model.retriever.parts["popularity"].table.weight[6].norm().item()
    assert features[schema["popularity.length"]] == pytest.approx(embedding_norm)
    assert (
        len(loaded_model.add([("new", "before", "e000")]).predict(("new", "before"))["answers"])
        == 10
    )


def test_model_selects_features_by_name_when_processor_has_extra_features(train_quickly):
    loaded_model = cabkgc_hf.load(train_quickly(graphs.make_people_triples()))
    before, processor = loaded_model.score(("p0", "speaks", "french")), loaded_model.processor
    processor.settings = replace(processor.settings, sources=["quiet", *get_default_sources()])
    processor.set_statistics(
        processor.create_snapshot(loaded_model.graph.splits["train"]).fit_statistics()
    )
    after = loaded_model.score(("p0", "speaks", "french"))
    assert after["score"] == pytest.approx(before["score"], abs=1e-5)


class NoOpExtractor(FeatureExtractor):
    """An extractor that declares one feature and never writes it."""

    name, enabled_by_default, feature_groups = (
        "quiet",
        False,
        (FeatureGroup("quiet", ("nothing",)),),
    )


def test_feature_schema_rejects_duplicate_names_and_split_groups():
    assert FeatureSchema(["a.x", "a.y", "b.x"])["a"] == slice(0, 2)
    for names in (["a.x", "a.x"], ["a.x", "b.x", "a.y"]):
        with pytest.raises(cabkgc_hf.CabKgcError, match="twice"):
            FeatureSchema(names)
