"""A plan as JSON's types and named weights. A step is its kind and its fields, where a weight is its name."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from adderops.plan.plan import Plan
from adderops.plan.steps import KINDS, Step, Window

VERSION = 1

_KINDS = {kind.__name__: kind for kind in KINDS}


def to_data(plan: Plan) -> tuple[dict[str, Any], dict[str, Tensor]]:
    weights, steps = {}, []
    for step in plan.steps:
        fields = {"kind": type(step).__name__, **vars(step)}
        for name, value in vars(step).items():
            if isinstance(value, Tensor):
                fields[name] = key = f"{step.target}.{name}"
                weights[key] = value
        steps.append(fields)
    return {"version": VERSION, "inputs": plan.inputs, "steps": steps, "outputs": plan.outputs}, weights


def from_data(data: Mapping[str, Any], weights: Mapping[str, Tensor]) -> Plan:
    if data["version"] != VERSION:
        raise ValueError(f"the plan has format {data['version']!r}, and this release reads format {VERSION}")
    return Plan(
        tuple(data["inputs"]), tuple(_step(weights, **each) for each in data["steps"]), tuple(data["outputs"])
    )


def _step(weights: Mapping[str, Tensor], kind: str, **fields: Any) -> Step:
    for name, value in fields.items():
        if name == "window" and value is not None:
            fields[name] = Window(*map(tuple, value))
        elif isinstance(value, list):
            fields[name] = tuple(value)
        elif value == f"{fields['target']}.{name}":
            fields[name] = weights[value]
    return _KINDS[kind](**fields)
