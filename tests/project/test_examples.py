"""The examples and the multi-rank benchmark, started as a user would."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def python(*arguments):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def torchrun(ranks, *arguments):
    launch = ("--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", ranks)
    return python("-m", "torch.distributed.run", *launch, *arguments)


def numbers(after, text):
    return [float(number) for number in re.findall(rf"{after} +([-+.e\d]*\d)", text)]


@pytest.mark.skipif(os.environ.get("HF_HUB_OFFLINE") == "1", reason="downloads GPT-2")
def test_score_text():
    pytest.importorskip("transformers")
    output = python(ROOT / "examples/score_text.py", "One, two, three, four, walrus.", "--top-p", 0.8)
    assert "-inf" not in next(line for line in output.splitlines() if "' four'" in line)
    assert "-inf" in next(line for line in output.splitlines() if "' wal'" in line)
    assert numbers("sort:", output)[0] < 1e-4


def test_train_tiny_moe(device, tmp_path):
    pytest.importorskip("matplotlib")
    options = ("--steps", 30, "--plot", tmp_path / "loss.png", "--device", device)
    output = python(ROOT / "examples/train_tiny_moe.py", ROOT / "LICENSE", *options)
    ours, plain = numbers("held-out loss", output)
    assert ours < 3.5 and ours == pytest.approx(plain, rel=0.01)
    assert numbers("in FP8", output) == pytest.approx([ours, plain], rel=0.01)
    assert (tmp_path / "loss.png").exists()


def test_vocab_parallel_rl():
    output = torchrun(2, ROOT / "examples/vocab_parallel_rl.py")
    rewards = numbers("reward", output)
    assert rewards[0] < 0.3 and rewards[-1] > 0.9
    assert max(numbers("gap", output)) < 1e-3


def test_the_traffic_benchmark_counts_what_is_sent():
    output = torchrun(2, "-m", "moesaic.bench.vocab_parallel", "--tokens", 8, "--vocabulary", 16384)
    rows = [
        [cell.strip() for cell in line.split("|")[2:-1]] for line in output.splitlines() if "8x16384" in line
    ]
    assert len(rows) == 5
    for collectives, sent, _, their_collectives, their_sent, _ in rows:
        assert int(collectives) >= 1 and 0 < int(sent) < int(their_sent) / 2
        # Half of a bf16 shard, and a score for every other token.
        assert (int(their_collectives), int(their_sent)) == (2, 8192 + 2)


def test_grpo(tmp_path):
    pytest.importorskip("trl")
    save = "from exact_models import build; from tiny_models import tokenizer; import sys\n"
    save += "for each in (build('llama'), tokenizer()): each.save_pretrained(sys.argv[1])"
    python("-c", f"import sys; sys.path[:0] = [{str(ROOT / 'tests/models')!r}]\n{save}", tmp_path)
    options = ("--steps", 2, "--stock-steps", 1, "--output", tmp_path / "output")
    output = python(ROOT / "examples/grpo.py", "--model", tmp_path, *options)
    assert numbers("with moesaic:", output) == [0] and numbers("with TRL:", output)[0] > 0
    assert {"grpo.png", "adapter_model.safetensors"} <= {
        path.name for path in (tmp_path / "output").iterdir()
    }
