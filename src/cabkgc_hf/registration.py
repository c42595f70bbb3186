"""Lazy registration of the Auto classes and the pipeline task with Transformers.

A post-import hook wraps each registry lookup, and the first lookup of one of this package's keys
imports and registers the classes. The hooks cannot register the classes themselves: they run while
a module of Transformers or of this package is partially initialized, so an import there could be
circular, or deadlock with another thread. Programs that use other models never import the classes.
"""

from collections.abc import Callable
from functools import partial
from threading import RLock
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook, wrap_function_wrapper

from cabkgc_hf.checkpoint.format import MODEL_TYPE
from cabkgc_hf.training.trainer_hook import patch_trainer

_REGISTRY_KEYS = (MODEL_TYPE, "CabKgcProcessor", "tail-prediction")
# `register` is wrapped too, so that a user's replacement for a class is registered last.
_MAPPING_METHODS = ("__contains__", "__getitem__", "register")
# Module name to the attribute paths of its functions whose first argument is a registry key.
_REGISTRY_FUNCTIONS = {
    "transformers.models.auto.configuration_auto": [
        f"CONFIG_MAPPING.__class__.{method}" for method in _MAPPING_METHODS
    ],
    "transformers.models.auto.modeling_auto": [  # PROCESSOR_MAPPING has the same class
        f"MODEL_MAPPING.__class__.{method}" for method in _MAPPING_METHODS
    ],
    "transformers.models.auto.processing_auto": ["processor_class_from_name"],
    "transformers.pipelines.base": [
        f"PipelineRegistry.{method}"
        for method in ("check_task", "get_supported_tasks", "register_pipeline")
    ],
}

_REGISTRATION_LOCK = RLock()
_has_registration_started = False


def install_import_hooks() -> None:
    """Patch each module of Transformers when it is imported, or now if it is already imported."""
    for module_name, attribute_paths in _REGISTRY_FUNCTIONS.items():
        register_post_import_hook(partial(_wrap_functions, attribute_paths), module_name)
    register_post_import_hook(patch_trainer, "transformers.trainer")


def _wrap_functions(attribute_paths: list[str], module: ModuleType) -> None:
    for attribute_path in attribute_paths:
        # Given a name, wrapt imports the module, which waits if another thread is initializing it.
        wrap_function_wrapper(module.__name__, attribute_path, _register_before_call)


def _register_before_call(function: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    arguments = (*args, *kwargs.values())
    # A call without arguments lists all keys. Otherwise the key is a name or a config class.
    if not arguments or getattr(arguments[0], "model_type", arguments[0]) in _REGISTRY_KEYS:
        _register_classes()
    return function(*args, **kwargs)


def _register_classes() -> None:
    """Register the config, model, processor and pipeline classes, once per process."""
    global _has_registration_started
    # The imports precede the lock, so that no thread holds it while waiting for a module's lock.
    from transformers import AutoConfig, AutoModel, AutoProcessor
    from transformers.pipelines import PIPELINE_REGISTRY

    from cabkgc_hf.models.configuration_cabkgc import CabKgcConfig
    from cabkgc_hf.models.modeling_cabkgc import CabKgcForTailPrediction
    from cabkgc_hf.models.processing_cabkgc import CabKgcProcessor
    from cabkgc_hf.tasks.pipeline import TASK, TailPredictionPipeline

    with _REGISTRATION_LOCK:
        if _has_registration_started:
            return
        _has_registration_started = True  # set first, since each call below reenters this function
        AutoConfig.register(MODEL_TYPE, CabKgcConfig)
        AutoModel.register(CabKgcConfig, CabKgcForTailPrediction)
        AutoProcessor.register(CabKgcConfig, CabKgcProcessor)
        PIPELINE_REGISTRY.register_pipeline(TASK, TailPredictionPipeline, AutoModel)
