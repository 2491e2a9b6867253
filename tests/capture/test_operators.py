"""What is recorded of each operator, on both engines."""

import copy
import gc
import io
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import opscope


def next_line():
    return sys._getframe(1).f_lineno + 1


def test_operator_has_its_name_line_and_times(record):
    x = torch.ones(8)
    with record() as run:
        line = next_line()
        x + x
        torch.relu(x)
    rows = run.rows("SELECT name, file, line, begin_ns, end_ns FROM ops ORDER BY begin_ns")
    assert [row[:3] for row in rows] == [
        ("aten::add.Tensor", __file__, line),
        ("aten::relu", __file__, line + 1),
    ]
    assert rows[0][3] < rows[0][4] < rows[1][3] < rows[1][4]


def test_access_has_its_storage_offset_and_layout(record):
    base = torch.zeros(6, 10, dtype=torch.float64)
    view = base[2:, 1::3]
    with record() as run:
        view.sum()
    query = """SELECT role, dtype, shape, strides, storage_offset, address, size FROM accesses
               JOIN blocks ON blocks.id = block_id WHERE role = 'read'"""
    assert run.rows(query) == [("read", "float64", [4, 3], [10, 3], 21, base.data_ptr(), 480)]


@pytest.mark.parametrize(
    ("call", "roles"),
    [
        (lambda a, b: a * b, ["read", "read", "output"]),
        (lambda a, b: a.add_(b), ["update", "read"]),
        (lambda a, b: a.copy_(b), ["write", "read"]),
        (lambda a, b: torch.neg(b, out=a), ["read", "write"]),
        (lambda a, b: a.t(), ["view", "view"]),
        (lambda a, b: a.reshape(-1), ["view", "view"]),
        (lambda a, b: a.double(), ["read", "output"]),
        (lambda a, b: torch.zeros_like(a), ["view", "output"]),
        (lambda a, b: torch.empty_like(a), ["view", "empty"]),
        (lambda a, b: torch.cat([a, b, a]), ["read", "read", "read", "output"]),
    ],
)
def test_roles(record, call, roles):
    a, b = torch.ones(3, 4), torch.ones(3, 4)
    with record() as run:
        call(a, b)
    assert run.column("SELECT role FROM accesses ORDER BY id") == roles


@pytest.mark.parametrize(("training", "updates"), [(True, 2), (False, 0)])
def test_batch_norm_writes_its_statistics_only_in_training(record, training, updates):
    x, mean, var = torch.randn(4, 3), torch.zeros(3), torch.ones(3)
    with record() as run:
        nn.functional.batch_norm(x, mean, var, training=training)
    assert run.column("SELECT count(*) FROM accesses WHERE role = 'update'") == [updates]


def test_backward_operator_points_to_its_forward_line_and_module(record):
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Tanh()))
    with record() as run:
        line = next_line()
        hidden = model(torch.ones(2, 4))
        loss = hidden.sin().sum()
        loss.backward()
    query = "SELECT DISTINCT backward, line, module FROM ops WHERE backward IS NOT NULL"
    found = {node: (at, module) for node, at, module in run.rows(query)}
    assert found["TanhBackward0"] == (line, "model.1.0")
    assert found["AddmmBackward0"] == (line, "model.0")
    assert found["SinBackward0"] == (line + 1, None)
    assert found["torch::autograd::AccumulateGrad"] == (line + 2, None)


def test_threads_are_recorded_apart(record):
    together = threading.Barrier(4)

    def work(size):
        together.wait()
        for _ in range(500):
            torch.ones(size).neg()
        together.wait()

    with record() as run:
        threads = [threading.Thread(target=work, args=(size,)) for size in (1, 2, 3, 4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    query = """SELECT thread, size, count(*), count(free_ns) FROM blocks
               JOIN ops ON ops.id = op_id GROUP BY ALL ORDER BY size"""
    expected = [(t.native_id, 4 * size, 1000, 1000) for size, t in enumerate(threads, 1)]
    assert run.rows(query) == expected


def test_stacks_of_short_lived_code_are_not_confused(record):
    with record() as run:
        for number in range(200):
            exec(compile("\n" * number + "torch.ones(1)", f"cell{number}.py", "exec"))
    assert run.rows("SELECT file, line FROM ops ORDER BY id") == [
        (f"cell{number}.py", number + 1) for number in range(200)
    ]


def test_paths_of_short_lived_modules_are_not_confused(record):
    x = torch.ones(2)
    with record() as run:
        for kind in (nn.ReLU, nn.Tanh) * 20:
            kind()(x)
    assert run.column("SELECT module FROM ops ORDER BY id") == ["ReLU", "Tanh"] * 20


def test_modules_in_an_uncalled_container_get_its_paths(record):
    layers = nn.ModuleDict({"blocks": nn.ModuleList([nn.Tanh(), nn.Tanh()])})
    x = torch.ones(2)
    with record() as run:
        for layer in layers["blocks"]:
            layer(x)
    assert run.column("SELECT module FROM ops ORDER BY id") == [
        "ModuleDict.blocks.0",
        "ModuleDict.blocks.1",
    ]


def test_failed_operator_ends_and_the_next_is_top_level(record):
    a, b = torch.ones(2), torch.ones(3)
    with record() as run:
        with pytest.raises(RuntimeError):
            a + b
        a.neg()
    assert run.rows("SELECT name, end_ns IS NOT NULL FROM ops ORDER BY id") == [
        ("aten::add.Tensor", True),
        ("aten::neg", True),
    ]


def test_blocks_from_before_the_start_numpy_and_shared_memory(record):
    early = [torch.ones(1111)]
    array = np.ones(2222, np.float32)
    with record() as run:
        first, second = torch.from_numpy(array), torch.from_numpy(array)
        first.dot(second)
        shared = torch.empty(0).set_(torch.UntypedStorage._new_shared(13332))
        shared.sum()
        assert shared.is_shared()
        early.clear()
        del first, second
    query = """SELECT size // 4, origin, alloc_ns IS NULL, free_ns IS NULL FROM blocks
               WHERE size IN (4444, 8888, 13332) ORDER BY size, alloc_ns"""
    assert run.rows(query) == [
        (1111, "earlier", True, False),
        (2222, "external", False, False),
        (3333, "external", False, True),
    ]


def test_free_has_its_own_line(record):
    with record() as run:
        line = next_line()
        x = torch.ones(777)
        del x
    assert run.rows("SELECT line, free_line FROM blocks WHERE size = 3108") == [(line, line + 1)]


def test_recording_keeps_nothing_alive_and_never_collects(record):
    collections = []
    with record():
        gc.disable()
        gc.callbacks.append(lambda *_: collections.append(1))
        try:
            model, x = nn.Sequential(nn.Linear(3, 3)), torch.ones(3)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            model(x).sum().backward()
            opscope.label(x, "x")
            opscope.step()
            references = [weakref.ref(item) for item in (model, x, x.untyped_storage())]
            del model, x, optimizer
            assert [reference() for reference in references] == [None] * 3
        finally:
            gc.callbacks.pop()
            gc.enable()
    assert not collections


def test_scopes_marks_and_labels(record):
    @opscope.scope("inner")
    def make():
        return torch.ones(50_000)

    with record() as run:
        with opscope.scope("outer"):
            cache = {"keys": [make()]}
        opscope.label(cache, "kv_cache")
        opscope.mark("loaded")
        torch.zeros(1)
    assert run.column("SELECT scope FROM ops ORDER BY id") == ["outer/inner", None]
    assert run.column("SELECT name FROM marks") == ["loaded"]
    device = run.report().devices.cpu
    assert device.by_category["kv_cache"] == device.by_scope["outer/inner"] == 200_000


def test_annotations_do_nothing_between_recordings(record):
    with record() as run:
        pass
    with opscope.scope("idle"):
        opscope.label(torch.ones(1), "x"), opscope.mark("m"), opscope.step(), opscope.stop()
    assert run.rows("SELECT count(*) FROM marks UNION ALL SELECT count(*) FROM ops") == [(0,), (0,)]


def test_a_second_start_is_refused_and_the_first_goes_on(record, tmp_path):
    with record() as run:
        with pytest.raises(opscope.OpscopeError, match="already recording"):
            opscope.start(tmp_path / "second")
        torch.ones(1)
    assert run.report().counts.ops == 1
    assert not (tmp_path / "second").exists()


def test_level_memory_has_stacks_and_no_operators(record):
    model = nn.Sequential(nn.Linear(4, 1000))
    with record(level="memory") as run:
        model(torch.ones(4))  # beside other threads, a module is named after its first allocation
        line = next_line()
        model(torch.ones(7, 4))
    found = run.rows("SELECT line, split_part(module, '.', 2) FROM blocks WHERE size = 28000")
    assert found == [(line, "0")]
    assert run.report().counts.ops == 0


def test_copied_and_loaded_storages_are_allocations_without_operators(tmp_path):
    original, file = torch.ones(4321), io.BytesIO()
    torch.save(original, file, _use_new_zipfile_serialization=False)
    file.seek(0)
    with opscope.record(tmp_path / "run", level="memory", engine="native"):
        line = next_line()
        copy.deepcopy(original)
        torch.load(file)
    query = (
        "SELECT DISTINCT line FROM blocks WHERE size = 17284 AND origin = 'allocated' ORDER BY 1"
    )
    assert list(opscope.load(tmp_path / "run").sql(query)) == [(line,), (line + 1,)]


def test_custom_operator_is_top_level_whenever_it_was_defined(record, engine):
    def define(name):
        @torch.library.custom_op(f"recorded_{engine}::{name}", mutates_args=())
        def negate(x: torch.Tensor) -> torch.Tensor:
            return -x

        return negate

    x, early = torch.ones(2), define("early")
    with record() as run:
        early(x), define("late")(x)
    names = run.column("SELECT name FROM ops WHERE name NOT LIKE '%empty%' ORDER BY id")
    assert names == [f"recorded_{engine}::early", f"recorded_{engine}::late"]
