"""Records compiled code, scene by scene. Its Inductor graphs need no C++ kernel, which are slow."""

import inspect
import json
import runpy
import sys
from pathlib import Path

import torch
from torch import nn

import opscope

folder = Path(sys.argv[1])


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up = nn.Linear(16, width, bias=False)
        self.down = nn.Linear(width, 16, bias=False)

    def forward(self, x):
        wide = self.up(x)
        return self.down(wide)


def train(block, backend):
    model = nn.Sequential(block(101), block(103))
    compiled = torch.compile(model, backend=backend)
    for _ in range(2):
        compiled(torch.ones(7, 16)).sum().backward()


def scene(name, function, *args):
    torch._dynamo.reset()
    with opscope.record(folder / name):
        function(*args)


class Annealed(nn.Module):
    level = 0

    def forward(self, x):
        return x / (1 + self.level)


def anneal(levels, calls_after=0):
    module = Annealed()
    compiled = torch.compile(module, backend="eager")
    for module.level in [*range(levels), *[0] * calls_after]:
        compiled(torch.ones(3))


def reshape(dynamic):
    compiled = torch.compile(lambda x: x.sin(), backend="eager", dynamic=dynamic)
    for size in range(2, 8):
        compiled(torch.ones(size))


with opscope.record(folder / "first"):  # before anything has imported Dynamo
    imported = "torch._dynamo" in sys.modules
    anneal(6)
scene("limit", anneal, 12)
scene("settled", anneal, 6, 60)
scene("shapes", reshape, False)
scene("dynamic", reshape, None)
scene("aot_eager", train, Block, "aot_eager")
scene("inductor", train, Block, "inductor")

# The same graph from other lines of another file, as after an edit.
moved = folder / "moved.py"
moved.write_text("from torch import nn\n" + inspect.getsource(Block))
torch._inductor.codecache.PyCodeCache.cache_clear()
scene("cache_hit", train, runpy.run_path(str(moved))["Block"], "inductor")
hits = torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"]
print(json.dumps({"imported": imported, "cache_hits": hits}))
