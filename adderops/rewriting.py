"""Copying a model and replacing its modules, for `accelerate` and `fuse`."""

import copy
from collections.abc import Callable, Sequence

from torch import Tensor, nn

# Given a module and its qualified name, returns its replacement, or None to pass. It may change the module.
Rule = Callable[[str, nn.Module], nn.Module | None]


def copy_model(model: nn.Module) -> nn.Module:
    """A deep copy. Pruning leaves computed weights on modules, which deepcopy alone refuses."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    computed = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(model, computed)


def rewrite(model: nn.Module, rules: Sequence[Rule]) -> nn.Module:
    """Offers each module to the rules in order, parents first. A shared module stays shared."""
    done: dict[nn.Module, nn.Module] = {}

    def visit(name: str, module: nn.Module) -> nn.Module:
        if module not in done:
            found = (result for rule in rules if (result := rule(name, module)) is not None)
            done[module] = replacement = next(found, module)
            for key, child in list(replacement._modules.items()):
                if child is not None:
                    replacement._modules[key] = visit(f"{name}.{key}" if name else key, child)
        return done[module]

    return visit("", model)
