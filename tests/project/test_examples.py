"""The examples and the multi-rank benchmark, started as a user would."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.calls import gpu_only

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


FINETUNE = ROOT / "examples/finetune_moe.py"


@pytest.fixture
def finetune_options(tmp_path):
    """A tiny Granite, whose experts PEFT does not find by itself, and a text that keeps counting to 30."""
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    pytest.importorskip("peft")
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.GraniteMoeConfig(vocab_size=32, initializer_range=0.1, **sizes)
    transformers.GraniteMoeForCausalLM(config).save_pretrained(tmp_path / "model")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(32)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "model")
    # 32 of its 36 windows are trained on, so no batch is short.
    (tmp_path / "text").write_text(" ".join(str(1 + i % 30) for i in range(36 * 16)))
    steps = ("--steps", 10, "--length", 16, "--learning-rate", 0.01, "--device", "cpu")
    return tmp_path / "text", "--model", tmp_path / "model", *steps


def finetune_here(monkeypatch, *arguments):
    """In this process, which saves importing transformers again."""
    monkeypatch.setattr(sys, "argv", [str(each) for each in (FINETUNE, *arguments)])
    runpy.run_path(str(FINETUNE), run_name="__main__")


def test_finetune_moe_learns_the_same_unpatched_patched_and_sharded(
    finetune_options, tmp_path, monkeypatch, capsys
):
    import peft
    import transformers

    outputs = {}
    for name, extra in (("unpatched", ["--unpatched"]), ("patched", [])):
        finetune_here(monkeypatch, *finetune_options, "--batch", 4, "--output", tmp_path / name, *extra)
        outputs[name] = capsys.readouterr().out
    sharded = ("--batch", 2, "--checkpointing", "--output", tmp_path / "sharded")
    outputs["sharded"] = torchrun(2, FINETUNE, *finetune_options, *sharded)
    assert numbers("holds", outputs["sharded"]) == [50, 50]

    held_out = torch.tensor([1 + i % 30 for i in range(32 * 16, 36 * 16)]).view(4, 16)
    expected = numbers("(?:before|after)", outputs["unpatched"])
    assert expected[1] < expected[0] - 0.3
    for name, output in outputs.items():
        assert ("experts x 2" in output) == (name != "unpatched")
        assert numbers("(?:before|after)", output) == pytest.approx(expected, abs=1e-3)
        assert (tmp_path / name / "loss.png").read_bytes().startswith(b"\x89PNG")
        base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
        tuned = peft.PeftModel.from_pretrained(base, tmp_path / name)
        assert tuned(held_out, labels=held_out).loss.item() == pytest.approx(expected[1], abs=1e-3)
        trained = [key for key, value in tuned.named_parameters() if "lora_B" in key and value.any()]
        assert sum("experts" in key for key in trained) == 4


@gpu_only
def test_finetune_moe_learns_in_bf16(device, finetune_options, tmp_path, monkeypatch, capsys):
    finetune_here(monkeypatch, *finetune_options, "--batch", 4, "--output", tmp_path, "--device", device)
    output = capsys.readouterr().out
    before, after = numbers("(?:before|after)", output)
    assert "experts x 2" in output and after < before - 0.3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--length", 400], "has 576 tokens"), (["--steps", 0], "--steps must be 1 or more")],
)
def test_finetune_moe_names_bad_input(arguments, message, finetune_options, monkeypatch, capsys):
    with pytest.raises(SystemExit, match="2"):
        finetune_here(monkeypatch, *finetune_options, *arguments)
    assert message in capsys.readouterr().err


def test_vocab_parallel_rl():
    output = torchrun(2, ROOT / "examples/vocab_parallel_rl.py")
    rewards = numbers("reward", output)
    assert rewards[0] < 0.3 and rewards[-1] > 0.9
    assert max(numbers("gap", output)) == 0


RUN_AND_COUNT_THREADS = """
import os, runpy, sys
before = len(os.listdir("/proc/self/task"))
sys.path.insert(0, sys.argv.pop(1))
runpy.run_module(sys.argv.pop(1), run_name="__main__")
print("threads left", len(os.listdir("/proc/self/task")) - before)
"""


@pytest.mark.parametrize(
    "program", ["vocab_parallel_rl --steps 1", "moesaic.bench.vocab_parallel --tokens 2 --vocabulary 16384"]
)
def test_no_gloo_thread_outlives_the_process_group(program, monkeypatch):
    """One that frees a tensor while Python exits aborts the process, which happens only now and then."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    command = ("--no-python", sys.executable, "-c", RUN_AND_COUNT_THREADS, ROOT / "examples")
    assert numbers("threads left", torchrun(1, *command, *program.split())) == [0]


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


def test_grpo(device, tmp_path):
    pytest.importorskip("trl")
    save = "from exact_models import build; from tiny_models import tokenizer; import sys\n"
    save += "for each in (build('llama'), tokenizer()): each.save_pretrained(sys.argv[1])"
    python("-c", f"import sys; sys.path[:0] = [{str(ROOT / 'tests/models')!r}]\n{save}", tmp_path)
    options = ("--steps", 2, "--stock-steps", 1, "--device", device, "--output", tmp_path / "output")
    output = python(ROOT / "examples/grpo.py", "--model", tmp_path, *options)
    assert numbers("with moesaic:", output) == [0] and numbers("with TRL:", output)[0] > 0
    assert {"grpo.png", "adapter_model.safetensors"} <= {
        path.name for path in (tmp_path / "output").iterdir()
    }
