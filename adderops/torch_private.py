"""Every private name of torch that the package uses, each with the feature that needs it.

A name is looked up when its function is called, so a torch that lacks it breaks only that feature. Importing
the package looks up none, and a plain training step only those of `has_hooks`, which it can do without.
tests/test_torch_private.py tests each function.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module


def is_transforming() -> bool:
    """Whether a `torch.func` transform is active, under which operators take other derivative rules."""
    return torch._C._are_functorch_transforms_active()


def is_in_dual_level() -> bool:
    """For forward mode. The public way to ask runs an operator, which tracers and modes would record."""
    return forward_ad._current_level >= 0


def is_export_flag_set() -> bool:
    """For `torch.export`. In torch 2.11, `torch.compiler.is_exporting` is true under `torch.compile` too."""
    return torch.compiler._is_exporting_flag


def below_autograd(operator: Any, keyset: Any, arguments: Sequence[Any]) -> Any:
    """Hands a call from an autograd kernel on to the tracer, mode or transform that comes next."""
    with torch._C._AutoDispatchBelowAutograd():
        return operator.redispatch(keyset & torch._C._after_autograd_keyset, *arguments)


def single_level_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` for the autograd kernel of an operator under `torch.func`.

    It records the call for the innermost transform alone, and leaves differentiation on for the others.
    Torch's public Function cannot be applied inside a kernel, and does not support nested forward mode.
    """
    from torch._functorch.utils import enable_single_level_autograd_function

    def forward(*arguments: Any) -> Any:
        with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
            return function.forward(*arguments)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(function.backward)}
    single_level: Any = type(function.__name__, (torch.autograd.function._SingleLevelFunction,), methods)

    def apply(*arguments: Any) -> Any:
        with enable_single_level_autograd_function():
            return single_level.apply(*arguments)

    return apply


def ddp_communication_hooks() -> list[Callable[..., Any]]:
    """Those of the DistributedDataParallel whose forward pass is running. One may hide an optimizer."""
    ddp = nn.parallel.DistributedDataParallel._active_ddp_module
    return [] if ddp is None else [hook for hook, _ in ddp._comm_hooks]


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module runs hooks, which a kernel that stands in for it would skip.

    Torch has no public way to ask. If these names go, every module counts as hooked, and is called.
    """
    try:
        return bool(
            module._forward_hooks
            or module._forward_pre_hooks
            or module._backward_hooks
            or module._backward_pre_hooks
            or torch_module._global_forward_hooks
            or torch_module._global_forward_pre_hooks
            or torch_module._global_backward_hooks
            or torch_module._global_backward_pre_hooks
        )
    except AttributeError:
        return True


def remove_hooks(module: nn.Module) -> None:
    """For the scratch copy that `convert` runs on placeholders, which the user's hooks must not see."""
    module._forward_hooks.clear()
    module._forward_pre_hooks.clear()
    module._backward_hooks.clear()
    module._backward_pre_hooks.clear()


def load_state_pre_hooks(module: nn.Module) -> dict[int, Any]:
    """By key. A converted model finds its own hook again in a copy of itself, where it has no handle."""
    return {key: getattr(each, "hook", None) for key, each in module._load_state_dict_pre_hooks.items()}


def is_norm_with_statistics(module: nn.Module) -> bool:
    """For `convert`: a batch or instance norm. Other libraries' derive from this base, and no public one."""
    return isinstance(module, nn.modules.batchnorm._NormBase)


def forward_hooks(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """Those before and after the call, which a plan that stands in for the module would skip."""
    return module._forward_pre_hooks, module._forward_hooks


def has_global_forward_hooks() -> bool:
    """A fused model then calls each of its modules."""
    return bool(torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)


def register_first_load_hook(module: nn.Module, hook: Callable[..., None]) -> None:
    """For migrations, whose result the other pre-hooks of `load_state_dict` must see."""
    hooks: Any = module._load_state_dict_pre_hooks
    hooks.move_to_end(module.register_load_state_dict_pre_hook(hook).id, last=False)


def lazy_clone(tensor: Tensor) -> Tensor:
    """A copy-on-write clone, with which a fused model notices any write to a weight, as through `.data`."""
    return torch._lazy_clone(tensor)


def storage_addresses(tensors: Iterable[Tensor]) -> Iterator[int]:
    """Unlike `data_ptr`, this does not count as a write to a copy-on-write tensor."""
    return map(torch._C._data_address, tensors)  # type: ignore[attr-defined]


def compile_only_inline(function: Callable[..., object]) -> None:
    """Dynamo still traces a call of the function, but after a graph break it leaves that frame alone."""
    torch._dynamo.eval_frame.skip_code(function.__code__)
