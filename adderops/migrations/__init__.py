"""Opens the fused and quantized models that 0.2.0 stored: state dicts, pickles and exported programs.

That release kept a copy of each merged norm under its adder layer, and each Ghost module as a program with
two flat weights. Today a fused model has the modules and keys of its source.
"""

from adderops.migrations import pickles  # noqa: F401 (registers the old names)
from adderops.migrations.states import accept_released_states

__all__ = ["accept_released_states"]
