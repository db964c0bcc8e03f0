"""Short textbook runs on the `mnist` fixture, whose last 2,000 images are the test set."""

import torch
import torch.nn.functional as F
from torch import nn

TRAINING = 8000


def cnn(layer=nn.Conv2d):
    """The first and last layers are ordinary."""
    parts = [nn.Conv2d(1, 16, 3, 1, 1), nn.BatchNorm2d(16), nn.ReLU()]
    for inputs, outputs, stride in ((16, 32, 2), (32, 32, 1), (32, 64, 2)):
        parts += layer(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()
    return nn.Sequential(*parts, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def train(model, optimizer, data, steps, size=32, schedule=None):
    images, labels = data
    model.train()
    for batch in torch.randint(TRAINING, (steps, size)):
        optimizer.zero_grad()
        F.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
        if schedule is not None:
            schedule.step()


@torch.no_grad()
def top1(model, data):
    images, labels = (each[TRAINING:] for each in data)
    return 100 * (model.eval()(images).argmax(1) == labels).float().mean().item()
