"""A layer's form, raw or centred, which travels in its state.

The running mean of the norm after a layer belongs to one form. So a centred layer's state has one more key,
and a layer takes the form of whichever state it loads.
"""

from typing import Any

import torch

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
            # Only its presence counts. It is an integer so that code that averages models skips it.
            like = next(iter([*self.parameters(), *self.buffers()]))
            self.register_buffer(CENTRED_KEY, torch.ones((), dtype=torch.int64, device=like.device))

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        names = {key.removeprefix(prefix) for key in state_dict if key.startswith(prefix)}
        if names - {"bias"} and (CENTRED_KEY in names) != self.centred:
            self.centred = not self.centred
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
