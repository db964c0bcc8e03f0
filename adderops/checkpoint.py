"""Loading weights from a file."""

import os

import torch
from torch import nn
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present


def load_checkpoint(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Load a state dict, ours or the AdderNet authors', strictly. Only tensors are ever unpickled."""
    state = torch.load(path, map_location="cpu", weights_only=True)
    consume_prefix_in_state_dict_if_present(state, "module.")
    model.load_state_dict(state)
