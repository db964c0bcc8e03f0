"""The fused activations and their derivatives, by name. As torch's do, they pass NaN on."""

import triton
import triton.language as tl


@triton.jit
def _rectified(value):
    if value.dtype == tl.float32:
        return tl.maximum(value, 0.0, tl.PropagateNan.ALL)
    else:  # float64 has no maximum that keeps NaN
        return tl.where(value < 0, 0.0, value)


@triton.jit
def _up_to_six(value):
    return _rectified(tl.where(value > 6, 6.0, value))


@triton.jit
def gate(value, ACTIVATION: tl.constexpr):
    """What "silu" or "hardswish" multiplies its argument by: the sigmoid or the hard sigmoid."""
    if ACTIVATION == "silu":
        return 1 / (1 + tl.exp(-value))
    else:
        return _up_to_six(value + 3) * (1 / 6)


@triton.jit
def activate(value, ACTIVATION: tl.constexpr):
    if ACTIVATION == "relu":
        value = _rectified(value)
    elif ACTIVATION == "relu6":
        value = _up_to_six(value)
    elif ACTIVATION != "identity":
        value *= gate(value, ACTIVATION)
    return value


@triton.jit
def chain(grad, value, ACTIVATION: tl.constexpr):
    """From the gradient of `activate(value)` to that of `value`."""
    if ACTIVATION == "relu":
        grad = tl.where(value <= 0, 0.0, grad)
    elif ACTIVATION == "relu6":
        grad = tl.where((value <= 0) | (value >= 6), 0.0, grad)
    elif ACTIVATION == "silu":
        sigmoid = gate(value, ACTIVATION)
        grad *= sigmoid * (1 + value * (1 - sigmoid))
    elif ACTIVATION == "hardswish":
        grad = tl.where(value <= -3, 0.0, tl.where(value >= 3, grad, grad * (value * (1 / 3) + 0.5)))
    return grad
