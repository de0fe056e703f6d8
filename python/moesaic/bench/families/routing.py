"""Expert choice, dispatch and combine."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

import moesaic

from ..agreement import Mismatch, require_close
from ..case import Case
from ..workload import Backward, Function, Inputs, Outputs, Workload, in_float64

_NEAR_TIE_SHARE = 1e-3  # of the tokens, in which fp32 and float64 may rank two experts differently


@dataclass(frozen=True)
class Route(Workload):
    name: str
    experts: int
    top_k: int
    score: str = "softmax"
    biased: bool = False
    groups: tuple[int, int, str] | None = None
    """(top_groups, num_groups, group_score)"""
    scale: float = 1.0
    renormalize: bool = True
    tokens: int = 65536
    logits: str = "normal"
    """Or "widened" from bf16, or "saturated", where sigmoid gives 1. Both are full of ties."""
    bias_dtype: torch.dtype = torch.float32
    op = "route"
    differentiable = ("logits",)

    @property
    def shape(self) -> str:
        return f"{self.tokens}x{self.experts} {self.name}"

    def inputs(self) -> Inputs:
        logits = torch.randn(self.tokens, self.experts) * (10 if self.logits == "saturated" else 1)
        inputs: Inputs = {
            "logits": logits.bfloat16().float() if self.logits == "widened" else logits,
            "top_k": self.top_k,
        }
        inputs |= {"score": self.score, "scale": self.scale, "renormalize": self.renormalize}
        if self.biased:  # small beside the scores, or every token would pick the same experts
            size = 1 / self.experts if self.score == "softmax" else 0.02
            inputs["bias"] = (torch.randn(self.experts) * size).to(self.bias_dtype)
        if self.groups:
            inputs |= zip(("top_groups", "num_groups", "group_score"), self.groups, strict=True)
        return inputs

    def pytorch(self) -> Function:
        return route_by_topk

    def comparable(self, inputs: Inputs, outputs: Outputs) -> Outputs:
        return [output.sort().values for output in outputs]

    def check(self, inputs: Inputs, outputs: Outputs) -> None:
        weights, ids = outputs
        exact = in_float64(inputs)
        _, expected_ids = self.reference()(**exact)
        differing = int((ids.sort().values != expected_ids.sort().values).any(-1).sum())
        if differing > _NEAR_TIE_SHARE * self.tokens:
            raise Mismatch(f"{differing} of {self.tokens} tokens have other experts")
        require_close([weights], [self.reference()(**exact, ids=ids)[0]], self.tolerance)


def route_by_topk(
    logits: Tensor,
    top_k: int,
    score: str,
    scale: float,
    renormalize: bool,
    bias: Tensor | None = None,
    num_groups: int = 1,
    top_groups: int = 1,
    group_score: str = "top2",
) -> tuple[Tensor, Tensor]:
    """Routing as model code does it, without the reference's stable sort."""
    if score == "softmax":
        scores = logits.softmax(-1)
    else:
        scores = logits.sigmoid() if score == "sigmoid" else torch.nn.functional.softplus(logits).sqrt()
    keys = scores if bias is None else scores + bias
    if num_groups > 1:
        grouped = keys.unflatten(-1, (num_groups, -1))
        merit = grouped.topk(2).values.sum(-1) if group_score == "top2" else grouped.amax(-1)
        dropped = torch.full_like(merit, -torch.inf).scatter(-1, merit.topk(top_groups).indices, 0.0)
        keys = (grouped + dropped[..., None]).flatten(-2)
    ids = keys.topk(top_k).indices
    weights = scores.gather(-1, ids)
    if renormalize:
        weights = weights / weights.sum(-1, keepdim=True)
    return (weights if scale == 1 else weights * scale), ids


@dataclass(frozen=True)
class _Movement(Workload):
    tokens: int
    hidden: int
    top_k: int = 8
    experts: int = 256

    @property
    def shape(self) -> str:
        return f"{self.tokens}x{self.hidden} k{self.top_k}"

    def _ids(self) -> Tensor:
        return torch.rand(self.tokens, self.experts).topk(self.top_k).indices.int()

    def _plan(self) -> moesaic.DispatchPlan:
        return moesaic.plan_dispatch(self._ids(), self.experts)


class PlanDispatch(_Movement):
    op = "plan_dispatch"

    @property
    def shape(self) -> str:
        return f"{self.tokens}x{self.experts} k{self.top_k}"

    def inputs(self) -> Inputs:
        return {"ids": self._ids(), "num_experts": self.experts}

    def comparable(self, inputs: Inputs, outputs: Outputs) -> Outputs:
        """Without the order of an expert's rows."""
        counts, offsets, slots, picks = outputs
        return [counts, offsets[: self.experts], inputs["ids"].flatten()[picks], picks[slots]]


class Dispatch(_Movement):
    op = "dispatch"
    differentiable = ("x",)
    backward_reads_inputs = False

    def inputs(self) -> Inputs:
        return {"x": torch.randn(self.tokens, self.hidden, dtype=torch.bfloat16), "plan": self._plan()}

    def check(self, inputs: Inputs, outputs: Outputs) -> None:
        if not torch.equal(outputs[0], self.reference()(**inputs)):
            raise Mismatch("the rows are not exact copies of their tokens")


class Combine(_Movement):
    op = "combine"
    differentiable = ("rows", "weights")

    def inputs(self) -> Inputs:
        rows = torch.randn(self.tokens * self.top_k, self.hidden, dtype=torch.bfloat16)
        return {"rows": rows, "weights": torch.rand(self.tokens, self.top_k), "plan": self._plan()}


_BIASED = Route("bias", 256, 8, biased=True)
_GROUPED = Route("groups", 256, 8, "sigmoid", biased=True, groups=(4, 8, "top2"))
_PLAIN = Route("softmax", 128, 8)
_MODELS = (
    Route("Mixtral", 8, 2),
    Route("Qwen2-MoE", 60, 4, renormalize=False),
    Route("Qwen3-MoE", 128, 8),
    Route("Qwen3-Next", 512, 10),
    Route("gpt-oss", 128, 4),
    Route("ERNIE-4.5", 64, 6, biased=True),
    Route("LongCat", 768, 12, biased=True, scale=6, renormalize=False),
    Route("DeepSeek-V2", 160, 6, groups=(3, 8, "max"), scale=16, renormalize=False),
    Route("DeepSeek-V3", 256, 8, "sigmoid", biased=True, groups=(4, 8, "top2"), scale=2.5),
    Route("DeepSeek-V4", 256, 6, "sqrt_softplus", biased=True, scale=1.5),
    Route("DeepSeek-V4", 384, 6, "sqrt_softplus", biased=True, scale=1.5),
    Route("Kimi-K2", 384, 8, "sigmoid", biased=True, scale=2.827),
    Route("GLM-4.5", 160, 8, "sigmoid", biased=True, scale=2.5),
    Route("Llama-4", 16, 1, "sigmoid", renormalize=False),
)
_KIMI_K3 = Route("Kimi-K3", 896, 16, "sigmoid", biased=True)
_AWKWARD = (
    replace(_KIMI_K3, tokens=16),
    _KIMI_K3,
    *(Route("wide", experts, 8) for experts in (768, 769, 2048, 4096)),
    Route("softmax", 256, 8),
    Route("widened bf16", 256, 8, logits="widened"),
    replace(_GROUPED, name="groups, saturated", logits="saturated"),
    *(replace(_GROUPED, experts=experts) for experts in (192, 288)),
    replace(_BIASED, name="bf16 bias", tokens=16, bias_dtype=torch.bfloat16),
)


def cuda_cases() -> Iterator[Case]:
    for router in (_BIASED, _GROUPED, _PLAIN):
        for tokens in (16, 8192, 65536):
            yield Case(replace(router, tokens=tokens), quick=router == _BIASED and tokens <= 8192)
    yield from map(Case, _MODELS + _AWKWARD)
    yield from (Case(PlanDispatch(tokens, 7168)) for tokens in (16, 8192))
    yield from (Case(Dispatch(tokens, 7168)) for tokens in (16, 1024))
    yield from (Case(Combine(tokens, 7168)) for tokens in (1, 16, 128))
    for movement in (Dispatch(8192, 7168), Combine(8192, 7168)):
        yield Case(movement)
        yield Case(Backward(movement))


def cpu_cases() -> Iterator[Case]:
    yield Case(replace(_BIASED, tokens=8192), quick=True)
    for router in (_GROUPED, _PLAIN):
        yield Case(replace(router, tokens=8192))
    yield from (Case(Route(f"k{top_k}", 4096, top_k, tokens=1024)) for top_k in (32, 33))
    yield Case(PlanDispatch(8192, 7168))
    for movement in (Dispatch(512, 4096), Combine(512, 4096)):
        yield Case(movement)
        yield Case(Backward(movement))
