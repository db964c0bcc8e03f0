"""Small models to which `convert` gives another structure than adderops 0.2.0 did.

Run with that release on the path, this writes the fixtures: `python convert_models.py FOLDER`.
"""

import sys
from pathlib import Path

import torch
from timm.layers.norm_act import FrozenBatchNormAct2d
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

import adderops


def conv(outputs=3):
    return nn.Conv2d(3, outputs, 1)


class Detector(nn.Module):
    """Frozen norms, a residual, and two heads on two levels, in a `forward` that torch.fx cannot trace."""

    def __init__(self):
        super().__init__()
        self.stem = conv()
        self.body = nn.Sequential(conv(), FrozenBatchNorm2d(3), nn.ReLU(), conv(), FrozenBatchNormAct2d(3))
        self.classes, self.boxes = conv(2), conv(4)
        self.alias = self.classes

    def forward(self, x):
        if x.dim() != 4:
            raise ValueError("expected images")
        x = self.stem(x)
        x = x + self.body(x)
        levels = x, x[..., ::2, ::2]
        return torch.cat([head(each).flatten(1) for each in levels for head in (self.classes, self.boxes)], 1)


class NormedHeads(nn.Module):
    """Both structures have the same layers' keys."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(conv(), conv(), nn.BatchNorm2d(3), nn.ReLU())
        self.first, self.norm, self.second = conv(), nn.BatchNorm2d(3), conv()

    def forward(self, x):
        x = self.body(x)
        return torch.cat([self.norm(self.first(x)).relu(), self.second(x)], 1)


class LinearHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 3), nn.ReLU())
        self.heads = nn.ModuleList(nn.Linear(3, 2) for _ in range(2))

    def forward(self, x):
        x = self.body(x)
        return torch.cat([head(x) for head in self.heads], -1)


def decoder():
    """Its last convolution is no output layer."""
    return nn.Sequential(conv(), conv(), nn.ReLU(), conv(), nn.ReLU(), nn.ConvTranspose2d(3, 1, 2))


def headless_ghost():
    """Today its last Ghost module has no adder layer, and `fuse` makes a program of it."""
    return nn.Sequential(conv(4), nn.ReLU(), adderops.GhostModule(4, 4), adderops.GhostModule(4, 4))


def unchanged():
    return nn.Sequential(conv(), conv(), nn.ReLU(), nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 2))


MODELS = {
    each.__name__: each for each in (Detector, NormedHeads, LinearHeads, decoder, headless_ghost, unchanged)
}
INPUT = torch.linspace(0, 1000, 4 * 48).sin().view(4, 3, 4, 4)
STAGES = {
    "converted": lambda model: model,
    "fused": adderops.fuse,
    "quantized": lambda model: adderops.quantize(model, INPUT),
}


@torch.no_grad()
def write(folder):
    torch.manual_seed(0)
    saved = {}
    for name, make in MODELS.items():
        model = adderops.convert(make(), report=None)
        for key, value in model.state_dict().items():
            if value.dim() == 1 and "running" not in key:
                value.uniform_(0.5, 1.5)
        torch.optim.swa_utils.update_bn([INPUT], model)
        for stage, finish in STAGES.items():
            finished = finish(model.eval())
            saved[name, stage] = finished.state_dict(), finished(INPUT)
    torch.save(saved, folder / "converted_0.2.0_states.pt")
    torch.save(model, folder / "converted_0.2.0_model.pt")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
