"""A torch device that stores its tensors on the CPU, but enforces CUDA's rules.

An operator raises if it mixes devices, and a tensor cannot be converted to NumPy. Importing this
module registers the device for the whole process, so import it only in a test's own process.
"""

from functools import partial

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("simulated")
DEVICE = torch.device("simulated", 0)
aten = torch.ops.aten
COPY_OPERATORS = {aten.copy_, aten._to_copy, aten.to}
INDEX_OPERATORS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
shapes_copied_to_cpu = []


class SimulatedTensor(torch.Tensor):
    """A tensor on `DEVICE`, whose values are in the CPU tensor `cpu_values`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        with torch.inference_mode(values.is_inference()):
            tensor = torch.Tensor._make_wrapper_subclass(
                cls,
                values.shape,
                values.stride(),
                values.storage_offset(),
                dtype=values.dtype,
                device=DEVICE,
            )
        tensor.cpu_values = values
        return tensor

    def tolist(self):
        return self.cpu().tolist()

    def __deepcopy__(self, memo):
        copied = self.detach().clone().requires_grad_(self.requires_grad)
        return torch.nn.Parameter(copied) if isinstance(self, torch.nn.Parameter) else copied

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return run_operator(operator, *args, **kwargs or {})


def check_devices(operator, args, kwargs):
    if operator.overloadpacket in COPY_OPERATORS:
        return
    if operator.overloadpacket in INDEX_OPERATORS and isinstance(args[0], SimulatedTensor):
        args = args[0], *args[2:]  # the indices may be on the CPU
    for value in tree_leaves((args, kwargs)):
        if isinstance(value, torch.Tensor) and value.is_cpu and value.dim():
            raise RuntimeError(f"{operator} got a CPU tensor of shape {tuple(value.shape)}.")


def to_cpu_argument(value):
    if isinstance(value, SimulatedTensor):
        return value.cpu_values
    return torch.device("cpu") if isinstance(value, torch.device) else value


def run_operator(operator, *args, **kwargs):
    # In inference mode, composite operators such as `to` and `linear` arrive undecomposed.
    if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    check_devices(operator, args, kwargs)
    cpu_args, cpu_kwargs = tree_map(to_cpu_argument, (args, kwargs))
    result = operator(*cpu_args, **cpu_kwargs)
    is_copy_to_cpu = operator is aten.copy_.default and args[0].is_cpu
    if is_copy_to_cpu or kwargs.get("device", DEVICE).type == "cpu":
        shapes_copied_to_cpu.append(tuple(result.shape))
        return result
    result = tree_map(lambda x: SimulatedTensor(x) if isinstance(x, torch.Tensor) else x, result)
    if operator._schema.is_mutable and result is not None:
        return return_and_correct_aliasing(operator, args, kwargs, result)
    return result


_library = torch.library.Library("aten", "IMPL")
for _operator in (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
    aten.eye.default,
    aten.randperm.default,
):
    _library.impl(_operator, partial(run_operator, _operator), "PrivateUse1")
# `torch.tensor` copies with `__torch_dispatch__` disabled, which reaches this operator.
_library.impl(
    "_copy_from", lambda source, target, *_: target.cpu_values.copy_(source), "PrivateUse1"
)
torch.accelerator.empty_cache = lambda: None  # the Trainer calls it, and the device has no cache
