"""Options and error reporting that the model commands have in common."""

import argparse
import functools
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from adderops.models.units import LAYERS

# The packages of the `train` extra, by the names that they are imported under.
_EXTRA = {"matplotlib": "matplotlib", "PIL": "pillow", "sklearn": "scikit-learn", "tqdm": "tqdm"}
# What a shell reports for a program that Ctrl-C ended.
_INTERRUPTED = 128 + signal.SIGINT

Command = Callable[[argparse.Namespace], None]


def reporting_errors(command: Command) -> Command:
    """Ends on the user's mistakes with a message rather than a traceback."""

    @functools.wraps(command)
    def run(options: argparse.Namespace) -> None:
        try:
            command(options)
        except ImportError as error:
            in_extra = (error.name or "").partition(".")[0] in _EXTRA
            hint = f". Install the train extra: pip install {' '.join(_EXTRA.values())}" if in_extra else ""
            raise SystemExit(f"adderops: {error}{hint}") from None
        except (ValueError, OSError, FloatingPointError) as error:
            raise _exit(str(error), error) from None
        except (MemoryError, RuntimeError) as error:
            # On the CPU, torch raises a plain RuntimeError.
            if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "can't allocate" not in str(
                error
            ):
                raise
            raise _exit(f"out of memory: lower --batch-size or --image-size. {error}", error) from None
        except KeyboardInterrupt as interrupt:
            print("Interrupted.", *getattr(interrupt, "__notes__", ()), file=sys.stderr)
            raise SystemExit(_INTERRUPTED) from None

    return run


def _exit(message: str, error: Exception) -> SystemExit:
    return SystemExit("\n".join([f"adderops: {message}", *getattr(error, "__notes__", ())]))


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


class _SetOption(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        name, _, text = values.partition("=")
        try:
            value = int(text) if text.isdecimal() else float(text)
        except ValueError:
            parser.error(f"--set takes NAME=NUMBER, got {values!r}")
        setattr(namespace, self.dest, {**(getattr(namespace, self.dest, None) or {}), name: value})


def add_model_options(parser: Any) -> None:
    parser.add_argument("--layer", choices=LAYERS, help="the kind of layer that the model is built from")
    parser.add_argument(
        "--set",
        dest="model_options",
        action=_SetOption,
        metavar="NAME=NUMBER",
        help="an argument of the model's function, such as depth=16 for regnet; may be repeated",
    )
    parser.add_argument("--image-size", type=positive, help="default: the model's own, 32 or 224")


def add_input_options(parser: Any) -> None:
    parser.add_argument("--mean", type=float, nargs="+", help="for each channel, with pixels from 0 to 1")
    parser.add_argument("--std", type=float, nargs="+", help="likewise")
    parser.add_argument(
        "--pixel-range",
        type=float,
        nargs=2,
        metavar=("BLACK", "WHITE"),
        help="of images that are not 8-bit; other values are clipped (default: from the training set)",
    )
    parser.add_argument(
        "--background",
        type=int,
        metavar="LEVEL",
        help="the grey behind transparent images, from 0 to 255 (default: from the training set)",
    )
    parser.add_argument(
        "--downloads",
        type=Path,
        default=Path("data"),
        help="where torchvision keeps its sets (default: data)",
    )
    parser.add_argument("--device", default=None, help="cpu, cuda or cuda:N (default: a GPU if there is one)")
