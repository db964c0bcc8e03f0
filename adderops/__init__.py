"""Fast AdderNet layers for PyTorch."""

from adderops import functional, models
from adderops.acceleration import accelerate
from adderops.adaptive import adaptive_rate, rescale_gradients
from adderops.backends import use_backend
from adderops.checkpoint import load_checkpoint
from adderops.conversion import convert
from adderops.fusion import fuse
from adderops.layers.adder import AdderConv1d, AdderConv2d, AdderLinear
from adderops.layers.ghost import GhostBottleneck, GhostModule, GhostModuleV2
from adderops.layers.norms import StableBatchNorm1d, StableBatchNorm2d
from adderops.quantization import quantize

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
