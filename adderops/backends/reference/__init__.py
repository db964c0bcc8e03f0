"""The formulas in plain PyTorch, for any device."""

import torch


def describe() -> str:
    return "plain PyTorch, any device"


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    return None
