"""Compatibility checks for GPUs, which need none."""

from importlib.resources import files
from pathlib import Path

import pytest
import torch
import yaml
from processes import run_python
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import pipeline

import cabkgc_hf

SIMULATED_DEVICE_SCRIPT = """
import os, sys, cabkgc_hf, device_checks
from simulated_device import DEVICE, shapes_copied_to_cpu

output_directory, name_encoder, paper_model = sys.argv[1:]
os.environ["ACCELERATE_TORCH_DEVICE"] = str(DEVICE)
device_checks.check_top_k_and_ranks(DEVICE)
device_checks.check_inference(paper_model, DEVICE)
arguments = {"optim": "adamw_torch", "dataloader_pin_memory": False}
trained = device_checks.train_with_trainer(DEVICE, output_directory, name_encoder, **arguments)

shapes_copied_to_cpu.clear()
cabkgc_hf.predict(trained, ("p0", "knows"))
cabkgc_hf.evaluate(trained)
entity_count = trained[0].config.num_entities
assert shapes_copied_to_cpu and not any(entity_count in shape[1:] for shape in shapes_copied_to_cpu)
device_checks.check_inference(trained, DEVICE)
"""


@pytest.mark.slow
def test_simulated_gpu_matches_cpu_and_keeps_entity_logits_on_device(tiny_encoders, tmp_path):
    paper_model = Path(__file__).parents[1] / "checkpoints" / "format-2-paper"
    run_python("-c", SIMULATED_DEVICE_SCRIPT, tmp_path, tiny_encoders["bert"], paper_model)


def test_pipeline_selects_mps_only_on_request(people_model, monkeypatch):
    monkeypatch.setattr("transformers.pipelines.base.is_torch_mps_available", lambda: True)
    monkeypatch.setattr("transformers.pipelines.base.is_torch_cuda_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    model = cabkgc_hf.load(people_model)
    for predict in (pipeline("tail-prediction", str(people_model)), model.pipeline()):
        assert predict.device.type == "cpu" and predict(("p0", "knows"))
    monkeypatch.setattr(cabkgc_hf.CabKgcForTailPrediction, "to", lambda model, device: model)
    assert model.pipeline(device="mps").device.type == "mps"


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.dtypes = set(), set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if operator.namespace == "aten":  # oneDNN's operators are called only for CPU tensors
            self.names.add(operator.name().removeprefix("aten::"))
        self.dtypes |= {x.dtype for x in tree_leaves(result) if isinstance(x, torch.Tensor)}
        return result


@pytest.fixture(scope="module")
def operators_without_mps():
    """The operators in torch's registry with a CPU kernel, but no MPS or composite kernel."""
    table = files("torchgen") / "packaged" / "ATen" / "native" / "native_functions.yaml"
    entries = yaml.load(table.read_text(), yaml.CSafeLoader)
    operators = {entry["func"].partition("(")[0]: entry for entry in entries}
    names = set()
    for name, entry in operators.items():
        delegate = operators.get(entry.get("structured_delegate"), {})
        keys = ", ".join([*entry.get("dispatch", ()), *delegate.get("dispatch", ())]).split(", ")
        if "CPU" in keys and not any(key.startswith(("MPS", "Composite")) for key in keys):
            names.add(name)
    return {name for name in names if not name.endswith("_for_cpu")}


@pytest.mark.slow
def test_pipeline_uses_only_operators_and_dtypes_of_mps(
    operators_without_mps, people_model, people_folder, train_quickly, tiny_encoders
):
    encoder = tiny_encoders["bert"]
    models = [
        cabkgc_hf.load(people_model),
        cabkgc_hf.load(people_folder, name_encoder=None),
        cabkgc_hf.load(train_quickly(people_folder, name_encoder=encoder, matcher_width=16)),
        cabkgc_hf.load(train_quickly(people_folder, encoder=encoder, max_length=16, epochs=1)),
    ]
    queries = [(f"p{n}", "speaks") for n in range(20)] + [{"head": "p0", "tail": "french"}]
    with OperatorRecorder() as recorder:
        for model in models:
            model.pipeline()(queries, explain=model.model.uses_graph_features, include_known=True)
    assert operators_without_mps and "index_select" in recorder.names
    assert not recorder.names & operators_without_mps
    assert torch.float64 not in recorder.dtypes
