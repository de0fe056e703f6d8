"""The table of operations that the promise tests walk. A new operation is covered by adding a row."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter

import pytest
import torch

import moesaic
from moesaic import reference

from .calls import cotangent, evaluate, map_tensors
from .inputs import (
    distinct_ids,
    experts_arguments,
    integers,
    matrix,
    mhc_arguments,
    normal,
    quantized_matrix,
    uniform,
)


@dataclass(frozen=True)
class Operation:
    name: str
    # Finds the function in `moesaic` or in `moesaic.reference`.
    find: Callable
    # (tokens, dtype, device) -> keyword arguments, the tensor that sets the sizes first.
    make: Callable
    # Arguments with a token in each index of their first dimension.
    per_token: tuple = ()
    # Whether every output has, too.
    outputs_per_token: bool = True
    differentiable: tuple = ()
    # Values of the right type that must be refused. Wrong types, shapes and devices are derived.
    refused: dict = field(default_factory=dict)
    # Arguments that autocast narrows.
    autocast: tuple = ()
    # Whether it rounds an intermediate result to e4m3. A last bit of that can move a code by a whole step, so
    # only the norm of an output's error has a bound.
    requantizes: bool = False

    @property
    def function(self):
        return self.find(moesaic)

    @property
    def reference(self):
        return self.find(reference)

    def run(self, arguments, make_cotangent=cotangent):
        """(outputs, gradients)."""
        return evaluate(self.function, arguments, self.differentiable, make_cotangent)

    def map_tokens(self, function, arguments):
        return arguments | {name: map_tensors(function, arguments[name]) for name in self.per_token}


def _route(experts, **options):
    def make(tokens, dtype, device):
        return {
            "logits": normal(tokens, experts, device=device, dtype=dtype),
            "top_k": 3,
            "bias": normal(experts, device=device, std=0.02),
            "mask": torch.arange(tokens, device=device) % 5 != 3,
            **options,
        }

    return make


def _route_usual(tokens, dtype, device):
    logits, bias = normal(tokens, 256, device=device, dtype=dtype), normal(256, device=device, std=0.02)
    return {"logits": logits, "top_k": 8, "bias": bias, "score": "sigmoid", "num_groups": 8, "top_groups": 4}


def _route_given_ids(tokens, dtype, device):
    ids = distinct_ids(tokens, 3, 24, device=device, dropped=0.1)
    return {"logits": normal(tokens, 24, device=device, dtype=dtype), "top_k": 3, "ids": ids}


def _plan_dispatch(tokens, dtype, device):
    return {"ids": distinct_ids(tokens, 3, 6, device=device, dropped=0.1), "num_experts": 6, "align": 4}


def _dispatch(tokens, dtype, device):
    plan = moesaic.plan_dispatch(**_plan_dispatch(tokens, dtype, device))
    return {"x": normal(tokens, 40, device=device, dtype=dtype), "plan": plan}


def _dispatch_weights(tokens, dtype, device):
    plan = moesaic.plan_dispatch(**_plan_dispatch(tokens, dtype, device))
    return {"weights": uniform(tokens, 3, device=device).to(dtype), "plan": plan}


def _combine(tokens, dtype, device):
    plan = moesaic.plan_dispatch(**_plan_dispatch(tokens, dtype, device))
    rows = normal(len(plan.picks), 40, device=device, dtype=dtype)
    return {"rows": rows, "weights": uniform(tokens, 3, device=device), "plan": plan}


def _round_trip(module):
    def dispatch_then_combine(x, weights, ids):
        plan = module.plan_dispatch(ids, 6, align=4)
        return module.combine(module.dispatch(x, plan), weights, plan)

    return dispatch_then_combine


def _round_trip_arguments(tokens, dtype, device):
    return {
        "x": normal(tokens, 40, device=device, dtype=dtype),
        "weights": uniform(tokens, 3, device=device),
        "ids": distinct_ids(tokens, 3, 6, device=device),
    }


def _updated_bias(module):
    def update_a_copy(bias, counts, rate):
        copy = bias.clone() if isinstance(bias, torch.Tensor) else bias
        module.update_bias(copy, counts, rate)
        return copy

    return update_a_copy


def _update_bias(tokens, dtype, device):
    return {
        "bias": normal(24, device=device),
        "counts": integers(0, tokens + 1, 24, device=device),
        "rate": 0.01,
    }


def _loss(**options):
    def make(tokens, dtype, device):
        logits = [normal(tokens, 24, device=device, dtype=dtype) + layer for layer in range(2)]
        return {"logits": logits, "mask": uniform(tokens, device=device), **options}

    return make


def _loss_with_ids(tokens, dtype, device):
    ids = [distinct_ids(tokens, 3, 24, device=device, dropped=0.1) for _ in range(2)]
    return _loss(top_k=3, score="sigmoid", scope="layer")(tokens, dtype, device) | {"ids": ids}


def _rows(*, weighted=False, width=320, **options):
    def make(tokens, dtype, device):
        weights = {"weights": uniform(tokens, device=device)} if weighted else {}
        return {"x": normal(tokens, width, device=device, dtype=dtype), **weights, **options}

    return make


def _expert_rows(tokens, dtype, device):
    counts = torch.tensor([tokens, 0, tokens // 2], device=device)
    return {"x": normal(3, tokens, 320, device=device, dtype=dtype), "counts": counts}


def _masked_round_trip(module):
    """The quantizers leave dead rows unwritten, so their result is only comparable once dequantized."""

    def quantize_then_dequantize(x, counts):
        quantized = module.quantize(x, 32, dtype=torch.int8, counts=counts, scale_layout="tma")
        return module.dequantize(*quantized, 32, counts=counts, dtype=torch.float32)

    return quantize_then_dequantize


def _dequantize(tokens, dtype, device):
    q = integers(-127, 128, tokens, 320, device=device, dtype=torch.int8)
    return {"q": q, "scales": uniform(tokens, 10, device=device), "group_size": 32, "dtype": dtype}


def _linear(**options):
    def make(tokens, dtype, device):
        x, weight = normal(tokens, 83, device=device, dtype=dtype), matrix(70, 83, device=device, dtype=dtype)
        return {"x": x, "weight": weight, "bias": normal(70, device=device, dtype=dtype), **options}

    return make


def _grouped_linear(*given):
    def make(tokens, dtype, device):
        plan = moesaic.plan_dispatch(**_plan_dispatch(tokens, dtype, device))
        return {
            "rows": normal(len(plan.picks), 83, device=device, dtype=dtype),
            "weight": matrix(6, 70, 83, device=device, dtype=dtype),
            **{name: getattr(plan, name) for name in given},
            "bias": normal(6, 70, device=device, dtype=dtype),
        }

    return make


def _masked_linear(module):
    """Dead rows are left unwritten, so they are blanked here."""

    def multiply_and_blank(rows, weight, counts):
        y = module.grouped_linear(rows, weight, counts=counts)
        return y.where((torch.arange(y.shape[1], device=y.device) < counts.long()[:, None])[..., None], 0)

    return multiply_and_blank


def _masked_linear_arguments(tokens, dtype, device):
    rows, counts = _expert_rows(tokens, dtype, device).values()
    return {"rows": rows, "weight": matrix(3, 21, 320, device=device, dtype=dtype), "counts": counts}


def _experts(tokens, dtype, device):
    return experts_arguments(tokens, 83, 37, 6, 3, dtype, device, dropped=0.1)


def _codes_and_scales(module):
    def quantize_weight(weight, pow2):
        return module.quantize_weight(weight, pow2=pow2)[:2]

    return quantize_weight


def _quantize_weight(tokens, dtype, device):
    return {"weight": normal(tokens, 2, 130, device=device, dtype=dtype), "pow2": False}


def _linear_fp8(tokens, dtype, device):
    return {
        "x": normal(tokens, 256, device=device, dtype=dtype),
        "weight": quantized_matrix(135, 256, device=device),
        "bias": normal(135, device=device, dtype=dtype),
    }


def _grouped_linear_fp8(tokens, dtype, device):
    plan = moesaic.plan_dispatch(**_plan_dispatch(tokens, dtype, device))
    return {
        "rows": normal(len(plan.picks), 128, device=device, dtype=dtype),
        "weight": quantized_matrix(6, 135, 128, device=device, pow2=True),
        "offsets": plan.offsets,
        "counts": plan.counts,
        "bias": normal(6, 135, device=device, dtype=dtype),
    }


def _grouped_linear_of_codes(tokens, dtype, device):
    arguments = _grouped_linear_fp8(tokens, dtype, device)
    rows, scales = moesaic.quantize(arguments["rows"], scale_layout="tma")
    return arguments | {"rows": rows, "scales": scales}


def _experts_with_masters(module):
    """The masters are arguments of their own, since codes and scales must not require grad."""

    def experts(x, ids, weights, gate_up, down, gate_up_master, down_master):
        trained = gate_up._replace(master=gate_up_master), down._replace(master=down_master)
        return module.experts(x, ids, weights, *trained)

    return experts


def _experts_fp8(tokens, dtype, device):
    arguments = experts_arguments(tokens, 128, 128, 4, 2, dtype, device, dropped=0.1)
    masters = {f"{name}_master": arguments[name] for name in ("gate_up", "down")}
    quantized = {
        name: quantized_matrix(*arguments[name].shape, device=device) for name in ("gate_up", "down")
    }
    return arguments | quantized | masters


def _rms_norm(**options):
    def make(tokens, dtype, device):
        weight = uniform(83, device=device, low=0.5).to(dtype)
        return {"x": normal(tokens, 83, device=device, dtype=dtype), "weight": weight, **options}

    return make


def _product(name, make, floating, **fields):
    """`floating` names the arguments that have gradients."""
    narrowed = tuple(each for each in floating if each != "weights")
    function = attrgetter(name.partition("-")[0])
    return Operation(name, function, make, differentiable=floating, autocast=narrowed, **fields)


def _norm(name, **options):
    refused = {"eps": [-1.0, math.nan, 1e39], "weight_offset": [math.nan, 1e39], "rounding": ["never"]}
    make, both = _rms_norm(**options), ("x", "weight")
    return Operation(name, attrgetter("rms_norm"), make, ("x",), True, both, refused)


def _mhc(operation, streams, extras=()):
    def make(tokens, dtype, device):
        return mhc_arguments(operation, tokens, streams, 72, dtype, device, extras)

    tensors = tuple(name for name in make(0, torch.float32, "cpu") if name != "return_pre")
    refused = {name: [-1.0, math.nan, 1e39] for name in ("rms_eps", "hc_eps")} if "fn" in tensors else {}
    if operation in ("mhc_pre", "mhc_post_pre", "mhc_coefficients"):
        refused["sinkhorn_iters"] = [0, -1, 1001, 2**31 - 1]
    refused |= {"norm_eps": [-1.0, math.nan, 1e39]} if "norm_weight" in extras else {}
    return Operation(
        "-".join([operation, str(streams), *extras]),
        attrgetter(operation),
        make,
        per_token=tuple(name for name in tensors if name in ("x", "residual", "post", "comb", "pre")),
        differentiable=tensors,
        refused=refused,
    )


def _log_probs(name, function, *, tensors=(), **options):
    def make(tokens, dtype, device):
        logits = normal(tokens, 331, device=device, dtype=dtype, std=2)
        targets = logits.argmax(-1)
        available = {
            "top_k": integers(0, 100, tokens, device=device),
            "top_p": uniform(tokens, device=device, low=0.5),
            "min_p": uniform(tokens, device=device, high=0.01),
            "temperature": uniform(tokens, device=device, low=0.5, high=2),
            "kept": (targets[:, None] + 17 * torch.arange(7, device=device)) % 331,
        }
        return {"logits": logits, "targets": targets} | {each: available[each] for each in tensors} | options

    refused = {
        option: [-0.5, math.nan] for option in ("top_p", "min_p", "temperature") if "kept" not in tensors
    }
    refused |= {"ties": ["first"], "order": ["top_p_first"], "vocab_size": [0, 332], "vocab_start": [0]}
    refused |= {"entropy": ["both"]} if function.endswith("entropy") else {}
    per_token = ("logits", "targets", *tensors)
    return Operation(name, attrgetter(function), make, per_token, differentiable=("logits",), refused=refused)


def _sample(name, *tensors, **options):
    scoring = _log_probs(name, "log_probs", tensors=tensors, **options)

    def make(tokens, dtype, device):
        arguments = scoring.make(tokens, dtype, device)
        del arguments["targets"]
        return arguments | {"uniform": uniform(tokens, device=device)}

    refused = {key: values for key, values in scoring.refused.items() if key != "vocab_start"}
    refused |= {"max_kept": [0, -1, 2**21 + 1], "generator": [torch.Generator()]}
    per_token = ("logits", "uniform", *tensors)
    return Operation(name, attrgetter("sample"), make, per_token, True, ("logits",), refused)


def _head(name, *tensors, **options):
    scoring = _log_probs(name, "log_probs", tensors=tensors, **options)

    def make(tokens, dtype, device):
        arguments = scoring.make(tokens, dtype, device)
        del arguments["logits"]
        return {
            "hidden": normal(tokens, 40, device=device, dtype=dtype),
            "weight": matrix(331, 40, device=device, dtype=dtype),
            "bias": normal(331, device=device, dtype=dtype),
            **arguments,
        }

    refused = scoring.refused | {"entropy": ["both"], "out_dtype": [torch.float16, torch.int8]}
    per_token = ("hidden", "targets", *tensors)
    return _product(name, make, ("hidden", "weight", "bias"), per_token=per_token, refused=refused)


_ROUTE_REFUSED = {
    "top_k": [0, -1, 65],
    "score": ["tanh"],
    "ties": ["all"],
    "group_score": ["mean"],
    "num_groups": [0, 7],
    "scale": [math.nan, 1e39],
}
_QUANTIZE_REFUSED = {
    "group_size": [0, 8, 40, 512],
    "dtype": [torch.float16, torch.float8_e5m2],
    "scale_layout": ["diagonal"],
    "eps": [0.0, 1e-36, -1.0, math.nan],
    "rounding": ["up", "toward_zero"],
}

OPERATIONS = [
    Operation(
        "route",
        attrgetter("route"),
        _route(24),
        per_token=("logits", "mask"),
        differentiable=("logits",),
        refused=_ROUTE_REFUSED | {"top_k": [0, 25], "top_groups": [2]},
    ),
    Operation(
        "route-groups",
        attrgetter("route"),
        _route(256, score="sigmoid", num_groups=8, top_groups=4, scale=2.5),
        per_token=("logits", "mask"),
        differentiable=("logits",),
        refused=_ROUTE_REFUSED | {"top_groups": [None, 0, 9]},
    ),
    # The usual calls have CUDA builds of their own, which strided inputs do not take.
    Operation("route-usual", attrgetter("route"), _route_usual, ("logits",), differentiable=("logits",)),
    Operation("swiglu_quantize-usual", attrgetter("swiglu_quantize"), _rows(width=512), ("x",)),
    Operation(
        "route-ids", attrgetter("route"), _route_given_ids, ("logits", "ids"), differentiable=("logits",)
    ),
    Operation(
        "plan_dispatch",
        attrgetter("plan_dispatch"),
        _plan_dispatch,
        per_token=("ids",),
        outputs_per_token=False,
        refused={"num_experts": [0, 4097], "align": [0, -4, 2**31]},
    ),
    Operation("dispatch", attrgetter("dispatch"), _dispatch, outputs_per_token=False, differentiable=("x",)),
    Operation(
        "dispatch_weights",
        attrgetter("dispatch_weights"),
        _dispatch_weights,
        outputs_per_token=False,
        differentiable=("weights",),
    ),
    Operation(
        "combine",
        attrgetter("combine"),
        _combine,
        outputs_per_token=False,
        differentiable=("rows", "weights"),
    ),
    Operation(
        "dispatch-combine",
        _round_trip,
        _round_trip_arguments,
        per_token=("x", "weights", "ids"),
        differentiable=("x", "weights"),
    ),
    Operation(
        "update_bias",
        _updated_bias,
        _update_bias,
        outputs_per_token=False,
        refused={"rate": [math.nan, 1e39, None]},
    ),
    Operation(
        "balance_loss",
        attrgetter("balance_loss"),
        _loss(top_k=3),
        per_token=("logits", "mask"),
        outputs_per_token=False,
        differentiable=("logits",),
        refused={"top_k": [0, 25], "score": ["tanh"], "scope": ["batch"], "logits": [[]]},
    ),
    Operation(
        "balance_loss-ids",
        attrgetter("balance_loss"),
        _loss_with_ids,
        per_token=("logits", "mask", "ids"),
        outputs_per_token=False,
        differentiable=("logits",),
        refused={"ids": [[]]},
    ),
    Operation(
        "z_loss",
        attrgetter("z_loss"),
        _loss(),
        per_token=("logits", "mask"),
        outputs_per_token=False,
        differentiable=("logits",),
        refused={"logits": [[]]},
    ),
    Operation("quantize", attrgetter("quantize"), _rows(group_size=32), ("x",), refused=_QUANTIZE_REFUSED),
    Operation(
        "quantize-packed",
        attrgetter("quantize"),
        _rows(group_size=64, dtype=torch.int8, scale_layout="packed"),
        per_token=("x",),
    ),
    Operation("quantize-counts", _masked_round_trip, _expert_rows, outputs_per_token=False),
    Operation(
        "swiglu_quantize",
        attrgetter("swiglu_quantize"),
        _rows(weighted=True, group_size=32, limit=2.0, scale_layout="column"),
        per_token=("x", "weights"),
        refused=_QUANTIZE_REFUSED | {"limit": [-1.0, math.nan]},
    ),
    Operation(
        "swiglu",
        attrgetter("swiglu"),
        _rows(weighted=True, limit=2.0),
        per_token=("x", "weights"),
        differentiable=("x", "weights"),
        refused={"limit": [-1.0, math.nan]},
    ),
    Operation(
        "swiglu-counts", attrgetter("swiglu"), _expert_rows, outputs_per_token=False, differentiable=("x",)
    ),
    Operation(
        "dequantize",
        attrgetter("dequantize"),
        _dequantize,
        per_token=("scales", "q"),
        refused={"group_size": [0, 40], "dtype": [torch.int8, torch.float64]},
    ),
    _product(
        "linear",
        _linear(),
        ("x", "weight", "bias"),
        per_token=("x",),
        refused={"out_dtype": [torch.float16, torch.float64, torch.int8]},
    ),
    _product("linear-wide", _linear(out_dtype=torch.float32), ("x", "weight", "bias"), per_token=("x",)),
    _product(
        "grouped_linear",
        _grouped_linear("offsets"),
        ("rows", "weight", "bias"),
        outputs_per_token=False,
        refused={"offsets": [None]},
    ),
    _product(
        "grouped_linear-padded",
        _grouped_linear("offsets", "counts"),
        ("rows", "weight", "bias"),
        outputs_per_token=False,
    ),
    Operation(
        "grouped_linear-masked",
        _masked_linear,
        _masked_linear_arguments,
        outputs_per_token=False,
        autocast=("rows", "weight"),
    ),
    _product(
        "experts",
        _experts,
        ("x", "weights", "gate_up", "down"),
        per_token=("x", "ids", "weights"),
        refused={"limit": [0.0, -1.0, math.nan]},
    ),
    Operation("quantize_weight", _codes_and_scales, _quantize_weight, ("weight",)),
    _product("linear-fp8", _linear_fp8, ("x", "bias"), per_token=("x",)),
    _product("grouped_linear-fp8", _grouped_linear_fp8, ("rows", "bias"), outputs_per_token=False),
    Operation(
        "grouped_linear-codes",
        attrgetter("grouped_linear"),
        _grouped_linear_of_codes,
        outputs_per_token=False,
        differentiable=("bias",),
        refused={"scales": [None]},
        autocast=("bias",),
    ),
    Operation(
        "experts-fp8",
        _experts_with_masters,
        _experts_fp8,
        per_token=("x", "ids", "weights"),
        differentiable=("x", "weights", "gate_up_master", "down_master"),
        autocast=("x",),
        requantizes=True,
    ),
    _norm("rms_norm"),
    _norm("rms_norm-after", rounding="after_weight", weight_offset=1.0),
    _mhc("mhc_post", 4),
    _mhc("mhc_pre", 4),
    _mhc("mhc_pre", 3, ("norm_weight", "pre")),
    _mhc("mhc_post_pre", 4, ("norm_weight",)),
    _mhc("mhc_post_pre", 2),
    _mhc("mhc_post_collapse", 4, ("norm_weight",)),
    _mhc("mhc_post_collapse", 3),
    _mhc("mhc_coefficients", 4),
    _mhc("mhc_head", 4, ("norm_weight",)),
    _log_probs("log_probs", "log_probs"),
    _log_probs("log_probs-filtered", "log_probs", top_k=40, top_p=0.9),
    _log_probs("log_probs-joint", "log_probs", top_k=40, top_p=0.9, order="joint"),
    _log_probs("log_probs-kept", "log_probs", tensors=("kept",)),
    _log_probs("entropy", "log_probs_and_entropy", tensors=("top_k", "top_p", "min_p", "temperature")),
    _sample("sample"),
    _sample("sample-filtered", "top_k", "top_p", "min_p", "temperature", max_kept=20),
    _head("linear_log_probs", "temperature", "kept"),
    # Logits that are rounded to 16 bits would be filtered otherwise than the reference's.
    _head("linear_log_probs-filtered", "top_p", entropy="full", keep_target=True, out_dtype=torch.float32),
]


def each_operation(condition=lambda operation: True):
    """Runs a test once for every row of the table that meets `condition`."""
    rows = [operation for operation in OPERATIONS if condition(operation)]
    return pytest.mark.parametrize("operation", rows, ids=attrgetter("name"))


def token_wise(operation):
    return operation.outputs_per_token


def differentiable(operation):
    return bool(operation.differentiable)
