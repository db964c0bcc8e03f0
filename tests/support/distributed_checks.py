"""What test_distributed.py runs under torchrun. Each rank writes the outcome of every check to a file."""

import copy
import json
import sys
import traceback
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import ddp_zero_hook, default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import adderops
from networks import batch, loss, network

SGD = {"lr": 0.1, "momentum": 0.9}


def frozen():
    return network(dtype=torch.float64, frozen_norms=True)


def train(model, optimizer=None, whole_batch=False):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), **SGD)
    data = [each if whole_batch else each.chunk(2)[dist.get_rank()] for each in batch(dtype=torch.float64)]
    for _ in range(2):
        optimizer.zero_grad()
        loss(model, *data).backward()
        optimizer.step()
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]


def assert_steps_of_one_large_batch(parameters):
    assert_close(parameters, train(frozen(), whole_batch=True))


def ddp_replicas_stay_identical():
    parameters = torch.nn.utils.parameters_to_vector(train(DistributedDataParallel(network().double())))
    gathered = [torch.empty_like(parameters) for _ in range(2)]
    dist.all_gather(gathered, parameters.detach())
    assert torch.equal(*gathered)


def ddp():
    for backend in ("reference", "cpu"):
        with adderops.use_backend(backend):
            model = DistributedDataParallel(frozen(), gradient_as_bucket_view=True)
            model.register_comm_hook(None, default_hooks.allreduce_hook)
            assert_steps_of_one_large_batch(train(model))


def zero():
    model = DistributedDataParallel(frozen())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, **SGD)
    assert_steps_of_one_large_batch(train(model, optimizer))


def zero_inside_backward_is_refused():
    model = DistributedDataParallel(frozen())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, overlap_with_ddp=True, **SGD)
    with mock.patch.object(dist, "get_backend", return_value="nccl"):  # torch offers the hook on no other
        hook = ddp_zero_hook.hook_with_zero_step(default_hooks.allreduce_hook, model, optimizer)
    model.register_comm_hook(None, hook)
    with pytest.raises(RuntimeError, match="overlap_with_ddp=False"):
        train(model, optimizer)


def sharded():
    model, mesh = frozen(), init_device_mesh("cpu", (2,))
    for module in (model[1], model[3], model):
        fully_shard(module, mesh=mesh)
    assert_steps_of_one_large_batch(train(model))


def sharded_running_means_follow_each_step():
    for parametrized in (False, True):
        torch.manual_seed(0)
        model = torch.nn.Sequential(adderops.AdderConv2d(16, 5, 3), torch.nn.BatchNorm2d(5))
        if parametrized:
            torch.nn.utils.parametrizations.weight_norm(model[0])
        whole, x = copy.deepcopy(model), torch.randn(8, 16, 5, 5)
        for module in (model[0], model):
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
        for each in (model, whole):
            optimizer = torch.optim.SGD(each.parameters(), 0.1, weight_decay=1)
            for _ in range(2):
                each(x).sin().sum().backward()
                optimizer.step()
        assert_close(model[1].running_mean, whole[1].running_mean, atol=1e-2, rtol=0)


def flat_parameters_are_refused():
    for use_orig_params in (False, True):
        wrap = {"device_id": torch.device("cpu"), "use_orig_params": use_orig_params}
        model = frozen()
        raw = copy.deepcopy(model)
        with pytest.raises(RuntimeError, match="fully_shard"):
            train(FullyShardedDataParallel(model, **wrap))
        raw[1].eta = raw[5].eta = raw[8].eta = None
        assert all(p.isfinite().all() for p in train(FullyShardedDataParallel(raw, **wrap)))


CHECKS = (
    ddp_replicas_stay_identical,
    ddp,
    zero,
    sharded,
    sharded_running_means_follow_each_step,
    flat_parameters_are_refused,
    zero_inside_backward_is_refused,
)


def main(folder):
    dist.init_process_group("gloo")
    outcomes = {}
    for check in CHECKS:
        try:
            check()
            outcomes[check.__name__] = "passed"
        except (Exception, pytest.fail.Exception):
            outcomes[check.__name__] = traceback.format_exc()
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
