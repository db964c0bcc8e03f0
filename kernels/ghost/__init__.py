"""The Ghost operator, and gates. Each entry point fills `out`, on its device's current stream."""

from .gate import gate
from .passes import backward, forward

__all__ = ["backward", "forward", "gate"]
