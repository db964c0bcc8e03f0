"""Lets a converted model load a state saved from the structure that adderops 0.2.0 gave the same model.

That release converted all output layers but the last, and put a new norm before each FrozenBatchNorm. An
adder layer's weights mean nothing to an ordinary one, so no renaming of keys can help: the model itself takes
the structure of the state that it loads, in either direction.
"""

import copy
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from adderops.checkpoint import with_ties
from adderops.conversion import forms, norms
from adderops.conversion.forms import Form
from adderops.layers.norms import stabilise
from adderops.rewriting import copy_model, rewrite

# A buffer of the model in today's structure, where no other key tells the two apart.
MARK = "conversion_version"


def install(
    model: nn.Module,
    today: Mapping[str, Form],
    released: Mapping[str, Form],
    frozen: dict[str, nn.Module],
    options: dict[str, Any],
) -> None:
    """`today` and `released` give the converted layers' forms. `frozen` has the norms that were thawed."""
    # Inside any wrapper, so that all keys keep its prefix, and because a compiled model's copy drops hooks.
    if isinstance(model, nn.DataParallel) or "_orig_mod" in model._modules:
        [(key, inner)] = model.named_children()

        def inside(by_name: Mapping[str, Any]) -> dict[str, Any]:
            return {name.removeprefix(f"{key}."): each for name, each in by_name.items()}

        return install(inner, inside(today), inside(released), inside(frozen), options)
    names = [name for name in {**today, **released} if today.get(name) != released.get(name)]
    layers = {name: (today.get(name, Form.ORDINARY), released.get(name, Form.ORDINARY)) for name in names}
    if layers or frozen:
        migration = Migration(
            layers, {name: copy_model(each).to_empty(device="cpu") for name, each in frozen.items()}, options
        )
        migration.mark(model)
        model.register_load_state_dict_pre_hook(migration)


@dataclasses.dataclass
class Migration:
    """A pre-hook of `load_state_dict`, which is copied and pickled with its model."""

    layers: dict[str, tuple[Form, Form]]  # those that differ: today's form, then the released one
    frozen: dict[str, nn.Module]
    options: dict[str, Any]
    is_released: bool = False  # the structure that the model has now

    def __call__(self, model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        from adderops.conversion import refitting  # fusion imports this package

        own = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        if not self._is_of_other_structure(own, model.state_dict()):
            return
        # Tried on a copy, so that a state which fits neither structure changes nothing.
        is_fused = refitting.is_fused(model)
        trial = copy_model(model)
        hooks = (getattr(each, "hook", None) for each in trial._load_state_dict_pre_hooks.values())
        twin = next(each for each in hooks if isinstance(each, Migration) and each.layers == self.layers)
        if is_fused:
            trial = refitting.refitted(trial, twin.switch, own)
        else:
            twin.switch(trial)
        try:
            trial.load_state_dict(with_ties(own, trial), assign=not is_fused)
        except RuntimeError as error:
            if not self._telling():
                return  # with no other evidence, this is just a partial state
            release = "this release" if self.is_released else "0.2.0"
            raise RuntimeError(
                f"the state has the structure that convert builds in {release}, which the model can only "
                f"take from a whole state, even with strict=False. Nothing was loaded. {error}"
            ) from None
        if is_fused:
            refitting.become(model, trial)
            for key in own:
                del state[prefix + key]
            own = trial.state_dict()
        else:
            self.switch(model)  # in place, so that the parameters stay those of any optimizer
        state |= {prefix + key: value for key, value in with_ties(own, model).items()}

    def switch(self, model: nn.Module) -> None:
        """Gives the model its other structure, but for the modules that the user has replaced since."""
        modules, new = dict[str, Any](model.named_modules()), {}
        before, self.is_released = self.is_released, not self.is_released
        for name, both in self.layers.items():
            old: Any = modules.get(name)
            if forms.form_of(old) == both[before]:
                layer = old[0] if both[before] == Form.NORMED else old
                new[old] = forms.build(both[not before], layer, layer.weight, layer.bias, **self.options)
        for name, frozen in self.frozen.items():
            old = modules.get(name)
            if (like := getattr(old, "running_mean", None)) is not None:
                norm = copy.deepcopy(frozen) if self.is_released else norms.thawed(copy.deepcopy(frozen))
                new[old] = norm.to_empty(device=like.device).to(like.dtype).train(old.training)
        stabilise(rewrite(model, [lambda _, module: new.get(module)]))
        self.mark(model)

    def mark(self, model: nn.Module) -> None:
        if self.is_released:
            model._buffers.pop(MARK, None)
        elif not self._telling():
            device = next(model.parameters()).device
            model.register_buffer(MARK, torch.tensor(2, device=device))

    def _telling(self) -> list[str]:
        """The layers that have an added norm, and so other keys, in just one of the structures."""
        return [name for name, both in self.layers.items() if Form.NORMED in both]

    def _is_of_other_structure(self, state: Collection[str], current: Collection[str]) -> bool:
        def has(keys: Collection[str], module: str) -> bool:
            return any(key.startswith(f"{module}.") for key in keys)

        if not self._telling():
            return (MARK in state) != (MARK in current)
        stored = [name for name in self._telling() if has(state, name) and has(current, name)]
        return bool(stored) and all(has(state, f"{name}.1") != has(current, f"{name}.1") for name in stored)
