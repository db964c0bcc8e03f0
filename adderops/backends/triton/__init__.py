"""The Triton kernels of adderops.kernels, which CUDA builds of torch can compile without nvcc."""

import functools

import torch

# The oldest that our kernels are known to compile for: a V100.
MIN_CAPABILITY = (7, 0)
# The oldest that Triton itself promises. A card between the two gets a trial.
_PROMISED_CAPABILITY = (8, 0)


def describe() -> str:
    if reason := refusal(torch.device("cpu" if _interpreted() else "cuda"), torch.float32):
        return f"missing: {reason}"
    import triton

    return f"Triton {triton.__version__}, {'interpreted' if _interpreted() else torch.cuda.get_device_name()}"


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    if reason := _import_error():
        return reason
    if _interpreted() and device.type in ("cpu", "cuda"):
        return None
    if device.type != "cuda":
        return "it takes CUDA tensors, and CPU tensors only under TRITON_INTERPRET=1"
    if torch.version.cuda is None or not torch.cuda.is_available():
        return "torch finds no NVIDIA GPU"
    if (capability := torch.cuda.get_device_capability(device)) < MIN_CAPABILITY:
        return "the kernels need compute capability {}.{}, and this GPU has {}.{}".format(
            *MIN_CAPABILITY, *capability
        )
    if reason := _launcher_error():
        return reason
    if capability >= _PROMISED_CAPABILITY:
        return None
    from adderops.backends.triton import trial

    return trial.compiler_error(*capability)


@functools.cache
def _launcher_error() -> str | None:
    import triton

    try:
        triton.runtime.driver.active  # noqa: B018 (compiles and loads a C module)
    except Exception as error:
        return (
            "Triton cannot build its launcher, which needs gcc or clang, Python's headers (python3-dev) and "
            f"the driver's libcuda.so.1 ({type(error).__name__}: {error})"
        )
    return None


@functools.cache
def _import_error() -> str | None:
    try:
        import triton  # noqa: F401
    except ImportError as error:
        return f"Triton cannot be imported ({error}); CUDA builds of torch for Linux include it"
    return None


@functools.cache
def _interpreted() -> bool:
    """Triton reads TRITON_INTERPRET as it defines a kernel, so setting it after the import has no effect."""
    if _import_error():
        return False
    import triton

    return not isinstance(triton.language.sum, triton.JITFunction)
