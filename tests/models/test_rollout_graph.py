"""What is particular to `rl.rollout` on CUDA. Here the default device is the CPU, as in most programs."""

import dataclasses
import gc
import warnings

import pytest
import torch
from exact_models import exact, prompts, training_log_probs
from support.calls import gpu_only
from support.compare import assert_same_bits
from tiny_models import with_lora

import moesaic
from moesaic import rl
from moesaic.bench.model import shapes

pytestmark = [pytest.mark.slow, gpu_only]


def on_gpu(architecture="qwen3_moe"):
    return exact(architecture, torch.bfloat16).cuda(), *(each.cuda() for each in prompts())


@pytest.mark.parametrize("architecture", ["qwen3_moe", "deepseek_v3"])
def test_more_steps_run_no_more_of_the_model_and_wait_no_more(device, architecture):
    (model, ids, mask), calls = on_gpu(architecture), []
    model = with_lora(model, target_modules="all-linear", r=8)
    model.get_base_model().lm_head.register_forward_hook(lambda *_: calls.append(None))
    options = {"record_routing": True, "max_kept": 9, "temperature": torch.tensor([0.5, 1, 2])}

    def calls_and_waits(steps):
        calls.clear()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                rl.rollout(model, ids, mask, max_new_tokens=steps, **options)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return len(calls), sum("called a synchronizing" in str(each.message) for each in caught)

    calls_and_waits(1)
    few = calls_and_waits(3)
    assert calls_and_waits(30) == few and few[0] == 2 and few[1] > 0


def test_it_runs_on_the_current_stream_and_frees_what_it_used(device):
    model, ids, mask = on_gpu()
    expected = rl.rollout(model, ids, mask, max_new_tokens=20, seeds=[1, 2, 3])
    gc.collect()
    before = torch.cuda.memory_allocated()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.current_stream().wait_stream(torch.cuda.default_stream())
        result = rl.rollout(model, ids, mask, max_new_tokens=20, seeds=[1, 2, 3])
        assert_same_bits(result.log_probs, expected.log_probs)
    del result
    assert torch.cuda.memory_allocated() == before


def test_a_nan_in_a_later_step_raises_and_leaves_the_device_usable(device):
    model, ids, mask = on_gpu()
    options = {"max_new_tokens": 9, "seeds": [1, 2, 3]}
    token = rl.rollout(model, ids * 0, mask, **options).tokens[1, 0]
    model.model.embed_tokens.weight.data[token] = torch.nan
    with pytest.raises(RuntimeError, match=r"1.*\] give no distribution at step 1"):
        rl.rollout(model, ids * 0, mask, **options)


def test_fp32_needs_autocast(device):
    model, (ids, mask) = exact("llama").cuda(), prompts()
    with pytest.raises(ValueError, match="16-bit weights or autocast"):
        rl.rollout(model, ids.cuda(), mask, max_new_tokens=2)


@pytest.mark.large
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_the_widths_of_qwen3_30b(device, lora):
    shape = shapes.SHAPES["qwen3-30b"]
    model = shapes.build(shape, dataclasses.replace(shape.defaults["cuda"], layers=2), torch.device(device))
    moesaic.patch(model, "exact")
    model = with_lora(model, target_modules="all-linear", r=16) if lora else model
    ids, mask = (each.cuda() for each in prompts((700, 1, 130)))
    result = rl.rollout(model, ids, mask, max_new_tokens=40, top_p=0.95)
    trained = training_log_probs(model, result, top_p=0.95)
    assert_same_bits(trained, result.log_probs)
    trained.sum().backward()
    assert all(each.grad.isfinite().all() for each in model.parameters() if each.requires_grad)
