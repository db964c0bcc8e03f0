"""Keeps adder layers and norms in float32 when a fused model becomes 16-bit, so that only its maps narrow.

Raw adder outputs and their means lie hundreds of deviations from zero, where 16 bits keep nothing of them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from adderops.inference.lowering import HALF
from adderops.layers.adder import AdderLayer
from adderops.layers.quantized import QuantizedLayer

NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm


def protect(model: nn.Module) -> None:
    """A module that is 16-bit already has nothing left to protect."""
    for module in model.modules():
        is_narrow = any(each.dtype in HALF for each in (*module.parameters(), *module.buffers()))
        # Such as a FrozenBatchNorm, or another module that only calls `F.batch_norm`.
        is_norm = isinstance(module, NORMS) or ("running_mean" in module._buffers and not module._modules)
        if (is_norm or isinstance(module, AdderLayer | QuantizedLayer)) and not is_narrow:
            vars(module).setdefault("_apply", _Apply(module))


class _Apply:
    """Stands for one module's `_apply`, through which `to`, `half` and the like reach it."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        def widened(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return (
                torch.empty_like(moved, dtype=torch.float32).copy_(tensor) if moved.dtype in HALF else moved
            )

        module, own = self.module, vars(self.module)
        forward = own.get("forward")
        dtype = fn(
            torch.empty(0, dtype=forward.dtype if isinstance(forward, Narrowing) else torch.float32)
        ).dtype
        if isinstance(forward, Narrowing):
            del own["forward"]
        if dtype in HALF and getattr(module, "centred", True):  # a raw layer's output stays wide
            own.setdefault("forward", Narrowing(module, dtype))
        return type(module)._apply(module, widened, recurse)


class Narrowing:
    """Stands for the `forward` of a float32 module among 16-bit ones."""

    def __init__(self, module: nn.Module, dtype: torch.dtype) -> None:
        self.module, self.dtype = module, dtype

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        return type(self.module).forward(self.module, *args, **kwargs).to(self.dtype)
