"""A small network with every kind of layer, for tests of whole training loops."""

import torch
from torch import nn

from adderops import AdderConv1d, AdderConv2d, AdderLinear, GhostBottleneck, GhostModule


def batch(size=8, device="cpu", dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    images = torch.randn(size, 3, 6, 6, generator=generator)
    return images.to(device, dtype), torch.randint(3, (size,), generator=generator).to(device)


def network(device="cpu", dtype=torch.float32, frozen_norms=False):
    """The same weights each time. Frozen norms hold one batch's statistics, so samples are independent."""
    torch.manual_seed(0)
    model = nn.Sequential(
        GhostModule(3, 6, 3),
        AdderConv2d(6, 8, 3, 2, 1, bias=False),
        nn.BatchNorm2d(8),
        GhostBottleneck(8, 8, 8),
        nn.Flatten(2),
        AdderConv1d(8, 4, 3, bias=False),
        nn.BatchNorm1d(4),
        nn.Flatten(),
        AdderLinear(28, 5, bias=False),
        nn.BatchNorm1d(5),
        nn.Linear(5, 3),
    ).to(device, dtype)
    if frozen_norms:
        torch.optim.swa_utils.update_bn([batch(32, device, dtype)], model)
        model.eval()
    return model


def adder_weights(model):
    return [model[index].weight for index in (1, 5, 8)]


def loss(model, images, labels):
    return nn.functional.cross_entropy(model(images), labels)
