"""Allocates in backward, from each kind of Python that can run there."""

import sys
from functools import partial

import torch
import torch_npu  # noqa: F401
from torch.utils.checkpoint import checkpoint

import opscope

LIBRARY = """
class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + 1

    @staticmethod
    def backward(ctx, grad):
        torch.empty(1009, dtype=torch.uint8, device=grad.device)
        return grad
"""
library = {"torch": torch}
exec(compile(LIBRARY, "/env/site-packages/kernels/fused.py", "exec"), library)
Fused = library["Fused"]


class Chunked(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + 2

    @staticmethod
    def backward(ctx, grad):
        scratch(1001)
        return grad


def reentrant(x):
    scratch(1003)
    return x.sin()


def recomputed(x):
    scratch(1005)
    return x.exp()


def hook(grad):
    scratch(1007)


WAYS = {
    "cpu-ops": {},
    "cpu-memory": {"level": "memory"},
    "npu-ops": {},
    "cpu-python": {"engine": "python"},
}
for way, options in WAYS.items():
    device = way.partition("-")[0]
    scratch = partial(torch.empty, dtype=torch.uint8, device=device)
    with opscope.record(f"{sys.argv[1]}/{way}", **options):
        x = Chunked.apply(torch.ones(4).to(device).requires_grad_())
        x.register_hook(hook)
        x = checkpoint(reentrant, x, use_reentrant=True, preserve_rng_state=False)
        x = checkpoint(recomputed, x, use_reentrant=False, preserve_rng_state=False)
        loss = Fused.apply(x).sum()
        with opscope.scope("learn"):
            loss.backward()
print("{}")
