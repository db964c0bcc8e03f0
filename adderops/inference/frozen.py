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

_REMEDY = "Change the model that was given to fuse, and fuse it again"


class Frozen(tracing.Sealed):
    """Has its source's state dict and plain attributes, but no children, and refuses to be changed."""

    def __init__(self, source: nn.Module, example: Any = None) -> None:
        """Calls like the `example`, a tuple of arguments, are captured once and for all by torch.export."""
        super().__init__()
        self.eval()
        vars(self).update(source=source.requires_grad_(False), is_exposed=False, _runners={})
        vars(self).update(_signature=example and (signature(example) or ()), _number=dynamo.number_for(self))

        # Only a Sequential can end with a layer that returns something else than a new tensor.
        is_ours = type(source) in tracing.CONTAINERS - {nn.Sequential}
        self._architecture = is_ours and hashlib.sha256(repr(source).encode()).hexdigest()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        forward.check_eval(self)
        if torch.compiler.is_dynamo_compiling():
            is_known = (
                self._signature is None and not kwargs and all(isinstance(each, Tensor) for each in args)
            )
            if capture.is_active() and is_known:
                return dynamo.sealed_call(self._number, *args)
            if is_known and self._architecture and _is_plain_inference(args):
                return torch.ops.adderops.frozen(list(args), self._number, self._architecture)
        elif args and isinstance(args[0], fx.Proxy):
            tracer: Any = args[0].tracer
            return tracer.create_proxy("call_module", tracer.path_of_module(self), args, kwargs)
        elif not kwargs and forward.suits_plans(self, args) and (run := self.runner(args)):
            return run(*args)
        return self.source(*args, **kwargs)

    def runner(self, args: tuple[Any, ...]) -> Any:
        """What runs such a call without watching the source, if anything can."""
        key = (
            signature(args)
            if self._signature
            else all(isinstance(each, Tensor) for each in args) and len(args)
        )
        if key and key not in self._runners:
            if self._signature is None and forward.takes(self.source, args):
                self._runners[key] = forward.Traced(self, len(args))
            elif key == self._signature:
                self._runners[key] = Exported(self.source, args, self.is_exposed)
        return self._runners.get(key)

    def __getattr__(self, name: str) -> Any:
        source = vars(self).get("source")
        if source is None or name.startswith("_") or not hasattr(source, name):
            return super().__getattr__(name)
        value = getattr(source, name)
        if not isinstance(value, int | float | str | None):
            raise AttributeError(f"this {type(source).__name__} is frozen, which hides its {name}. {_REMEDY}")
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        source = vars(self).get("source")
        is_new = source is not None and name not in vars(self) and not hasattr(type(self), name)
        # Others' code may read an attribute that does not exist yet.
        if is_new and (hasattr(source, name) or (self._signature is not None and not name.startswith("_"))):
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
        super()._load_from_state_dict(
            state, prefix, metadata, False, missing, unexpected, errors
        )  # for hooks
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
