"""Keeps optimizers in step with a model that gains or loses parameters, as a converted one may by loading.

An optimizer that has not stepped is known to no hook, so they are found among the garbage collector's
objects. That happens only if the parameters have changed, and costs a step nothing.
"""

import contextlib
import functools
import gc
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

_Group = dict[str, Any]

_outer: ContextVar[nn.Module | None] = ContextVar("outer", default=None)


@contextlib.contextmanager
def regrouping(model: nn.Module) -> Iterator[None]:
    """Only the outermost block acts, so a change that it undoes leaves the optimizers alone."""
    if _outer.get() is not None:
        yield
        return
    before, token = list(model.parameters()), _outer.set(model)
    try:
        yield
    finally:
        _outer.reset(token)
        after: dict[Tensor, str] = {each: name for name, each in model.named_parameters()}
        if after.keys() != set(before):
            _follow(before, after)


def _follow(before: Sequence[Tensor], after: Mapping[Tensor, str]) -> None:
    old = set(before)
    kinds = Optimizer, DistributedDataParallel
    # By type, since `isinstance` wakes lazy objects.
    found = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
    groups: dict[int, _Group] = {}  # a wrapper shares those of the optimizer inside it
    for each in found:
        if isinstance(each, Optimizer):
            own = (g for g in vars(each).get("param_groups", ()) if not old.isdisjoint(g["params"]))
            groups |= {id(group): group for group in own}
            for parameter in old - after.keys():
                vars(each).get("state", {}).pop(parameter, None)
        elif "module" in vars(each).get("_modules", ()) and not old.isdisjoint(each.parameters()):
            wrapped = {*each.parameters()} - after.keys() | old
            each.register_forward_pre_hook(functools.partial(_check_wrapped, wrapped))
    held = {parameter for group in groups.values() for parameter in group["params"]}
    peers = {each: _peer(each, after, old, held) for each in after if each not in old}
    for group in groups.values():
        members = set(group["params"])
        _update(group, old - after.keys(), [new for new, peer in peers.items() if peer in members], after)


def _peer(new: Tensor, names: Mapping[Tensor, str], old: set[Tensor], held: set[Tensor]) -> Tensor | None:
    """The parameter whose groups a new one joins: the nearest of its kind, if its layer is trained at all."""
    order = {each: index for index, each in enumerate(names)}
    earlier = [each for each in names if each in old and each.dim() > 1 and order[each] < order[new]]
    if not earlier or earlier[-1] not in held:
        return None
    path = names[new].split(".")

    def closeness(other: Tensor) -> tuple[bool, int, bool, int]:
        theirs = names[other].split(".")
        shared = next(
            (index for index, pair in enumerate(zip(path, theirs, strict=False)) if len({*pair}) > 1), 0
        )
        # A norm's scale shares its weight decay with the biases, and its rate with its part of the model.
        return other.dim() == new.dim(), shared, theirs[-1] == path[-1], -abs(order[other] - order[new])

    return max((each for each in names if each in held), key=closeness)


def _update(group: _Group, gone: set[Tensor], new: Sequence[Tensor], names: Mapping[Tensor, str]) -> None:
    """In the model's order, since an optimizer's stored state goes by position."""
    order = {each: index for index, each in enumerate(names)}
    labels = dict(zip(group["params"], group.get("param_names", ()), strict=False))
    # The names may have a wrapper's prefix.
    prefixes = (
        labels[each].removesuffix(name) for each, name in names.items() if labels.get(each, "").endswith(name)
    )
    prefix = next(prefixes, "")
    members = [each for each in group["params"] if each not in gone]
    for parameter in new:
        earlier = [i for i, each in enumerate(members) if order.get(each, len(order)) < order[parameter]]
        members.insert(max(earlier, default=-1) + 1, parameter)
    group["params"][:] = members
    if labels:
        group["param_names"] = [prefix + names[each] if each in names else labels[each] for each in members]


def _check_wrapped(wrapped: set[Tensor], ddp: nn.Module, _: Any) -> None:
    if ddp.training and torch.is_grad_enabled() and wrapped != set(ddp.parameters()):
        raise RuntimeError(
            "loading a state of another release changed the model's parameters, and DistributedDataParallel "
            "averages only the gradients of those that it was given. Load the state before wrapping the model"
        )
