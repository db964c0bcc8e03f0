"""Reference models, with the papers' key names."""

from adderops.models.ghost import ghostnet, ghostnet_v2
from adderops.models.resnet import resnet20, resnet50

__all__ = ["ghostnet", "ghostnet_v2", "resnet20", "resnet50"]
