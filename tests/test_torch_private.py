"""Each private name of torch that the package uses does what it is used for, and no other is used."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import func, nn
from torch.autograd import forward_ad
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.modules import module as torch_module
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import adderops
from adderops import torch_private
from adderops.ops.adder import adder_conv

PACKAGE = Path(adderops.__file__).parent


def asked_inside(question, transform):
    answers = []
    transform(lambda x: answers.append(question()) or x.sum(), torch.ones(2))
    return answers


@pytest.mark.parametrize(
    "transform",
    [lambda f, x: func.grad(f)(x), lambda f, x: func.vmap(f)(x), lambda f, x: func.jvp(f, (x,), (x,))],
)
def test_is_transforming(transform):
    assert asked_inside(torch_private.is_transforming, transform) == [True]
    assert not torch_private.is_transforming()


def test_is_in_dual_level():
    with forward_ad.dual_level():
        assert torch_private.is_in_dual_level()
    assert not torch_private.is_in_dual_level()


def test_is_export_flag_set():
    class Asking(nn.Module):
        def forward(self, x):
            return x + 1 if torch_private.is_export_flag_set() else x - 1

    x = torch.zeros(1)
    assert torch.export.export(Asking(), (x,)).module()(x) == 1
    assert Asking()(x) == torch.compile(Asking(), backend="eager", fullgraph=True)(x) == -1


def test_below_autograd():
    seen, weight = [], torch.ones(1, 1, 1, 1, requires_grad=True)

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator)
            return operator(*args, **kwargs or {})

    input = torch.zeros(1, 1, 1, 1)
    with Watching():
        output = adderops.functional.adder_conv2d(input, weight)
    assert seen.count(adder_conv.forward.overload) == 1
    assert output.requires_grad


def test_single_level_apply():
    def loss(weight):
        return adderops.functional.adder_linear(torch.zeros(1, 1), weight, weight_grad="sign").pow(3).sum()

    weight = torch.full((1, 1), 2.0)  # the loss is -weight ** 3
    assert_close(func.grad(lambda each: func.grad(loss)(each).sum())(weight), -6 * weight)


def test_ddp_communication_hooks():
    layer, answers = nn.Linear(1, 1), []
    layer.register_forward_hook(lambda *_: answers.append(torch_private.ddp_communication_hooks()))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(layer)
        model.register_comm_hook(None, allreduce_hook)
        model(torch.ones(1))
        layer(torch.ones(1))
    finally:
        dist.destroy_process_group()
    assert answers == [[allreduce_hook], []]


HOOKS = "forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"


@pytest.mark.parametrize("kind", HOOKS)
def test_has_hooks(kind, monkeypatch):
    module = nn.ReLU()
    monkeypatch.setattr(torch_module, "_global_is_full_backward_hook", None)  # which a global hook sets
    for register in (getattr(module, f"register_{kind}"), getattr(torch_module, f"register_module_{kind}")):
        with register(lambda *_: None):
            assert torch_private.has_hooks(module)
        assert not torch_private.has_hooks(module)


def test_has_hooks_without_its_names():
    module = nn.ReLU()
    del module._forward_hooks
    assert torch_private.has_hooks(module)


def test_remove_hooks():
    module = nn.ReLU()
    for kind in HOOKS:
        getattr(module, f"register_{kind}")(lambda *_: pytest.fail("a hook ran"))
    torch_private.remove_hooks(module)
    module(torch.ones(1, requires_grad=True)).backward()


def test_load_state_pre_hooks():
    module = nn.ReLU()
    handle = module.register_load_state_dict_pre_hook(print)
    assert torch_private.load_state_pre_hooks(module) == {handle.id: print}


def test_is_norm_with_statistics():
    norms = nn.BatchNorm3d(1), nn.SyncBatchNorm(1), nn.InstanceNorm1d(1), nn.LazyBatchNorm2d()
    assert all(map(torch_private.is_norm_with_statistics, norms))
    assert not torch_private.is_norm_with_statistics(nn.GroupNorm(1, 1))


def test_forward_hooks():
    module = nn.ReLU()
    before, after = torch_private.forward_hooks(module)
    module.register_forward_pre_hook(print), module.register_forward_hook(repr)
    assert ([*before.values()], [*after.values()]) == ([print], [repr])


def test_has_global_forward_hooks():
    for register in (
        torch_module.register_module_forward_hook,
        torch_module.register_module_forward_pre_hook,
    ):
        with register(print):
            assert torch_private.has_global_forward_hooks()
    assert not torch_private.has_global_forward_hooks()


def test_register_first_load_hook():
    module, order = nn.ReLU(), []
    module.register_load_state_dict_pre_hook(lambda *_: order.append("earlier"))
    torch_private.register_first_load_hook(module, lambda *_: order.append("first"))
    module.load_state_dict({})
    assert order == ["first", "earlier"]


def test_lazy_clone():
    tensor = torch.ones(3)
    clone = torch_private.lazy_clone(tensor)
    tensor.data.zero_()
    assert clone.tolist() == [1, 1, 1]


def test_storage_addresses():
    tensor = torch.ones(3)
    pair = tensor, torch_private.lazy_clone(tensor)
    assert len(set(torch_private.storage_addresses(pair))) == 1
    tensor.data.zero_()
    assert len(set(torch_private.storage_addresses(pair))) == 2


def test_compile_only_inline():
    def answer(x):
        return x + torch.compiler.is_dynamo_compiling()

    torch_private.compile_only_inline(answer)
    assert torch.compile(answer, backend="eager")(torch.zeros(())) == 0
    assert torch.compile(lambda x: answer(x), backend="eager")(torch.zeros(())) == 1


def test_every_function_has_a_test():
    functions = inspect.getmembers(torch_private, inspect.isfunction)
    assert [name for name, _ in functions if f"test_{name}" not in globals()] == []


def private_names(source):
    """The dotted names that start at an import from torch and have a private part."""
    tree, origins = ast.parse(source), {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            origins |= {each.asname or each.name: prefix + each.name for each in node.names}
    names = list(origins.values())
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            names.append(f"{origins.get(first)}.{rest}")
    return {
        name
        for name in names
        if name.startswith("torch.")
        and any(part.startswith("_") and not part.startswith(("__", "_foreach_")) for part in name.split("."))
    }


def test_no_other_file_has_a_private_name():
    found = {
        str(path.relative_to(PACKAGE)): private_names(path.read_text()) for path in PACKAGE.rglob("*.py")
    }
    assert "torch._C._after_autograd_keyset" in found.pop("torch_private.py")
    assert {path: names for path, names in found.items() if names} == {}


# Prints the name of each function of torch_private.py that runs.
STEP = """
import sys
import torch

def trace(frame, event, _):
    if frame.f_code.co_filename.endswith("torch_private.py"):
        print(frame.f_code.co_name)

sys.setprofile(trace)
import adderops
sys.setprofile(None)
assert "torch._dynamo" not in sys.modules

nn = torch.nn
model = nn.Sequential(
    adderops.AdderConv2d(3, 4, 3), nn.BatchNorm2d(4), adderops.GhostModuleV2(4, 6),
    adderops.AdderConv2d(6, 3, 1, centred=True), adderops.models.resnet20(),
    adderops.AdderLinear(10, 2), adderops.StableBatchNorm1d(2),
)
for optimizer in (torch.optim.SGD(model.parameters(), 0.1), torch.optim.Adam(model.parameters())):
    sys.setprofile(trace)
    for _ in range(2):
        model(torch.randn(2, 3, 10, 10)).square().sum().backward()
        optimizer.step()
    sys.setprofile(None)
"""


def test_an_import_and_a_plain_training_step_need_none():
    """`has_hooks` has a fallback. The module's own body only imports public names and defines functions."""
    result = subprocess.run([sys.executable, "-c", STEP], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert set(result.stdout.split()) == {"<module>", "has_hooks"}
    body = ast.parse(inspect.getsource(torch_private)).body
    assert not private_names("\n".join(ast.unparse(x) for x in body if not isinstance(x, ast.FunctionDef)))
