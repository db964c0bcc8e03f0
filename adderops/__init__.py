"""Fast AdderNet and GhostNet layers for PyTorch."""

import importlib.util
import warnings

from adderops import functional, migrations, models  # noqa: F401 (old pickles need the migrations)
from adderops.acceleration import accelerate
from adderops.adaptive import adaptive_rate, rescale_gradients
from adderops.backends import use_backend
from adderops.checkpoints.checkpoint import load_checkpoint
from adderops.conversion import convert
from adderops.inference import fuse
from adderops.layers.adder import AdderConv1d, AdderConv2d, AdderLinear
from adderops.layers.ghost import GhostBottleneck, GhostModule, GhostModuleV2
from adderops.layers.norms import StableBatchNorm1d, StableBatchNorm2d
from adderops.quantization import quantize

__version__ = "0.3.0"

__all__ = [
    "AdderConv1d",
    "AdderConv2d",
    "AdderLinear",
    "GhostBottleneck",
    "GhostModule",
    "GhostModuleV2",
    "StableBatchNorm1d",
    "StableBatchNorm2d",
    "accelerate",
    "adaptive_rate",
    "convert",
    "functional",
    "fuse",
    "load_checkpoint",
    "models",
    "quantize",
    "rescale_gradients",
    "use_backend",
]

# Python prefers the working directory, so in a clone it passes over the copy that `pip install .` built.
if importlib.util.find_spec("adderops.kernels") is None:
    warnings.warn(
        f"adderops was imported from the source folder {__path__[0]}, without the kernels that installing "
        "adds. Start Python in another folder, or install this one with `pip install -e .`",
        stacklevel=2,
    )
