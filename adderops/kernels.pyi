# For type checkers in a checkout, where this package is still the top-level kernels/.
from kernels import adder as adder
from kernels import centring as centring
from kernels import ghost as ghost
from kernels import launch as launch
from kernels import quantized as quantized
