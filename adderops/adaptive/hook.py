"""The two hooks around every torch.optim step. Their cost is that of the optimizer's own parameters."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from adderops.adaptive import copies, derived, marks
from adderops.adaptive.boosting import StandIn
from adderops.adaptive.rescaling import rescale
from adderops.ops.dispatch import uncompiled
from adderops.ops.norm import following

# An attribute of the optimizer, which neither its state dict nor its pickle holds.
_RECORD = "_adderops_record"


class _Record:
    """What is known of one optimizer, while it has the same parameters."""

    def __init__(self, optimizer: Optimizer, parameters: Sequence[Tensor]) -> None:
        marks.refresh(parameters)
        # A mark is lost with the attributes, which `torch.utils.swap_tensors` exchanges under a parameter.
        self._attributes = list(map(vars, parameters))
        self.copies, self.stand_in = copies.Copies(parameters), StandIn(optimizer)
        self.layers = derived.layers_with(parameters)
        self.step: following.Step | None = None
        self._takes_closure = "closure" in _first_argument(type(optimizer))

    def describes(self, parameters: Sequence[Tensor]) -> bool:
        return list(map(id, self._attributes)) == [id(vars(each)) for each in parameters]

    def is_closure(self, first_argument: Any, parameters: Sequence[Tensor]) -> bool:
        """A function under another name is one too, if the step comes without gradients."""
        if inspect.isroutine(first_argument) and all(each.grad is None for each in parameters):
            self._takes_closure = True
        return self._takes_closure and callable(first_argument)


def register() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


@uncompiled
def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    record = vars(optimizer).get(_RECORD)
    if record is not None and optimizer is record.stand_in.optimizer:  # in `super().step()`
        return None
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if record is None or not record.describes(parameters):
        record = vars(optimizer)[_RECORD] = _Record(optimizer, parameters)
    copies.note_stepped(parameters)
    record.copies.update(optimizer)
    # Each tensor that may be an adder weight, with the parameter that is stepped for it.
    pairs = [(each, each) for each in parameters] + record.copies.found
    etas = {id(stepped): (stepped, eta) for weight, stepped in pairs if (eta := marks.eta_of(weight))}
    with_gradients = functools.partial(_with_gradients, optimizer, record, pairs, etas.values())
    if len(args) > 1 and record.is_closure(args[1], parameters):  # args[0] is the optimizer
        args = args[0], _followed_by(args[1], with_gradients), *args[2:]
    elif callable(kwargs.get("closure")):
        kwargs = {**kwargs, "closure": _followed_by(kwargs["closure"], with_gradients)}
    else:
        with_gradients()
    if etas and record.stand_in.prepare(optimizer, {key: eta for key, (_, eta) in etas.items()}):
        args = record.stand_in.optimizer, *args[1:]
    return args, kwargs


@uncompiled
def _with_gradients(
    optimizer: Optimizer,
    record: _Record,
    pairs: Sequence[tuple[Tensor, Tensor]],
    etas: Iterable[tuple[Tensor, float]],
) -> None:
    # GradScaler leaves a fused optimizer's gradients scaled, and hands it the factor.
    rescale(etas, getattr(optimizer, "grad_scale", None))
    record.step = following.Step(pairs, derived.weights_of(record.layers, record.copies.found)) or record.step


@uncompiled
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    record = vars(optimizer).get(_RECORD)
    if record is None or optimizer is record.stand_in.optimizer:
        return
    record.stand_in.finish(optimizer)
    step, record.step = record.step, None
    if step is not None:
        step.finish()


def _followed_by(closure: Callable[..., Any], then: Callable[[], None]) -> Callable[..., Any]:
    def both(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        then()
        return loss

    return both


def _first_argument(kind: type) -> str:
    """Its name in `step`, or in the parent's if that only hands `*args` on."""
    for step in (vars(each)["step"] for each in kind.__mro__ if "step" in vars(each)):
        for argument in list(inspect.signature(step).parameters.values())[1:2]:
            if argument.kind is not argument.VAR_POSITIONAL:
                return argument.name
    return ""
