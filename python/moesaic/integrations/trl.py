"""TRL's `GRPOTrainer`, with a sampler and a trainer that compute the same bits."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from trl.trainer import grpo_trainer

from moesaic import rl
from moesaic._ops import checks as check
from moesaic.integrations.transformers import _scoring, patch, unpatch
from moesaic.integrations.transformers._exact import check_architecture
from moesaic.integrations.transformers._language_model import exact_language_model
from moesaic.integrations.transformers._patching import mode_of
from moesaic.integrations.transformers._replacement import Module

__all__ = ["GRPOTrainer"]

_DIFFERENCE = "sampling/max_logp_difference"
_CUT_SHARE = "sampling/cut_share"


class GRPOTrainer(grpo_trainer.GRPOTrainer):
    """Takes the arguments of TRL's trainer, and patches the policy and the reference with `mode="exact"`.

    That replaces an earlier patch. With a filter, tokens are scored over the sets that they were drawn from.
    A set has at most `top_k` tokens, or else `max_kept`. A setting that would make the two sides differ
    raises `ValueError`.
    """

    model: Module
    args: Any
    max_completion_length: int

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        *more: Any,
        max_kept: int = 4096,
        **named: Any,
    ) -> None:
        check.at_least("max_kept", max_kept)
        for setting, cause in _refused_settings(args) if args is not None else ():
            raise ValueError(f"moesaic's GRPOTrainer cannot honour {setting}, {cause}")
        if not isinstance(model, str):
            check_architecture(model)
        super().__init__(model, reward_funcs, args, *more, **named)
        if self.rollout_func is not None:
            raise ValueError(
                "moesaic's GRPOTrainer cannot honour rollout_func, as it samples with rl.rollout"
            )
        if self.is_fsdp_enabled and not self.accelerator.is_fsdp2:
            raise ValueError("moesaic's GRPOTrainer supports FSDP2, but got FSDP1")
        if self.is_fsdp_enabled and self.tools:
            raise ValueError(
                "moesaic's GRPOTrainer cannot honour tools under FSDP2, as the ranks would gather the "
                "weights a different number of times; use DDP"
            )
        is_wide = self.accelerator.mixed_precision == "no" and self.model.dtype == torch.float32
        if is_wide and self.accelerator.device.type == "cuda":
            raise ValueError(
                "moesaic's GRPOTrainer cannot honour fp32 on a GPU; set bf16, or load 16-bit weights"
            )
        self._vocabulary = _make_exact(self.model, True, self.args.disable_dropout).config.vocab_size
        if self.ref_model is not None:
            _make_exact(self.ref_model, False, self.args.disable_dropout)
        self._top_k = self.top_k if self.top_k and self.top_k > 0 else None
        is_filtered = self._top_k or self.top_p not in (None, 1) or self.min_p
        self._max_kept = min(self._top_k or max_kept, self._vocabulary) if is_filtered else None
        self._sampled_at_step = -1
        self._last_log_probs = torch.empty(0)

    def _generate_single_turn(
        self, prompt_ids: list[list[int]], *unused: Any, **ignored: Any
    ) -> tuple[Any, ...]:
        """Each row's tokens, their log-probs and, with a filter, the set of each."""
        rows = [torch.tensor(ids, device=self.accelerator.device) for ids in prompt_ids]
        left_padded = functools.partial(pad_sequence, batch_first=True, padding_side="left")
        with self.accelerator.autocast(), _without_widening(self.model):
            result = rl.rollout(
                self.model,
                left_padded(rows, padding_value=self._tokenizer.pad_token_id),
                left_padded([torch.ones_like(row) for row in rows]),
                max_new_tokens=self.max_completion_length,
                eos_token_id=self.eos_token_ids,
                top_k=self._top_k,
                top_p=self.top_p,
                min_p=self.min_p,
                temperature=self.temperature,
                max_kept=self._max_kept,
            )
        if self.model.training:
            self._sampled_at_step = self.state.global_step
        live = result.attention_mask[:, -result.tokens.shape[1] :].bool().cpu()
        tokens, log_probs = ([*map(_listed, each.cpu(), live)] for each in (result.tokens, result.log_probs))
        if result.kept is None:
            return tokens, log_probs, None
        kept = result.kept.cpu()
        can_be_cut = self._top_k is None and kept.shape[-1] < self._vocabulary
        self._log_metric(_CUT_SHARE, can_be_cut * (kept[..., -1][live] >= 0).float().mean().item())
        sets = [[_listed(ids, ids >= 0) for ids in row[mask]] for row, mask in zip(kept, live, strict=True)]
        return tokens, log_probs, sets

    def _get_per_token_logps_and_entropies(
        self,
        model: Module,
        input_ids: Tensor,
        attention_mask: Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        sampling_mask: Tensor | None = None,
        **ignored: Any,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        scores, size = [], batch_size or len(input_ids)
        for rows in (slice(first, first + size) for first in range(0, len(input_ids), size)):
            kept = None if sampling_mask is None else sampling_mask[rows]
            request = _scoring.Request(
                logits_to_keep, self.temperature, kept, compute_entropy, compute_aux_loss
            )
            with self.accelerator.autocast():
                scores.append(_scoring.score(model, input_ids[rows], attention_mask[rows], request))
        log_probs = torch.cat([each["log_probs"] for each in scores])
        self._last_log_probs = log_probs.detach()
        return (
            log_probs,
            torch.cat([each["entropy"] for each in scores]) if compute_entropy else None,
            torch.stack([each["aux_loss"] for each in scores]).mean() if compute_aux_loss else None,
        )

    def _compute_loss(self, model: Module, inputs: dict[str, Any]) -> Any:
        loss = super()._compute_loss(model, inputs)
        # If the weights are to change while a batch is in use, TRL scores all of it beforehand.
        is_unchanged = not self.model.training or self._sampled_at_step == self.state.global_step
        log_probs = self._last_log_probs if is_unchanged else inputs.get("old_per_token_logps")
        if log_probs is not None:
            self._log_difference(log_probs, inputs)
        return loss

    def _log_difference(self, log_probs: Tensor, inputs: dict[str, Any]) -> None:
        is_sampled = inputs["completion_mask"] * inputs.get("tool_mask", 1) != 0
        differences = (log_probs - inputs["sampling_per_token_logps"]).abs().where(is_sampled, 0)
        # TRL leaves NaN out of its logs, and averages the entries since the last one.
        largest = self.accelerator.gather(differences.nan_to_num(torch.inf, torch.inf).max()).max().item()
        entries = self._metrics["train" if self.model.training else "eval"][_DIFFERENCE]
        entries[:] = [max([largest, *entries])]


def _refused_settings(args: Any) -> Iterator[tuple[str, str]]:
    for name in ("use_vllm", "use_transformers_continuous_batching", "generation_kwargs"):
        if getattr(args, name):
            yield name, "as it samples with rl.rollout"
    if args.repetition_penalty != 1:
        yield "repetition_penalty", "which the trainer's log-probs would not have"
    for name in ("cast_lm_head_to_fp32", "use_liger_kernel", "neftune_noise_alpha"):
        if getattr(args, name):
            yield name, "which changes the model with code that is not exact"
    if args.deepspeed_plugin is not None:
        yield "DeepSpeed", "but supports DDP and FSDP2"
    if args.max_completion_length is None:
        yield "max_completion_length=None", "as rl.rollout needs a limit"


def _make_exact(model: Module, training: bool, disable_dropout: bool) -> Module:
    for module in model.modules() if disable_dropout else ():  # TRL turns off only `nn.Dropout`.
        for name in vars(module).keys() & {"attention_dropout", "jitter_noise"}:
            setattr(module, name, 0.0)
    earlier_mode = mode_of(model)
    unpatch(model)
    try:
        patch(model, mode="exact")
        language_model = exact_language_model(model.train(training))  # Dropout is refused before any step.
        if language_model.lm_head.weight.element_size() == 1:
            raise ValueError("moesaic's GRPOTrainer cannot score with an FP8 lm_head")
    except ValueError:
        unpatch(model)
        if earlier_mode:
            patch(model, earlier_mode)
        raise
    _scoring.install(language_model)
    return language_model


@contextlib.contextmanager
def _without_widening(model: Module) -> Iterator[None]:
    """accelerate's mixed precision returns fp32 logits, which take other kernels than the scorer's do."""
    attributes = model.__dict__
    with contextlib.ExitStack() as undo:
        if "_original_forward" in attributes:
            undo.callback(attributes.update, forward=model.forward)
            attributes["forward"] = attributes["_original_forward"]
        yield


def _listed(values: Tensor, mask: Tensor) -> list[Any]:
    return values[mask].tolist()
