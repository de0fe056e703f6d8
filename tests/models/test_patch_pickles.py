"""Pickles of patched models: today's, and those that moesaic 0.1.0 wrote."""

import functools
import io
import pickle
import pickletools
import subprocess
import sys
import tarfile

import pytest
import torch
from accelerate.hooks import add_hook_to_module
from forced_routing import forced_step
from stored.write_pickles import ARCHIVE, RELEASE, saved
from tiny_models import (
    CONFIGS,
    KERNELS,
    SWAPPED,
    assert_same_outputs,
    assert_same_step,
    batch,
    build,
    counting,
    counts,
    kernels_of,
    pair,
)

import moesaic

pytestmark = pytest.mark.slow


@pytest.fixture(params=CONFIGS)
def architecture(request):
    return request.param


def loaded(content):
    return torch.load(io.BytesIO(content), weights_only=False)


@functools.cache
def stored_files():
    if not ARCHIVE.exists():
        pytest.skip(f"no pickles are stored for transformers {RELEASE}")
    with tarfile.open(ARCHIVE) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def with_accelerate_wrappers(model):
    for module in model.modules():
        if hasattr(module, "_hf_hook"):
            add_hook_to_module(module, module._hf_hook)
    return model


@pytest.mark.parametrize(("dump", "load"), [(pickle.dumps, pickle.loads), (saved, loaded)])
def test_a_pickle_is_patched_and_can_be_unpatched(architecture, dump, load):
    plain, patched = pair(architecture)
    twin = load(dump(patched))
    assert_same_step(plain, twin, batch())
    assert kernels_of(twin, batch()) == KERNELS[architecture]
    twin = load(dump(patched))
    moesaic.unpatch(twin)
    assert b"moesaic" not in pickle.dumps(twin)


def test_a_pickle_names_one_thing_of_ours():
    """Each name in a pickle has to be kept for as long as such pickles should load."""
    operations = pickletools.genops(pickle.dumps(pair("deepseek_v4")[1], protocol=2))
    names = {name for operation, name, _ in operations if operation.name == "GLOBAL" and "moesaic" in name}
    assert names == {"moesaic.integrations.transformers._subclass new_module"}


def test_a_pickle_is_checked_against_the_code_that_loads_it(monkeypatch):
    model, calls = pair("mixtral")[1], []
    content, cls = pickle.dumps(model), type(build("mixtral").model.layers[0].mlp.gate)
    monkeypatch.setattr(cls, "forward", counting(cls.forward, calls))
    with pytest.warns(UserWarning, match="MixtralTopKRouter unpatched: .* replaced its class's forward"):
        twin = pickle.loads(content)
    assert kernels_of(twin, batch()) == {"loss": 1} and len(calls) == 2
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.0.0")
    with pytest.raises(ValueError, match=r"transformers 5\.0\.0"):
        pickle.loads(content)


@pytest.mark.parametrize("form", ["pickle", "torch.save", "accelerate"])
def test_a_pickle_of_0_1_0_loads_whole_and_is_patched_anew(architecture, form, device):
    build(architecture)  # transformers records router logits only for classes that it has constructed.
    content = stored_files()[f"{architecture}/{form}"]
    assert b"transformers._forwards" in content
    model = loaded(content) if form == "torch.save" else pickle.loads(content)
    torch.testing.assert_close(
        model.state_dict(), loaded(stored_files()[f"{architecture}/state"]), rtol=0, atol=0
    )
    assert not any("forward" in vars(module) for module in model.modules())
    content = pickle.dumps(model)
    assert b"_Patched" not in content

    inputs, expected = torch.load(io.BytesIO(stored_files()[f"{architecture}/step"]), map_location=device)
    inputs["use_cache"] = False
    for twin in (model, pickle.loads(content)):
        twin = with_accelerate_wrappers(twin.to(device)) if form == "accelerate" else twin.to(device)
        assert_same_outputs(twin(**inputs), expected)
        assert kernels_of(twin, inputs) == KERNELS[architecture]
        moesaic.unpatch(twin)
        assert not kernels_of(twin, inputs)
        assert counts(moesaic.patch(twin)) == SWAPPED[architecture]


@pytest.mark.parametrize("form", ["pickle", "torch.save", "accelerate"])
def test_a_pickle_of_0_1_0_replays_ids(architecture, form):
    build(architecture)
    content = stored_files()[f"{architecture}/{form}"]
    model = loaded(content) if form == "torch.save" else pickle.loads(content)
    plain = pickle.loads(stored_files()[f"{architecture}/pickle"])
    moesaic.unpatch(plain)
    inputs, expected = forced_step(plain, batch() | {"use_cache": False})
    assert not any("__setstate__" in vars(module) for module in model.modules())
    assert_same_outputs(with_accelerate_wrappers(model)(**inputs), expected)


def test_a_forward_method_that_0_1_0_pickled_on_its_own_still_runs(architecture):
    forward, hidden_states = pickle.loads(stored_files()[f"{architecture}/forward"]), torch.randn(5, 8)
    router = pickle.loads(stored_files()[f"{architecture}/pickle"]).model.layers[1].mlp.gate
    for method in (forward, pickle.loads(pickle.dumps(forward))):
        torch.testing.assert_close(method(hidden_states), router(hidden_states), rtol=0, atol=0)
        assert kernels_of(method, {"hidden_states": hidden_states}) == {"route": 1}


IN_A_NEW_PROCESS = """
import pathlib, pickle, sys, torch

for name, (content, inputs, expected) in pickle.loads(pathlib.Path(sys.argv[1]).read_bytes()).items():
    model = pickle.loads(content)  # The first of these is what imports moesaic.
    with torch.autograd.profiler.profile() as profile:
        logits = model(**inputs, output_router_logits=False).logits
    torch.testing.assert_close(logits, expected, rtol=1e-4, atol=2e-5)
    assert any(event.name.startswith("_moesaic::route") for event in profile.function_events)
    print(name)
"""


def test_old_and_new_pickles_load_in_a_new_process(tmp_path):
    jobs = {}
    for name in CONFIGS:
        inputs, outputs = loaded(stored_files()[f"{name}/step"])
        jobs[f"old {name}"] = (stored_files()[f"{name}/pickle"], inputs, outputs["logits"])
        (plain, patched), inputs = pair(name), batch()
        jobs[f"patched {name}"] = (pickle.dumps(patched), inputs, plain(**inputs).logits.detach())
    (tmp_path / "jobs").write_bytes(pickle.dumps(jobs))
    command = [sys.executable, "-c", IN_A_NEW_PROCESS, tmp_path / "jobs"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.stdout.splitlines() == list(jobs), result.stderr
