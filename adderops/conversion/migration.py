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

from adderops import torch_private
from adderops.adaptive.regrouping import regrouping
from adderops.checkpoints.checkpoint import with_ties
from adderops.checkpoints.checkpoint_forms import is_own
from adderops.checkpoints.checkpoint_kinds import holds_adder_weights
from adderops.checkpoints.checkpoint_norms import NARROW, has_values, width
from adderops.conversion import forms, norms
from adderops.conversion.forms import Form
from adderops.layers.form import CENTRED_KEY, enclosing_load, stored_forms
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


def _refuse_adder_weights(_: nn.Module, __: Any, prefix: str, *___: Any) -> None:
    """For a part of a state, or a state for a part of the model, neither of which can migrate."""
    if (whole := enclosing_load()) and holds_adder_weights(whole[1], whole[0], prefix.removesuffix(".")):
        raise RuntimeError(
            f"{prefix}weight is an adder layer's, from a release in which convert built another structure. "
            "The model takes that structure only if the whole state is loaded into the whole model"
        )


@dataclasses.dataclass
class Migration:
    """A pre-hook of `load_state_dict`, which is copied and pickled with its model."""

    layers: dict[str, tuple[Form, Form]]  # those that differ: today's form, then the released one
    frozen: dict[str, nn.Module]
    options: dict[str, Any]
    is_released: bool = False  # the structure that the model has now

    def __call__(self, model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        from adderops.conversion import refitting  # inference imports this package

        own = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        current = model.state_dict()
        if self._keeps_a_stale_mark(model, own, current):
            del own[MARK]
        if not self._is_of_other_structure(own, current):
            return
        # Tried on a copy, so that a state which fits neither structure changes nothing.
        is_fused = refitting.is_fused(model)
        trial = copy_model(model)
        hooks = torch_private.load_state_pre_hooks(trial).values()
        twin = next(each for each in hooks if isinstance(each, Migration) and each.layers == self.layers)
        if is_fused:
            trial = refitting.refitted(trial, twin.switch, self.layers, own)
        else:
            twin.switch(trial)
        # A state that was merged into the model's own still has the entries of the present structure.
        needed = trial.state_dict()
        left = [key for key in own.keys() - needed if key in current and is_own(own[key], current[key], True)]
        given, own = [*own, MARK], {key: value for key, value in own.items() if key not in left}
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
            own = trial.state_dict()
        else:
            with regrouping(model):
                self.switch(model)  # in place, so that the parameters stay those of any optimizer
        for key in given:
            state.pop(prefix + key, None)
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
        for name, layer in model.named_modules():
            # With an added norm in one structure, the keys would differ.
            if {*self.layers.get(name, ())} == {Form.ORDINARY, Form.ADDER} and forms.form_of(
                layer
            ) == Form.ORDINARY:
                layer.register_load_state_dict_pre_hook(_refuse_adder_weights)
        if self.is_released:
            model._buffers.pop(MARK, None)
        elif not self._telling():
            device = next(model.parameters()).device
            model.register_buffer(MARK, torch.tensor(2, device=device))

    def _telling(self) -> list[str]:
        """The layers that have an added norm, and so other keys, in just one of the structures."""
        return [name for name, both in self.layers.items() if Form.NORMED in both]

    def _keeps_a_stale_mark(self, model: nn.Module, state: dict[str, Any], current: dict[str, Any]) -> bool:
        """Whether a state without the mark was merged into the model's own."""
        if MARK not in state or MARK not in current:
            return False
        centred = stored_forms(model, state)
        if any(centred.values()):  # 0.2.0 had only raw layers
            return False
        # A copy of the mark shows nothing, but the form's key beside a raw weight does.
        if not (is_own(state[MARK], current[MARK]) or any(each + CENTRED_KEY in state for each in centred)):
            return False
        # The state may still be a raw one of today's, or have only edited weights. Their size tells.
        weights = {name: (state.get(f"{name}.weight"), current.get(f"{name}.weight")) for name in self.layers}
        return all(
            has_values(stored)
            and not is_own(stored, own)
            and (width(stored) > NARROW) == (self.layers[name][1] != Form.ORDINARY)
            for name, (stored, own) in weights.items()
        )

    def _is_of_other_structure(self, state: Collection[str], current: Collection[str]) -> bool:
        def is_normed(keys: Collection[str], module: str) -> set[bool]:
            """Both answers for a state that was merged from both structures, and none without the layer."""
            rests = {key.removeprefix(f"{module}.") for key in keys if key.startswith(f"{module}.")}
            return {each.startswith(("0.", "1.")) for each in rests}

        if not self._telling():
            return (MARK in state) != (MARK in current)
        both = [(is_normed(state, name), is_normed(current, name)) for name in self._telling()]
        foreign = [bool(stored - present) for stored, present in both if stored and present]
        return bool(foreign) and all(foreign)
