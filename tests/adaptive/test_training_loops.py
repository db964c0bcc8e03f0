"""Ordinary training loops, with nothing in them for adder layers, against one plain float32 batch."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint_sequential

import adderops
import plain
from adderops import AdderConv2d
from formula import relative_error
from networks import adder_weights, batch, loss, network
from placements import on_every_backend, on_fast_backends

OPTIMIZERS = {
    "SGD": lambda parameters, **form: torch.optim.SGD(parameters, 0.1, momentum=0.9, **form),
    "AdamW": lambda parameters, **form: torch.optim.AdamW(parameters, 0.01, **form),
}
FORMS = {"plain": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}
every_optimizer = pytest.mark.parametrize("kind", OPTIMIZERS)
every_form = pytest.mark.parametrize("form", FORMS)


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).cpu().double()


class Run:
    def __init__(self, device, kind, form="plain"):
        self.model = network(device, frozen_norms=True)
        self.optimizer = OPTIMIZERS[kind](self.model.parameters(), **FORMS[form])
        self.images, self.labels = batch(device=device)
        self.start = flat(self.model.parameters())

    def loss(self, part=slice(None), penalty=0.0, checkpointing=None, dtype=None):
        def model(images):
            if checkpointing is None:
                return self.model(images)
            reentrant = checkpointing == "reentrant"
            return checkpoint_sequential(self.model, 3, images.requires_grad_(), use_reentrant=reentrant)

        with torch.autocast(self.images.device.type, dtype, enabled=dtype is not None):
            value = loss(model, self.images[part], self.labels[part])
        return value + penalty * sum(p.square().sum() for p in self.model.parameters())

    def assert_moved_as(self, expected, tolerance):
        # AdamW's step hides a gradient's scale, which its first moment shows.
        for ours, theirs in zip(adder_weights(self.model), adder_weights(expected.model), strict=True):
            name = "exp_avg" if "exp_avg" in self.optimizer.state[ours] else "momentum_buffer"
            moments = self.optimizer.state[ours][name], expected.optimizer.state[theirs][name]
            assert relative_error(moments[0], moments[1].cpu()) < tolerance
        moves = [flat(run.model.parameters()) - run.start for run in (self, expected)]
        # AdamW takes a whole step the other way wherever rounding flips a small gradient's sign.
        assert relative_error(*moves) < (tolerance**0.5 if name == "exp_avg" else tolerance)


def plain_step(device, kind, penalty=0.0, clip=False):
    """With the adaptive rate written out, and switched off in the layers."""
    run = Run(device, kind)
    run.loss(penalty=penalty).backward()
    if clip:
        assert nn.utils.clip_grad_norm_(run.model.parameters(), 0.1) > 0.1
    for weight in adder_weights(run.model):
        adderops.adaptive_rate(weight, None)
        weight.grad = plain.rescaled(weight.grad)
    if kind == "AdamW":  # whose rate for adder weights rises to the limit, and whose decay stays as it is
        (group,), weights = run.optimizer.param_groups, adder_weights(run.model)
        group["params"] = [each for each in group["params"] if each not in set(weights)]
        run.optimizer.add_param_group({"params": weights, "lr": 0.3, "weight_decay": 0.01 / 30})
    run.optimizer.step()
    return run


# How close a step comes to float32's, for each autocast dtype.
PRECISIONS = {"float32": (None, 1e-4), "float16": (torch.float16, 0.05), "bfloat16": (torch.bfloat16, 0.2)}
LOOPS = {
    "simple": {},
    "clipping": {"clip": True},
    "penalty": {"penalty": 1e-2},
    "accumulation": {"parts": 2},
    "checkpointing": {"checkpointing": "non-reentrant"},
    "everything": {"clip": True, "penalty": 1e-2, "parts": 4, "checkpointing": "reentrant"},
}


def check_scaled_step(device, kind, form, precision, clip=False, penalty=0.0, parts=1, checkpointing=None):
    dtype, tolerance = PRECISIONS[precision]
    run, scaler = Run(device, kind, form), torch.amp.GradScaler(device, init_scale=1024)
    for first in range(parts):
        scaler.scale(run.loss(slice(first, None, parts), penalty, checkpointing, dtype) / parts).backward()
    if clip:
        scaler.unscale_(run.optimizer)
        nn.utils.clip_grad_norm_(run.model.parameters(), 0.1)
    scaler.step(run.optimizer)
    run.assert_moved_as(plain_step(device, kind, penalty, clip), tolerance)


@on_fast_backends
@every_optimizer
@every_form
@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("loop", LOOPS)
def test_grad_scaler(device, kind, form, precision, loop):
    check_scaled_step(device, kind, form, precision, **LOOPS[loop])


@on_every_backend
@pytest.mark.parametrize("precision", PRECISIONS)
def test_every_precision(device, precision):
    check_scaled_step(device, "SGD", "fused", precision, **LOOPS["everything"])


@on_every_backend
@every_optimizer
@every_form
def test_overflow_skips_the_step(device, kind, form):
    run, scaler = Run(device, kind, form), torch.amp.GradScaler(device, init_scale=2.0**40)
    scaler.scale(run.loss(dtype=torch.float16)).backward()
    assert not any(weight.grad.isfinite().all() for weight in adder_weights(run.model))
    scaler.step(run.optimizer)
    scaler.update()
    assert torch.equal(flat(run.model.parameters()), run.start)
    assert scaler.get_scale() == 2.0**39


@on_fast_backends
@every_optimizer
@every_form
@pytest.mark.parametrize("by_name", [False, True])
def test_closure(device, kind, form, by_name):
    run = Run(device, kind, form)

    def closure():
        run.optimizer.zero_grad()
        run.loss().backward()
        return 7

    assert (run.optimizer.step(closure=closure) if by_name else run.optimizer.step(closure)) == 7
    run.assert_moved_as(plain_step(device, kind), 1e-4)


@on_every_backend
@pytest.mark.parametrize("parameters", [torch.float32, torch.bfloat16])
def test_autocast_returns_float32(device, parameters):
    layer = AdderConv2d(3, 4, 3, device=device, dtype=parameters)
    input = torch.randn(2, 3, 5, 5, device=device).bfloat16()
    with torch.autocast(device, torch.bfloat16):
        output = layer(input)
    output.sum().backward()
    assert_close(output, plain.adder_conv2d(input.float(), layer.weight.float()))
    assert layer.weight.grad.dtype == parameters


@on_fast_backends
def test_the_authors_checkpoint_keeps_its_accuracy_under_bfloat16(device, data, cifar10):
    model = adderops.models.resnet20().to(device, memory_format=torch.channels_last).eval()
    adderops.load_checkpoint(model, data / "ResNet20-AdderNet.pth")
    images, labels = cifar10(1500)
    correct = []
    for narrow in (False, True):
        with torch.inference_mode(), torch.autocast(device, torch.bfloat16, enabled=narrow):
            answers = torch.cat([model(part.to(device)).argmax(1).cpu() for part in images.split(16)])
        correct.append((answers == labels).sum().item())
    assert correct[0] > 0.9 * len(labels)
    assert abs(correct[1] - correct[0]) <= 0.005 * len(labels)
