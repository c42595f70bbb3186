import gc
import itertools
import logging
import os
from pathlib import Path

import encoders
import graphs
import pytest
from hypothesis import settings

import cabkgc_hf
from cabkgc_cli.main import main
from cabkgc_hf.runtime.allocator import tune_allocator

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40)
settings.load_profile("seeded")
HOME_DIRECTORY_COUNTER = itertools.count()


def pytest_collection_finish():
    """Configure the process as the `cabkgc` command does, once the libraries are imported.

    Every Trainer run starts a full garbage collection, which would traverse all of their objects.
    """
    gc.freeze()
    tune_allocator()


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """Set a separate user data directory per test, where servers store tokens and verdicts."""
    directory = tmp_path_factory.getbasetemp() / f"home-{next(HOME_DIRECTORY_COUNTER)}"
    monkeypatch.setenv("CABKGC_HOME", str(directory))
    monkeypatch.delenv("CABKGC_TOKEN", raising=False)
    return directory


@pytest.fixture(scope="session")
def benchmark_data():
    """Return the benchmark directory in `CABKGC_DATA`, or skip the test if it is unset."""
    if not os.environ.get("CABKGC_DATA"):
        pytest.skip("set CABKGC_DATA to the directory of benchmark files")
    return Path(os.environ["CABKGC_DATA"]).resolve()


@pytest.fixture(scope="session")
def tiny_encoders(tmp_path_factory):
    """Return a directory per encoder family, with random weights and no network access."""
    return encoders.save_tiny_encoders(tmp_path_factory.mktemp("encoders"))


@pytest.fixture(scope="session")
def people_folder(tmp_path_factory):
    """Return a dataset directory with the splits and entity names of the people graph."""
    names = {"p0": "Anna Nowak", "p1": "Jo Smith", "p2": "Jo Smith", "french": "French"}
    directory = tmp_path_factory.mktemp("data") / "people"
    return graphs.write_dataset_directory(directory, graphs.make_people_splits(), names)


@pytest.fixture(scope="session")
def people_model(people_folder, tiny_encoders, tmp_path_factory):
    """Return the directory of a model trained with the default recipe. Do not modify it."""
    output = tmp_path_factory.mktemp("models") / "people-model"
    cabkgc_hf.train(people_folder, output, name_encoder=tiny_encoders["bert"], folds=3, epochs=8)
    return output


@pytest.fixture
def train_quickly(tmp_path):
    """Return a function that trains a small model without names and returns its directory."""
    model_counter = itertools.count()

    def train_model(data, **settings):
        defaults = {"name_encoder": None, "epochs": 2, "product_width": 16}
        if settings.get("evidence", "encoder" not in settings):
            defaults["folds"] = 1
        output = tmp_path / f"model-{next(model_counter)}"
        cabkgc_hf.train(data, output, **defaults | settings)
        return output

    return train_model


@pytest.fixture
def load_module(tmp_path):
    """Return a function that loads an `evaluate` metric module by name."""
    import evaluate

    metrics_directory = Path(__file__).parents[1] / "metrics"
    return lambda name: evaluate.load(str(metrics_directory / name), cache_dir=str(tmp_path))


@pytest.fixture
def cabkgc(capsys):
    """Return a function that runs the CLI in-process and returns (status, stdout, stderr)."""

    def run_command(*arguments):
        capsys.readouterr()
        return main([str(argument) for argument in arguments]), *capsys.readouterr()

    yield run_command
    logging.getLogger("cabkgc_hf").handlers.clear()
