"""Wrote the archives beside it: patched models as moesaic 0.1.0 (commit 81e1d55) pickled them.

Run it from `tests/models` as `python -m stored.write_pickles`, with that version of moesaic installed.
transformers' own classes do not unpickle across its releases, so each release has an archive.
"""

import io
import pickle
import tarfile
from pathlib import Path

import accelerate
import torch
import transformers
from tiny_models import CONFIGS, batch, build

import moesaic

RELEASE = ".".join(transformers.__version__.split(".")[:2])
ARCHIVE = Path(__file__).with_name(f"patched_by_0.1.0_transformers_{RELEASE}.tar.xz")
SMALLER = {"hidden_size": 8, "intermediate_size": 4, "moe_intermediate_size": 4}


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def files_of(architecture):
    torch.manual_seed(0)
    model = build(architecture, **SMALLER).eval()
    inputs = {name: tensor[:2, 4:] for name, tensor in batch().items()}
    files = {"state": saved(model.state_dict())}
    moesaic.patch(model)
    files |= {"pickle": pickle.dumps(model), "torch.save": saved(model)}
    files["forward"] = pickle.dumps(model.model.layers[1].mlp.gate.forward)

    # accelerate's wrapper is a closure, which pickle refuses. The reader puts it back from `_hf_hook`.
    hooked = pickle.loads(files["pickle"])
    for module in (module for module in hooked.modules() if not isinstance(module, torch.nn.ModuleList)):
        accelerate.hooks.add_hook_to_module(module, accelerate.hooks.AlignDevicesHook())
        del module.forward
    files["accelerate"] = pickle.dumps(hooked)

    # This comes last, since the hooks by which transformers records router logits cannot be pickled either.
    with torch.no_grad():
        outputs = dict(model(**inputs, use_cache=False))
    return files | {"step": saved((inputs, outputs))}


def main():
    assert not hasattr(moesaic, "unpatch"), "this needs the moesaic of commit 81e1d55"
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for architecture in CONFIGS:
            for name, content in files_of(architecture).items():
                member = tarfile.TarInfo(f"{architecture}/{name}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


if __name__ == "__main__":
    main()
