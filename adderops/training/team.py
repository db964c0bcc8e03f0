"""The processes that train together: this one alone, or those that torchrun started."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn


class Team(NamedTuple):
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, value: Any) -> Any:
        """The leader's value."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box)
        return box[0]

    def share_buffers(self, model: nn.Module) -> None:
        if self.size > 1:
            for buffer in model.buffers():
                dist.broadcast(buffer, 0)

    def total(self, tensor: Tensor) -> list[float]:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor.tolist()


def choose_device(name: str | None) -> torch.device:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cpu":
        return torch.device(name)
    kind, _, number = name.partition(":")
    if kind != "cuda" or (number and not number.isdecimal()):
        raise ValueError(f"--device must be cpu, cuda or cuda:N, got {name!r}")
    index = int(number or os.environ.get("LOCAL_RANK", "0"))
    if index >= (count := torch.cuda.device_count()):
        raise ValueError(f"cannot use cuda:{index}: torch sees {count} GPUs")
    torch.cuda.set_device(index)
    return torch.device(kind, index)


@contextlib.contextmanager
def assembled(device: torch.device) -> Iterator[Team]:
    if not dist.is_available() or not dist.is_torchelastic_launched():
        yield Team(device)
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield Team(device, dist.get_rank(), dist.get_world_size())
        # A process that exits right after a collective aborts if gloo's thread is still freeing its tensors.
        dist.barrier()
    finally:
        dist.destroy_process_group()
