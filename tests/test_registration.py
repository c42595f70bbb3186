"""Test lazy imports and registration with Transformers. Each test needs a new interpreter."""

import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest
from processes import run_python

import cabkgc_hf

MODEL_DIRECTORY = Path(__file__).parent / "checkpoints" / "format-2-untrained"

# The registries are restored before each entry point, so that each is the first in its process.
CHECK_ENTRY_POINTS = """
    from transformers import MODEL_MAPPING, PROCESSOR_MAPPING, CONFIG_MAPPING
    from transformers.pipelines import PIPELINE_REGISTRY, get_supported_tasks

    def unregister_classes():
        for mapping in (CONFIG_MAPPING, MODEL_MAPPING, PROCESSOR_MAPPING):
            mapping._extra_content.clear()
        PIPELINE_REGISTRY.supported_tasks.pop("tail-prediction", None)
        cabkgc_hf.registration._has_registration_started = False

    def check_class(load, expected_name):
        unregister_classes()
        loaded = load()
        assert type(loaded) is getattr(cabkgc_hf, expected_name), type(loaded)
        return loaded

    assert AutoConfig.for_model("bert").__class__ in MODEL_MAPPING
    assert PIPELINE_REGISTRY.check_task("fill-mask")
    assert "cabkgc_hf.models" not in sys.modules

    check_class(lambda: pipeline("tail-prediction", MODEL), "TailPredictionPipeline")
    config = check_class(lambda: AutoConfig.from_pretrained(MODEL), "CabKgcConfig")
    check_class(lambda: AutoConfig.for_model("cab-kgc"), "CabKgcConfig")
    check_class(lambda: AutoModel.from_config(config), "CabKgcForTailPrediction")
    model = check_class(lambda: AutoModel.from_pretrained(MODEL), "CabKgcForTailPrediction")
    processor = check_class(lambda: AutoProcessor.from_pretrained(MODEL), "CabKgcProcessor")
    check_class(
        lambda: pipeline("tail-prediction", model, processor=processor), "TailPredictionPipeline"
    )
    unregister_classes()
    assert "tail-prediction" in get_supported_tasks()

    class UserModel(cabkgc_hf.CabKgcForTailPrediction):
        pass

    unregister_classes()
    AutoModel.register(cabkgc_hf.CabKgcConfig, UserModel, exist_ok=True)
    assert type(AutoModel.from_config(config)) is UserModel

    assert type(Trainer(model)).__name__ == "CabKgcTrainer"
"""
IMPORT_PACKAGE = "import cabkgc_hf"
IMPORT_TRANSFORMERS = (
    "from transformers import AutoConfig, AutoModel, AutoProcessor, Trainer, pipeline"
)


def build_script(*blocks):
    return "\n".join(map(dedent, (f"import sys\nMODEL = {str(MODEL_DIRECTORY)!r}", *blocks)))


@pytest.fixture
def run_script(tmp_path):
    """Return a function that runs code blocks as one script, and asserts that it succeeds."""

    def run_blocks(*blocks):
        script_path = tmp_path / "script.py"
        script_path.write_text(build_script(*blocks))
        result = subprocess.run(
            [sys.executable, script_path], cwd=tmp_path, capture_output=True, text=True, timeout=600
        )
        assert result.returncode == 0, result.stderr

    return run_blocks


def test_data_and_edas_import_neither_torch_nor_transformers(run_script, tmp_path):
    (tmp_path / "facts.csv").write_text("head,relation,tail\na,knows,b\nb,knows,c\n")
    (tmp_path / "results.csv").write_text("method,mrr,hits@1\nA,0.5,0.4\nB,0.3,0.2\n")
    run_script("""
        import cabkgc_hf

        assert cabkgc_hf.inference.results.Answer and cabkgc_hf.runtime.allocator.tune_allocator
        cabkgc_hf.load_data("facts.csv")
        assert cabkgc_hf.edas("results.csv")[0]["method"] == "A"
        from cabkgc_cli.main import main

        assert main(["edas", "results.csv"]) == 0
        assert not {"torch", "transformers"} & sys.modules.keys()
    """)


@pytest.mark.parametrize(
    "imports",
    [(IMPORT_PACKAGE, IMPORT_TRANSFORMERS), (IMPORT_TRANSFORMERS, IMPORT_PACKAGE)],
    ids=["package_first", "transformers_first"],
)
@pytest.mark.slow
def test_each_entry_point_registers_classes(imports):
    run_python("-c", build_script(*imports, CHECK_ENTRY_POINTS))


@pytest.mark.slow
def test_spawned_worker_unpickles_model_and_loads_in_threads(run_script):
    """In both processes, this package's modules are the first to import Transformers."""
    run_script("""
        from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
        from multiprocessing import get_context

        def check_worker(model):
            from transformers import AutoConfig, AutoProcessor, Trainer

            with ThreadPoolExecutor(4) as threads:
                auto_classes = [AutoConfig, AutoProcessor] * 2
                loaded = threads.map(lambda auto: auto.from_pretrained(MODEL), auto_classes)
                return [type(value).__name__ for value in (*loaded, Trainer(model))]

        if __name__ == "__main__":
            from cabkgc_hf import CabKgcForTailPrediction

            model = CabKgcForTailPrediction.from_pretrained(MODEL)
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                class_names = pool.submit(check_worker, model).result()
            assert class_names == ["CabKgcConfig", "CabKgcProcessor"] * 2 + ["CabKgcTrainer"]
    """)


@pytest.mark.slow
def test_command_line_sets_environment_before_importing_torch(run_script):
    run_script("""
        import os
        from wrapt import register_post_import_hook

        os.environ.pop("GOMP_SPINCOUNT", None)
        values = []
        register_post_import_hook(lambda _: values.append(os.getenv("GOMP_SPINCOUNT")), "torch")
        from cabkgc_cli.main import main

        assert main(["predict", MODEL, "--head", "p0", "--relation", "knows"]) == 0
        assert values == ["5000"]
    """)


def test_every_public_name_resolves_and_is_listed():
    assert all(getattr(cabkgc_hf, name).__name__ == name for name in cabkgc_hf.__all__)
    assert set(cabkgc_hf.__all__) <= set(dir(cabkgc_hf))
