"""Decides the form of each layer."""

from collections.abc import Callable
from typing import NamedTuple

from torch import nn

from adderops.conversion.dataflow import LAYERS, Dataflow
from adderops.conversion.forms import ORDINARY_TYPES, Form
from adderops.conversion.norms import is_frozen_class
from adderops.conversion.roles import Roles
from adderops.layers.adder import AdderLayer
from adderops.layers.fusible import is_unobserved
from adderops.rewriting import held_modules

Filter = Callable[[str, nn.Module], bool]


class Plan(NamedTuple):
    forms: dict[str, Form]  # of the layers that are converted
    kept: dict[str, str]  # the others, each with the reason


class Planner:
    def __init__(self, source: nn.Module, model: nn.Module, filter: Filter | None, missing_norm: str) -> None:
        """`model` is the copy of `source` that is to be changed."""
        self.modules = {name: module for module, name in held_modules(model).items()}
        self._registered = dict(model.named_modules())
        self._layers = {
            name: module
            for name, module in self.modules.items()
            if isinstance(module, LAYERS) and not isinstance(module, AdderLayer)
        }
        self._by_default, self._missing_norm = filter is None, missing_norm
        self._refused = {
            name
            for name, layer in self._layers.items()
            if filter is not None and name in self._registered and not filter(name, layer)
        }
        self._flow = Dataflow(model)
        self.roles = Roles(source, self._flow.normalised)

    def plan(self) -> Plan:
        flow, roles = self._flow, self.roles

        def objection(name: str) -> str | None:
            if name in roles.escaped:
                return "a global runs the source's"
            # A call through a bound method looks to torch.fx like a use of the weight.
            is_bound = name in roles.trained and name not in flow.normalised
            # With an added norm it would be a Sequential, which has no `weight`.
            would_hide = name in roles.inspected and self._missing_norm == "add" and not has_norm(name)
            if name in roles.read or (name in flow.read and not is_bound) or would_hide:
                return "weights used from outside"
            if name not in flow.normalised and not is_bound:
                return "never called"
            if self._by_default and name in roles.order[:1]:
                return "first layer"
            return "output layer" if self._by_default and name in roles.outputs else None

        def has_norm(name: str) -> bool:
            norms = roles.following[name]
            if not norms or None in norms:
                return flow.normalised.get(name, False)
            # Where torch.fx cannot prove the norm, one is added all the same, so that the keys never change.
            return flow.normalised.get(name, True) or any(
                is_frozen_class(self.modules[n]) for n in norms if n
            )

        return self._plan(objection, has_norm)

    def released_plan(self) -> Plan:
        """That of adderops 0.2.0, whose states must still load."""
        flow, order = self._flow, list(self._flow.normalised)

        def objection(name: str) -> str | None:
            is_kept = name in flow.read or name not in order
            return "kept" if is_kept or (self._by_default and name in (order[0], order[-1])) else None

        return self._plan(objection, flow.normalised.__getitem__)

    def _plan(self, objection: Callable[[str], str | None], has_norm: Callable[[str], bool]) -> Plan:
        def reason_to_keep(name: str, layer: nn.Module) -> str | None:
            if name not in self._registered:
                return "not a registered submodule"
            if name in self._refused:
                return "by the filter"
            if reason := objection(name):
                return reason
            if type(layer) not in ORDINARY_TYPES or not is_unobserved(layer):
                return "subclassed, parametrized or hooked"
            return "no norm follows" if self._missing_norm == "skip" and not has_norm(name) else None

        kept = {
            name: reason for name, layer in self._layers.items() if (reason := reason_to_keep(name, layer))
        }
        kept |= dict.fromkeys(self._tied_to_others(self._layers.keys() - kept), "tied to a kept module")
        forms = {
            name: Form.NORMED if self._missing_norm == "add" and not has_norm(name) else Form.ADDER
            for name in self._layers
            if name not in kept
        }
        return Plan(forms, kept)

    def _tied_to_others(self, chosen: set[str]) -> list[str]:
        """Those of the chosen layers that share a parameter, however indirectly, with a module that stays."""
        owned = {name: set(module.parameters(recurse=False)) for name, module in self._registered.items()}
        staying = set().union(*[parameters for name, parameters in owned.items() if name not in chosen])
        tied = [name for name in owned if name in chosen and owned[name] & staying]
        return tied + self._tied_to_others(chosen - set(tied)) if tied else []
