"""Launches every CUDA kernel without checking results: `python -m support.every_kernel PART [DEVICE]`."""

import itertools
import sys
from dataclasses import replace
from operator import attrgetter

import torch

import moesaic
from moesaic._ops.attention import rope
from moesaic._ops.lora import Adapter, with_adapters
from moesaic.bench.families._shards import record_collectives

from .calls import evaluate
from .inputs import experts_arguments, mhc_arguments, normal
from .logits import hard_rows
from .operations import OPERATIONS

BF16 = torch.bfloat16
DTYPES = (BF16, torch.float16, torch.float32)


def is_head(operation):
    return operation.name.startswith("linear_log_probs")


def head(device):
    for operation, dtype, tokens in itertools.product(filter(is_head, OPERATIONS), DTYPES, (1, 67)):
        operation.run(operation.make(tokens, dtype, device))


def table(device):
    for operation, dtype, tokens in itertools.product(OPERATIONS, DTYPES, (1, 67)):
        if operation.name == "grouped_linear-masked":  # The table's form reads the dead rows to blank them.
            operation = replace(operation, find=attrgetter("grouped_linear"))
        if not is_head(operation):
            operation.run(operation.make(tokens, dtype, device))
    for experts in (8, 12, 16, 24, 32, 40, 60, 72, 128, 160, 256, 384, 512, 768, 1000, 2000, 4096):
        logits = normal(37, experts, device=device, dtype=BF16)
        for function in (moesaic.route, moesaic.balance_loss):
            evaluate(function, {"logits": logits, "top_k": 8}, ["logits"])
        moesaic.route(logits, 2, score="sigmoid", num_groups=4, top_groups=2)
    for picks, experts in [(200, 256), (2000, 256), (5000, 256), (5000, 4096)]:
        moesaic.plan_dispatch(torch.randint(-1, experts, (picks // 8, 8), device=device), experts, align=8)
    moesaic.route(normal(37, 1000, device=device).round() + 1e-6, 8, num_groups=100, top_groups=9)
    moesaic.balance_loss(normal(200, 3, 128, device=device), 2, scope="sequence")
    moesaic.quantize(normal(128, 70, device=device, dtype=BF16).T)
    moesaic.swiglu_quantize(
        normal(3, 50, 512, device=device, dtype=BF16), counts=torch.tensor([50, 0, 7]).to(device)
    )
    private_kernels(device)


def private_kernels(device):
    """The kernels that only `patch` calls."""
    for width in (14, 128):
        q, k = normal(2, 2, 9, 3, width, device=device, dtype=BF16)
        cos, sin = normal(2, 1, 9, width, device=device, dtype=torch.float32)
        evaluate(rope, {"q": q, "k": k, "cos": cos, "sin": sin}, ["q", "k"])
    for rows, experts in itertools.product((5, 301), ((), (3,))):
        offsets = torch.tensor([1, 1, 3, rows - 1], dtype=torch.int32, device=device) if experts else None
        a, b = (normal(*experts, *size, device=device, dtype=BF16) for size in ((24, 136), (136, 24)))
        arguments = {"product": torch.neg, "x": normal(rows, 136, device=device, dtype=BF16)}
        # The dense backward pass adds only cuBLAS's product, which by itself crashes racecheck at 301 rows.
        trained = ["x"] if experts else []
        evaluate(with_adapters, arguments | {"adapters": [Adapter(a, b, 2.0)], "offsets": offsets}, trained)


def mhc(device):
    """17 tokens take two kernels and 523 the single pass. The last slice and the last tile are partial."""
    for operation, tokens in itertools.product(("mhc_pre", "mhc_post_pre", "mhc_head"), (17, 523)):
        extras = ("norm_weight",) if operation != "mhc_pre" else ()
        arguments = mhc_arguments(operation, tokens, 4, 2056, BF16, device, extras)
        evaluate(getattr(moesaic, operation), arguments, arguments)
    # Enough tiles to go round the pipeline stages and the exchange buffer.
    moesaic.mhc_post_pre(**mhc_arguments("mhc_post_pre", 350, 4, 8192, BF16, device, ("norm_weight",)))
    others = [
        (4, 2056, torch.float16),
        (4, 264, torch.float32),
        (2, 264, BF16),
        (8, 264, BF16),
        (3, 37, BF16),
    ]
    for operation, shape in itertools.product(
        ("mhc_post_pre", "mhc_post_collapse", "mhc_coefficients"), others
    ):
        extras = ("norm_weight",) if operation != "mhc_coefficients" else ()
        arguments = mhc_arguments(operation, 17, *shape, device, extras)
        evaluate(getattr(moesaic, operation), arguments, arguments)


def log_probs(device):
    filters = (
        {},
        {"top_k": 50, "top_p": 0.9},
        {"top_p": 0.9},
        {"top_k": 700},
        {"top_k": 7000, "top_p": 0.9},
        {"top_k": 50, "top_p": 0.9, "order": "joint"},
    )
    for dtype, options in itertools.product(DTYPES, filters):
        logits = hard_rows(16390, dtype, device)
        arguments = {"logits": logits, "targets": logits.argmax(-1), **options}
        evaluate(moesaic.log_probs_and_entropy, arguments, ["logits"])
        record_collectives(logits[:, :3002].chunk(2, -1), arguments["targets"] % 3002, **options)


def sample(device):
    """Clusters share few rows, and a block has each of many. A set of 300 is cut for some rows."""
    filters = (
        {},
        {"top_p": 0.9},
        {"top_k": 50, "top_p": 0.9, "max_kept": 300},
        {"min_p": 0.01, "max_kept": 300},
    )
    for dtype, options in itertools.product(DTYPES, filters):
        moesaic.sample(hard_rows(16391, dtype, device), **options)
    for dtype in (BF16, torch.float32):
        moesaic.sample(normal(2, 70001, device=device, dtype=dtype), top_p=0.9, max_kept=300)
        moesaic.sample(normal(140, 2001, device=device, dtype=dtype), top_p=0.9, max_kept=300)
        moesaic.sample(normal(70, 30001, device=device, dtype=dtype))


def norms_and_weights(device):
    for dtype, shape in itertools.product(DTYPES, [(9000, 128), (700, 1544), (140, 8200), (3, 8201)]):
        x = normal(*shape, device=device, dtype=dtype)
        for weight in (x[0].clone(), x[0].float()):
            evaluate(moesaic.rms_norm, {"x": x, "weight": weight}, ["x", "weight"])
        moesaic.quantize_weight(x[:200])


def products(device):
    """The table's sizes are odd. These are aligned, and take each of the wgmma kernel's shapes."""
    for shape in [(1, 136, 72, 4, 2), (150, 136, 72, 2, 2), (200, 2048, 8, 1, 1)]:
        arguments = experts_arguments(*shape, BF16, device)
        evaluate(moesaic.experts, arguments, ["x", "weights", "gate_up", "down"])
    for tokens in (1, 150):
        arguments = experts_arguments(tokens, 128, 128, 2, 2, BF16, device, dropped=0.1)
        weights = {name: moesaic.quantize_weight(arguments[name]) for name in ("gate_up", "down")}
        evaluate(moesaic.experts, arguments | weights, ["x", "weights"])
    for tokens, n, k, dtype in [
        (5, 72, 520, BF16),
        (5, 7, 1100, DTYPES[2]),
        (40, 300, 520, DTYPES[2]),
        (600, 1024, 8, DTYPES[2]),
    ]:
        x, weight = (normal(rows, k, device=device, dtype=dtype) for rows in (tokens, n))
        evaluate(moesaic.linear, {"x": x, "weight": weight}, ["x", "weight"])
    # So many tiles that pairs of blocks draw them from the counter. All but the first expert are empty.
    rows, weight = (
        normal(70 * 128, 8, device=device, dtype=BF16),
        normal(70, 1024, 8, device=device, dtype=BF16),
    )
    moesaic.grouped_linear(rows, weight, torch.arange(71, device=device).clamp(max=1) * 400)


PARTS = {part.__name__: part for part in (table, head, mhc, log_probs, sample, norms_and_weights, products)}

if __name__ == "__main__":
    torch.manual_seed(0)
    PARTS[sys.argv[1]](sys.argv[2] if len(sys.argv) > 2 else "cuda")
    print("all launched")
