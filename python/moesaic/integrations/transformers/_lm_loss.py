"""The language-model loss, as a model's `loss_function`.

transformers widens the logits to fp32 and keeps their log-softmax for backward. `log_probs` reads them as
they are, and writes their gradient in their own dtype.
"""

import inspect
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from moesaic import _ops

from ._check import check_by_trial
from ._replacement import CannotSwap, Forward, Module, Random, Replacement
from ._swap import Swap
from ._wrappers import is_stock

KIND = "loss"
_SLOT = "_loss_function"
"""Where transformers keeps a `loss_function` that was set on the model."""


def _causal_lm_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    if shift_labels is None:  # The last position gets no target, so that the logits need no slicing.
        shift_labels = functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    targets = shift_labels.to(logits.device).reshape(logits.shape[:-1])
    total = -_ops.log_probs(logits, targets, ignore_index=ignore_index).sum()
    count = (targets != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
    return total / (count.to(total.device) if isinstance(count, Tensor) else count)


def _trial(loss: Forward, _: None, random: Random) -> dict[str, Tensor]:
    logits, labels = random(2, 6, 5), random(2, 6, 5).argmax(-1)
    padded = labels.masked_fill(labels == 0, -100)
    return {
        "mean losses": loss(logits, padded, 5),
        "losses for num_items_in_batch": loss(logits, padded, 5, num_items_in_batch=torch.tensor(7)),
        "losses for shift_labels": loss(logits, labels, 5, shift_labels=padded),
        "losses for ignore_index": loss(logits, labels, 5, ignore_index=1),
    }


def _transformers_code(loss_type: str) -> tuple[Any, Any]:
    from transformers.loss import loss_utils

    return loss_utils.LOSS_MAPPING[loss_type], loss_utils.fixed_cross_entropy


class LossFunction:
    """Stands for one entry of transformers' table of losses. Making one runs the trial."""

    def __init__(self, loss_type: str) -> None:
        self.loss_type = loss_type
        self.original, self.cross_entropy = _transformers_code(loss_type)
        if not (is_stock(self.original) and is_stock(self.cross_entropy)):
            raise CannotSwap("its loss_function is not transformers' own")
        check_by_trial(None, Swap(Replacement(KIND, _causal_lm_loss, _trial), self.original, (), (), ()))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Code that someone has put in transformers since the trial takes effect."""
        original, cross_entropy = _transformers_code(self.loss_type)
        holds = original is self.original and cross_entropy is self.cross_entropy
        return (_causal_lm_loss if holds else original)(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "LossFunction":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return unpickled_loss, (self.loss_type,)


def unpickled_loss(loss_type: str) -> Forward:
    """Stored pickles name this function, so it cannot move."""
    try:
        return LossFunction(loss_type)
    except CannotSwap as reason:
        warnings.warn(f"moesaic loaded a model's loss unpatched: {reason}", stacklevel=1)
        original: Forward = _transformers_code(loss_type)[0]
        return original


def is_language_model(module: Module) -> bool:
    """Whether transformers gives it the next-token loss, and some `forward` of its class asks for that."""
    if vars(module).get("loss_type") not in ("ForCausalLM", "ForConditionalGeneration"):
        return False
    forwards = [
        inspect.unwrap(vars(cls)["forward"]) for cls in type(module).__mro__ if "forward" in vars(cls)
    ]
    return any("loss_function" in each.__code__.co_names for each in forwards if inspect.isfunction(each))


def checked_loss(model: Module) -> LossFunction:
    loss = LossFunction(model.loss_type)
    if _SLOT in vars(model) or model.loss_function is not loss.original:
        raise CannotSwap("it has a loss_function of its own")
    return loss


def loss_of(module: Module) -> LossFunction | None:
    loss = vars(module).get(_SLOT)
    return loss if isinstance(loss, LossFunction) else None


def remove(model: Module) -> None:
    delattr(model, _SLOT)
