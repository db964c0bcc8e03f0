"""Fused Ghost layers and other plans on one backend, against float64. Used as `GhostSuite` is."""

import copy
import json

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

import adderops
from adder_models import runs_as_one_plan
from adderops import GhostBottleneck, GhostModule, backends
from adderops.inference.stepwise import Stepwise
from adderops.plan import serial
from adderops.plan.plan import Maps
from ghost_models import randomised
from ghost_suite import LAYOUTS, layouts
from plan_formula import evaluate, random_plan


def block(**changes):
    arguments = {"dw_kernel_size": 5, "stride": 2, "se_ratio": 0.25, **changes}
    return randomised(GhostBottleneck(6, 21, 10, **arguments)).eval()


def assert_near(found, wanted, tolerance=5e-6):
    assert found.shape == wanted.shape
    assert (found.cpu().double() - wanted).norm() <= tolerance * wanted.norm()


def check(model, x, device, dtype=torch.float32, tolerance=5e-6):
    fused = adderops.fuse(model).to(device, dtype)
    assert runs_as_one_plan(fused, x.to(device, dtype))
    found = fused(x.to(device, dtype))
    assert found.dtype == dtype
    # With a global hook every submodule is called, so only torch's operators run.
    with nn.modules.module.register_module_forward_hook(lambda *_: None), torch.no_grad():
        assert_near(found, copy.deepcopy(model).double()(x.double()), tolerance)
    return found


class FusedGhostSuite:
    examples = 30  # of the property test

    @layouts
    @pytest.mark.parametrize("changes", [{}, {"stride": 1, "dw_kernel_size": 3}, {"mode": "attn"}], ids=str)
    def test_bottleneck(self, device, changes, layout):
        x = torch.randn(3, 6, 9, 7).contiguous(memory_format=LAYOUTS[layout])
        assert check(block(**changes), x, device).is_contiguous(memory_format=LAYOUTS[layout])

    def test_random_plans(self, device):
        backend = backends.select(None, torch.device(device), torch.float32)
        for seed in range(self.examples):
            builder, plan = random_plan(seed)
            inputs = builder.inputs(2)
            given = [Maps(tuple(x.shape), x.dtype, False) for x in inputs]
            outputs = [
                Maps((2, *builder.shapes[each]), torch.float32, seed % 2 == 0) for each in plan.outputs
            ]
            data, weights = serial.to_data(plan)
            moved = serial.from_data(
                json.loads(json.dumps(data)), {k: v.to(device) for k, v in weights.items()}
            )
            run = Stepwise(moved, backend, torch.float32).bind(given, outputs)
            for found, wanted in zip(
                run([x.to(device) for x in inputs]), evaluate(plan, inputs), strict=True
            ):
                assert (found.cpu() - wanted).abs().max() <= 3e-5 * max(1, wanted.abs().max()), seed

    def test_identity_shortcut(self, device):
        check(randomised(GhostBottleneck(7, 18, 7)).eval(), torch.randn(2, 7, 5, 6), device)

    @pytest.mark.parametrize(
        ("dtype", "tolerance"),
        [(torch.float64, 1e-12), (torch.float16, 3e-3), (torch.bfloat16, 3e-2)],
        ids=str,
    )
    def test_dtypes(self, device, dtype, tolerance):
        check(block(mode="attn").double(), torch.randn(2, 6, 6, 5), device, dtype, tolerance)

    def test_random_modules(self, device):
        @settings(max_examples=self.examples, suppress_health_check=list(HealthCheck))
        @given(
            st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 9), st.integers(1, 17)),
            st.tuples(
                st.integers(1, 130),
                st.sampled_from((1, 1, 3, 5)),
                st.integers(1, 4),
                st.sampled_from((1, 3, 5, 7)),
                st.integers(1, 3),
                st.sampled_from((None, nn.ReLU, nn.ReLU6, nn.SiLU, nn.Hardswish)),
            ),
            st.sampled_from(tuple(LAYOUTS.values())),
        )
        def each(shape, arguments, layout):
            torch.manual_seed(0)
            model = randomised(GhostModule(shape[1], *arguments)).eval()
            check(model, torch.randn(shape).contiguous(memory_format=layout), device)

        each()

    def test_nan_stays_in_its_sample(self, device):
        x = torch.randn(3, 6, 8, 8)
        x[1, 0, 0, 0] = torch.nan
        spoiled = adderops.fuse(block()).to(device)(x.to(device)).isnan()
        assert spoiled.flatten(1).any(1).tolist() == [False, True, False]

    def test_empty_batch(self, device):
        assert adderops.fuse(block()).to(device)(torch.ones(0, 6, 8, 7, device=device)).shape == (0, 10, 4, 4)
