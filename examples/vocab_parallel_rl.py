"""Policy-gradient steps with a language-model head that is sharded by vocabulary, under top-p sampling.

    torchrun --standalone --nproc-per-node 3 examples/vocab_parallel_rl.py

The policy learns to answer prompt p with any token t for which t % PROMPTS == p. The trainer scores each
sampled token under the same filtered distribution as the sampler, and gets the sampler's bits: the gap is 0.
No rank sees another's logits.
"""

import argparse
import os

import torch
import torch.distributed as dist

# The optimizer would import this later, when its default arguments would hold on to the process group.
# Gloo's threads would then outlive `destroy_process_group`, and could abort Python as it exits.
import torch.distributed.nn
from torch import Tensor

import moesaic

VOCABULARY, HIDDEN, PROMPTS, ROLLOUTS = 2003, 32, 8, 256
TOP_P, ENTROPY_BONUS = 0.9, 0.01


@torch.no_grad()
def roll_out(hidden: Tensor, head_shard: Tensor, start: int) -> tuple[Tensor, Tensor]:
    """Stands in for an inference engine, which is sent the whole head. Gives tokens and their log-probs."""
    head = head_shard.new_zeros(VOCABULARY, HIDDEN)
    head[start : start + len(head_shard)] = head_shard
    dist.all_reduce(head)
    # The draws are the same on every rank, as all are seeded alike.
    tokens, log_probs = moesaic.sample(moesaic.linear(hidden, head), top_p=TOP_P)
    return tokens, log_probs


def train(steps: int, device: torch.device) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    start, end = VOCABULARY * rank // ranks, VOCABULARY * (rank + 1) // ranks
    torch.manual_seed(0)
    embedding = torch.randn(PROMPTS, HIDDEN, device=device, requires_grad=True)
    head_shard = (torch.randn(VOCABULARY, HIDDEN, device=device) / 8)[start:end].clone().requires_grad_()
    optimizer = torch.optim.Adam([embedding, head_shard], lr=0.02)

    for step in range(1, steps + 1):
        prompts = torch.randint(PROMPTS, (ROLLOUTS,), device=device)
        hidden = embedding[prompts]
        tokens, sampler_log_probs = roll_out(hidden, head_shard, start)
        rewards = (tokens % PROMPTS == prompts).float()

        log_probs, entropy = moesaic.linear_log_probs(
            hidden,
            head_shard,
            tokens,
            entropy="filtered",
            top_p=TOP_P,
            group=dist.group.WORLD,
            vocab_start=start,
            vocab_size=VOCABULARY,
        )
        loss = -((rewards - rewards.mean()) * log_probs + ENTROPY_BONUS * entropy).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        if rank == 0 and (step == 1 or step % 10 == 0):
            gap = (log_probs - sampler_log_probs).abs().max()
            print(f"step {step:3}  reward {rewards.mean():.2f}  entropy {entropy.mean():.2f}  gap {gap:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=60)
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun")
    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    train(arguments.steps, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
