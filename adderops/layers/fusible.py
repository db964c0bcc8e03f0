"""Which of torch's modules our operators may stand in for, and when.

Types must match exactly, since a subclass (a parametrized module is one) may compute something else. A module
with hooks (a pruned one has them) expects to be called, so it is.
"""

from typing import Any

from torch import Tensor, nn

from adderops import torch_private
from adderops.backends.ghost_interface import KERNEL_SIZES, STRIDES
from adderops.backends.interface import PRECISION
from adderops.ops import capture
from adderops.ops.dispatch import is_tracing_for_export

_ACTIVATIONS = {
    nn.Identity: "identity",
    nn.ReLU: "relu",
    nn.ReLU6: "relu6",
    nn.SiLU: "silu",
    nn.Hardswish: "hardswish",
}

# Our own subclasses, each with the type of torch's that it computes the same as. They enter themselves.
STANDS_FOR: dict[type, type] = {}

# They fit in L2, which our product relies on.
_NARROW_WEIGHTS = 1 << 18


def takes(input: Any) -> bool:
    return (
        isinstance(input, Tensor)
        and input.dim() == 4
        and input.dtype in PRECISION
        and not (capture.is_active() or is_tracing_for_export())
    )


def is_unobserved(module: nn.Module) -> bool:
    return not (torch_private.has_hooks(module) or "forward" in module.__dict__)


def standard_type(kind: type) -> type:
    return STANDS_FOR.get(kind, kind)


def is_plain(module: Any, kind: type[nn.Module]) -> bool:
    return standard_type(type(module)) is kind and is_unobserved(module)


def members(sequence: Any, count: int) -> tuple[Any, ...] | None:
    """The modules of a plain nn.Sequential that has `count` of them."""
    if is_plain(sequence, nn.Sequential) and len(sequence._modules) == count:
        return tuple(sequence._modules.values())
    return None


def activation_name(module: nn.Module | None) -> str | None:
    if module is None:
        return "identity"
    return _ACTIVATIONS.get(type(module)) if is_unobserved(module) else None


def is_norm(module: nn.Module) -> bool:
    return standard_type(type(module)) in (nn.BatchNorm2d, nn.Identity) and is_unobserved(module)


def _is_centred(conv: Any) -> bool:
    """Whether it is a convolution of odd size that is padded by half of that, with one stride."""
    if not is_plain(conv, nn.Conv2d):
        return False
    height, width = conv.kernel_size
    return (
        height % 2 == width % 2 == 1
        and conv.padding == (height // 2, width // 2)
        and conv.padding_mode == "zeros"
        and conv.dilation == (1, 1)
        and conv.stride[0] == conv.stride[1]
    )


def is_dense(conv: Any) -> bool:
    return _is_centred(conv) and conv.groups == 1


def is_narrow_pointwise(conv: Any) -> bool:
    return (
        is_dense(conv)
        and conv.kernel_size == conv.stride == (1, 1)
        and conv.in_channels * conv.out_channels <= _NARROW_WEIGHTS
        and conv._parameters.get("bias", True) is None
    )


def is_depthwise(conv: Any, multiplied: bool) -> bool:
    """The operator takes either a multiplier or a stride."""
    return (
        _is_centred(conv)
        and conv.groups == conv.in_channels
        and conv.kernel_size[0] in KERNEL_SIZES
        and conv.kernel_size[1] in KERNEL_SIZES
        and conv._parameters.get("bias", True) is None
        and (
            conv.stride[0] == 1
            if multiplied
            else conv.stride[0] in STRIDES and conv.out_channels == conv.groups
        )
    )
