"""Records scenes one after another. Each gives torch's own account of itself."""

import json
import sys

import torch
from torch import nn

import opscope

folder, engine = sys.argv[1:]
MIB = 2**20
facts = {}


def scene(function, **options):
    with opscope.record(f"{folder}/{function.__name__}", engine=engine, **options):
        facts[function.__name__] = function()
    torch.cuda.set_per_process_memory_fraction(1.0)
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()


def block(size, device="cuda"):
    return torch.empty(size, dtype=torch.uint8, device=device)


def fail(size):
    try:
        block(size)
    except torch.OutOfMemoryError:
        return
    raise AssertionError("it fitted")


def fill_but(size):
    return block(torch.cuda.mem_get_info()[0] - size)


def mlp():
    layers = nn.Linear(256, 512, bias=False), nn.ReLU(), nn.Linear(512, 8, bias=False)
    model = nn.Sequential(*layers).cuda()
    lookalike = torch.empty(32 * MIB, dtype=torch.uint8, device="cuda")
    for _ in range(6):
        loss = model(torch.randn(64, 256, device="cuda")).sum()
        with opscope.scope("learn"):
            loss.backward()
        opscope.step()
    return {"workspaces": workspace_bytes(), "lookalike": lookalike.nbytes}


def mlp_at_memory_level():
    return mlp()


def workspace_bytes():
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    torch._C._cuda_clearCublasWorkspaces()
    return before - torch.cuda.memory_stats()["requested_bytes.all.current"]


def stream_each_step():
    weight = torch.ones(64, 64, device="cuda")
    for _ in range(12):
        with torch.cuda.stream(torch.cuda.Stream()):
            weight @ weight
        opscope.step()


def beside_a_pool():
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        block(1000 * MIB)
        kept = [block(2 * MIB)]
    kept.append(fill_but(100 * MIB))
    fail(500 * MIB)
    torch.cuda.memory._dump_snapshot(f"{folder}/pool.pickle")


def beside_a_graph():
    graph, given = torch.cuda.CUDAGraph(), torch.ones(8, device="cuda")
    with torch.cuda.graph(graph):
        block(1000 * MIB)
        kept = [given * 2]
        opscope.step()  # it must ask the driver nothing that would spoil the capture
    for _ in range(3):
        graph.replay()
        opscope.step()
    kept.append(fill_but(100 * MIB))
    fail(500 * MIB)
    return torch.cuda.memory_stats()["requested_bytes.all.current"]


def under_a_cap():
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(1024 * MIB / total)
    kept = block(900 * MIB)
    fail(200 * MIB)
    torch.cuda.memory._dump_snapshot(f"{folder}/cap.pickle")
    del kept


def pinned():
    staged = torch.ones(3 * MIB, dtype=torch.uint8).pin_memory()
    copied = staged.to("cuda", non_blocking=True)
    return [staged.is_pinned(), copied.nbytes]


def two_gpus():
    weight = torch.ones(MIB, device="cuda:0", requires_grad=True)
    with opscope.scope("both"):
        (weight * 2).to("cuda:1").sin().sum().backward()
    return torch.cuda.memory_stats(1)["requested_bytes.all.peak"]


scene(mlp)
scene(mlp_at_memory_level, level="memory")
for each in (stream_each_step, beside_a_graph, pinned):
    scene(each)
if torch.cuda.device_count() > 1:
    scene(two_gpus)
torch.cuda.memory._record_memory_history(stacks="python")
scene(under_a_cap)
scene(beside_a_pool)
print(json.dumps(facts))
