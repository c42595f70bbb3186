"""Format 1 checkpoints saved by release 434282d."""

import json
import math
import shutil
from pathlib import Path

import pytest
from hub_server import HubServer
from processes import run_python
from safetensors.numpy import load_file

import cabkgc_hf
from cabkgc_hf.checkpoint.migrations import migrate_weight_name
from cabkgc_hf.features.paths.rules import get_rule_paths
from cabkgc_hf.graph.serialization import TRIPLE_FIELDS

CHECKPOINTS_DIRECTORY = Path(__file__).parents[1] / "checkpoints"
DIRECTORIES = [CHECKPOINTS_DIRECTORY / "format-1", CHECKPOINTS_DIRECTORY / "format-1-reviewed"]
HUB_PREDICT_SCRIPT = """
import json, sys, cabkgc_hf, huggingface_hub
huggingface_hub.create_repo("tester/old", private=True)
huggingface_hub.upload_folder(repo_id="tester/old", folder_path=sys.argv[1])
options = {"top_k": 3, "include_known": True, "one_end": True}
results = cabkgc_hf.predict("tester/old", json.loads(sys.argv[2]), **options)
print(json.dumps(results))
"""


def load_saved_results(directory):
    saved_results = json.loads((directory / "answers.json").read_text())
    queries = [
        {slot: result[slot] for slot in ("head", "relation", "tail")} for result in saved_results
    ]
    return queries, saved_results


def assert_answers_match(results, saved_results):
    """Allow for the shift by labeled negatives, which format 1 applied to `probability` too."""
    for result, saved_result in zip(results, saved_results, strict=True):
        answers = {answer["entity"]: answer for answer in result["answers"]}
        for saved in saved_result["answers"]:
            assert answers[saved["entity"]] == pytest.approx(saved, abs=0.04)
            if result["relation"]:  # the score of a relation is a log-odds value
                assert answers[saved["entity"]]["score"] == pytest.approx(saved["score"], abs=1e-3)


@pytest.mark.parametrize("directory", DIRECTORIES, ids=lambda directory: directory.name)
def test_data_and_scores_are_unchanged_after_loading_and_resaving(directory, tmp_path):
    cabkgc_hf.load(directory).save(tmp_path / "new")
    assert json.loads((tmp_path / "new" / "config.json").read_text())["format_version"] == 3
    queries, saved_results = load_saved_results(directory)
    arrays, weights = (load_file(directory / f"{stem}.safetensors") for stem in ("graph", "model"))
    saved_vocabulary = json.loads((directory / "graph_vocabulary.json").read_text())
    del weights["vocabulary_hash"]
    for loaded in map(cabkgc_hf.load, (directory, tmp_path / "new")):
        results = loaded.predict(queries, top_k=3, include_known=True, one_end=True)
        assert_answers_match(results, saved_results)
        graph, state = loaded.graph, loaded.model.state_dict()
        for split, triples in graph.splits.items():
            assert triples.tolist() == arrays[f"{split}_facts"].tolist()
        for attribute in ("added", "dropped", "false_facts"):
            assert getattr(graph, TRIPLE_FIELDS[attribute]).tolist() == arrays[attribute].tolist()
        for vocabulary in (graph.entities, graph.relations):
            assert {
                "ids": list(vocabulary.ids),
                "names": list(vocabulary.names),
            } == saved_vocabulary[vocabulary.item_type]
        assert graph.types == saved_vocabulary["types"]
        assert all(
            (state[migrate_weight_name(name)].numpy() == saved_weight).all()
            for name, saved_weight in weights.items()
        )
        rules = loaded.processor.statistics.states["paths"]
        assert rules["counts"].tolist() == arrays["rules.counts"].tolist()
        assert get_rule_paths(rules)[1].size == 0


@pytest.mark.parametrize("directory", DIRECTORIES, ids=lambda directory: directory.name)
def test_labeled_negatives_shift_only_claim_probability(directory):
    saved_result = load_saved_results(directory)[1][0]
    saved = saved_result["answers"][0]
    triple = saved_result["head"], saved_result["relation"], saved["entity"]
    result = cabkgc_hf.score(directory, triple, one_end=True)
    slope, intercept = load_file(directory / "model.safetensors")["calibrator.claims"]
    saved_log_odds = math.log(saved["probability"] / (1 - saved["probability"]))
    expected = 1 / (1 + math.exp(-slope * saved_log_odds - intercept))
    assert result["claim_probability"] == pytest.approx(expected, rel=1e-3)
    assert result["probability"] != pytest.approx(saved["probability"], rel=1e-2)


@pytest.mark.slow
def test_format_1_loads_from_hub(tmp_path):
    queries, saved_results = load_saved_results(DIRECTORIES[1])
    with HubServer() as hub:
        command = "-c", HUB_PREDICT_SCRIPT, DIRECTORIES[1], json.dumps(queries)
        stdout = run_python(*command, env=hub.build_env(tmp_path)).stdout
    assert_answers_match(json.loads(stdout.splitlines()[-1]), saved_results)


def test_continued_training_overwrites_format_1_directory(tmp_path):
    directory = shutil.copytree(
        DIRECTORIES[1], tmp_path / "model", ignore=shutil.ignore_patterns("ans*")
    )
    cabkgc_hf.train(
        [("Zoë", "likes", "p1")], directory, start_from=directory, epochs=1, overwrite=True
    )
    assert not (directory / "graph_vocabulary.json").exists()
    rules = cabkgc_hf.load(directory).processor.statistics.states["paths"]
    assert (get_rule_paths(rules)[1][:, 0] >= 0).all()


def test_mismatched_vocabulary_file_is_rejected(tmp_path):
    directory = shutil.copytree(DIRECTORIES[1], tmp_path / "model")
    shutil.copy(DIRECTORIES[0] / "graph_vocabulary.json", directory)
    with pytest.raises(cabkgc_hf.CabKgcError, match="do not belong together"):
        cabkgc_hf.load(directory)
