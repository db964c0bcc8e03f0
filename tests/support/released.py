"""A small network with every kind of layer, in each form that a user can store.

Run as a script under a release, it writes that release's fixtures: `python tests/support/released.py FOLDER`.
"""

import sys
from pathlib import Path

import torch
from torch import nn

import adderops
from adderops.models.resnet import BasicBlock

INPUT = torch.arange(4 * 3 * 6 * 6).mul(0.7).sin().view(4, 3, 6, 6)
FORMS = {
    "plain": lambda model: model,
    "fused": adderops.fuse,
    "quantized": lambda model: adderops.quantize(model, [INPUT]),
}


def network(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(
        adderops.GhostModule(3, 4, 3),
        adderops.GhostBottleneck(4, 8, 4, se_ratio=0.5),
        nn.Sequential(BasicBlock(4, 6, 2, "adder"), BasicBlock(6, 6, 1, "adder")),
        nn.MaxPool2d(2, 1),
        adderops.AdderConv2d(6, 4, 1),
        nn.GroupNorm(4, 4),
        nn.Flatten(2),
        adderops.AdderConv1d(4, 4, 2),
        nn.BatchNorm1d(4),
        nn.Flatten(),
        adderops.AdderLinear(12, 5),
        adderops.StableBatchNorm1d(5),
    )
    torch.optim.swa_utils.update_bn([torch.randn(64, 3, 6, 6)], model)
    return model.eval()


def narrowed(form, seed):
    """In bfloat16, where only 0.2.0's copies of the norms kept their precision. It also has attention."""
    torch.manual_seed(seed)
    model = nn.Sequential(adderops.GhostBottleneck(3, 6, 4, mode="attn"), BasicBlock(4, 4, 1, "adder"))
    model[1].conv1.bias = nn.Parameter(torch.randn(4) + 300)
    torch.optim.swa_utils.update_bn([torch.randn(64, 3, 6, 6)], model)
    return FORMS[form](model.eval()).bfloat16()


def called_twice(seed):
    """0.2.0 fitted a range to each call. At 4 bits another range gives other results."""
    torch.manual_seed(seed)
    layer = adderops.AdderConv2d(3, 3, 3, padding=1)
    model = nn.Sequential(layer, nn.BatchNorm2d(3), nn.ReLU(), layer, nn.BatchNorm2d(3))
    torch.optim.swa_utils.update_bn([torch.randn(64, 3, 6, 6)], model)
    return adderops.quantize(model.eval(), [INPUT], bits=4)


def write_special_cases(folder):
    model = called_twice(0)
    torch.save(
        {"state": model.state_dict(), "model": model, "output": model(INPUT).detach()}, folder / "twice.pt"
    )
    for form in ("fused", "quantized"):
        model = narrowed(form, 0)
        stored = {"state": model.state_dict(), "model": model, "output": model(INPUT.bfloat16()).detach()}
        torch.save(stored, folder / f"{form}_bfloat16.pt")


def write(folder):
    folder.mkdir(parents=True)
    for name, change in FORMS.items():
        model = change(network(0))
        torch.save(
            {"state": model.state_dict(), "output": model(INPUT).detach()}, folder / f"{name}_state.pt"
        )
        torch.save(model, folder / f"{name}_model.pt")
        program = torch.export.export(model, (INPUT,))
        for node in program.graph.nodes:  # which names files of the machine
            node.meta.pop("stack_trace", None)
        torch.export.save(program, folder / f"{name}_program.pt2")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
    write_special_cases(Path(sys.argv[1]))
