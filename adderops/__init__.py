"""Fast AdderNet layers for PyTorch."""

from adderops import functional, models
from adderops.adaptive import adaptive_rate, rescale_gradients
from adderops.backends import use_backend
from adderops.checkpoint import load_checkpoint
from adderops.layers.adder import AdderConv2d

__all__ = [
    "AdderConv2d",
    "adaptive_rate",
    "functional",
    "load_checkpoint",
    "models",
    "rescale_gradients",
    "use_backend",
]
