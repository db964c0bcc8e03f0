"""A layer's form, raw or centred, which travels in its state.

The running mean of the norm after a layer belongs to one form. So a centred layer's state has one more key,
and a layer takes the form of whichever state it loads.
"""

from typing import Any

import torch
from torch import Tensor, fx, nn

from adderops.adaptive import AdaptiveRateModule

CENTRED_KEY = "centred_form"


class AdderModule(AdaptiveRateModule):
    """An adder layer, plain or fused."""

    _version = 2
    centred = False

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "centred" and not isinstance(value, bool):
            raise TypeError(f"centred must be True or False, got {value!r}")
        super().__setattr__(name, value)
        if name == "centred" and not value:
            self._buffers.pop(CENTRED_KEY, None)
        elif name == "centred" or (name == "weight" and self.centred and name in self._parameters):
            # Only its presence counts. It is a float, since code that averages states may drop integers.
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
        if own.keys() - {"bias"} and fits and tells and (CENTRED_KEY in own) != self.centred:
            self.centred = not self.centred
        super()._load_from_state_dict(state_dict, prefix, local_metadata, strict, missing_keys, *errors)


def _has_parameters_only(weight: Any, missing_keys: list[str]) -> bool:
    """Such a state leaves the running means as they are, and so says nothing of the form."""
    norms = [key.removesuffix("running_mean") for key in missing_keys if key.endswith("running_mean")]
    return isinstance(weight, nn.Parameter) or any(f"{norm}weight" not in missing_keys for norm in norms)
