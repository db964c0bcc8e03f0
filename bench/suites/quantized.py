"""`quantize` on trained networks against their float32 and int8 conv twins, on converted ones, on layers."""

import importlib
import importlib.util
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

import adderops
from bench import ghost_baselines as baselines
from bench.adder import converted, shapes
from bench.adder.networks import Network, best, folded, networks
from bench.adder.shapes import square
from bench.records import Row
from bench.session import Contender, Session, geometric_mean, greatest, ratios
from bench.timing import Call

_BATCHES = (1, 64)
_INT8 = "int8 ONNX Runtime"
# Where a vector of output channels would be mostly empty, or the arithmetic is slight beside the maps.
_NARROW = (
    square("narrow", 32, 32, 112, 3, 1, 1, 32),
    square("narrow", 96, 96, 112, 3, 2, 1, 96),
    square("narrow", 384, 384, 14, 3, 1, 1, 384),
    square("narrow", 240, 240, 14, 5, 1, 2, 240, batch=8),
    square("narrow", 128, 128, 56, 3, 1, 1, 32),
    square("narrow", 104, 104, 56, 3, 2, 1, 13),
    square("narrow", 1, 1, 512, 3, 1, 1),
    square("narrow", 3, 16, 416, 3, 1, 1),
    square("narrow", 32, 1, 240, 3, 1, 1),
    square("narrow", 3, 8, 256, 1),
    shapes.Layer("narrow", 2, 2, (1, 48000), (1, 15), padding=(0, 7)),
)


def run(session: Session) -> None:
    on_gpu = session.device.type == "cuda"
    session.note("The goals are for AMD AVX2 and for an H100. On a GPU every contender runs in a CUDA graph.")
    _layers(session)
    if not session.quick:
        _converted(session)
    for index, network in enumerate(networks(session.checkpoint, session.device)):
        for batch in _BATCHES:
            if session.wants(case := f"{network.name} b{batch}"):
                row = session.measure("Networks", case, _networks(network, batch), seconds=0.6)
                ours, goal = best(row, "quantized"), 0.6 if index == 0 and not on_gpu else None
                session.target(
                    f"{case}: over the float32 twin's time", ours / best(row, "conv"), at_most=goal
                )
                session.target(f"{case}: over the int8 twin's time", ours / row.time(_INT8))
        if session.quick:
            break


def _inference(model: nn.Module, x: Tensor, layout: str, prepare: Callable[[Any], Any]) -> Contender:
    contender = baselines.inference(*baselines.arranged(model, x, shapes.LAYOUTS[layout]), prepare)
    return baselines.graphed(contender) if x.is_cuda else contender


def _networks(network: Network, batch: int) -> dict[str, Contender]:
    x, everyone = network.images[:batch], {}
    quantize = partial(adderops.quantize, batches=network.images.split(64), report=None)
    for layout in shapes.LAYOUTS:
        everyone[f"quantized {layout}"] = _inference(network.model, x, layout, quantize)
    everyone["fused"] = _inference(network.model, x, "nhwc", partial(adderops.fuse, report=None))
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


def _forms(x: Tensor, forms: dict[str, nn.Module]) -> dict[str, Contender]:
    return {
        f"{name} {layout}": _inference(each, x, layout, lambda same: same)
        for name, each in forms.items()
        for layout in list(shapes.LAYOUTS)[: 2 if x.dim() == 4 else 1]
    }


def _most(rows: list[Row], name: str, other: str) -> float:
    """The greatest ratio of two forms' times in one layout."""
    pairs = [(f"{name} {layout}", f"{other} {layout}") for layout in shapes.LAYOUTS]
    return greatest(each for pair in pairs for each in ratios(rows, *pair))


def _converted(session: Session) -> None:
    """Also the seconds that `fuse` and `quantize` themselves take."""
    rows = []
    for name, (_, _, large) in converted.NETWORKS.items():
        cases = {batch: case for batch in (1, large) if session.wants(case := f"converted {name} b{batch}")}
        if not cases:
            continue
        model, x = converted.converted(name, session.device)
        forms, seconds = {}, {}
        for form, make in (
            ("quantized", partial(adderops.quantize, batches=x, report=None)),
            ("fused", partial(adderops.fuse, report=None)),
        ):
            start = time.perf_counter()
            forms[form] = make(model)
            seconds[f"s until {form}"] = time.perf_counter() - start
        for batch, case in cases.items():
            rows.append(session.measure("Converted", case, _forms(x[:batch], forms | {"unfused": model})))
            rows[-1].facts |= seconds
    session.target("Converted: most quantized over fused", _most(rows, "quantized", "fused"), at_most=1)
    session.target("Converted: most fused over unfused", _most(rows, "fused", "unfused"), at_most=1)


def _layers(session: Session) -> None:
    """Each with its norm and ReLU, in float32 and in 8 bits."""
    rows, large = [], []
    narrow = [each for each in _NARROW if not session.quick and session.wants(str(each))]
    for layer in (*shapes.layers(session), *narrow):
        x = layer.tensors(session.device)[1]
        sizes = layer.in_channels, layer.out_channels, layer.kernel, layer.stride, layer.padding
        unit = (
            adderops.AdderConv2d(*sizes, groups=layer.groups),
            nn.BatchNorm2d(layer.out_channels),
            nn.ReLU(),
        )
        model = baselines.calibrated(nn.Sequential(*unit).to(x.device), x[:8])
        forms = {
            "quantized": adderops.quantize(model, x[:8], report=None),
            "fused": adderops.fuse(model, report=None),
        }
        rows.append(row := session.measure("Layers", str(layer), _forms(x, forms)))
        if layer.terms >= shapes.LARGE_TERMS and layer.groups == 1 and layer.in_channels >= 16:
            large.append(row)
    speedup = geometric_mean(best(row, "fused") / best(row, "quantized") for row in large)
    goal = 2.5 if session.device.type == "cuda" else None
    session.target("Large dense layers: speed-up over float32, geometric mean", speedup, at_least=goal)
    session.target("Every layer: most time over float32's", _most(rows, "quantized", "fused"))
