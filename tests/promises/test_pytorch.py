"""Every operation: autograd, torch.compile, autocast, checkpointing and meta tensors."""

import pytest
import torch
from support.calls import cotangent, evaluate, map_tensors
from support.compare import assert_near, assert_same_bits, peak
from support.inputs import mhc_arguments, normal
from support.operations import differentiable, each_operation
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import moesaic

BF16 = torch.bfloat16


def with_gradients(operation, arguments):
    leaves = {
        name: map_tensors(lambda x: x.detach().requires_grad_(), arguments[name])
        for name in operation.differentiable
    }
    return arguments | leaves, tree_leaves(leaves)


def first_floating(results):
    return next(each for each in tree_leaves(results) if each.is_floating_point())


class RawCalls(TorchDispatchMode):
    """Records the registered operators that public functions call, forward and backward."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "_moesaic":
            self.calls.append((operator, args, kwargs))
        return operator(*args, **kwargs or {})


@pytest.mark.slow
@each_operation()
def test_registered_operators_pass_opcheck(device, operation, unpoisoned):
    arguments = operation.make(13, BF16, device)
    with RawCalls() as recorder:
        operation.run(arguments)
    assert recorder.calls
    for operator, args, kwargs in recorder.calls:
        # Gradients have tests of their own, against the reference.
        args = map_tensors(torch.detach, args)
        # The check of the schema compares inputs with `allclose`, which PyTorch lacks for fp8.
        takes_fp8 = any(getattr(each, "dtype", None) == torch.float8_e4m3fn for each in args)
        checks = ("test_faketensor",) if takes_fp8 else ("test_schema", "test_faketensor")
        torch.library.opcheck(operator, args, kwargs, test_utils=checks)


@pytest.mark.slow
@each_operation()
def test_one_dynamic_graph_serves_every_token_count(device, operation):
    torch.compiler.reset()
    compiled = torch.compile(operation.function, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (13, 22, 131, 700):
        arguments = operation.make(tokens, BF16, device)
        with torch.compiler.set_stance("default" if tokens == 13 else "fail_on_recompile"):
            result = evaluate(compiled, arguments, operation.differentiable)
        assert_same_bits(result, operation.run(arguments))


VARYING = {
    "temperature": [0.5 + step / 10 for step in range(12)],
    "top_p": [0.4 + step / 20 for step in range(12)],
    "min_p": [0.01 + step / 100 for step in range(12)],
    "top_k": list(range(2, 14)),
}


@pytest.mark.slow
@pytest.mark.parametrize("option", VARYING)
def test_one_dynamic_graph_serves_every_value_of_a_filter(device, option):
    def score(logits, targets, value):
        return moesaic.log_probs(logits, targets, keep_target=True, **{option: value})

    torch.compiler.reset()
    compiled = torch.compile(score, backend="aot_eager", fullgraph=True, dynamic=True)
    logits = normal(5, 40, device=device)
    for step, value in enumerate(VARYING[option]):
        arguments = {"logits": logits, "targets": logits.argmax(-1), "value": value}
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            result = evaluate(compiled, arguments, ["logits"])
        assert_same_bits(result, evaluate(score, arguments, ["logits"]))


@pytest.mark.slow
def test_one_dynamic_graph_serves_every_rate(device):
    torch.compiler.reset()
    compiled = torch.compile(moesaic.update_bias, backend="aot_eager", fullgraph=True, dynamic=True)
    bias, counts = torch.zeros(2, device=device), torch.tensor([1, 3], device=device)
    for step in range(12):
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            compiled(bias, counts, 0.25 + step)
    assert bias.tolist() == [69, -69]


def every_family(residual, fn, scale, base):
    hidden, post, comb = moesaic.mhc_pre(residual, fn, scale, base)
    weights, ids = moesaic.route(hidden, 2)
    plan = moesaic.plan_dispatch(ids, 64, align=4)
    y = moesaic.combine(moesaic.swiglu(moesaic.dispatch(hidden, plan).repeat(1, 2)), weights, plan)
    return (
        moesaic.mhc_post(y, residual, post, comb),
        moesaic.balance_loss(hidden, 2) + moesaic.z_loss(hidden),
        moesaic.log_probs(y, ids[:, 0], top_p=0.9, keep_target=True),
        moesaic.dequantize(*moesaic.quantize(y.detach(), 32, scale_layout="tma"), 32),
    )


@pytest.mark.slow
def test_inductor_compiles_a_block_of_every_family(device):
    torch.compiler.reset()
    compiled = torch.compile(every_family, fullgraph=True, dynamic=True, options={"compile_threads": 1})
    for tokens in (13, 22):
        arguments = mhc_arguments("mhc_pre", tokens, 4, 64, torch.float32, device)
        results = []
        for function in (compiled, every_family):
            leaves = map_tensors(lambda x: x.clone().requires_grad_(), arguments)
            outputs = function(**leaves)
            gradients = torch.autograd.grad(
                outputs[:3], tree_leaves(leaves), map_tensors(cotangent, outputs[:3])
            )
            results.append((outputs, gradients))
        assert_same_bits(results[0][0], results[1][0])
        for actual, eager in zip(results[0][1], results[1][1], strict=True):
            assert_near(actual, eager, absolute=1e-5 * peak(eager))  # Gradients meet in another order.


@pytest.mark.slow
def test_compiled_calls_write_their_arguments(device):
    def step(x, q, scales, bias, counts):
        moesaic.quantize(x, scale_layout="tma", out=(q, scales))
        moesaic.update_bias(bias, counts, 0.5)

    torch.compiler.reset()
    x, bias = normal(6, 256, device=device), torch.zeros(2, device=device)
    out = moesaic.quantize(torch.zeros_like(x), scale_layout="tma")
    torch.compile(step, backend="aot_eager", fullgraph=True)(
        x, *out, bias, torch.tensor([1, 3], device=device)
    )
    assert_same_bits(out, moesaic.quantize(x))
    assert bias.tolist() == [0.5, -0.5]


@each_operation()
def test_autocast_narrows_the_factors_of_products_and_changes_no_other_bit(device, dtype, operation):
    def narrowed(**given):
        return operation.function(**given | {name: given[name].to(BF16) for name in operation.autocast})

    arguments = operation.make(13, dtype, device)
    with torch.autocast(device, BF16):
        result = operation.run(arguments)
    assert_same_bits(result, evaluate(narrowed, arguments, operation.differentiable))


@each_operation(differentiable)
def test_checkpointing_changes_no_bit(device, operation):
    arguments = operation.make(13, BF16, device)

    def checkpointed(**given):
        return checkpoint(lambda: operation.function(**given), use_reentrant=False)

    assert_same_bits(evaluate(checkpointed, arguments, operation.differentiable), operation.run(arguments))


@each_operation()
@pytest.mark.parametrize("tokens", [0, 13])
def test_meta_tensors_give_the_real_layouts(operation, tokens):
    def layouts(result):
        return [(x.dtype, x.shape, x.stride() if x.numel() else None) for x in tree_leaves(result)]

    arguments = operation.make(tokens, BF16, "cpu")
    result = operation.run(map_tensors(lambda x: x.to("meta"), arguments))
    assert all(x.is_meta for x in tree_leaves(result))
    assert layouts(result) == layouts(operation.run(arguments))


@each_operation(lambda operation: len(operation.differentiable) > 1)
def test_each_gradient_alone_equals_it_among_all(device, operation):
    arguments = operation.make(13, torch.float32, device)
    _, together = operation.run(arguments)
    for name in operation.differentiable:
        leaf = arguments[name].detach().requires_grad_()
        outputs = enumerate(tree_leaves(operation.function(**arguments | {name: leaf})))
        sum((output * cotangent(output, salt)).sum() for salt, output in outputs).backward()
        assert_near(leaf.grad, together[name], absolute=1e-6 * peak(together[name]), name=name)


@each_operation(differentiable)
def test_backward_may_run_twice_on_a_retained_graph(device, operation):
    arguments, leaves = with_gradients(operation, operation.make(13, BF16, device))
    output = first_floating(operation.function(**arguments))
    given = cotangent(output)
    first, second = (torch.autograd.grad(output, leaves[0], given, retain_graph=True) for _ in range(2))
    assert_same_bits((second, given), (first, cotangent(output)))


@each_operation(differentiable)
def test_double_backward_raises(device, operation):
    """The cotangent is constant, the case in which `once_differentiable` would silently give nothing."""
    arguments, leaves = with_gradients(operation, operation.make(13, torch.float32, device))
    output = first_floating(operation.function(**arguments))
    with pytest.raises(RuntimeError):
        (gradient,) = torch.autograd.grad(output, leaves[0], cotangent(output), create_graph=True)
        (gradient.square().sum() + leaves[0].sum()).backward()


@each_operation(differentiable)
def test_forward_mode_raises(operation):
    arguments, name = operation.make(13, torch.float32, "cpu"), operation.differentiable[0]
    with torch.autograd.forward_ad.dual_level(), pytest.raises((RuntimeError, NotImplementedError)):
        dual = map_tensors(
            lambda x: torch.autograd.forward_ad.make_dual(x, torch.ones_like(x)), arguments[name]
        )
        operation.function(**arguments | {name: dual})


# Their backward does not read that input. The products' weights are frozen.
KEEPS_NO_INPUT = ("dispatch", "dispatch_weights", "dispatch-combine")
KEEPS_NO_INPUT += ("linear-fp8", "grouped_linear-fp8", "grouped_linear-codes")


@each_operation(lambda operation: differentiable(operation) and operation.name not in KEEPS_NO_INPUT)
def test_an_input_changed_before_backward_is_noticed(device, operation):
    arguments, leaves = with_gradients(operation, operation.make(13, torch.float32, device))
    output = first_floating(operation.function(**arguments))
    leaves[0].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.parametrize("name", ["balance_loss", "z_loss", "log_probs"])
def test_a_gradient_that_cannot_be_given_is_refused(device, name):
    logits, trained = normal(4, 8, device=device), torch.ones(4, device=device, requires_grad=True)
    options = {
        "balance_loss": {"mask": trained, "top_k": 2},
        "z_loss": {"mask": trained},
        "log_probs": {"temperature": trained, "targets": logits.argmax(-1)},
    }[name]
    with pytest.raises(ValueError, match=next(iter(options))):
        getattr(moesaic, name)(logits, **options)


@each_operation(differentiable)
def test_vmap_and_functional_gradients_are_refused(operation):
    """Under vmap, PyTorch's fallback would run the kernel where autograd cannot see it."""
    arguments, name = operation.make(13, torch.float32, "cpu"), operation.differentiable[0]

    def first_result(value):
        return first_floating(operation.function(**arguments | {name: value})).sum()

    with pytest.raises(RuntimeError, match="vmap"):
        torch.vmap(first_result)(map_tensors(lambda x: x[None], arguments[name]))
    with pytest.raises(RuntimeError):
        torch.func.grad(first_result)(arguments[name])


def check_collectives_compile(group, device):
    def losses(logits, targets):
        log_probs = moesaic.log_probs(logits, targets, top_p=0.9, keep_target=True, group=group)
        return (
            log_probs,
            moesaic.balance_loss(logits, 2, group=group, share=True),
            moesaic.z_loss(logits, group=group),
        )

    compiled = torch.compile(losses, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (13, 22):
        logits = normal(group.size(), tokens, 40, device=device)[group.rank()].clone()
        arguments = {"logits": logits, "targets": torch.arange(tokens, device=device)}
        with torch.compiler.set_stance("default" if tokens == 13 else "fail_on_recompile"):
            result = evaluate(compiled, arguments, ["logits"])
        assert_same_bits(result, evaluate(losses, arguments, ["logits"]))


@pytest.mark.slow
@pytest.mark.parametrize("ranks", ["cpu-gloo-2"], indirect=True)
def test_calls_with_a_process_group_compile(ranks):
    ranks.run(check_collectives_compile)
