"""What `quantize` changes in a model's modules, beyond what `fuse` does."""

from typing import Any

from torch import fx, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from adderops.fusion import settling, tracing
from adderops.layers import fusible, rewired
from adderops.layers.adder import AdderConv1d, AdderConv2d, AdderLinear
from adderops.layers.fused_adder import LoneAdder
from adderops.layers.quantized import QuantizedAdder
from adderops.layers.quantized_sequential import Call, QuantizedSequential
from adderops.rewriting import rewrite

_HOOKS = (
    *("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called"),
    *("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs"),
)


def with_every_adder_fused(model: nn.Module) -> nn.Module:
    """A layer that `fuse` left alone gets a norm that does nothing."""
    return rewrite(model, [_fused_alone])


def _fused_alone(_: str, layer: Any) -> nn.Module | None:
    known = type_before_parametrizations(layer) in (AdderConv1d, AdderConv2d, AdderLinear)
    if not known or "forward" in vars(layer):
        return None
    hooks = {name: getattr(layer, name).copy() for name in _HOOKS}
    for key, hook in hooks["_forward_pre_hooks"].copy().items():
        del (
            hooks["_forward_pre_hooks"]
            if isinstance(hook, settling.REPARAMETRIZING)
            else layer._forward_pre_hooks
        )[key]
    holder = LoneAdder(settling.settled(layer))
    vars(holder).update(hooks)
    return holder


def chain_sequences(model: nn.Module) -> None:
    """Marks each nn.Sequential that does nothing but call 2-D quantized layers."""
    known = {each for each in model.modules() if _is_wiring(each) and fusible.is_unobserved(each)}
    sequences = [each for each in model.modules() if _is_sequential(each) and "forward" not in vars(each)]
    found = [(each, _calls(each, graph)) for each in sequences if (graph := tracing.trace(each, known))]
    for sequence, calls in reversed(found):  # inner ones first, since an outer one notes their classes
        if len(calls) > 1:
            layers = {call.layer for call in calls}
            holders = (each for each in sequence.modules() if each is not sequence)
            inside = [each for each in holders if each in known or not layers.isdisjoint(each.modules())]
            QuantizedSequential.adopt(sequence, calls, inside)


def _is_sequential(module: nn.Module) -> bool:
    """Torch's own, or what `fuse` makes of one that holds a layer and its norm."""
    kind = type(module)
    return (kind.__base__ if kind.__module__ == rewired.__name__ else kind) is nn.Sequential


def _is_wiring(module: nn.Module) -> bool:
    """Whether a trace is known to be all that its `forward` does."""
    return type(module) in (nn.Sequential, nn.Identity) or type(module).__module__ == rewired.__name__


def _calls(root: nn.Module, graph: fx.Graph) -> list[Call]:
    *values, output = graph.nodes
    calls = []
    for node in values[1:]:
        layer: Any = root.get_submodule(node.target) if node.op == "call_module" else None
        operands = [each for each in node.args if each is not None]
        plain = type(layer) is QuantizedAdder and layer.axes == 2 and layer.padding_mode == "zeros"
        if not plain or node.kwargs or not all(isinstance(each, fx.Node) for each in operands):
            return []
        calls.append(Call(layer, *map(values.index, operands)))
    return calls if output.args[0] is values[-1] else []
