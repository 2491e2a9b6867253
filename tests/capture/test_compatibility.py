"""Recording changes no result, and works beside torch's other machinery."""

import os
import pickle
import sys
import types

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint


def losses(forward):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Dropout(0.2), nn.Linear(16, 8))
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    results = []
    for _ in range(3):
        loss = forward(model, torch.randn(4, 8, requires_grad=True)).float().pow(2).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        results.append(loss.item())
    return results


def autocast(model, x):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        return model(x)


def inference(model, x):
    with torch.inference_mode():
        teacher = model(x)
    return model(x) - teacher.clone()


def compiled(model, x):
    return torch.compile(model, backend="aot_eager", fullgraph=True)(x)


FORWARDS = {
    "plain": lambda model, x: model(x),
    "autocast": autocast,
    "inference mode": inference,
    "checkpoint": lambda model, x: checkpoint(model, x, use_reentrant=False),
    "reentrant checkpoint": lambda model, x: checkpoint(model, x, use_reentrant=True),
    "sparse": lambda model, x: torch.sparse.mm(torch.eye(4).to_sparse(), model(x)),
    "meta": lambda model, x: model(x) * (torch.ones(3, device="meta") + 1).numel(),
    "subclass": lambda model, x: model(x) + (TwoTensor(x.detach(), x.detach()) * 2).b,
    "vmap": lambda model, x: torch.vmap(torch.sin)(model(x)),
    "nested": lambda model, x: model(x) * (torch.nested.nested_tensor([x[0].detach()]) * 2)[0],
    "compile": compiled,
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", FORWARDS)
def test_losses_are_bit_identical(record, name):
    expected = losses(FORWARDS[name])
    torch.compiler.reset()
    with record() as run:
        assert losses(FORWARDS[name]) == expected
    report = run.report()
    assert report.source.complete
    assert report.counts.steps == 3
    assert run.column("SELECT count(*) FROM ops WHERE backward IS NOT NULL")[0] > 0
    assert [f.kind for f in report.findings if f.severity != "advice"] == []


def test_tensor_without_plain_storage_is_opaque(record):
    x = torch.ones(2, 3, device="meta")
    with record() as run:
        x.neg()
    query = "SELECT shape, strides, device, block_id FROM accesses"
    assert run.rows(query) == [([2, 3], None, "meta", None)] * 2


def test_beside_torch_profiler(record):
    x = torch.ones(1000)
    with record() as run, torch.profiler.profile(profile_memory=True) as profiler:
        torch.relu(x)
    assert {"aten::relu", "aten::clamp_min"} <= {event.name for event in profiler.events()}
    assert run.rows("SELECT op, size FROM blocks WHERE op IS NOT NULL") == [("aten::relu", 4000)]


def test_a_weak_reference_does_not_keep_a_block_live(record):
    buffer = bytearray(4096)
    with record() as run:
        first = torch.frombuffer(buffer, dtype=torch.uint8)
        first.sum()
        reference = StorageWeakRef(first.untyped_storage())
        del first
        torch.frombuffer(buffer, dtype=torch.uint8).sum()
    assert reference.expired()
    assert run.column("SELECT count(*) FROM blocks WHERE size = 4096") == [2]


@pytest.mark.filterwarnings("error:Dynamo does not know how to trace")
def test_compiled_optimizer_and_model_compile_no_more_often(record):
    def graphs():
        torch.compiler.reset()
        seen = []

        def backend(graph, inputs):
            seen.append(graph)
            return graph

        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        @torch.compile(backend=backend)
        def forward(x):
            x = model(x)
            torch._dynamo.graph_break()
            return model(x)

        step = torch.compile(optimizer.step, backend=backend)
        for _ in range(4):
            forward(torch.ones(4)).sum().backward()
            step()
        return len(seen)

    expected = graphs()
    with record():
        assert graphs() == expected > 0


def functions_everywhere():
    """Each callable of a module or a class, in torch and the standard library."""
    roots = {"torch", *sys.stdlib_module_names}
    modules = [m for name, m in list(sys.modules.items()) if name.partition(".")[0] in roots]
    owners = [module for module in modules if type(module) is types.ModuleType]
    owners += [value for m in owners for value in vars(m).values() if issubclass(type(value), type)]
    return {
        (owner, name): value
        for owner in owners
        for name, value in vars(owner).items()
        if callable(value)
    }


def test_what_is_patched_can_be_pickled_and_is_put_back(record):
    with record(check=True):  # whatever the first recording imports may patch torch for itself
        torch.ones(1)
    before = functions_everywhere()
    with record(check=True):
        during = functions_everywhere()
        patched = {key: during[key] for key, value in before.items() if during[key] is not value}
        functions = {key: value for key, value in patched.items() if not isinstance(key[0], type)}
        assert (os, "_exit") in functions
        for function in functions.values():
            assert pickle.loads(pickle.dumps(function)) is function
    after = functions_everywhere()
    assert [key for key, value in before.items() if after[key] is not value] == []
    assert not [key for key in patched if "opscope" in str(getattr(after[key], "__module__", ""))]
    for key, function in functions.items():  # a program may have kept one
        assert pickle.loads(pickle.dumps(function)) is before[key]
