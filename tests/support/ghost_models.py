"""Helpers for the tests of Ghost layers and models."""

import torch
from torch import nn


def randomised(model):
    """Gives every norm parameters and running statistics that matter."""
    with torch.no_grad():
        for norm in model.modules():
            if isinstance(norm, nn.modules.batchnorm._BatchNorm):
                if norm.affine:
                    norm.weight.uniform_(0.5, 1.5)
                    norm.bias.normal_(0, 0.3)
                if norm.running_mean is not None:
                    norm.running_mean.normal_(0, 0.2)
                    norm.running_var.uniform_(0.5, 1.5)
    return model


def step(model, x, call=None):
    """The output, all gradients and all buffers after one forward and backward pass."""
    model.zero_grad()
    x = x.clone().requires_grad_()
    y = (model if call is None else call)(x)
    y.backward(torch.arange(y.numel(), dtype=y.dtype, device=y.device).cos().view(y.shape))
    gradients = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    return {"output": y.detach(), "input": x.grad, **gradients, **dict(model.named_buffers())}


def assert_same_step(ours, theirs, x, tolerance=1e-9, call=None):
    torch.testing.assert_close(step(ours, x, call), step(theirs, x), rtol=tolerance, atol=tolerance)


def operators(function, *args):
    """The names of the operators that a call dispatches."""
    names = []

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            names.append(operator.name())
            return operator(*args, **kwargs or {})

    with Recorder():
        function(*args)
    return names
