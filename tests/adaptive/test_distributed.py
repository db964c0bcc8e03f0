"""Two gloo processes on the loopback interface. One launch serves every check, since starting is the cost."""

import json
import os
import subprocess
import sys

import pytest

import distributed_checks


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--rdzv-conf=is_host=1"]
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    subprocess.run([*torchrun, *rendezvous, distributed_checks.__file__, folder], env=environment, check=True)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("check", [check.__name__ for check in distributed_checks.CHECKS])
def test_two_ranks(outcomes, check):
    for of_rank in outcomes:
        if of_rank[check] != "passed":
            pytest.fail(of_rank[check], pytrace=False)
