"""The Ghost operator, whose interface adderops.kernels has as it is."""

import torch

from adderops.kernels import ghost

TRACKED = torch.float32, torch.float16, torch.bfloat16

forward, backward, gate = ghost.forward, ghost.backward, ghost.gate
