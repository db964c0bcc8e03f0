"""`torch.vmap` over a convolution, as one larger convolution.

With one weight for all, the mapped dimension joins the batch. Otherwise each entry becomes further groups.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

MAPS, PARAMETER = 1, 0  # where each kind of tensor has its channels


def mapped(
    operator: Callable[..., Tensor],
    kinds: Sequence[int],
    result_kind: int,
    size: int,
    dims: Sequence[int | None],
    tensors: Sequence[Tensor | None],
    options: Any,
) -> Tensor:
    """The result with the mapped dimension first. `options` is a named tuple with `groups`."""

    def joined(tensor: Tensor | None, dim: int | None, onto: int) -> Tensor | None:
        if tensor is None:
            return None
        stacked = tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
        return stacked.movedim(0, onto).flatten(onto, onto + 1)

    operands = list(zip(tensors, dims, kinds, strict=True))
    if result_kind == MAPS and all(dim is None for _, dim, kind in operands if kind == PARAMETER):
        together = [joined(tensor, dim, 0) if kind == MAPS else tensor for tensor, dim, kind in operands]
        result, onto = operator(tuple(together), options), 0
    else:
        grouped = options._replace(groups=options.groups * size)
        result, onto = operator(tuple(joined(*operand) for operand in operands), grouped), result_kind
    return result.unflatten(onto, (size, result.shape[onto] // max(size, 1))).movedim(onto, 0)
