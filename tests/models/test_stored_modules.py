"""Modules stored in format version 1 load whole, and give the results that they gave then."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from support.compare import assert_same_bits

from moesaic import reference
from moesaic.nn import HyperConnection, HyperHead, Router


@pytest.fixture
def stored():
    return torch.load(Path(__file__).parent / "stored" / "modules_0.1.0.pt", weights_only=False)


def assert_whole(modules, stored, device):
    for name, module in modules.items():
        assert_same_bits(dict(module.state_dict()), dict(stored["state_dicts"][name]), name)
        results = module.to(device)(stored["inputs"][name].to(device))
        results = results if isinstance(results, torch.Tensor) else tuple(results)
        torch.testing.assert_close(results, stored["results"][name], check_device=False, rtol=1e-5, atol=1e-5)


def test_state_dicts(device, stored):
    modules = {
        "router": Router(16, 8, 2, score="sigmoid", bias=True, num_groups=4, top_groups=2, scale=2.5),
        "connection": HyperConnection(16, norm=True, sinkhorn_iters=5),
        "head": HyperHead(16, norm=True),
    }
    for name, module in modules.items():
        module.load_state_dict(stored["state_dicts"][name])
    assert_whole(modules, stored, device)


@pytest.mark.parametrize("form", ["torch.save", "pickle"])
def test_pickles(device, stored, form):
    modules = pickle.loads(stored[form]) if form == "pickle" else stored[form]
    router = modules["router"]
    assert_same_bits(router.counts, stored["counts"])
    assert [name for name, _ in router.named_buffers()] == ["bias"], "DDP would overwrite a buffer of counts"
    assert_whole(modules, stored, device)
    for each in (copy.deepcopy(router), pickle.loads(pickle.dumps(router)), router):
        assert_same_bits(each.counts, 2 * stored["counts"])
        expected = each.bias.clone()
        reference.update_bias(expected, each.counts, 0.25)
        each.update_bias(0.25)
        assert_same_bits(each.bias, expected)
