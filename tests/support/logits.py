"""Rows of logits that are hard to filter, and a check of the kept set at its edge."""

import functools
import math

import pytest
import torch

import moesaic
from moesaic.reference._common import best_first
from moesaic.reference._log_probs import _Rows

from .compare import assert_everywhere, assert_near
from .inputs import normal, uniform

# An edge this close, as a share of the mass (for min-p, of the threshold), may fall either way.
EDGE = 1e-6
ERROR = {"relative": 2e-6, "absolute": 1e-5}


def hard_rows(vocab, dtype, device):
    """[22, vocab], each row hard in its own way."""
    limits = torch.finfo(dtype)
    noise, chance = normal(vocab, device=device), uniform(vocab, device=device)
    index = torch.arange(vocab, device=device)
    rows = [
        3 * noise,
        noise * 0.01,  # Nearly flat: the edge is crowded.
        3 * noise - 100,  # As GPT-2's.
        -1.1 * torch.log1p(chance * vocab),  # Zipf.
        noise.round(),
        torch.full_like(noise, -7.5),
        torch.where(chance < 0.5, 0.0, -0.0),
        1 + (chance * 4).floor() * limits.eps,  # Neighbouring values.
        (noise * 3).round() * limits.smallest_normal * limits.eps,  # Subnormals.
        noise.sign() * torch.exp2(-120 * chance),  # Every small exponent.
        noise * 1000,
        (chance * 2 - 1) * limits.max,
        limits.min * (1 - (chance * 3).floor() * limits.eps),
        torch.where(index % max(vocab // 3, 1) == 0, noise, -math.inf),
        torch.where(index == vocab - 1, 40.0, noise),
        index * (8 / vocab),  # Rising, so the running maximum never settles.
        torch.where(chance < 20 / vocab, noise, -1e4 + 300 * noise),  # Masked by a large constant.
        # Just inside the range that a bf16 histogram resolves.
        (noise * 2**23).clamp(limits.min, min(2**24 - 2**17, limits.max)),
        torch.where(chance < 0.3, noise * 1e-13, noise),  # Tiny values among ordinary ones.
        -torch.exp2(-40 * chance).where(index > 0, 0.0),  # Log-probabilities, crowding towards 0.
        3 * (noise - noise.max()),
        torch.where(index == vocab // 2, 300.0, 3 * noise),
    ]
    return torch.stack(rows).to(dtype)


@functools.cache
def gpt2_logits():
    """From the local model cache, which running examples/score_text.py fills; tests use no network."""
    transformers = pytest.importorskip("transformers")
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            "openai-community/gpt2", local_files_only=True
        )
    except OSError:
        pytest.skip("openai-community/gpt2 is not in the local model cache")
    with torch.no_grad():
        return model(torch.tensor([[464, 3139, 286, 4881, 318, 6342, 11, 290]])).logits[0]


def rows_of(logits, temperature=1.0, **_):
    """The reference's view of [rows, vocab] logits, in float64."""
    return _Rows(logits.double(), torch.zeros_like(logits[:, 0]), temperature, -100)


def kept_bounds(rows, top_k=None, top_p=1.0, min_p=0.0, ties="highest", order="top_k_first", **_):
    """Tokens that must be kept, and tokens that may be."""
    edge = EDGE * (top_p < 1)
    narrow = rows.filtered(top_k, top_p - edge, min_p * (1 + 4 * EDGE), ties, order)
    wide = rows.filtered(top_k, top_p + edge, min_p * (1 - 4 * EDGE), ties, order)
    return narrow, wide


def edge_targets(logits, kept, ties):
    """[rows, 6]: the best token, the worst, and two on each side of the edge of `kept`."""
    order = best_first(logits.double(), "highest" if ties == "highest" else "lowest")
    ranks = kept.sum(-1, keepdim=True) + torch.tensor([-(2**22), -2, -1, 0, 1, 2**22], device=logits.device)
    return order.gather(-1, ranks.clamp(0, logits.shape[-1] - 1))


def check_kept_set(logits, **options):
    """Scores the tokens around each row's edge. Options are scalars, or tensors of one value a row."""
    rows = rows_of(logits, **options)
    narrow, wide = kept_bounds(rows, **options)
    targets = edge_targets(logits, narrow, options.get("ties", "highest"))
    per_target = {
        name: value[:, None].expand_as(targets) if isinstance(value, torch.Tensor) else value
        for name, value in options.items()
    }
    actual = moesaic.log_probs(logits[:, None].expand(-1, targets.shape[1], -1), targets, **per_target)

    lowest = rows.log_softmax(wide).gather(-1, targets)
    required = narrow.gather(-1, targets)
    dropped = (actual == -math.inf) & ~required
    # A doubtful token that carries real mass, as one of a few equal ones does, changes the others' values.
    highest = torch.where(required, rows.log_softmax(narrow).gather(-1, targets), lowest + 2 * EDGE)
    assert_everywhere(~actual.isnan(), actual, lowest, f"log-probs with {options}")
    nearest = torch.where(dropped, -math.inf, actual.double().clamp(lowest, highest))
    assert_near(actual, nearest, **ERROR, name=f"log-probs with {options}")
