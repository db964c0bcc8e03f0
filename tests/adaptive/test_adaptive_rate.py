"""The adaptive rate reaches every parameter that stands for an adder weight, once, and no other."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.testing import assert_close

import adderops
import plain
from adderops import AdderConv2d, AdderLinear
from adderops.functional import adder_linear


def steps_and_gradients(model, optimizer=None):
    """By parameter name: what one SGD step at rate 1 subtracts, and the raw gradient."""
    parameters = dict(model.named_parameters())
    output = model(torch.randn(2, 2, 4, 4, dtype=next(model.parameters()).dtype))
    output.backward(torch.randn_like(output))
    before = {name: (p.detach().clone(), p.grad.clone()) for name, p in parameters.items()}
    (optimizer or torch.optim.SGD(model.parameters(), 1)).step()
    return {name: (value - parameters[name].detach(), grad) for name, (value, grad) in before.items()}


def assert_rate(model, eta=0.2, optimizer=None):
    for name, (step, grad) in steps_and_gradients(model, optimizer).items():
        expected = plain.rescaled(grad, eta) if eta and "weight" in name else grad
        assert_close(step, expected, msg=lambda text, name=name: f"{name}: {text}")


def through_a_file(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)  # written on the line above


def after(change):
    return lambda model: (change(model), model)[1]


def converted_under(flag):
    def convert(model):
        getattr(torch.__future__, f"set_{flag}_module_params_on_conversion")(True)
        try:
            return model.double()
        finally:
            getattr(torch.__future__, f"set_{flag}_module_params_on_conversion")(False)

    return convert


def materialised(model):
    model.to("meta").to_empty(device="cpu")[0].reset_parameters()
    return model


def pruned_for_good(model):
    prune.remove(prune.l1_unstructured(model[0], "weight", 0.3), "weight")
    return model


CHANGES = {
    "nothing": lambda model: model,
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "torch.save": through_a_file,
    "to": lambda model: model.to(torch.float64, memory_format=torch.channels_last),
    "to, swapping": converted_under("swap"),
    "to, overwriting": converted_under("overwrite"),
    "to_empty": materialised,
    "assign": after(lambda model: model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)),
    "new parameter": after(lambda model: setattr(model[0], "weight", nn.Parameter(torch.randn(3, 2, 3, 3)))),
    "compile": lambda model: torch.compile(model, backend="aot_eager", fullgraph=True),
    "export of a copy": lambda model: torch.export.export(
        copy.deepcopy(model), (torch.randn(2, 2, 4, 4),)
    ).module(),
    "fx of a copy": lambda model: torch.fx.symbolic_trace(copy.deepcopy(model)),
    "pruned": after(lambda model: prune.l1_unstructured(model[0], "weight", 0.3)),
    "pruned for good": pruned_for_good,
    "parametrized": after(lambda model: parametrize.register_parametrization(model[0], "weight", nn.Tanh())),
    "weight_norm": after(lambda model: parametrizations.weight_norm(model[0])),
    "copy of weight_norm": lambda model: copy.deepcopy(nn.Sequential(parametrizations.weight_norm(model[0]))),
    "parametrized bias": after(
        lambda model: parametrize.register_parametrization(model[0], "bias", nn.Tanh())
    ),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_the_mark_survives(change):
    assert_rate(change(nn.Sequential(AdderConv2d(2, 3, 3, eta=0.3))), 0.3)


def test_eta_may_change_after_the_optimizer_exists():
    layer = AdderConv2d(2, 3, 3)
    optimizer = torch.optim.SGD(layer.parameters(), 1)
    for layer.eta in (0.1, None, 0.4):
        optimizer.zero_grad()
        assert_rate(layer, layer.eta, optimizer)


def test_shared_weights_are_rescaled_once_after_summing():
    first, second = AdderConv2d(2, 2, 1), AdderConv2d(2, 2, 1)
    second.weight = first.weight
    assert_rate(nn.Sequential(first, second, first).double())


def test_other_layers_and_other_optimizers_parameters_are_untouched():
    assert_rate(nn.Conv2d(2, 3, 3), None)
    layer = AdderConv2d(2, 3, 3)
    _, grad = steps_and_gradients(layer, torch.optim.SGD([layer.bias], 1))["weight"]
    assert torch.equal(layer.weight.grad, grad)


def test_functional_weights_and_overrides():
    weight = torch.randn(3, 4, requires_grad=True)
    adderops.adaptive_rate(weight, 0.5)
    adder_linear(torch.randn(5, 4), weight).sum().backward()
    expected = weight.detach() - plain.rescaled(weight.grad, 0.5)
    torch.optim.SGD([weight], 1).step()
    assert_close(weight.detach(), expected)
    for eta in (0.7, None):
        layer = AdderConv2d(2, 3, 3)
        adderops.adaptive_rate(layer.weight, eta)
        assert_rate(layer, eta)
    with pytest.raises(TypeError, match="leaf tensor"):
        adderops.adaptive_rate(weight * 2, 0.2)
    with pytest.raises(ValueError, match="eta must be a positive number"):
        adderops.adaptive_rate(weight, float("nan"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("value", [0.0, 1e-15, 3.0, 6e4])
def test_rescale_gradients_floors_the_norm(value, dtype):
    model = nn.Sequential(AdderLinear(4, 4, dtype=dtype), AdderLinear(4, 4, dtype=dtype))
    model[0].weight.grad = grad = torch.full((4, 4), value, dtype=dtype)
    expected = plain.rescaled(grad.double()).to(dtype)
    adderops.rescale_gradients(model)
    assert_close(grad, expected)
    assert model[1].weight.grad is None


def test_compiled_optimizer_step():
    layer = AdderConv2d(2, 3, 3)
    optimizer = torch.optim.SGD(layer.parameters(), 1)
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    for _ in range(2):
        optimizer.zero_grad()
        assert_rate(layer, optimizer=optimizer)


def test_layers_are_not_kept_alive_and_failed_ones_do_no_harm():
    with pytest.raises(ValueError, match="eta") as failure:
        AdderLinear(2, 2, eta=-1)
    layer = AdderConv2d(2, 3, 3)
    assert_rate(layer)
    reference = weakref.ref(layer)
    del layer, failure
    gc.collect()
    assert reference() is None


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file).module()


WITHOUT_LAYERS = {
    "traced": lambda model, _: copy.deepcopy(torch.fx.symbolic_trace(model)),
    "exported": lambda model, input: copy.deepcopy(torch.export.export(model, (input,)).module()),
    "reloaded": lambda model, input: reloaded(torch.export.export(model, (input,))),
    "strictly exported": lambda model, input: reloaded(torch.export.export(model, (input,), strict=True)),
}


@pytest.mark.filterwarnings("ignore:The tensor attribute", "ignore:While compiling")  # pruning's hook
@pytest.mark.parametrize("change", ["nothing", "pruned", "parametrized", "weight_norm"])
@pytest.mark.parametrize("without_layers", WITHOUT_LAYERS.values(), ids=WITHOUT_LAYERS)
def test_copies_of_a_graph_keep_the_rate(without_layers, change):
    model = CHANGES[change](nn.Sequential(AdderConv2d(2, 3, 3, eta=0.3)))
    assert_rate(without_layers(model, torch.randn(2, 2, 4, 4)), 0.3)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*deprecated")
def test_a_reloaded_torchscript_module_keeps_the_rate():
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(AdderConv2d(2, 3, 3), torch.randn(2, 2, 4, 4)), file)
    module = torch.jit.load(io.BytesIO(file.getvalue()))
    for _ in range(3):  # the executor optimises the graph after its first runs
        module.zero_grad()
        assert_rate(module)


def test_other_parameters_of_a_layer_stay_raw():
    layer = adderops.AdderLinear(4, 4)
    layer.weight_scale = torch.nn.Parameter(torch.ones(()))
    layer.weight_scale.grad = torch.tensor(3.0)
    adderops.rescale_gradients(layer)
    assert layer.weight_scale.grad == 3


def test_an_eta_that_is_set_later_is_checked():
    layer = adderops.AdderLinear(4, 4)
    layer.eta = 0
    with pytest.raises(ValueError, match="eta must be a positive number"):
        adderops.rescale_gradients(layer)


def test_copies_of_a_marked_parameter_keep_the_rate():
    model = nn.Conv2d(2, 3, 3)
    adderops.adaptive_rate(model.weight, 0.5)
    for duplicate in (copy.deepcopy(copy.deepcopy(model)), copy.deepcopy(through_a_file(model))):
        assert type(duplicate.weight) is nn.Parameter
        assert torch.equal(duplicate.weight, model.weight)
        assert duplicate.weight.data_ptr() != model.weight.data_ptr()
        assert_rate(duplicate, 0.5)


def test_a_marked_parameter_loads_as_plain_weights():
    weight, file = nn.Parameter(torch.randn(3)), io.BytesIO()
    adderops.adaptive_rate(weight, 0.5)
    torch.save(weight, file)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=True), weight)


class Functional(nn.Module):
    def __init__(self, kind=nn.Parameter):
        super().__init__()
        self.weight = kind(torch.randn(3, 4))
        adderops.adaptive_rate(self.weight, 0.5)

    def reset_parameters(self):
        nn.init.normal_(self.weight)

    def forward(self, x):
        return adder_linear(x, self.weight)


@pytest.mark.parametrize(
    "change", ["deepcopy", "pickle", "torch.save", "to, swapping", "to, overwriting", "to_empty", "assign"]
)
def test_a_mark_by_hand_passes_to_whatever_takes_the_parameters_place(change):
    model = copy.deepcopy(nn.Sequential(Functional()))
    assert_rate(CHANGES[change](model), 0.5)


def test_a_copy_of_a_marked_parameter_subclass_keeps_the_rate():
    assert_rate(copy.deepcopy(Functional(type("Own", (nn.Parameter,), {}))), 0.5)


def test_clones_that_a_layer_is_called_with_take_its_rate():
    layer = AdderLinear(4, 3, bias=False)
    weight = layer.weight.detach().clone().requires_grad_()
    torch.func.functional_call(layer, {"weight": weight}, torch.randn(5, 4)).sum().backward()
    expected = weight.detach() - plain.rescaled(weight.grad)
    torch.optim.SGD([weight], 1).step()
    assert_close(weight.detach(), expected)
