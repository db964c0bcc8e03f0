"""Launches the Ghost kernels on meta tensors, for `triton_offline.compiling` to build."""

import torch

from adderops.backends.batch_norm_interface import Norm, Running, Tracking
from adderops.backends.ghost_interface import GhostGeometry, GhostGradients
from adderops.kernels import ghost
from bench import sass, triton_offline

# The launches of a module's training step, each with its rows a step and its limit for an element.
_MODULE_PASSES = (
    ("first moments", 8, 25),
    ("second moments", 4, 60),
    ("output", 4, 62),
    ("second sums", 4, 64),
    ("cheap gradient", 4, 88),
    ("primary gradient", 4, 74),
    ("input gradient", 8, 38),
)


def launch_ghost(
    *,
    batch: int = 64,
    channels: int = 24,
    size: int = 56,
    multiplier: int = 1,
    kernel: tuple[int, int] = (3, 3),
    stride: int = 1,
    keep: bool = True,
    activation: str = "relu",
    residual: bool = False,
    norm: str = "batch",
    backward: bool = True,
    dtype: torch.dtype = torch.bfloat16,
    channels_last: bool = True,
) -> None:
    """`norm` is "batch", "frozen", "bias", or "tracked" for a batch's with running statistics."""
    wide = torch.promote_types(dtype, torch.float32)

    def empty(*shape: int, dtype: torch.dtype = wide) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    input, vector = empty(batch, channels, size, size, dtype=dtype), empty(channels * (1 + multiplier))
    out = empty(batch, channels * (keep + multiplier), *[(size - 1) // stride + 1] * 2, dtype=dtype)
    weight = empty(channels * multiplier, 1, *kernel) if multiplier else None
    measures = norm in ("batch", "tracked")
    present = Norm(bias=vector) if norm == "bias" else Norm(vector, vector, vector, vector, 1e-5, measures)
    norms = present if keep else Norm(), present if multiplier else Norm()
    geometry = GhostGeometry(stride, keep, activation, channels_last)
    tracked = Running(vector, vector, empty(dtype=torch.int64), Tracking(0.1, 8))
    running = [tracked if norm == "tracked" and each.batch else Running() for each in norms]
    ghost.forward(input, weight, out if residual else None, *norms, geometry, out, (running[0], running[1]))
    if backward:
        gradients = GhostGradients(input, weight, vector, vector, vector, vector)
        ghost.backward(out, input, weight, *norms, geometry, gradients)


def ghost_rows() -> list[sass.Row]:
    """A 3x3 module with ReLU in bfloat16. A term is one element of the primary convolution's output."""
    with triton_offline.compiling(90) as launched:
        launch_ghost()
    rows = []
    for (label, elements, limit), compiled in zip(_MODULE_PASSES, launched, strict=True):
        listing = triton_offline.disassemble(compiled)
        *_, steps, _strips = sorted(listing.loops(), key=len)
        per_term = len(steps) / elements, sum("LDG" in text for text in steps) / elements
        rows.append(sass.Row(f"triton ghost {label}", listing.registers, listing.spills, *per_term, limit))
    return rows
