"""A model whose parts cannot be reached, and so need no watching."""

import hashlib
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, fx, nn

from adderops.inference import dynamo, forward, tracing
from adderops.inference.exporting import Exported, signature
from adderops.ops import capture
from adderops.ops.dispatch import is_exporting

_ABSENT = object()
_REMEDY = "Change the model that was given to fuse, and fuse it again"


class Frozen(tracing.Sealed):
    """Has its source's state dict and plain attributes, but no children, and refuses to be changed."""

    def __init__(self, source: nn.Module, example: tuple[Any, ...] = ()) -> None:
        """Others' code is exported for calls like the `example`. Its other calls go to the source."""
        super().__init__()
        self.eval()
        self._is_traced = type(source) in tracing.CONTAINERS and tracing.is_known(source)
        self._exported_call = None if self._is_traced else signature(example)
        # Only a Sequential can end with a layer that returns something else than a new tensor.
        is_one_operator = self._is_traced and type(source) is not nn.Sequential
        self._architecture = is_one_operator and hashlib.sha256(repr(source).encode()).hexdigest()
        self._number, self.is_exposed, self._runners = dynamo.number_for(self), False, dict[Any, Any]()
        vars(self)["source"] = source.requires_grad_(False)  # not as a child

    def forward(self, x: Any = _ABSENT, *others: Any, **kwargs: Any) -> Any:
        forward.check_eval(self)
        args = () if x is _ABSENT else (x, *others)
        if torch.compiler.is_dynamo_compiling():
            if self._is_traced and not kwargs and all(isinstance(each, Tensor) for each in args):
                if capture.is_active():
                    return dynamo.sealed_call(self._number, *args)
                if self._architecture and _is_plain_inference(args):
                    return dynamo.frozen_call(list(args), self._number, self._architecture)
        elif isinstance(x, fx.Proxy):
            tracer: Any = x.tracer
            if not (path := tracer.path_of_module(self)):
                raise RuntimeError("torch.fx cannot see into a frozen model: trace it before fusing")
            return tracer.create_proxy("call_module", path, args, kwargs)
        elif not kwargs and forward.suits_plans(self, args) and (run := self.runner(args)):
            return run(*args)
        return self.source(*args, **kwargs)

    def runner(self, args: tuple[Any, ...]) -> Any:
        """What runs such a call without watching the source, if anything can."""
        key: Any
        if self._is_traced:
            if not all(isinstance(each, Tensor) for each in args):
                return None
            if (key := len(args)) not in self._runners and forward.takes(self.source, args):
                self._runners[key] = forward.Traced(self, len(args))
        elif (key := signature(args)) and key == self._exported_call and key not in self._runners:
            self._runners[key] = Exported(self.source, args, self.is_exposed)
        return self._runners.get(key)

    def __getattr__(self, name: str) -> Any:
        source = vars(self).get("source")
        if source is None or name.startswith("_") or not hasattr(source, name):
            return super().__getattr__(name)
        value = getattr(source, name)
        if not isinstance(value, int | float | str | None):
            # No AttributeError, which `getattr` and `hasattr` would take for the part's absence.
            raise RuntimeError(f"this {type(source).__name__} is frozen, which hides its {name}. {_REMEDY}")
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        source = vars(self).get("source")
        is_new = source is not None and name not in vars(self) and not hasattr(type(self), name)
        # Others' code may read an attribute that does not exist yet.
        if is_new and (hasattr(source, name) or (not self._is_traced and not name.startswith("_"))):
            raise AttributeError(
                f"this {type(source).__name__} is frozen, so its {name} cannot change. {_REMEDY}"
            )
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        return type(self.source).__name__

    def _changed(self, is_exposed: bool = False) -> None:
        """The new epoch is how the plans of the modules around this one learn of the change."""
        vars(self).update(is_exposed=self.is_exposed or is_exposed, _runners={}, _epoch=object())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.source._apply(fn)
        self._changed(any(each.is_cpu and each.is_shared() for each in self.source.parameters()))
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self.source.state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)
        if not self.is_exposed:
            self._changed(is_exposed=True)

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], strict: bool, missing: list[str],
        unexpected: list[str], errors: list[str],
    ) -> None:  # fmt: skip
        # Only for its hooks.
        super()._load_from_state_dict(state, prefix, metadata, False, missing, unexpected, errors)
        own = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        assign = metadata.get("assign_to_params_buffers", False)
        self._changed(is_exposed=assign)
        try:
            result = self.source.load_state_dict(own, strict=False, assign=assign)
        except RuntimeError as error:
            errors.append(f"in {prefix.removesuffix('.') or 'the model'}: {error}")
        else:
            missing += [prefix + key for key in result.missing_keys]
            unexpected += [prefix + key for key in result.unexpected_keys]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_number": dynamo.number_for(self)})

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_runners": {}, "_epoch": None, "is_exposed": False}


def _is_plain_inference(args: tuple[Tensor, ...]) -> bool:
    """Whether one operator without derivatives, which only this process knows, may stand for the call."""
    needs_gradients = torch.is_grad_enabled() and any(each.requires_grad for each in args)
    return not (needs_gradients or is_exporting() or torch.is_autocast_enabled(args[0].device.type))
