"""Router losses over all layers of a model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..case import Case
from ..workload import Backward, Function, Inputs, Workload

_PADDED_SHARE = 1 / 32  # small, since the fewest bytes count the padded rows too


@dataclass(frozen=True)
class _Loss(Workload):
    layers: int
    tokens: int
    experts: int = 128
    differentiable = ("logits",)

    @property
    def shape(self) -> str:
        return f"{self.layers}x{self.tokens}x{self.experts}"

    def inputs(self) -> Inputs:
        # Without favourite experts the balance loss is near top_k whatever a kernel picks.
        popularity = torch.randn(self.experts, dtype=torch.bfloat16) / 2
        logits = [
            torch.randn(self.tokens, self.experts, dtype=torch.bfloat16) + popularity
            for _ in range(self.layers)
        ]
        return {"logits": logits, "mask": torch.arange(self.tokens) < self.tokens * (1 - _PADDED_SHARE)}


class BalanceLoss(_Loss):
    op = "balance_loss"

    def inputs(self) -> Inputs:
        return super().inputs() | {"top_k": 8}

    def pytorch(self) -> Function:
        return balance_loss_by_one_hot


@dataclass(frozen=True)
class SequenceBalanceLoss(BalanceLoss):
    sequences: int = 1
    has_peers = False

    @property
    def shape(self) -> str:
        return f"{super().shape} {self.sequences} sequences"

    def inputs(self) -> Inputs:
        inputs = super().inputs()
        return inputs | {"mask": inputs["mask"].view(self.sequences, -1), "scope": "sequence"}

    def pytorch(self) -> Function:
        return self.reference()


class ZLoss(_Loss):
    op = "z_loss"


def balance_loss_by_one_hot(logits: Sequence[Tensor], top_k: int, mask: Tensor) -> Tensor:
    """The loss as model code computes it: softmax, top-k and a one-hot count for each layer."""
    experts = logits[0].shape[-1]
    weights = mask.float() / (mask.sum() * len(logits))
    frequency, mean_probability = weights.new_zeros(2, experts)
    for layer in logits:
        probabilities = layer.softmax(-1)
        picks = torch.nn.functional.one_hot(probabilities.topk(top_k).indices, experts)
        frequency = frequency + weights @ picks.float().sum(1)
        mean_probability = mean_probability + weights @ probabilities.float()
    return experts * torch.dot(frequency, mean_probability)


def cuda_cases() -> Iterator[Case]:
    loss = BalanceLoss(48, 16384)
    yield Case(loss, quick=True, also_eager=True)
    yield Case(Backward(loss, with_forward=True), also_eager=True)
    yield Case(ZLoss(48, 16384), also_eager=True)
    yield from (Case(SequenceBalanceLoss(48, 16384, sequences=sequences)) for sequences in (64, 512))
    yield from (Case(BalanceLoss(4, 8192, experts)) for experts in (768, 896, 2048, 4096))


def cpu_cases() -> Iterator[Case]:
    loss = BalanceLoss(8, 4096)
    yield Case(loss, quick=True)
    yield Case(Backward(loss, with_forward=True))
    yield Case(ZLoss(8, 4096))
