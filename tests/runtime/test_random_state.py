"""Inference neither draws from nor seeds a global random number generator."""

import pickle
import random

import graphs
import numpy as np
import pytest
import torch

import cabkgc_hf


def get_random_states():
    return torch.get_rng_state().tolist(), pickle.dumps(np.random.get_state()), random.getstate()


@pytest.mark.parametrize("is_trained", [False, True])
def test_commands_leave_global_random_state_unchanged(
    is_trained, people_model, people_folder, tiny_encoders, monkeypatch
):
    # Restoring the CPU's state is not enough: it rewinds other threads, and omits the GPUs.
    monkeypatch.setattr(torch, "set_rng_state", lambda state: None)
    expected = get_random_states()
    if is_trained:
        model = cabkgc_hf.load(people_model)
    else:
        model = cabkgc_hf.load(people_folder, name_encoder=tiny_encoders["bert"])
    assert get_random_states() == expected
    commands = {
        "predict": lambda: model.predict(("p0", "knows"), explain=True),
        "pipeline": lambda: model.pipeline()(("p0", "knows")),
        "add": lambda: model.add([("Zoe", "admires", "p1"), ("Zoe", "knows", "p2")]),
        "reject": lambda: model.reject(graphs.make_people_triples()[:1]).score(
            graphs.make_people_triples()[:3]
        ),
        "complete": lambda: model.complete(top=3),
        "audit": model.audit,
        "embeddings": model.embeddings,
        "evaluate": model.evaluate,
        "rules": model.rules,
    }
    for name, command in commands.items():
        command()
        assert get_random_states() == expected, name
