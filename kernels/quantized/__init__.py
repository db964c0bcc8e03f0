"""Quantized adder convolution: out = act((bias - Σ |level(x) - w| / gain)·scale + shift + residual)."""

from . import direct, tiled
from .terms import Finish

__all__ = ["Finish", "direct", "tiled"]
