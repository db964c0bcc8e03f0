"""`adderops summary`."""

import argparse
from typing import Any

import torch

from adderops.commands import shared
from adderops.models import catalogue
from adderops.models.counts import count_layers
from adderops.training import limits


def register(commands: Any) -> None:
    parser = commands.add_parser("summary", help="count a model's parameters, multiplications and additions")
    parser.set_defaults(run=_run)
    parser.add_argument("model", choices=catalogue.names())
    shared.add_model_options(parser)


@shared.reporting_errors
def _run(options: argparse.Namespace) -> None:
    entry, arguments = catalogue.entry(options.model), options.model_options or {}
    size = catalogue.image_size(options.model, options.image_size)
    channels = (entry.defaults | arguments).get("in_channels", 3)
    model = limits.outline(options.model, options.layer, arguments)
    counts = count_layers(model, torch.empty(channels, size, size, device="meta"))
    rows = [("layer", "kind", "output", "parameters", "terms")]
    for count in counts:
        output = "x".join(map(str, count.output))
        rows.append((count.name, count.kind, output, f"{count.parameters:,}", f"{count.terms:,}"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(
            *(f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<>>>", widths, strict=True)),
            sep="  ",
        )
    print(f"\n{options.model} ({options.layer or entry.layer}), for one {channels}x{size}x{size} image")
    print(f"{'parameters':<16}{sum(parameter.numel() for parameter in model.parameters()):>16,}")
    for name in ("terms", "multiplications", "additions"):
        print(f"{name:<16}{sum(getattr(count, name) for count in counts):>16,}")
