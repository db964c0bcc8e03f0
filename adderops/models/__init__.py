"""Reference models, with the papers' key names."""

from adderops.models.resnet import resnet20

__all__ = ["resnet20"]
