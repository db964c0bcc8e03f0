"""What the Ghost suites share: timm in both layouts, torch.compile, ONNX Runtime and OpenVINO."""

import contextlib
import copy
import importlib.util
import io
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from bench.gpu_tools import replayed
from bench.records import Row
from bench.session import Contender, geometric_mean
from bench.timing import Call

LAYOUTS = {"": torch.contiguous_format, " channels-last": torch.channels_last}

# Longer than the threads of OpenMP and TBB spin after a call.
_SETTLE_SECONDS = 0.012


def calibrated(model: nn.Module, x: Tensor) -> nn.Module:
    """In eval mode, with the statistics of `x`, so that values stay in a trained network's range."""
    norms = [each for each in model.modules() if isinstance(each, nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1.0
    with torch.no_grad():
        model.train()(x)
    for norm in norms:
        norm.momentum = 0.1
    return model.eval()


def in_layout(model: nn.Module, layout: torch.memory_format) -> nn.Module:
    return copy.deepcopy(model).to(memory_format=layout)


def arranged(model: nn.Module, x: Tensor, layout: torch.memory_format) -> tuple[nn.Module, Tensor]:
    return in_layout(model, layout), x.contiguous(memory_format=layout)


def inference(model: nn.Module, x: Tensor, prepare: Callable[[Any], Any] = lambda model: model) -> Contender:
    def build() -> Call:
        prepared = prepare(model.eval())
        return lambda: prepared(x)

    return Contender(build, torch.no_grad)


def training(model: nn.Module, x: Tensor, prepare: Callable[[Any], Any] = lambda model: model) -> Contender:
    """Forward and backward, to the input and the parameters."""

    def build() -> Call:
        prepared, leaf = prepare(model.train()), x.detach().requires_grad_()
        leaves, grad = [leaf, *model.parameters()], torch.randn_like(model(x))
        return lambda: torch.autograd.grad(prepared(leaf), leaves, grad)

    return Contender(build)


def compiled(model: nn.Module, frozen: bool = False, graphs: bool = False) -> Any:
    torch._dynamo.config.recompile_limit = 256  # every case compiles the same few functions
    return torch.compile(model, dynamic=False, options={"freezing": frozen, "triton.cudagraphs": graphs})


@contextlib.contextmanager
def freezing() -> Iterator[None]:
    """Dynamo reads the setting too, before the compiler's options apply."""
    with torch._inductor.config.patch(freezing=True), torch.no_grad():
        yield


def frozen(model: nn.Module, x: Tensor, graphs: bool = False) -> Contender:
    return Contender(inference(model, x, lambda each: compiled(each, True, graphs)).build, freezing)


def graphed(contender: Contender) -> Contender:
    """Replayed from a CUDA graph."""
    return Contender(lambda: replayed(contender.build()), contender.context, contender.scale)


def settled(contender: Contender, warm: bool) -> Contender:
    """Waits until the last contender's threads sleep. With `warm`, untimed calls then wake its own."""
    calls: list[Call] = []

    def build() -> Call:
        calls.append(contender.build())
        return calls[0]

    @contextlib.contextmanager
    def context() -> Iterator[None]:
        time.sleep(_SETTLE_SECONDS)
        with contender.context():
            for _ in range(3 if warm and calls else 0):
                calls[0]()
            yield

    return Contender(build, context)


def runtimes(model: nn.Module, x: Tensor) -> dict[str, Contender]:
    """Those that are installed, in float32 on torch's number of threads, with their telemetry off."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    builds: dict[str, Callable[[], Call]] = {}
    if importlib.util.find_spec("onnx") and importlib.util.find_spec("onnxruntime"):
        builds["ONNX Runtime"] = lambda: _onnx_runtime(model, x)
    if importlib.util.find_spec("onnx") and importlib.util.find_spec("openvino"):
        builds["OpenVINO"] = lambda: _openvino(model, x)
        if len(x) > 1:
            builds["OpenVINO streams"] = lambda: _openvino_streams(model, x)
    return {name: Contender(build) for name, build in builds.items()}


def speedup(rows: Iterable[Row], baseline: str, ours: str) -> float:
    """The geometric mean against the fastest contender whose name starts with `baseline`."""

    def best(row: Row) -> float:
        times = [row.time(name) for name in row.results if name.startswith(baseline)]
        return min(times, default=torch.nan)

    return geometric_mean(best(row) / row.time(ours) for row in rows)


def to_onnx(model: nn.Module, x: Tensor) -> bytes:
    file: Any = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # the tracing exporter is deprecated, but far quicker
        torch.onnx.export(model.eval(), (x,), file, input_names=["x"], dynamo=False)
    return file.getvalue()


def _onnx_runtime(model: nn.Module, x: Tensor) -> Call:
    onnxruntime = importlib.import_module("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # between calls only
    session = onnxruntime.InferenceSession(to_onnx(model, x), options, ["CPUExecutionProvider"])
    feed = {"x": x.contiguous().numpy()}
    return lambda: session.run(None, feed)


def _openvino_model(model: nn.Module, x: Tensor, **config: object) -> Any:
    core = importlib.import_module("openvino").Core()
    config |= {
        "INFERENCE_PRECISION_HINT": "f32",  # the default is bfloat16 where the processor has it
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,  # it would pin the calling thread, which the others share
    }
    return core.compile_model(core.read_model(to_onnx(model, x)), "CPU", config)


def _openvino(model: nn.Module, x: Tensor) -> Call:
    request = _openvino_model(model, x, PERFORMANCE_HINT="LATENCY").create_infer_request()
    array = x.contiguous().numpy()
    return lambda: request.infer(array, share_inputs=True, share_outputs=True)


def _openvino_streams(model: nn.Module, x: Tensor) -> Call:
    """Its form for throughput: every thread takes single images."""
    network = _openvino_model(
        model, x[:1], PERFORMANCE_HINT="THROUGHPUT", NUM_STREAMS=torch.get_num_threads()
    )
    queue = importlib.import_module("openvino").AsyncInferQueue(network, 2 * torch.get_num_threads())
    images = [image.numpy() for image in x.contiguous().split(1)]

    def call() -> None:
        for image in images:
            queue.start_async(image, share_inputs=True)
        queue.wait_all()

    return call
