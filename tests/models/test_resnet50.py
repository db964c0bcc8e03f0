import torch
import torchvision
from torch import nn

import adderops


def test_the_conv_twin_is_torchvisions_network_with_the_authors_head():
    theirs, ours = torchvision.models.resnet50(num_classes=7), adderops.models.resnet50(7, layer="conv")
    state = theirs.state_dict()
    state["fc.weight"] = state["fc.weight"][:, :, None, None]
    ours.load_state_dict(state | nn.BatchNorm2d(7).state_dict(prefix="bn2."))
    images = torch.randn(3, 3, 40, 40)
    with torch.no_grad():
        expected = nn.BatchNorm1d(7)(theirs(images))
        torch.testing.assert_close(ours(images), expected, atol=1e-3, rtol=0)


def test_every_block_and_shortcut_is_an_adder_layer():
    with torch.device("meta"):
        model = adderops.models.resnet50()
        assert model(torch.empty(2, 3, 224, 224)).shape == (2, 1000)
    assert [name for name, module in model.named_modules() if type(module) is nn.Conv2d] == ["conv1", "fc"]
    assert sum(isinstance(module, adderops.AdderConv2d) for module in model.modules()) == 52
