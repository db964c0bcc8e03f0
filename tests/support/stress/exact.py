"""The float64 adder formulas of native/formula.cpp, and how results are held against a formula."""

import ctypes
import functools
import math

import torch

from native.builds import PLAIN, build


@functools.cache
def tools():
    """The folder of the formulas and of a runner without sanitizers."""
    return build(PLAIN, "runner", "formula")


@functools.cache
def _library():
    return ctypes.CDLL(str(tools() / "libformula.so"))


def _call(name, case, signs, *tensors):
    channels = case.in_channels // case.groups, case.out_channels // case.groups
    pairs = case.size, case.output_shape[2:], case.kernel, *case.arguments[:3]
    shape = (ctypes.c_int64 * 18)(case.batch, case.groups, *channels, *sum(pairs, ()), *signs)
    getattr(_library(), name)(shape, *(ctypes.c_void_p(each.data_ptr()) for each in tensors))


def _ordered(tensor, order=(0, 2, 3, 1)):
    return tensor.detach().permute(order).double().contiguous()


def distance(case, input, weight):
    """`sum(abs(x - w))`."""
    batch, channels, height, width = case.output_shape
    output = torch.zeros(batch, height, width, channels, dtype=torch.float64)
    _call("distance", case, (0, 0), _ordered(input), _ordered(weight, (2, 3, 0, 1)), output)
    return output.permute(0, 3, 1, 2)


def gradients(case, input, weight, grad, signs):
    """Those of the input and the weight, and the L2 norm of the gradients that reach each input."""
    input, weight = _ordered(input), _ordered(weight, (2, 3, 0, 1))
    input_grad, weight_grad, reaching = map(torch.zeros_like, (input, weight, input))
    _call("gradients", case, signs, input, weight, _ordered(grad), input_grad, weight_grad, reaching)
    reaching = reaching.unflatten(3, (case.groups, -1))
    reaching = reaching[..., :1].sqrt().expand_as(reaching).flatten(3)
    return input_grad.permute(0, 3, 1, 2), weight_grad.permute(2, 3, 0, 1), reaching.permute(0, 3, 1, 2)


def norm(tensor):
    """The L2 norm, even where the squares underflow."""
    result = torch.linalg.vector_norm(tensor, dtype=torch.float64).item()
    if result < 1e-140 and tensor.numel():
        return torch.linalg.vector_norm(tensor.double() * 1e200).item() / 1e200
    return result


def compare(name, found, wanted, tolerance, *, size=None, floor=0.0, slack=None):
    """`found` is non-finite just where `wanted` is, and elsewhere within `tolerance * norm(size) + floor`.

    `size` is `wanted` unless its terms may cancel. Each element may be off by a further `slack`. A 16-bit
    result may also be rounded.
    """
    assert found.shape == wanted.shape, f"{name} has shape {found.shape}, not {wanted.shape}"
    found, size = found.detach(), wanted if size is None else size
    error = wanted - found
    if not math.isfinite(norm(error)):
        finite = wanted.to(found.dtype).isfinite()
        differing = (found.isfinite() != finite).nonzero()
        assert not len(differing), (
            f"{name} has {len(differing)} elements that should be finite and are not, or the reverse: "
            f"{found[tuple(differing[0])]} for {wanted[tuple(differing[0])]} at {differing[0].tolist()}"
        )
        error, wanted, size = (each.where(finite, 0) for each in (error, wanted, size.nan_to_num(0, 0, 0)))
    if slack is not None:
        error = (error.abs() - slack).clamp_(min=0)
    bound = tolerance * norm(size) + floor
    if found.element_size() == 2:
        info = torch.finfo(found.dtype)
        bound += info.eps * (norm(wanted) + info.tiny * math.sqrt(wanted.numel()))
    if not norm(error) <= bound:
        worst = tuple(map(int, torch.unravel_index(error.abs().argmax(), error.shape)))
        example = f"{found[worst]} for {wanted[worst]} at {worst}"
        raise AssertionError(f"{name} is off by {norm(error):.3g}, over {bound:.3g}: {example}")
