"""A gradient is never missing or wrong without a word: not through a quantizer, an export or a write."""

import pytest
import torch
from support.calls import evaluate, map_tensors
from support.compare import assert_same_bits
from support.inputs import normal, uniform
from support.operations import differentiable, each_operation
from torch._dynamo import compiled_autograd
from torch.fx.experimental.proxy_tensor import make_fx

import moesaic

TRACERS = {
    "eager": lambda function, _: function,
    "dynamo": lambda function, _: torch.compile(function, backend="eager", fullgraph=True),
    "aot": lambda function, _: torch.compile(function, backend="aot_eager", fullgraph=True),
    "export": lambda function, inputs: exported(function, *inputs),
}
each_tracer = pytest.mark.parametrize(
    "tracer", [pytest.param(name, marks=[pytest.mark.slow] * (name != "eager")) for name in TRACERS]
)


class Wrapper(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def exported(function, *inputs):
    return torch.export.export(Wrapper(function), inputs).module()


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


THROUGH_A_QUANTIZER = {
    "quantize": lambda x, w: x + moesaic.dequantize(*moesaic.quantize(x * w)),
    "scales": lambda x, w: x + moesaic.quantize(x * w, dtype=torch.int8)[1].sum(),
    "weights": lambda x, w: x + moesaic.swiglu_quantize(x.detach(), weights=w[:, 0])[1],
    "learned-scales": lambda x, w: x + moesaic.dequantize(moesaic.quantize(x.detach())[0], w.expand(-1, 2)),
}


@each_tracer
@pytest.mark.parametrize("case", THROUGH_A_QUANTIZER)
def test_backward_through_a_quantizer_raises(device, case, tracer):
    function, inputs = (
        THROUGH_A_QUANTIZER[case],
        (normal(4, 256, device=device), uniform(4, 1, device=device)),
    )
    expected = function(*inputs)
    y = TRACERS[tracer](function, inputs)(*(x.requires_grad_() for x in inputs))
    assert_same_bits(y, expected)
    with pytest.raises(RuntimeError, match=r"quantize has no gradient.*detach"):
        y.sum().backward()


def test_a_detached_quantizer_gives_a_straight_through_gradient(device):
    x = normal(4, 128, device=device).requires_grad_()
    (x + (moesaic.dequantize(*moesaic.quantize(x)) - x).detach()).sum().backward()
    assert (x.grad == 1).all()


@pytest.mark.parametrize("name", ["quantize", "swiglu_quantize"])
def test_results_that_cannot_carry_the_error_are_refused_at_once(device, name):
    function, x = getattr(moesaic, name), normal(4, 256, device=device)
    for options in ({"out": function(x)}, {"dtype": torch.int8, "scale_layout": "packed"}):
        with pytest.raises(ValueError, match=r"\bx\b.*detach"):
            function(x.clone().requires_grad_(), **options)
        with torch.no_grad():
            function(x.clone().requires_grad_(), **options)


@pytest.mark.slow
@each_operation(differentiable)
def test_an_exported_program_has_the_gradient(device, operation):
    arguments = operation.make(13, torch.float32, device)

    def function(trained):
        return operation.function(**arguments | trained)

    trained = {name: arguments[name] for name in operation.differentiable}
    program = exported(function, map_tensors(torch.clone, trained))
    assert_same_bits(evaluate(lambda **given: program(given), trained, trained), operation.run(arguments))


@pytest.mark.slow
@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_graph_from_make_fx_has_the_gradient(device, pre_dispatch):
    def function(x):
        return x[:, :16] + moesaic.swiglu(x)

    x = normal(3, 32, device=device)
    graph = make_fx(function, pre_dispatch=pre_dispatch)(x)
    assert_same_bits(*(evaluate(lambda x, each=each: each(x), {"x": x}, ["x"]) for each in (graph, function)))


@pytest.mark.slow
@each_operation(lambda operation: operation.name in ("route", "combine", "z_loss", "mhc_pre-4", "entropy"))
def test_compiled_autograd_traces_the_backward_pass(device, operation):
    arguments = operation.make(13, torch.float32, device)
    with compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True)):
        result = operation.run(arguments)
    assert_same_bits(result, operation.run(arguments))


WRITERS = {
    "update_bias": lambda target: moesaic.update_bias(
        target[:, 0], torch.arange(4, device=target.device), 0.5
    ),
    "out": lambda target: moesaic.quantize(
        torch.ones(4, 128, device=target.device),
        out=(torch.empty(4, 128, device=target.device, dtype=torch.float8_e4m3fn), target),
    ),
}


@each_tracer
@pytest.mark.parametrize("writer", WRITERS)
def test_autograd_notices_a_write(device, writer, tracer):
    def write(target):
        WRITERS[writer](target)
        return target.sum()

    target = uniform(4, 1, device=device)
    traced = TRACERS[tracer](write, (target.clone(),))
    product = (torch.ones_like(target, requires_grad=True) * target).sum()
    traced(target)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


@pytest.mark.parametrize("writer", WRITERS)
def test_an_inference_tensor_is_written_in_inference_mode_only(device, writer):
    with torch.inference_mode():
        target = torch.zeros(4, 1, device=device)
    with pytest.raises(RuntimeError, match="inference tensor"):
        WRITERS[writer](target)
    assert not target.any()
    with torch.inference_mode():
        WRITERS[writer](target)
    assert target.all()
