"""Converts each `Trainer` that holds this package's model or processor to a `CabKgcTrainer`.

A callback cannot replace that class: it applies only to the trainers that it is passed to, and it
first runs after the repository has been made public and the batch has been sized for all GPUs.

`import cabkgc_hf` imports this module, so its functions import torch and the models when called.
"""

import inspect
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

from wrapt import wrap_function_wrapper


def patch_trainer(trainer_module: ModuleType) -> None:
    """Wrap `Trainer` so that instances with this package's model or processor use `CabKgcTrainer`.

    Runs once, when `transformers.trainer` is imported. Other trainers are unaffected.
    """
    # Given a name, wrapt imports the module, which waits if another thread is initializing it.
    wrap_function_wrapper(trainer_module.__name__, "Trainer.__init__", _wrap_init)
    wrap_function_wrapper(trainer_module.__name__, "Trainer.call_model_init", _wrap_model_init)


def _wrap_init(init: Callable[..., None], trainer: Any, args: Any, kwargs: Any) -> None:
    bound = inspect.signature(init).bind(*args, **kwargs).arguments
    if _is_cabkgc_object(bound.get("model")) or _is_cabkgc_object(bound.get("processing_class")):
        trainer.__class__ = _get_trainer_class(trainer.__class__)
    init(*args, **kwargs)


def _wrap_model_init(model_init: Callable[..., Any], trainer: Any, args: Any, kwargs: Any) -> Any:
    model = model_init(*args, **kwargs)
    if _is_cabkgc_object(model):
        from cabkgc_hf.training.trainer import use_single_gpu

        trainer.__class__ = _get_trainer_class(trainer.__class__)
        use_single_gpu(trainer.args)
    return model


def _is_cabkgc_object(value: object) -> bool:
    from torch import nn

    from cabkgc_hf.models.modeling_cabkgc import CabKgcForTailPrediction
    from cabkgc_hf.models.processing_cabkgc import CabKgcProcessor

    if isinstance(value, nn.Module):
        return any(isinstance(module, CabKgcForTailPrediction) for module in value.modules())
    return isinstance(value, CabKgcProcessor)


@cache
def _get_trainer_class(original_class: type) -> type:
    """Return a class that derives from both `original_class` and `CabKgcTrainer`.

    A user's subclass keeps its methods, and reaches those of `CabKgcTrainer` through `super()`.
    """
    from cabkgc_hf.training.trainer import CabKgcTrainer

    if issubclass(original_class, CabKgcTrainer):
        return original_class
    if issubclass(CabKgcTrainer, original_class):
        return CabKgcTrainer
    return type(original_class.__name__, (original_class, CabKgcTrainer), {})
