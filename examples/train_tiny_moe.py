"""Trains a small mixture-of-experts language model with hyper-connections, on the bytes of a text.

    python examples/train_tiny_moe.py [FILE]

The same model is trained twice from one seed: on moesaic's kernels, then on plain PyTorch. Each is evaluated
with and without FP8 in its experts, and the two loss curves are plotted. Needs matplotlib.
"""

import argparse
import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import torch
from matplotlib.figure import Figure
from rich.progress import track
from torch import Tensor, nn
from torch.nn import functional

import moesaic
from moesaic.nn import HyperConnection, HyperHead, MoE, Router

HIDDEN, HEADS, LAYERS, STREAMS = 128, 4, 2, 4
EXPERTS, TOP_K, EXPERT_WIDTH = 8, 2, 128
BATCH, CONTEXT, BYTES = 16, 64, 256


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(HIDDEN, 3 * HIDDEN), nn.Linear(HIDDEN, HIDDEN)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(attended.transpose(1, 2).flatten(2))


class Experts(MoE):
    def __init__(self) -> None:
        super().__init__(HIDDEN, EXPERT_WIDTH, EXPERTS, TOP_K, score="sigmoid", bias=True)

    def in_fp8(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The same layer with its weights and their inputs quantized."""
        weights, ids, logits = self.router(x)
        gate_up, down = moesaic.quantize_weight(self.gate_up_proj), moesaic.quantize_weight(self.down_proj)
        return moesaic.experts(x, ids, weights, gate_up, down), logits


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.before_attention, self.attention = HyperConnection(HIDDEN, STREAMS, norm=True), Attention()
        self.before_experts, self.experts = HyperConnection(HIDDEN, STREAMS, norm=True), Experts()


class TinyMoe(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.positions = nn.Embedding(BYTES, HIDDEN), nn.Embedding(CONTEXT, HIDDEN)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.head, self.unembedding = HyperHead(HIDDEN, STREAMS, norm=True), nn.Linear(HIDDEN, BYTES)

    def forward(self, windows: Tensor, fp8: bool = False) -> tuple[Tensor, Tensor]:
        """The next-byte loss and the routers' losses."""
        embedded = self.embedding(windows[:, :-1]) + self.positions.weight
        streams, output, router_logits = embedded.unsqueeze(-2).expand(-1, -1, STREAMS, -1), None, []
        for layer in self.layers:
            streams = layer.before_attention(streams, output)
            streams = layer.before_experts(streams, layer.attention(streams.layer_input))
            output, logits = (layer.experts.in_fp8 if fp8 else layer.experts)(streams.layer_input)
            router_logits.append(logits)
        loss = -moesaic.log_probs(self.unembedding(self.head(streams, output)), windows[:, 1:]).mean()
        balance = moesaic.balance_loss(router_logits, TOP_K, score="sigmoid", scope="sequence")
        return loss, 1e-3 * balance + 1e-4 * moesaic.z_loss(router_logits)


def sample(text: Tensor, count: int) -> Tensor:
    return text.unfold(0, CONTEXT + 1, 1)[torch.randint(len(text) - CONTEXT, (count,))].long()


def train(name: str, text: Tensor, steps: int) -> list[float]:
    torch.manual_seed(0)
    training, held_out = text.tensor_split([len(text) * 9 // 10])
    model = TinyMoe().to(text.device)
    routers = [module for module in model.modules() if isinstance(module, Router)]
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    losses, start = [], time.perf_counter()
    for _ in track(range(steps), f"{name:<8}", transient=True):
        loss, router_loss = model(sample(training, BATCH))
        optimizer.zero_grad()
        (loss + router_loss).backward()
        optimizer.step()
        for router in routers:
            router.update_bias(1e-3)
        losses.append(loss.item())
    seconds = time.perf_counter() - start

    windows = sample(held_out, 8 * BATCH)
    with torch.inference_mode():
        exact, quantized = (model.eval()(windows, fp8)[0] for fp8 in (False, True))
    print(f"{name}: {steps} steps in {seconds:.1f} s; held-out loss {exact:.4f}, in FP8 {quantized:.4f}")
    return losses


@contextlib.contextmanager
def plain_pytorch() -> Iterator[None]:
    """Swaps every operation for its plain-PyTorch reference."""
    swaps = {name: getattr(moesaic.reference, name) for name in moesaic.reference.__all__}
    swaps["update_bias"] = lambda bias, counts, rate, group: moesaic.reference.update_bias(bias, counts, rate)
    # The modules of moesaic.nn find the operations in `_ops`.
    with mock.patch.multiple(moesaic, **swaps), mock.patch.multiple(moesaic._ops, **swaps):
        yield


def plot(curves: dict[str, list[float]], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="training loss, nats per byte")
    for (name, losses), style in zip(curves.items(), ("-", "--"), strict=True):
        axes.plot(losses, style, label=name, linewidth=1)
    axes.legend()
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "file", nargs="?", type=Path, help="default: the language reference that Python ships"
    )
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--plot", type=Path, default=Path("tiny_moe.png"))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    data = arguments.file.read_bytes() if arguments.file else "\n".join(topics.values()).encode()
    if len(data) < 20 * CONTEXT:
        parser.error(f"expected a text of at least {20 * CONTEXT} bytes, got {len(data)}")
    text = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(arguments.device)

    curves = {"moesaic": train("moesaic", text, arguments.steps)}
    with plain_pytorch():
        curves["PyTorch"] = train("PyTorch", text, arguments.steps)
    plot(curves, arguments.plot)
    print(f"The loss curves are in {arguments.plot}")


if __name__ == "__main__":
    main()
