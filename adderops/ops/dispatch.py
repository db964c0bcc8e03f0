"""What is watching a call: a mode, a `torch.func` transform, a tracer, an exporter, or nothing.

Torch has no public function that tells, but its dispatcher knows. So `is_plain` calls an operator whose
kernels return True for ordinary CPU and CUDA tensors, and False at each dispatch key that intercepts calls.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function

from adderops import torch_private

library = torch.library.Library("adderops", "FRAGMENT")

_INTERCEPTING_KEYS = (
    # Dispatch modes, and the subclasses that work below autograd.
    *("Python", "PythonTLSSnapshot", "PythonDispatcher", "PreDispatch"),
    # torch.func, and the tensors that outlive its transforms.
    *("FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode"),
    *("FuncTorchGradWrapper", "FuncTorchBatched", "Functionalize"),
    # torch.jit.trace, and autograd's batched gradients.
    *("Tracer", "VmapMode", "Batched"),
    # Tensors whose memory does not hold their values as they read.
    *("Negative", "Conjugate", "ZeroTensor", "NestedTensorCPU", "NestedTensorCUDA"),
)

library.define("is_plain(Tensor?[] tensors) -> bool")
library.impl("is_plain", torch.library.fallthrough_kernel, "Autograd")
for _key in ("CPU", "CUDA"):
    library.impl("is_plain", lambda _: True, _key)
for _key in (*_INTERCEPTING_KEYS, "CompositeExplicitAutograd"):  # the last stands for all other devices
    library.impl("is_plain", lambda _: False, _key)
_dispatches_plainly = torch.ops.adderops.is_plain.default

# Modes and transforms belong to the thread, so any tensor reveals them.
_ANY_TENSOR = torch.empty(0, device="cpu")


def is_plain(tensors: Sequence[Tensor | None]) -> bool:
    """Whether these are ordinary tensors, and no mode, transform or tracer is watching."""
    tensors = tensors or (_ANY_TENSOR,)
    return (
        not (is_dynamo_compiling() or has_torch_function(tensors))
        and _dispatches_plainly(tensors)
        and unpack_dual(_ANY_TENSOR).primal is _ANY_TENSOR  # in forward mode it is a view
    )


def is_tracing_for_export() -> bool:
    """Whether TorchScript or ONNX is recording a graph, which should hold only torch's own operators."""
    return torch.jit.is_tracing() or (torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export())


def operators_allowed() -> bool:
    """False under the transforms and exporters that need torch's own operators."""
    return not is_tracing_for_export() and (
        is_plain(()) or not (torch_private.is_transforming() or torch_private.is_in_dual_level())
    )


def is_exporting() -> bool:
    return torch.compiler.is_exporting() and torch_private.is_export_flag_set()


def is_exporting_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable`, put off until the first call, since it imports the whole compiler."""
    disabled = None

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal disabled
        if disabled is None:
            disabled = torch.compiler.disable(function)
        return disabled(*args, **kwargs)

    return call
