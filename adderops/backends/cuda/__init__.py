"""The kernels of csrc/cuda, on the tensors' device and torch's current stream."""

import ctypes
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from adderops.backends import native


@functools.cache
def library() -> native.Library:
    path = native.DIRECTORY / "libadderops_cuda.so"
    note = path.with_suffix(".txt")
    if note.exists() and not path.exists():
        raise OSError(f"{path.name} was not built: {note.read_text(errors='replace').strip()}")
    return native.Library(path)


def describe() -> str:
    devices = [torch.device("cuda", index) for index in range(max(1, torch.cuda.device_count()))]
    lines = (
        f"unavailable: {reason}" if (reason := refusal(device, torch.float32)) else _card(device.index)
        for device in devices
    )
    return "; ".join(dict.fromkeys(lines))


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cuda":
        return "it takes CUDA tensors only"
    if dtype == torch.float64:
        return "it has no float64 kernels; the 'triton' backend does"
    try:
        library()
    except OSError as error:
        return str(error)
    if not (torch.version.cuda and torch.cuda.is_available()):
        return "the library is built, but torch sees no NVIDIA GPU"
    index = torch.cuda.current_device() if device.index is None else device.index
    try:
        _call_on(index, "adderops_cuda_probe", native.Runtime(), ())
    except RuntimeError as error:
        return (
            f"the library cannot run on {_card(index)} ({error}); install adderops again with an nvcc that "
            "the driver supports, and a TORCH_CUDA_ARCH_LIST that is unset or covers this card"
        )
    return None


def call(entry: str, params: ctypes.Structure, tensors: Sequence[Tensor | None]) -> None:
    """Queue an entry point on the device of the first tensor."""
    assert tensors[0] is not None
    _call_on(tensors[0].get_device(), entry, params, tensors)


def workspace(entry: str, params: ctypes.Structure, which: int, like: Tensor) -> Tensor | None:
    """For one pass. `entry` gives the size for each."""
    size = _workspace_bytes(entry, type(params), bytes(params), like.get_device())[which]
    return like.new_empty(size, dtype=torch.uint8) if size else None


@functools.lru_cache(maxsize=4096)
def _workspace_bytes(entry: str, struct: type[ctypes.Structure], params: bytes, index: int) -> list[int]:
    sizes = torch.zeros(3, dtype=torch.int64, device="cpu")
    with torch.cuda.device(index):
        library().call(entry, struct.from_buffer_copy(params), (sizes,), native.Runtime(device=index))
    return sizes.tolist()


def _call_on(index: int, entry: str, params: ctypes.Structure, tensors: Sequence[Tensor | None]) -> None:
    if index != torch.cuda.current_device():
        # torch restores the previous device without creating a context on it, as cudaSetDevice would.
        with torch.cuda.device(index):
            return _call_on(index, entry, params, tensors)
    stream = torch.cuda.current_stream(index).cuda_stream
    return library().call(entry, params, tensors, _runtime(index, stream))


@functools.lru_cache(maxsize=256)
def _runtime(index: int, stream: int) -> native.Runtime:
    return native.Runtime(None, 0, index, stream)


def _card(index: int) -> str:
    card = torch.cuda.get_device_properties(index)
    return f"{card.name}, sm_{card.major}{card.minor}"
