"""How far `use_backend` reaches, and what a GPU gets without it."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from adderops import AdderConv2d, backends, use_backend
from adderops.backends.reference import adder_conv as reference

either_checkpoint = pytest.mark.parametrize("reentrant", [False, True])
NEEDS_GPU = pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
RECOMPUTED = ["forward", "forward", "input_grad"]


@pytest.fixture(autouse=True)
def _no_variable(monkeypatch):
    monkeypatch.delenv("ADDEROPS_BACKEND", raising=False)


@pytest.fixture
def reference_calls(monkeypatch):
    calls = []

    def logged(name, kernel, *arguments):
        calls.append(name)
        kernel(*arguments)

    for name in ("forward", "input_grad"):
        monkeypatch.setattr(reference, name, functools.partial(logged, name, getattr(reference, name)))
    return calls


def on_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def backward_as_on_a_gpu(loss):
    """The engine's rule for a GPU's nodes: they go to its own thread, unless the caller forbids that."""
    if loss.is_cpu and torch.autograd.is_multithreading_enabled():
        on_another_thread(loss.backward)
    else:
        loss.backward()


def checkpointed_loss(reentrant, device="cpu", inside=contextlib.nullcontext):
    layer = AdderConv2d(3, 4, 3, device=device)

    def block(input):
        with inside():
            return layer(input).sin()

    input = torch.randn(2, 3, 6, 6, device=device, requires_grad=True)
    return checkpoint(block, input, use_reentrant=reentrant).sum()


@either_checkpoint
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
class TestCheckpointing:
    def test_recomputes_on_the_named_backend(self, reference_calls, reentrant, place):
        with use_backend("reference"):
            backward_as_on_a_gpu(checkpointed_loss(reentrant, place))
        assert reference_calls == RECOMPUTED

    def test_a_block_inside_covers_a_later_backward_pass(self, reference_calls, reentrant, place):
        backward_as_on_a_gpu(checkpointed_loss(reentrant, place, lambda: use_backend("reference")))
        assert reference_calls == RECOMPUTED

    def test_recomputes_on_the_default_after_the_block(self, reference_calls, reentrant, place):
        with use_backend("reference"):
            loss = checkpointed_loss(reentrant, place)
        backward_as_on_a_gpu(loss)
        assert reference_calls.count("forward") == 1


@either_checkpoint
def test_another_threads_choice_changes_nothing(reference_calls, reentrant):
    def train():
        assert torch.autograd.is_multithreading_enabled()
        backward_as_on_a_gpu(checkpointed_loss(reentrant))

    with use_backend("reference"):
        on_another_thread(train)
    assert reference_calls == []


@pytest.mark.parametrize("threads", [False, True])
def test_an_error_leaves_autograd_as_it_was(threads):
    with torch.autograd.set_multithreading_enabled(threads):
        with pytest.raises(KeyError), use_backend("reference"), use_backend("cpu"):
            raise KeyError
        assert (torch.autograd.is_multithreading_enabled(), backends.chosen()) == (threads, None)


@pytest.mark.parametrize("fullgraph", [True, False])
def test_a_block_inside_compiled_code(reference_calls, fullgraph):
    layer = AdderConv2d(3, 4, 3)

    def loss(input):
        with use_backend("reference"):
            if not fullgraph:
                torch._dynamo.graph_break()
            return layer(input).sum()

    torch.compiler.reset()
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=fullgraph)
    backward_as_on_a_gpu(compiled(torch.randn(2, 3, 6, 6, requires_grad=True)))
    assert reference_calls == ["forward", "input_grad"]
    assert (torch.autograd.is_multithreading_enabled(), backends.chosen()) == (True, None)


@pytest.fixture
def refusals(monkeypatch):
    """What each GPU backend answers, for the test to change."""
    answers = {"triton": "no compiler", "cuda": "no library"}
    for name in answers:
        monkeypatch.setattr(backends.load(name), "refusal", lambda *_, name=name: answers[name])
    for cached in ("_resolve", "_warn_of_reference"):
        monkeypatch.setattr(backends, cached, functools.cache(getattr(backends, cached).__wrapped__))
    return answers


def select(device, dtype=torch.float32):
    return backends.select(None, torch.device(device), dtype)


def test_a_gpu_on_the_reference_backend_warns_once_with_every_reason(refusals):
    with pytest.warns(UserWarning, match="slow reference backend") as caught:
        chosen = {select("cuda:0"), select("cuda:0"), select("cuda:1"), select("cuda:0", torch.bfloat16)}
    assert (chosen, len(caught)) == ({"reference"}, 1)
    assert all(f"{name}: {reason}" in str(caught[0].message) for name, reason in refusals.items())


def test_another_makers_gpu_warns_too(refusals):
    with pytest.warns(UserWarning, match="mps tensors on its slow reference backend"):
        assert select("mps") == "reference"


@pytest.mark.filterwarnings("error")
class TestNoWarning:
    @pytest.mark.parametrize("name", ["triton", "cuda"])
    def test_where_one_backend_runs(self, refusals, name):
        refusals[name] = None
        assert select("cuda:0") == name

    def test_where_the_user_chose_it(self, refusals, monkeypatch):
        with use_backend("reference"):
            assert select("cuda:0") == "reference"
        monkeypatch.setenv("ADDEROPS_BACKEND", "reference")
        assert select("cuda:0") == "reference"

    def test_on_the_meta_device(self, refusals):
        assert select("meta") == "reference"
