"""BatchNorm whose batch statistics stay accurate far from zero.

Raw adder outputs lie hundreds of deviations from zero. On the CPU, torch sums channels-last and (N, C) input
in plain float32, so its error grows with the batch. Our batch norm operator's does not, so it runs
these norms wherever they measure a batch. With running statistics they are torch's own.

An `AdderOutput` sends torch's norms to the same operator. These need no such input, and can merge with the
activation after them.
"""

from typing import Any

from torch import Tensor, fx, nn

from adderops.layers import fusible, stages
from adderops.layers.adder import AdderLayer
from adderops.ops.norm.adder_output import for_our_norm, plain
from adderops.ops.norm.norms import as_maps


class _Stable(nn.Module):
    """Comes before one of torch's batch norms among a class's bases."""

    _check_input_dim: Any

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, fx.Proxy):
            return self._record(input)
        if not self.training and self.running_mean is not None:
            return super().forward(plain(input))
        own = for_our_norm(input)
        self._check_input_dim(own)
        maps = own if own.dim() == 4 else as_maps(input)
        if not fusible.takes(maps):
            return super().forward(input.contiguous())  # which torch sums in float64
        output = stages.fused_norm(maps, self)
        return output if own.dim() == 4 else output.squeeze((2, 3) if own.dim() == 2 else 2)

    def _record(self, input: fx.Proxy) -> Any:
        """One node, as torch.fx makes of torch's norms. It has traced any hooks, which must not run twice."""
        tracer: Any = input.tracer
        if fusible.is_unobserved(self):
            return tracer.create_proxy("call_module", tracer.path_of_module(self), (input,), {})
        return tracer.create_proxy("call_method", "forward", (self, input), {})


class StableBatchNorm2d(_Stable, nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d`, with batch statistics that are accurate after an adder layer in any layout."""


class StableBatchNorm1d(_Stable, nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d`, with batch statistics that are accurate after an adder layer in any layout."""


_STABLE: dict[type, type] = {nn.BatchNorm1d: StableBatchNorm1d, nn.BatchNorm2d: StableBatchNorm2d}
fusible.STANDS_FOR.update({ours: theirs for theirs, ours in _STABLE.items()})


def stabilise(model: nn.Module) -> nn.Module:
    """In place, if the model has adder layers. Every norm changes, since not every model can be traced."""
    if any(isinstance(each, AdderLayer) for each in model.modules()):
        for module in model.modules():
            if type(module) in _STABLE:
                module.__class__ = _STABLE[type(module)]
    return model


def normalise(
    input: Tensor, norm: nn.Module, act: nn.Module | None = None, residual: Tensor | None = None
) -> Tensor:
    """`act(norm(input)) + residual`: one operator for a stable norm in training, else the modules in turn."""
    if type(norm) is StableBatchNorm2d and norm.training:
        return stages.norm_act(input, norm, act, residual)
    output = norm(input) if act is None else act(norm(input))
    if residual is not None:
        output += residual
    return output
