"""Loss and accuracy on a test set."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from adderops.training.images import Feed
from adderops.training.inputs import Normalise
from adderops.training.team import Team


class Score(NamedTuple):
    loss: float
    top1: float  # in percent
    top5: float


@torch.no_grad()
def score(model: nn.Module, normalise: Normalise, feed: Feed, batch_size: int, team: Team) -> Score:
    """Each image counts once, however many processes share the work."""
    model.eval()
    team.share_buffers(model)
    totals = torch.zeros(3, dtype=torch.float64, device=team.device)
    for pixels, labels in feed.batches(torch.arange(len(feed))[team.rank :: team.size], batch_size):
        logits = model(normalise(pixels))
        hits = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
        hits &= logits.isfinite().all(1, keepdim=True)
        loss = F.cross_entropy(logits, labels, reduction="sum")
        totals += torch.stack([loss.double(), hits[:, 0].sum(), hits.sum()])
    loss_sum, top1, top5 = team.total(totals)
    return Score(loss_sum / len(feed), 100 * top1 / len(feed), 100 * top5 / len(feed))
