import ctypes
import gc
import sys
import weakref

import numpy as np
import pytest
import torch
from support import line_of, report, run_program
from torch.multiprocessing.reductions import StorageWeakRef

import opscope


@pytest.fixture(params=["native", "python"])
def engine(request):
    return request.param


def changes(path):
    return [f for f in opscope.load(path).report().findings if f.kind == "watch_changed"]


def here():
    return sys._getframe(1).f_lineno


def test_a_declared_write_is_named_once_and_neighbours_are_not(tmp_path, engine):
    table = torch.zeros(4, 4)
    with opscope.record(tmp_path, engine=engine):
        opscope.watch(table[:, 1], name="column")
        table[:, 2].add_(1)
        table.mul_(1)
        for _ in range(3):
            line = table[0].add_(1) is None or here()
        opscope.unwatch("column")
        table.add_(1)
    (change,) = changes(tmp_path)
    assert (change.op, change.location.line, change.severity) == (
        "aten::add_.Tensor",
        line,
        "warning",
    )
    assert (change.evidence.declared, change.evidence.argument) == (True, "self")
    assert change.evidence.times == 3


def test_a_write_outside_operators_is_placed_between_two(tmp_path, engine):
    weight = torch.zeros(4)
    array = weight.numpy()
    with opscope.record(tmp_path, engine=engine):
        opscope.watch(weight)
        weight.sin()
        array[0] = line = here()
        weight.cos()
        opscope.unwatch(weight)
        array[1] = 1
    (change,) = changes(tmp_path)
    assert (change.evidence.after, change.evidence.before) == ("aten::sin", "aten::cos")
    exact = engine == "native" and not sys.gettrace()
    assert change.location.line == (line if exact else line - 1)


def test_an_address_range_sees_an_undeclared_write(tmp_path, engine):
    block = torch.zeros(16)

    @torch.library.custom_op(f"watched::{engine}", mutates_args=())
    def stray(x: torch.Tensor, offset: int) -> torch.Tensor:
        ctypes.memset(block.data_ptr() + offset, 1, 1)
        return x + 1

    with opscope.record(tmp_path, engine=engine):
        opscope.watch(block.data_ptr() + 8, 4, name="cell")
        for offset in (7, 12, 11):
            stray(torch.ones(1), offset)
        for bad in ((block.data_ptr() + 62, 4), (8, 4), (block.data_ptr(), 0), ("block",)):
            with pytest.raises(opscope.OpscopeError):
                opscope.watch(*bad)
    (change,) = changes(tmp_path)
    assert change.op == f"watched::{engine}" and change.evidence.declared is False
    assert "times" not in change.evidence


def test_watching_keeps_nothing_alive_and_ends_with_the_tensor(tmp_path, engine):
    gc.disable()
    try:
        with opscope.record(tmp_path, engine=engine):
            tensor = torch.zeros(256)
            storage = StorageWeakRef(tensor.untyped_storage())
            opscope.watch(tensor)
            tensor.sum()
            del tensor
            assert storage.expired()
            for value in range(20):  # these take its address
                torch.full((256,), float(value)).add_(1)
    finally:
        gc.enable()
    assert changes(tmp_path) == []


def test_dumps_keep_to_the_budget_and_a_large_tensor_does_not_stop_a_small_one(tmp_path):
    large, small = torch.zeros(100), torch.zeros(2, 2, dtype=torch.bfloat16)
    with opscope.record(tmp_path, watch_dump=50):
        opscope.watch(large, name="large")
        opscope.watch(small, name="../small")
        for _ in range(5):
            large.add_(1), small.add_(1)
    files = sorted(tmp_path.glob("*/watch/*.npy"))
    assert [np.load(file).tolist() for file in files] == [[[n, n], [n, n]] for n in (0, 1, 2)]
    assert [tmp_path / c.evidence.dump for c in changes(tmp_path) if "dump" in c.evidence] == [
        files[1]
    ]


def test_watch_does_nothing_outside_a_recording():
    tensor = torch.zeros(1)
    reference = weakref.ref(tensor)
    opscope.watch(tensor), opscope.unwatch(tensor)
    del tensor
    assert reference() is None


WINDOWS = """
    import torch
    for _ in range(3):
        values, order = torch.randn(8).sort()
        values.add_(1)
        order.add_(1)  # inside
        order.mul_(2)  # closes the window
        order.sub_(1)
    first = torch.ones(2).exp()
    first.neg_()  # between equal names
    second = first.exp()
    first.neg_(), second.neg_()
    shared = torch.ones(2).cos()
    shared.sin()
    shared.neg_()  # in the longer of two
    shared.tan()
"""


def test_windows_open_close_and_reopen(tmp_path):
    windows = ("aten::sor*:1,mul_", "exp,aten::exp", "nothing,exp", "cos,sin", "cos,tan")
    recording, _ = run_program(tmp_path, WINDOWS, *(f"--watch={window}" for window in windows))
    result = report(recording)
    found = [f for f in result["findings"] if f["kind"] == "watch_changed"]
    assert [(f["location"]["line"], f["evidence"].get("times", 1)) for f in found] == [
        (line_of(WINDOWS, "# inside"), 3),
        (line_of(WINDOWS, "# closes"), 3),
        (line_of(WINDOWS, "# between"), 1),
        (line_of(WINDOWS, "# in the longer"), 1),
    ]
    assert any("nothing,exp never opened" in caveat for caveat in result["caveats"])
