"""A layer's form, raw or centred, which travels in its state.

The running mean of the norm after a layer belongs to one form. So a centred layer's state has one more key,
and a layer takes the form of whichever state it loads. checkpoint_forms.py decides which that is.
"""

import inspect
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, fx, nn

from adderops.adaptive import AdaptiveRateModule
from adderops.checkpoints import checkpoint_forms
from adderops.checkpoints.checkpoint_forms import CENTRED_KEY

# The forms in the latest load, by the layers' prefixes. Its list of missing keys identifies a load.
_latest: ContextVar[tuple[Any, dict[str, bool]]] = ContextVar("latest", default=(None, {}))
_LOAD = inspect.unwrap(nn.Module.load_state_dict).__code__


class AdderModule(AdaptiveRateModule):
    """The part of an adder layer that keeps its form."""

    _version = 2
    centred = False

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "centred" and not isinstance(value, bool):
            raise TypeError(f"centred must be True or False, got {value!r}")
        super().__setattr__(name, value)
        if name == "centred" and not value:
            self._buffers.pop(CENTRED_KEY, None)
        elif name == "centred" or (name == "weight" and self.centred and name in self._parameters):
            # It is a float, since code that averages states may drop integers.
            like = next(iter([*self.parameters(), *self.buffers()]))
            with torch.inference_mode(False):
                self.register_buffer(CENTRED_KEY, torch.ones((), device=like.device))

    def marked_weight(self) -> Tensor:
        weight = super().marked_weight()
        if self.centred and isinstance(weight, fx.Proxy):  # a traced module keeps only the buffers it reads
            tracer: Any = weight.tracer
            tracer.create_proxy(
                "get_attr", f"{tracer.path_of_module(self)}.{CENTRED_KEY}".lstrip("."), (), {}
            )
        return weight

    def signed_weight(self) -> tuple[str, Tensor] | None:
        """The key and parameter that `centred_form` vouches for."""
        for module, name in self._weight_parameters():
            path = next(path for path, each in self.named_modules() if each is module)
            return f"{path}.{name}".lstrip("."), getattr(module, name)
        return None

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.centred and not keep_vars and (signed := self.signed_weight()):
            checkpoint_forms.sign(destination, prefix, *signed)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        *errors: Any,
    ) -> None:
        own = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        weight, stored = self._parameters.get("weight"), own.get("weight")
        fits = weight is None or not isinstance(stored, Tensor) or stored.shape == weight.shape
        tells = (
            CENTRED_KEY in own
            or "version" in local_metadata
            or not _has_parameters_only(stored, missing_keys)
        )
        if own.keys() - {"bias"} and fits and tells:
            centred = _forms(self, state_dict, prefix, missing_keys).get(prefix)
            if centred is None:
                centred = checkpoint_forms.declares_centred(own.get(CENTRED_KEY))
            if centred != self.centred:
                self.centred = centred
            state_dict = {key: value for key, value in state_dict.items() if key != prefix + CENTRED_KEY}
            if centred:  # the buffer stays 1, which vouches for any weight, as in a traced module's state
                device = stored.device if isinstance(stored, Tensor) else self.get_buffer(CENTRED_KEY).device
                state_dict[prefix + CENTRED_KEY] = torch.ones((), device=device)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, strict, missing_keys, *errors)


def stored_forms(model: nn.Module, state: dict[str, Any], prefix: str = "") -> dict[str, bool]:
    """Whether each adder layer, by its prefix, is centred in the state."""
    modules = dict(model.named_modules(prefix=prefix.removesuffix("."), remove_duplicate=False))
    signed = {name: each.signed_weight() for name, each in modules.items() if isinstance(each, AdderModule)}
    return checkpoint_forms.decide(state, modules, {name: each for name, each in signed.items() if each})


def enclosing_load() -> tuple[nn.Module, dict[str, Any]] | None:
    """The model and state of the running `load_state_dict`, which shows each module only its own keys."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not _LOAD:
        frame = frame.f_back
    return frame and (frame.f_locals["self"], frame.f_locals["state_dict"])


def _forms(layer: nn.Module, state: dict[str, Any], prefix: str, load: object) -> dict[str, bool]:
    if _latest.get()[0] is not load:
        if (whole := enclosing_load()) is None:  # another library's loader
            return stored_forms(layer, state, prefix)
        _latest.set((load, stored_forms(*whole)))
    return _latest.get()[1]


def _has_parameters_only(weight: Any, missing_keys: list[str]) -> bool:
    """Such a state leaves the running means as they are, and so says nothing of the form."""
    norms = [key.removesuffix("running_mean") for key in missing_keys if key.endswith("running_mean")]
    return isinstance(weight, nn.Parameter) or any(f"{norm}weight" not in missing_keys for norm in norms)
