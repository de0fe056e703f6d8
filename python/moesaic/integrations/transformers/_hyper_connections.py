"""DeepSeek-V4's hyper-connections, and the decoder layer that mixes each sublayer into the streams."""

from typing import Any

from torch import Tensor

from moesaic import _ops

from ._norms import epsilon
from ._replacement import Forward, Module, Random, Replacement, StandIn
from ._swap import swap_of
from ._wrappers import has_global_hooks, is_intercepted

Update = tuple[Tensor, Tensor, Tensor]
"""A sublayer's output, with the `post` and `comb` that mix it into the streams."""

_TRIAL_SHAPE, _TRIAL_HIDDEN = (2, 3), 8


def _rms_eps(module: Module) -> float:
    return float(epsilon(module.input_norm))


def _connection(self: Module, hidden_streams: Tensor, update: Update | None = None) -> tuple[Tensor, ...]:
    """With `update`, first mixes that into the streams, and appends the new streams to the results."""
    weights = (self.fn, self.scale, self.base, _rms_eps(self), self.hc_eps, self.hc_sinkhorn_iters)
    if update is None:
        collapsed, post, comb = _ops.mhc_pre(hidden_streams, *weights)
        return post.squeeze(-1), comb, collapsed
    output, post, comb = update
    streams, collapsed, post, comb = _ops.mhc_post_pre(output, hidden_streams, post, comb, *weights)
    return post.squeeze(-1), comb, collapsed, streams


def _head(self: Module, x: Tensor) -> Tensor:
    return _ops.mhc_head(x, self.hc_fn, self.hc_scale, self.hc_base, _rms_eps(self), self.eps)


def _decoder_layer(self: Module, *args: Any, **kwargs: Any) -> Tensor:
    """Every submodule is still called, so that hooks which fetch sharded or offloaded weights run."""
    arguments = self._moesaic_swap.by_name(args, kwargs)
    streams, input_ids = arguments.pop("hidden_states"), arguments.pop("input_ids", None)
    post, comb, collapsed = self.attn_hc(streams)
    attended, _ = _attend(self, self.input_layernorm(collapsed), arguments)
    update = (attended.to(streams.dtype), post, comb)
    post, comb, collapsed, streams = _mix_and_collapse(self.ffn_hc, streams, update)
    mixed = self.mlp(self.post_attention_layernorm(collapsed), input_ids=input_ids)
    return _ops.mhc_post(mixed.to(streams.dtype), streams, post, comb)


def _attend(layer: Module, hidden_states: Tensor, arguments: dict[str, Any]) -> Any:
    """Calls the attention as this version's layer does, since hooks tell positions from keywords."""
    if "attention_mask" not in layer._moesaic_swap.parameters:
        return layer.self_attn(hidden_states, **arguments)
    # `cache` gets no default, which would override one that is passed under its deprecated name.
    defaults = {"attention_mask": None, "position_ids": None}
    return layer.self_attn(hidden_states=hidden_states, **defaults | arguments)


def _mix_and_collapse(connection: Module, streams: Tensor, update: Update) -> Any:
    """Both ways give the same bits. The fused one has an extra argument and result, which no one may see."""
    if _runs_unobserved(connection):
        return connection(streams, update)
    output, post, comb = update
    streams = _ops.mhc_post(output, streams, post, comb)
    return *connection(streams), streams


def _runs_unobserved(connection: Module) -> bool:
    """Whether a call goes straight to `_connection`."""
    swap, cls = swap_of(connection), type(connection)
    return (
        swap is not None
        and cls.forward is cls._moesaic_forward
        and swap.holds(connection)
        and not is_intercepted(connection)
        and not has_global_hooks()
    )


def _trial_streams(count: int, random: Random) -> Tensor:
    return random(*_TRIAL_SHAPE, count, _TRIAL_HIDDEN)


def _trial_weights(module: Module, random: Random, prefix: str, rows: int, scales: int) -> StandIn:
    fn = 0.2 * random(rows, module.hc_mult * _TRIAL_HIDDEN)
    weights = {f"{prefix}fn": fn, f"{prefix}scale": random(scales), f"{prefix}base": random(rows)}
    return StandIn(module, input_norm=StandIn(module.input_norm), **weights)


def _connection_trial(forward: Forward, connection: Module, random: Random) -> dict[str, Tensor]:
    count = connection.hc_mult
    stand_in = _trial_weights(connection, random, "", rows=(2 + count) * count, scales=3)
    post, comb, collapsed = forward(stand_in, _trial_streams(count, random))
    return {"post weights": post, "comb weights": comb, "layer inputs": collapsed}


def _head_trial(forward: Forward, head: Module, random: Random) -> dict[str, Tensor]:
    stand_in = _trial_weights(head, random, "hc_", rows=head.hc_mult, scales=1)
    return {"hidden states": forward(stand_in, _trial_streams(head.hc_mult, random))}


def _decoder_layer_trial(forward: Forward, layer: Module, random: Random) -> dict[str, Tensor]:
    """Each submodule is a different small function, and every argument of the layer has an effect."""
    count = layer.attn_hc.hc_mult
    arguments = {name: random(_TRIAL_HIDDEN) for name in (*layer._moesaic_swap.parameters[1:], "any_keyword")}

    def sublayer() -> Forward:
        weight = random(_TRIAL_HIDDEN)
        return lambda hidden_states, **kwargs: (weight * hidden_states + sum(kwargs.values())).tanh()

    def connection() -> Forward:
        post, comb = random(*_TRIAL_SHAPE, count).float(), random(*_TRIAL_SHAPE, count, count).float()
        return lambda streams: (post, comb, streams.mean(-2))

    attention = sublayer()
    stand_in = StandIn(
        layer,
        gradient_checkpointing=False,
        attn_hc=connection(),
        input_layernorm=sublayer(),
        self_attn=lambda *args, **kwargs: (attention(*args, **kwargs), None),
        ffn_hc=connection(),
        post_attention_layernorm=sublayer(),
        mlp=sublayer(),
    )
    return {"streams": forward(stand_in, _trial_streams(count, random), **arguments)}


CONNECTION = Replacement("hyper-connection", _connection, _connection_trial, inlined_children=("input_norm",))
HEAD = Replacement("hyper-connection", _head, _head_trial, inlined_children=("input_norm",))
DECODER_LAYER = Replacement("stream mixing", _decoder_layer, _decoder_layer_trial)
