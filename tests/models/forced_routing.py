"""Makes the routers of an unpatched model pick other experts, as a reference for routing replay."""

import contextlib

import torch
from torch.overrides import TorchFunctionMode


class _ForcedTopK(TorchFunctionMode):
    """Answers a router's choice among its experts with random ones. Its weights then follow from those."""

    def __init__(self, experts):
        super().__init__()
        self.experts, self.ids, self.in_router = experts, [], False
        self.generator = torch.Generator().manual_seed(int(torch.randint(1 << 30, ())))

    def enter_router(self, *_):
        self.in_router = True
        self.ids.append(None)  # A hash router has no top-k.

    def leave_router(self, *_):
        self.in_router = False

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        # A top-k among fewer values ranks groups.
        if not (
            self.in_router and func in (torch.topk, torch.Tensor.topk) and args[0].shape[-1] >= self.experts
        ):
            return result
        order = torch.rand(args[0].shape, generator=self.generator, device="cpu").argsort().to(args[0].device)
        ids = self.ids[-1] = order[..., : result.indices.shape[-1]].contiguous()
        return torch.return_types.topk((args[0].gather(-1, ids), ids))

    def routing(self, tokens):
        """The forced ids as `routing=` takes them, for a batch of this shape."""
        choose = torch.full_like(self.ids[-1], -1)
        return torch.stack(
            [(choose if ids is None else ids).reshape(*tokens, -1) for ids in self.ids], 2
        ).int()


@contextlib.contextmanager
def forced_routing(model, routers, experts=8):
    """For one forward pass. `routers` are the modules' names, and each has at least `experts` logits."""
    with contextlib.ExitStack() as stack:
        mode = stack.enter_context(_ForcedTopK(experts))
        for name in routers:
            stack.enter_context(model.get_submodule(name).register_forward_pre_hook(mode.enter_router))
            stack.enter_context(model.get_submodule(name).register_forward_hook(mode.leave_router))
        yield mode


def forced_step(model, inputs):
    """For a model of `tiny_models`: the inputs with random `routing`, and the output that they must give."""
    routers = [name for name, _ in model.named_modules() if name.endswith("mlp.gate")]
    with forced_routing(model, routers, model.get_submodule(routers[0]).weight.shape[0]) as forced:
        output = model(**inputs)
    return inputs | {"routing": forced.routing(inputs["input_ids"].shape)}, output
