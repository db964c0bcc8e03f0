import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import adderops
from adderops import models
from adderops.models import catalogue
from adderops.models.counts import count_layers, weighted_layers


def on_meta(name, layer=None, **options):
    size = catalogue.entry(name).image_size
    with torch.device("meta"):
        image = torch.empty(1 if name == "lenet5" else 3, size, size)
        return models.create(name, layer, **options).eval(), image


def totals(name, layer=None):
    """Parameters and terms, in millions."""
    model, image = on_meta(name, layer)
    terms = sum(count.terms for count in count_layers(model, image))
    return sum(parameter.numel() for parameter in model.parameters()) / 1e6, terms / 1e6


def test_every_listed_name_is_a_function():
    assert set(models.names()) == set(models.__all__) - {"create", "names"}


@pytest.mark.parametrize("layer", ["adder", "conv", "ghost"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("lenet5", {"in_channels": 3}),
        ("resnet20", {}),
        ("regnet", {"depth": 4, "w0": 16, "wa": 16, "wm": 2, "group_width": 8}),
    ],
)
def test_every_parameter_gets_a_gradient(name, options, layer):
    model = models.create(name, layer, num_classes=7, **options)
    logits = model(torch.randn(4, 3, 32, 32))
    assert logits.shape == (4, 7)
    F.cross_entropy(logits, torch.arange(4)).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert all(each.weight.grad.any() for each in weighted_layers(model).values())


@pytest.mark.parametrize("name", [name for name in models.names() if "ghost" not in name])
def test_twins_have_the_same_keys_and_only_the_ends_stay_ordinary(name):
    adder, conv = (on_meta(name, layer)[0] for layer in ("adder", "conv"))
    shapes = [{key: value.shape for key, value in model.state_dict().items()} for model in (adder, conv)]
    assert shapes[0] == shapes[1]
    ordinary = [type(layer) in (nn.Conv2d, nn.Linear) for layer in weighted_layers(adder).values()]
    assert not any(ordinary[1:-1])
    assert ordinary[0] == ordinary[-1] == (name != "lenet5")


def test_lenet5_has_the_papers_widths():
    counts = count_layers(*on_meta("lenet5"))
    assert [count.output for count in counts] == [(6, 28, 28), (16, 10, 10), (120,), (84,), (10,)]
    assert sum(count.multiplications for count in counts) == 0
    assert sum(count.additions for count in counts) == 2 * (117_600 + 240_000 + 48_000 + 10_080 + 840)


@pytest.mark.parametrize(
    ("name", "layer", "parameters", "terms", "tolerance"),
    [
        ("resnet20", "adder", 0.27, 41.17, 0.01),
        ("resnet56", "conv", 0.85, 125, 0.01),
        ("resnet56", "ghost", 0.43, 63, 0.05),
        ("vgg16", "conv", 15, 313, 0.01),
        ("vgg16", "ghost", 7.7, 158, 0.02),
        ("resnet50", "adder", 25.6, 4100, 0.01),
        ("ghostnet", None, 5.2, 141, 0.01),
    ],
)
def test_counts_are_the_papers(name, layer, parameters, terms, tolerance):
    assert totals(name, layer) == pytest.approx((parameters, terms), rel=tolerance)


@pytest.mark.parametrize("name", ["vgg_small", "resnet32"])
def test_terms_are_torchs_multiply_adds(name):
    model, image = on_meta(name, "conv")
    with FlopCounterMode(display=False) as counter:
        model(image[None])
    assert totals(name, "adder")[1] == counter.get_total_flops() / 2e6


@pytest.mark.parametrize(
    ("size", "design"),
    [
        ("400mf", (22, 24, 24.48, 2.54, 16)),
        ("800mf", (16, 56, 35.73, 2.28, 16)),
        ("1_6gf", (18, 80, 34.01, 2.25, 24)),
        ("3_2gf", (25, 88, 26.31, 2.25, 48)),
        ("8gf", (23, 80, 49.56, 2.88, 120)),
        ("16gf", (22, 216, 55.59, 2.1, 128)),
        ("32gf", (23, 320, 69.86, 2.0, 168)),
    ],
)
def test_regnet_has_torchvisions_parameters(size, design):
    with torch.device("meta"):
        ours = models.regnet(1000, "conv", *design)
    depth, w_0, w_a, w_m, group_width = design
    blocks = torchvision.models.regnet.BlockParams.from_init_params(depth, w_0, w_a, w_m, group_width)
    stages = [(len(stage), stage[0].f.c[0].out_channels) for stage in ours.trunk_output]
    assert stages == list(zip(blocks.depths, blocks.widths, strict=True))
    published = torchvision.models.get_model_weights(f"regnet_x_{size}").DEFAULT.meta["num_params"]
    assert sum(parameter.numel() for parameter in ours.parameters()) == published


def test_regnet_takes_torchvisions_weights():
    theirs, ours = torchvision.models.regnet_x_400mf(num_classes=5), models.regnet(5, "conv")
    ours.load_state_dict(theirs.state_dict())
    images = torch.randn(2, 3, 64, 64)
    with torch.no_grad():
        torch.testing.assert_close(ours(images), theirs(images))


def test_resnet18_has_torchvisions_body():
    with torch.device("meta"):
        states = [model.state_dict() for model in (models.resnet18(), torchvision.models.resnet18())]
    ours, theirs = ({k: v.shape for k, v in s.items() if not k.startswith(("fc", "bn2"))} for s in states)
    assert ours == theirs


@pytest.mark.parametrize(("name", "options"), [("lenet5", {"in_channels": 3}), ("regnet", {"depth": 4})])
def test_ghost_forms_without_padding_or_with_groups_fuse(name, options):
    model = models.create(name, "ghost", **options).eval()
    images = torch.randn(2, 3, 32, 32)
    with torch.no_grad():
        torch.testing.assert_close(adderops.fuse(model)(images), model(images), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("resnet21", {}, "unknown model 'resnet21'"),
        ("resnet20", {"layer": "Adder"}, "layer must be one of"),
        ("resnet20", {"depth": 3}, "no option 'depth'"),
        ("ghostnet", {"layer": "adder"}, "Ghost layers only"),
        ("regnet", {"wm": 1}, "wm > 1"),
        ("regnet", {"layer": "ghost", "group_width": 1}, "must be even"),
    ],
)
def test_bad_requests(name, options, message):
    with pytest.raises(ValueError, match=message):
        models.create(name, **options)
