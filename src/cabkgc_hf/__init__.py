"""Knowledge graph completion with CAB-KGC. Importing it registers the model with Transformers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# The docs show these two modules as attributes of the package. Neither imports torch.
import cabkgc_hf.inference.results
import cabkgc_hf.runtime.allocator  # noqa: F401
from cabkgc_hf.errors import CabKgcError
from cabkgc_hf.registration import install_import_hooks

# Public name to module. Each is imported on first access, since most import torch and Transformers.
_LAZY_IMPORTS = {
    "CabKgcCollator": "training.collator",
    "CabKgcConfig": "models.configuration_cabkgc",
    "CabKgcForTailPrediction": "models.modeling_cabkgc",
    "CabKgcProcessor": "models.processing_cabkgc",
    "EncoderMetrics": "training.metrics",
    "LoadedModel": "loaded",
    "RankingMetrics": "training.metrics",
    "TailPredictionPipeline": "tasks.pipeline",
    "add": "tasks.add",
    "audit": "tasks.audit",
    "embeddings": "tasks.embeddings",
    "rules": "tasks.rules",
    "complete": "tasks.complete",
    "edas": "evaluation.edas.ranking",
    "evaluate": "tasks.evaluate",
    "explore": "server.startup",
    "export": "tasks.export",
    "inspect": "tasks.inspect",
    "load": "loaded",
    "load_data": "data.loading",
    "load_splits": "tasks.load_splits",
    "predict": "tasks.predict",
    "push": "tasks.push",
    "score": "tasks.score",
    "serve": "server.startup",
    "train": "tasks.train",
    "training_stages": "training.stages",
}
if TYPE_CHECKING:
    from cabkgc_hf.data.loading import load_data
    from cabkgc_hf.evaluation.edas.ranking import edas
    from cabkgc_hf.loaded import LoadedModel, load
    from cabkgc_hf.models.configuration_cabkgc import CabKgcConfig
    from cabkgc_hf.models.modeling_cabkgc import CabKgcForTailPrediction
    from cabkgc_hf.models.processing_cabkgc import CabKgcProcessor
    from cabkgc_hf.server.startup import explore, serve
    from cabkgc_hf.tasks.add import add
    from cabkgc_hf.tasks.audit import audit
    from cabkgc_hf.tasks.complete import complete
    from cabkgc_hf.tasks.embeddings import embeddings
    from cabkgc_hf.tasks.evaluate import evaluate
    from cabkgc_hf.tasks.export import export
    from cabkgc_hf.tasks.inspect import inspect
    from cabkgc_hf.tasks.load_splits import load_splits
    from cabkgc_hf.tasks.pipeline import TailPredictionPipeline
    from cabkgc_hf.tasks.predict import predict
    from cabkgc_hf.tasks.push import push
    from cabkgc_hf.tasks.rules import rules
    from cabkgc_hf.tasks.score import score
    from cabkgc_hf.tasks.train import train
    from cabkgc_hf.training.collator import CabKgcCollator
    from cabkgc_hf.training.metrics import EncoderMetrics, RankingMetrics
    from cabkgc_hf.training.stages import training_stages

__all__ = [
    "CabKgcCollator",
    "CabKgcConfig",
    "CabKgcError",
    "CabKgcForTailPrediction",
    "CabKgcProcessor",
    "EncoderMetrics",
    "LoadedModel",
    "RankingMetrics",
    "TailPredictionPipeline",
    "add",
    "audit",
    "complete",
    "edas",
    "embeddings",
    "evaluate",
    "explore",
    "export",
    "inspect",
    "load",
    "load_data",
    "load_splits",
    "predict",
    "push",
    "rules",
    "score",
    "serve",
    "train",
    "training_stages",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY_IMPORTS[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


install_import_hooks()
