"""The table in which `fuse` and `quantize` say what plans cover, what stays in torch, and why."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch import fx, nn

from adderops.conversion.report import table
from adderops.inference import precision, tracing
from adderops.inference.forward import PlannedForward
from adderops.inference.program import Call
from adderops.layers.fused_adder import FusedAdder
from adderops.layers.quantized import QuantizedLayer
from adderops.ops import capture

_MERGED, _QUANTIZED, _FROZEN = "merged into plans", "quantized, and merged into plans", "frozen Ghost modules"


def of_modules(function: str, model: nn.Module) -> str:
    """What the modules' classes and hooks tell before any call."""
    rows = defaultdict[str, list[str]](list)
    for name, module in model.named_modules():
        if fate := _fate(module):
            rows[fate].append(name)
    covered = sum(len(rows.get(each, ())) for each in (_MERGED, _QUANTIZED, _FROZEN))
    left = sum(len(names) for fate, names in rows.items() if fate.startswith("left"))
    title = f"{function}: plans cover {covered} of {covered + left} layers, in calls that need no gradient"
    return table(title, dict(sorted(rows.items(), key=lambda row: row[0].startswith("left"))))


def _fate(module: nn.Module) -> str | None:
    is_container = isinstance(vars(module).get("forward"), PlannedForward) and not tracing.is_layer(module)
    if isinstance(module, tracing.Sealed):
        return _FROZEN
    if is_container and type(module) not in tracing.CONTAINERS:
        return "code that Dynamo captures at the first call"
    if isinstance(module, FusedAdder) or (module._modules and not tracing.is_layer(module)) or is_container:
        return None
    if type(module) is nn.Sequential or isinstance(module, nn.ModuleList | nn.ModuleDict):
        return None
    if not tracing.is_quiet(module):
        return "left: a hook waits for it"
    if isinstance(module, precision.NORMS) and module.running_mean is None:
        return "left: it measures each batch"
    if not tracing.is_layer(module):
        return f"left, unless steps cover its code: {type(module).__name__}"
    return _QUANTIZED if isinstance(module, QuantizedLayer) else _MERGED


def of_call(function: str, call: Callable[[], object]) -> str:
    """What happened in one call."""
    rows, plans = defaultdict[str, list[str]](list), list[Call]()

    def note(node: fx.Node, how: Call | str) -> None:
        if isinstance(how, str):
            rows[f"left: {how}"].append(_name(node))
        else:
            plans.append(how)

    capture.state.listener = note
    try:
        call()
    finally:
        capture.state.listener = None
    kinds = [type(step).__name__ for each in plans for step in each.packed.plan.steps]
    counts = ", ".join(f"{kinds.count(kind)} {kind}" for kind in dict.fromkeys(kinds))
    title = f"{function}: the example runs as {len(plans)} plan{'s' * (len(plans) != 1)}"
    return table(title + (counts and f" with these steps: {counts}"), rows)


def _name(node: Any) -> str:
    """That of the module which it calls, or of the operation and the module whose code holds it."""
    if hasattr(node.target, "module"):
        return node.target.name
    path, _ = [("", None), *node.meta.get("nn_module_stack", {}).values()][-1]
    path = re.sub(r"^L\[.*?\]\.?", "", path)  # Dynamo's start at a local variable
    return f"{node.name} in {path}" if path else node.name
