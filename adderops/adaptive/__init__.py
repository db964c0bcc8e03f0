"""AdderNet's adaptive learning rate, applied just before every torch.optim step.

Rescaling inside backward would erase GradScaler's factor and bend accumulation, clipping and DDP, so
`.grad` stays raw until the step.
"""

from adderops.adaptive import hook
from adderops.adaptive.marks import AdaptiveRateModule, adaptive_rate, check_eta
from adderops.adaptive.rescaling import rescale_gradients

__all__ = ["AdaptiveRateModule", "adaptive_rate", "check_eta", "rescale_gradients"]

hook.register()
