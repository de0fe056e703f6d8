"""Wrote modules_0.1.0.pt, with release 0.1.0 installed: `python write_modules.py modules_0.1.0.pt`."""

import pickle
import sys

import torch

from moesaic.nn import HyperConnection, HyperHead, Router

torch.manual_seed(0)
router = Router(16, 8, 2, score="sigmoid", bias=True, num_groups=4, top_groups=2, scale=2.5)
router.bias.normal_(std=0.1)
connection, head = HyperConnection(16, norm=True, sinkhorn_iters=5), HyperHead(16, norm=True)
x, residual = torch.randn(9, 16), torch.randn(9, 4, 16)
with torch.no_grad():
    results = {"router": router(x), "connection": tuple(connection(residual)), "head": head(residual)}
modules = {"router": router, "connection": connection, "head": head}
stored = {
    "inputs": {"router": x, "connection": residual, "head": residual},
    "results": results,
    "counts": router.counts.clone(),
    "state_dicts": {name: module.state_dict() for name, module in modules.items()},
    "torch.save": modules,
    "pickle": pickle.dumps(modules),
}
torch.save(stored, sys.argv[1])
