"""The `adderops` command."""

import argparse
import platform
from collections.abc import Sequence
from pathlib import Path

import torch

from adderops import __version__, backends
from adderops.commands import check, evaluate, summary, train


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="adderops", description="Fast AdderNet and GhostNet layers.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("info", help="show which backends run here, and why any does not").set_defaults(
        run=_info
    )
    for command in (check, train, evaluate, summary):
        command.register(commands)
    options = parser.parse_args(arguments)
    options.run(options)


def _info(options: argparse.Namespace) -> None:
    print(f"adderops {__version__} in {Path(__file__).parent}")
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {platform.machine()}")
    print("\nBackends")
    for name in backends.NAMES:
        print(f"  {name:<10} {backends.load(name).describe()}")
    print("\nUsed for float32 tensors")
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    for device in (torch.device("cpu"), *gpus):
        try:
            choice = backends.select(None, device, torch.float32)
        except (RuntimeError, ValueError) as error:  # from ADDEROPS_BACKEND
            choice = f"none: {error}"
        print(f"  {device!s:<10} {choice}")
