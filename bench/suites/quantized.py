"""Trained AdderNets after `quantize`, against their float32 and int8 conv twins, and single layers."""

import importlib
import importlib.util
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

import adderops
from bench import ghost_baselines as baselines
from bench.adder import shapes
from bench.adder.networks import Network, folded, networks
from bench.records import Row
from bench.session import Contender, Session, geometric_mean, greatest, least, ratios
from bench.timing import Call

_BATCHES = (1, 64)
_INT8 = "int8 ONNX Runtime"


def run(session: Session) -> None:
    on_gpu = session.device.type == "cuda"
    session.note("The goals are for AMD AVX2 and for an H100. On a GPU every contender runs in a CUDA graph.")
    _layers(session)
    for index, network in enumerate(networks(session.checkpoint, session.device)):
        for batch in _BATCHES:
            if session.wants(case := f"{network.name} b{batch}"):
                row = session.measure("Networks", case, _networks(network, batch), seconds=0.6)
                ours, goal = _best(row, "quantized"), 0.6 if index == 0 and not on_gpu else None
                session.target(
                    f"{case}: over the float32 twin's time", ours / _best(row, "conv"), at_most=goal
                )
                session.target(f"{case}: over the int8 twin's time", ours / row.time(_INT8))
        if session.quick:
            break


def _best(row: Row, name: str) -> float:
    return least(row.time(each) for each in row.results if each.split()[0] == name)


def _inference(model: nn.Module, x: Tensor, layout: str, prepare: Callable[[Any], Any]) -> Contender:
    contender = baselines.inference(*baselines.arranged(model, x, shapes.LAYOUTS[layout]), prepare)
    return baselines.graphed(contender) if x.is_cuda else contender


def _networks(network: Network, batch: int) -> dict[str, Contender]:
    x, everyone = network.images[:batch], {}
    quantize = partial(adderops.quantize, batches=network.images.split(64))
    for layout in shapes.LAYOUTS:
        everyone[f"quantized {layout}"] = _inference(network.model, x, layout, quantize)
    everyone["fused"] = _inference(network.model, x, "nhwc", adderops.fuse)
    everyone["conv nhwc"] = _inference(network.twin, x, "nhwc", folded)
    frozen = baselines.frozen(*baselines.arranged(network.twin, x, torch.channels_last))
    everyone["conv compiled"] = baselines.graphed(frozen) if x.is_cuda else frozen
    if not x.is_cuda and importlib.util.find_spec("onnx") and importlib.util.find_spec("onnxruntime"):
        everyone[_INT8] = Contender(partial(_int8, network.twin, x))
        return {name: baselines.settled(each, warm=True) for name, each in everyone.items()}
    return everyone


def _int8(twin: nn.Module, x: Tensor) -> Call:
    """Statically quantized, so that the maps between its layers are bytes too."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    onnx, tools = importlib.import_module("onnx"), importlib.import_module("onnxruntime.quantization")
    feed = {"x": x.contiguous().numpy()}
    reader = SimpleNamespace(get_next=partial(next, iter([feed]), None))
    with tempfile.TemporaryDirectory() as folder:
        path, model = Path(folder, "int8.onnx"), onnx.load_from_string(baselines.to_onnx(twin, x))
        tools.quantize_static(model, path, reader, activation_type=tools.QuantType.QUInt8)
        runtime = importlib.import_module("onnxruntime")
        options = runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.force_spinning_stop", "1")
        return partial(runtime.InferenceSession(path, options, ["CPUExecutionProvider"]).run, None, feed)


def _layers(session: Session) -> None:
    """Each with its norm and ReLU, in float32 and in 8 bits."""
    large = []
    for layer in shapes.layers(session):
        x = layer.tensors(session.device)[1]
        sizes = layer.in_channels, layer.out_channels, layer.kernel, layer.stride, layer.padding
        unit = (
            adderops.AdderConv2d(*sizes, groups=layer.groups),
            nn.BatchNorm2d(layer.out_channels),
            nn.ReLU(),
        )
        model = baselines.calibrated(nn.Sequential(*unit).to(x.device), x[:8])
        forms: dict[str, Any] = {
            "quantized": partial(adderops.quantize, batches=x[:8]),
            "fused": adderops.fuse,
        }
        everyone = {
            f"{name} {layout}": _inference(model, x, layout, prepare)
            for name, prepare in forms.items()
            for layout in shapes.LAYOUTS
        }
        row = session.measure("Layers", str(layer), everyone)
        if layer.terms >= shapes.LARGE_TERMS and layer.groups == 1 and layer.in_channels >= 16:
            large.append(row)
    speedup = geometric_mean(_best(row, "fused") / _best(row, "quantized") for row in large)
    goal = 2.5 if session.device.type == "cuda" else None
    session.target("Large dense layers: speed-up over float32, geometric mean", speedup, at_least=goal)
    slowest = greatest(
        each
        for layout in shapes.LAYOUTS
        for each in ratios(session.rows, f"quantized {layout}", f"fused {layout}")
    )
    session.target("Every layer: most time over float32's", slowest)
