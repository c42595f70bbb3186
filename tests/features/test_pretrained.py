"""Encoders given by Hub name, with the real client against a loopback server."""

import json
import shutil
from pathlib import Path

import pytest
from hub_server import HubServer
from processes import run_python

from cabkgc_hf import CabKgcError
from cabkgc_hf.features.text.name_encoder import NameEncoder

LOAD_ENCODERS_SCRIPT = """
import json, sys, cabkgc_hf as kgc
from transformers import AutoConfig
from cabkgc_hf.features.text.name_encoder import NameEncoder

triples, results = [("anna", "knows", "jo")], {}
if "--cold" in sys.argv:
    AutoConfig.from_pretrained("tester/paper")  # as an interrupted download leaves the cache
    for option in ("encoder", "name_encoder"):
        try:
            kgc.CabKgcProcessor.from_triples(triples, **{option: "tester/blocked"})
        except kgc.CabKgcError as error:
            results[option] = str(error)
encoder = NameEncoder("tester/names")
processor = kgc.CabKgcProcessor.from_triples(triples, encoder="tester/paper")
kgc.CabKgcForTailPrediction(processor.default_config())
results["loaded"] = {
    "revision": encoder.revision,
    "vector": encoder(["anna"])[0].tolist(),
    "pinned_vector": NameEncoder("tester/names", encoder.revision)(["anna"])[0].tolist(),
    "tokens": processor.tokenizer.tokenize("knows"),
}
print(json.dumps(results))
"""


def run_script(hub, hf_home, *arguments):
    process = run_python("-c", LOAD_ENCODERS_SCRIPT, *arguments, env=hub.build_env(hf_home))
    return json.loads(process.stdout.splitlines()[-1])


@pytest.mark.slow
def test_cached_encoders_load_without_requests(tiny_encoders, tmp_path):
    modules = [
        {"type": "sentence_transformers.models.Transformer", "path": ""},
        {"type": "sentence_transformers.models.Pooling", "path": "pooling"},
    ]
    with HubServer() as hub:
        for name in ("paper", "blocked"):
            hub.add_directory(f"tester/{name}", tiny_encoders["bert"])
        hub.injected_errors["resolve", "tester/blocked"] = 403, "Egress limit reached"
        repo = hub.add_directory("tester/names", tiny_encoders["bert"])
        config_files = {"modules.json": json.dumps(modules).encode(), "pooling/config.json": b"{}"}
        revision = repo.commit(repo.get_files() | config_files)

        cold_cache_results = run_script(hub, tmp_path, "--cold")
        assert cold_cache_results["loaded"]["revision"] == revision and cold_cache_results[
            "loaded"
        ]["tokens"] == ["knows"]
        assert "Egress limit reached" in cold_cache_results["encoder"]
        assert "Egress limit reached" in cold_cache_results["name_encoder"]

        hub.requests.clear()
        assert run_script(hub, tmp_path)["loaded"] == cold_cache_results["loaded"]
        assert hub.requests == []


def test_encoder_without_vocabulary_is_rejected(tiny_encoders, tmp_path):
    for filename in ("config.json", "model.safetensors"):
        shutil.copy(Path(tiny_encoders["bert"], filename), tmp_path)
    with pytest.raises(CabKgcError, match="no vocabulary file"):
        NameEncoder(str(tmp_path))
