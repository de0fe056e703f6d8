"""`moesaic bench model`."""

import dataclasses
import functools
import json
import time

import pytest
import torch

import moesaic
from moesaic._cli import main
from moesaic.bench.model import runner, shapes, steps, variants
from moesaic.bench.model.runner import Job

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

SIZES = shapes.Sizes(1, 8, 64, "bfloat16", train=(2, 16), decode=(1, 2), prompt=4, new_tokens=12)
NARROW = {
    "qwen3-30b": {"num_key_value_heads": 2},
    "deepseek-v4": {"q_lora_rank": 16, "o_groups": 2, "o_lora_rank": 16},
}


@pytest.fixture
def narrow(monkeypatch):
    """Narrow models, measured in this process."""
    for name, shape in shapes.SHAPES.items():
        widths = {"hidden_size": 32, "moe_intermediate_size": 16, "num_attention_heads": 2} | NARROW[name]
        narrowed = dataclasses.replace(shape, settings=lambda sizes, s=shape, w=widths: s.settings(sizes) | w)
        monkeypatch.setitem(shapes.SHAPES, name, narrowed)
    monkeypatch.setattr(runner, "_in_new_process", lambda function, *arguments: function(*arguments))


def measure(shape, variant, device="cpu", kinds=steps.STEPS):
    return runner.measure(
        Job(shape, SIZES, kinds, torch.device(device, 0 if device == "cuda" else None)), variant
    )


def rows(output):
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines() if "|" in line]
    return {(step, variant): figures for step, variant, *figures in cells}


def test_the_command_prints_and_stores_its_figures(device, tmp_path, capsys):
    sizes = "--layers 1 --experts 8 --vocabulary 64 --train 1 8 --decode 2 --prompt 2 --new-tokens 4"
    chosen = f"--shape qwen3-30b --variant routing unpatched --device {device} --json {tmp_path}/run.json"
    assert main(["bench", "model", *sizes.split(), *chosen.split()]) == 0
    shown = rows(capsys.readouterr().out)
    [stored] = json.loads((tmp_path / "run.json").read_text())["models"]
    assert stored["sizes"]["vocabulary"] == 64
    figures = {(each["step"], each["variant"]): each["figures"] for each in stored["results"]}
    assert len(figures) == 4
    for step in ("training, 1 x 8", "decoding, batch 2"):
        plain, patched = figures[step, "unpatched"], figures[step, "routing"]
        expected = patched["ms"], plain["ms"] / patched["ms"], patched["peak_bytes"] / 2**30
        actual = [float(cell.rstrip("x")) for cell in shown[step, "routing"]]
        assert actual == pytest.approx(expected, rel=0.01, abs=0.005)


@pytest.mark.parametrize("shape", shapes.SHAPES)
def test_each_variant_runs_what_it_names(shape, device, narrow, monkeypatch):
    seen = set()
    for name in ("route", "experts"):
        function = getattr(moesaic._ops, name)
        monkeypatch.setattr(moesaic._ops, name, lambda *a, f=function, n=name, **k: seen.add(n) or f(*a, **k))
    for variant, expected in (("unpatched", set()), ("routing", {"route"}), ("fast", {"route", "experts"})):
        seen.clear()
        results = measure(shape, variant, device)
        assert [each.error for each in results] == [""] * 3 and all(each.figures for each in results)
        assert seen == expected


@pytest.mark.parametrize("variant", ["exact", "exact-lora"])
def test_exact_mode_decodes_by_rollout(device, variant, narrow, monkeypatch):
    """A narrow model's replayed steps are shorter than the noise in recording them, so times are made up."""

    def untimed(calls, device, kind):
        for call in calls:
            call()
        return range(len(calls), 0, -1), 0

    monkeypatch.setattr(steps, "_measure", untimed)
    monkeypatch.delattr(transformers.GenerationMixin, "generate")
    assert [each.error for each in measure("qwen3-30b", variant, device) if each.figures] == [""] * 3


def test_lora_has_the_unpatched_loss_and_other_gradients(device, narrow):
    results = [measure("qwen3-30b", name, device, ["training"])[0] for name in ("unpatched", "fast-lora")]
    plain, adapted = (each.figures for each in runner.checked(results))
    assert 0 < adapted.gradient_norm < 0.9 * plain.gradient_norm


@pytest.mark.parametrize("kind", steps.STEPS)
def test_a_compiled_variant_compiles(kind, narrow, monkeypatch):
    """`generate` silently stays eager if it dislikes the device or the cache."""

    def refuse(*arguments, **options):
        raise RuntimeError("reached the compiler")

    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", refuse)
    assert "reached the compiler" in measure("qwen3-30b", "fast-compiled", kinds=[kind])[0].error


def test_the_compiled_baseline_is_one_graph_or_not_available(narrow, monkeypatch):
    monkeypatch.setattr(
        torch, "compile", functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
    )
    job = Job("qwen3-30b", dataclasses.replace(SIZES, dtype="float32"), ["training"], torch.device("cpu"))
    [result] = runner.measure(job, "compiled")
    assert not result.error
    assert result.figures or transformers.__version__.startswith("5.17.")


def test_a_decoding_step_leaves_out_the_prompt(narrow, monkeypatch):
    clock = [0.0]

    def decoder(model, prompts, new_tokens):
        clock[0] += 5 + 0.002 * len(prompts) * new_tokens

    monkeypatch.setitem(variants.VARIANTS, "fake", variants.Variant(trainer=None, decoder=decoder))
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    assert [each.figures.ms for each in measure("qwen3-30b", "fake")] == pytest.approx([2, 4])


def test_the_peak_is_that_of_the_step(device, narrow, monkeypatch):
    def decoder(model, prompts, new_tokens):
        torch.ones((3 - len(prompts)) << 27, dtype=torch.uint8, device=device)
        time.sleep(0.01 * new_tokens)

    monkeypatch.setitem(variants.VARIANTS, "fake", variants.Variant(trainer=None, decoder=decoder))
    larger, smaller = (each.figures.peak_bytes for each in measure("qwen3-30b", "fake", device))
    assert larger - smaller == pytest.approx(1 << 27, rel=0.1)


def test_a_refusal_is_not_a_failure(narrow, monkeypatch, capsys):
    def refuse(model, mode):
        raise ValueError(f"no {mode} here")

    monkeypatch.setattr(moesaic, "patch", refuse)
    assert (
        main(["bench", "model", "--device", "cpu", "--shape", "qwen3-30b", "--variant", "liger", "fast"]) == 0
    )
    output = capsys.readouterr().out
    assert rows(output)["decoding, batch 1", "fast"][0] == "not available"
    assert "- fast is not available: no fast here" in output
    assert "- liger is not available: its Triton kernels need a GPU" in output


def test_a_wrong_gradient_fails_the_run_but_not_the_other_variants(narrow, monkeypatch, capsys):
    def freeze(model):
        model.lm_head.requires_grad_(False)

    monkeypatch.setitem(variants.VARIANTS, "routing", variants.Variant(freeze))
    chosen = "--device cpu --shape qwen3-30b --step training --train 1 8 --variant unpatched routing fast"
    assert main(["bench", "model", *chosen.split()]) == 1
    output = capsys.readouterr().out
    assert "routing FAILED in training, 1 x 8: wrong result: its gradient norm" in output
    assert float(rows(output)["training, 1 x 8", "fast"][0]) > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model --experts 4", "--experts: qwen3-30b picks 8"),
        ("model --layers 0", "--layers: expected a positive integer"),
        ("model --train 4 1", "--train: LENGTH"),
        ("model --json .", "--json: cannot write"),
        ("--quick model", "must come first"),
    ],
)
def test_wrong_arguments_are_named(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *arguments.split()])
    assert message in capsys.readouterr().err
