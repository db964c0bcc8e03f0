"""Loading weights from a file, without running any code that it holds."""

import argparse
import contextlib
import copy
import itertools
import os
import pickle
import re
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from adderops.adaptive.regrouping import regrouping
from adderops.checkpoints import checkpoint_format, checkpoint_kinds

# Where training scripts put the weights, beside the epoch and the optimizer's state.
_WRAPPERS = ("state_dict", "model", "model_state_dict", "net")


class _Skipped:
    """Stands in for a value that is saved beside the weights. None of its own class's code runs."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


# timm saves its command line, as a Namespace, which only holds data. Others add NumPy scores and paths.
_ALLOWED: list[Any] = [
    argparse.Namespace,
    *(
        (_Skipped, name)
        for name in (
            *(
                f"numpy.{core}.multiarray.{f}"
                for core in ("core", "_core")
                for f in ("scalar", "_reconstruct")
            ),
            *(
                f"{module}.{kind}Path"
                for module in ("pathlib", "pathlib._local")
                for kind in ("Posix", "Windows")
            ),
            "numpy.dtype",
            "numpy.ndarray",
        )
    ),
]


def load_checkpoint(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Load weights strictly: ours, the AdderNet authors' or timm's. After an error the model is unchanged.

    The file comes from `torch.save` or safetensors and holds a state dict, bare or wrapped. The prefixes of
    DataParallel and torch.compile may be in the file, in the model or in both. Only data is ever unpickled.
    Ordinary layers' weights are refused for adder layers, and the reverse, wherever the file shows its kind.
    """
    path = os.fspath(path)
    current = model.state_dict()
    if any(isinstance(value, Tensor) and value.is_meta for value in current.values()):
        raise ValueError("the model is on the meta device and cannot hold weights: call to_empty first")
    content = read(path)
    checkpoint_format.check_layer_kind(content, model, path)
    state = with_ties(_in_the_models_names(_unwrapped(content, path), model, current), model)
    widths = checkpoint_kinds.adder_widths(model)
    with regrouping(model), _undone_on_error(model):
        problem = None
        try:
            model.load_state_dict(state)
        except RuntimeError as error:
            problem = str(error)
        # Only now, since a converted model may rebuild itself to suit an older state.
        if problem := "\n".join(filter(None, (checkpoint_kinds.mismatch(state, model, widths), problem))):
            raise RuntimeError(f"{path} does not match the model. {problem}")


@contextlib.contextmanager
def _undone_on_error(model: nn.Module) -> Iterator[None]:
    """torch copies what matches before it raises, and a loading hook may have replaced modules by then."""
    backup = model.state_dict()
    backup.update(
        {key: value.to("cpu", copy=True) for key, value in backup.items() if torch.is_tensor(value)}
    )
    children = [(module, dict(module._modules)) for module in model.modules()]
    try:
        yield
    except BaseException:
        model.load_state_dict(backup)  # which restores the layers' forms, and reverses a migration
        if any(module._modules != before for module, before in children):
            # That built new modules, and optimizers and hooks refer to the old ones.
            for module, before in children:
                module._modules.clear()
                module._modules.update(before)
            model.load_state_dict(backup)
        raise


def read(path: str | os.PathLike[str]) -> Any:
    """All that the file holds. A checkpoint from `adderops train` comes in the current format."""
    path = os.fspath(path)
    content = _deserialised(path)
    checkpoint_format.check_version(content, path)
    return checkpoint_format.upgraded(content)


def _deserialised(path: str) -> Any:
    with open(path, "rb") as file:
        # The name proves nothing. Safetensors has a JSON header after its 8-byte length.
        is_safetensors = file.read(9)[8:] == b"{"
        file.seek(0)
        try:
            if is_safetensors:
                from safetensors.torch import load_file

                return load_file(path)
            with torch.serialization.safe_globals(_ALLOWED):
                return torch.load(file, map_location="cpu", weights_only=True)
        except (ImportError, MemoryError):
            raise
        except Exception as error:  # damaged input ends in many kinds of error
            if isinstance(error, pickle.UnpicklingError) and (
                found := re.search(r"GLOBAL (\S+)", str(error))
            ):
                raise ValueError(
                    f"{path} holds a pickled {found[1]}, and unpickling objects could run code. "
                    "Save model.state_dict() instead"
                ) from None
            raise ValueError(
                f"{path} is not a state dict from torch.save or safetensors, or is truncated or damaged"
            ) from error


def _unwrapped(content: Any, path: str) -> Mapping[str, Any]:
    if isinstance(content, Mapping):
        for key in _WRAPPERS:
            if isinstance(content.get(key), Mapping):
                return _unwrapped(content[key], path)
        named = all(isinstance(key, str) for key in content)
        if named and (not content or any(isinstance(value, Tensor) for value in content.values())):
            return content
    found = (
        f"the keys {list(content)[:10]}" if isinstance(content, Mapping) else f"a {type(content).__name__}"
    )
    raise ValueError(f"{path} holds {found}, not a state dict, bare or under one of {_WRAPPERS}")


def _bare_names(modules: Iterable[str], keys: Iterable[str]) -> dict[str, str]:
    """The modules' names without torch.compile's parts, or the leading "module" parts that all keys have."""

    def parts(name: str) -> list[str]:
        return [part for part in name.split(".") if part != "_orig_mod"]

    depth = min((len([*itertools.takewhile("module".__eq__, parts(key)[:-1])]) for key in keys), default=0)
    return {name: ".".join(parts(name)[depth:]) for name in modules}


def _in_the_models_names(state: Mapping[str, Any], model: nn.Module, keys: Iterable[str]) -> dict[str, Any]:
    # A wrapper comes before the module inside it, which therefore wins.
    ours = _bare_names((name for name, _ in model.named_modules(remove_duplicate=False)), keys)
    actual = {bare: name for name, bare in ours.items()}
    versions = getattr(state, "_metadata", {})
    theirs = _bare_names([*versions, *(key.rpartition(".")[0] for key in state)], state)

    def located(bare: str) -> str:
        """A module that the model lacks goes under its nearest ancestor, where a migration may find it."""
        if bare in actual or not bare:
            return actual.get(bare, "")
        parent, _, leaf = bare.rpartition(".")
        return f"{located(parent)}.{leaf}".removeprefix(".")

    renamed = {name: located(bare) for name, bare in theirs.items()}
    result: Any = OrderedDict()
    for key, value in state.items():
        module, _, leaf = key.rpartition(".")
        name = f"{renamed[module]}.{leaf}" if renamed[module] else leaf
        if name in result:
            raise RuntimeError(f"the checkpoint holds {name} twice, under different prefixes")
        result[name] = value
    # Modules read their version here. Nothing else is taken, since an entry can make torch swap parameters.
    result._metadata = {renamed[name]: {"version": each.get("version")} for name, each in versions.items()}
    return result


def with_ties(state: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """A copy with each shared tensor under all of its names. Safetensors stores only one."""
    state = copy.copy(state)
    # First by module, since the model may lack the tensor so far, as a raw layer lacks the centred one's key.
    aliases: dict[nn.Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        aliases.setdefault(module, []).append(f"{name}.")
    for prefixes in (each for each in aliases.values() if len(each) > 1):
        own = {key.removeprefix(p): state[key] for p in prefixes for key in state if key.startswith(p)}
        for prefix, key in itertools.product(prefixes, own):
            state.setdefault(prefix + key, own[key])
    tensors = {
        key: value for key, value in model.state_dict(keep_vars=True).items() if torch.is_tensor(value)
    }
    stored = {id(tensor): state[key] for key, tensor in tensors.items() if key in state}
    state.update({key: stored[id(t)] for key, t in tensors.items() if key not in state and id(t) in stored})
    return state
