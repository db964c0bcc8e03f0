"""Reference models, with the papers' key names."""

from adderops.models.catalogue import create, names
from adderops.models.ghost import ghostnet, ghostnet_v2
from adderops.models.plain import lenet5, vgg16, vgg_small
from adderops.models.regnet_x import regnet
from adderops.models.resnet import resnet18, resnet20, resnet32, resnet50, resnet56

__all__ = [
    "create",
    "ghostnet",
    "ghostnet_v2",
    "lenet5",
    "names",
    "regnet",
    "resnet18",
    "resnet20",
    "resnet32",
    "resnet50",
    "resnet56",
    "vgg16",
    "vgg_small",
]
