"""The steps of a rollout. A step reads and advances tensors on the device, so a CUDA graph can repeat it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moesaic import _ops
from moesaic._ops.spans import Spans
from moesaic.integrations.transformers._attention import SPANS, check_window

from ._cache import Cache
from ._graph import can_capture, captured
from ._inference import cache_keyword


class Draw(NamedTuple):
    """One step's results for each row. They mean nothing where `is_live` is false."""

    is_live: Tensor
    tokens: Tensor
    log_probs: Tensor
    kept: Tensor | None
    routing: Tensor | None
    """[B, tokens that were run, MoE layers, k]"""


class Decoder:
    """`sampling` has the keywords of `sample`, whose tensors have one value a row. Routers add to `picks`.

    A row that has ended attends to nothing and runs token 0, so all such rows read the same few experts.
    """

    def __init__(
        self,
        model: nn.Module,
        config: Any,
        prompts: Tensor,
        mask: Tensor,
        steps: int,
        ends: list[int],
        sampling: dict[str, Any],
        picks: list[Tensor],
    ) -> None:
        self.model, self.config, self.sampling, self.picks = model, config, dict(sampling), picks
        self.prompts, self.mask, self.ends = prompts.long(), mask, mask.new_tensor(ends)
        self.rows = list(range(len(prompts)))
        """Those of the batch that are still run."""
        self.keys = prompts.shape[1]
        """The slots that the next step needs."""
        self.cache = Cache(self.keys + steps - 1, mask.new_tensor([self.keys - 1]))
        self.begin, self.tokens = (mask == 0).sum(1), torch.zeros_like(mask[:, 0])
        self.is_live = torch.ones_like(self.tokens, dtype=torch.bool)
        self.uniform = torch.empty_like(self.tokens, dtype=torch.float64)
        self.options: dict[str, Any] = {cache_keyword(model): self.cache, "use_cache": True}
        if hasattr(config, "output_router_logits"):
            self.options["output_router_logits"] = False
        self._replay: Callable[[], Draw] | None = None
        self._captures = can_capture(model, prompts.device)

    def draw(self, uniform: list[float]) -> Draw:
        """Takes one number for each of `rows`."""
        numbers = torch.tensor(uniform, dtype=torch.float64, device="cpu", pin_memory=self.uniform.is_cuda)
        self.uniform.copy_(numbers, non_blocking=True)
        result = self._prefill() if self.keys == self.prompts.shape[1] else self._next_step()
        self.keys += 1
        return result

    def drop_ended_rows(self) -> None:
        """That changes no bit of the others. It is for the CPU, where each row costs time."""
        if not self.is_live.all():
            rows = self.is_live.nonzero()[:, 0]
            self.rows = [self.rows[row] for row in rows.tolist()]
            self.cache.visible = self.keys - 1
            self.cache.keep_rows(rows)
            self.begin, self.tokens, self.is_live, self.uniform = (
                each[rows] for each in (self.begin, self.tokens, self.is_live, self.uniform)
            )
            self.sampling |= {
                name: each[rows] for name, each in self.sampling.items() if isinstance(each, Tensor)
            }

    def close(self) -> None:
        """Frees the cache, and the graph, which refers to the weights that were gathered or cast."""
        del self.cache, self.options, self._replay

    def _prefill(self) -> Draw:
        return self._sample(self.prompts, attention_mask=self.mask)

    def _next_step(self) -> Draw:
        check_window(self.config, self.keys, lambda: int(self._bounds().diff().max()))
        if not self._captures:
            self.cache.visible = self.cache.capacity if self.tokens.is_cuda else self.keys
            return self._step()
        self._replay = self._replay or captured(self._step, self.tokens.device)
        return self._replay()

    def _bounds(self) -> Tensor:
        end = (self.cache.slot + 1).expand_as(self.begin)
        return (torch.stack([self.begin, end], 1) * self.is_live[:, None])[:, None]

    def _step(self) -> Draw:
        spans, positions = Spans(self._bounds(), self.cache.visible), self.cache.slot - self.begin
        return self._sample(self.tokens[:, None], position_ids=positions[:, None], **{SPANS: spans})

    def _sample(self, input_ids: Tensor, **layout: Any) -> Draw:
        output = self.model(input_ids=input_ids, logits_to_keep=1, return_dict=True, **layout, **self.options)
        tokens, log_probs, *kept = _ops.sample(output.logits[:, -1], uniform=self.uniform, **self.sampling)
        routing = torch.stack(self.picks, 1).unflatten(0, input_ids.shape).int() if self.picks else None
        self.picks.clear()
        result = Draw(self.is_live.clone(), tokens, log_probs, kept[0] if kept else None, routing)
        # Logits without a distribution give the token -1, which must not reach the embedding.
        self.is_live &= (tokens >= 0) & (tokens[:, None] != self.ends).all(1)
        torch.mul(tokens, self.is_live, out=self.tokens)
        self.cache.slot += 1
        return result
