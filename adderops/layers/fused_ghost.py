"""What `fuse` makes of Ghost layers."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from adderops import backends
from adderops.backends.ghost_program import parse
from adderops.layers import stages
from adderops.ops.dispatch import operators_allowed
from adderops.ops.ghost_call import PRECISION
from adderops.ops.ghost_program import call_program, compose, ghost_program, views


class FusedGhost(nn.Module):
    """A Ghost program and its folded weights. Its state does not depend on the device or instruction set."""

    dense: Tensor
    fine: Tensor

    def __init__(self, program: str, dense: Tensor, fine: Tensor) -> None:
        super().__init__()
        self.program = program
        self.register_buffer("dense", dense)
        self.register_buffer("fine", fine)
        self.eval()

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if not isinstance(x, Tensor):  # torch.fx is tracing
            return stages.add(ghost_program(x, self.dense, self.fine, self.program, None), residual)
        if torch.is_autocast_enabled(x.device.type) and x.dtype == torch.float32:
            x = x.to(torch.get_autocast_dtype(x.device.type))
        if operators_allowed():
            y = call_program(x, self.dense, self.fine, self.program, backends.chosen())
        else:
            program = parse(self.program)
            y = compose(program, x, views(program, self.dense, self.fine), None, plain=True)
        return stages.add(y, residual)

    def extra_repr(self) -> str:
        program = parse(self.program)
        return f"{program.channels[0]}, {program.channels[-1]}, steps={len(program.steps)}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        fine = self.fine
        super()._apply(fn, recurse)
        if self.fine.dtype.itemsize == 2:
            self.fine = fine.to(self.fine.device, PRECISION[self.fine.dtype])
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        if self.dense.is_inference():  # it counts no changes, so only a new tensor is packed anew
            self.dense = self.dense.clone()
        super()._load_from_state_dict(*args, **kwargs)
