"""Hooks, in this process, on each engine."""

import contextlib
import gc
import sys
import threading
import weakref

import pytest
import torch
from torch import nn

import opscope


@pytest.fixture(params=["no recording", "native", "python"], autouse=True)
def engine(request, tmp_path):
    recorded = request.param != "no recording"
    with opscope.record(tmp_path, engine=request.param) if recorded else contextlib.nullcontext():
        yield request.param


class Log(opscope.OpHook):
    def __init__(self):
        self.events, self.ops = [], []

    def begin(self, op):
        self.ops.append(op)
        self.events.append(op.name)

    def pre(self, op, tensor):
        self.events.append(("pre", *op.argument, tensor.tolist()))

    def post(self, op, tensor):
        self.events.append(("post", *op.argument, (tensor + 0).tolist()))

    def end(self, op):
        self.events.append("failed" if op.failed else "end")


def test_an_addition_makes_five_calls_and_the_hooks_own_operators_none():
    a, b = torch.ones(1), torch.full((1,), 2.0)
    with Log() as log:
        line = (a + b, sys._getframe().f_lineno)[1]
    a + b
    assert log.events == [
        "aten::add.Tensor",
        ("pre", "self", "read", [1]),
        ("pre", "other", "read", [2]),
        ("post", "result", "write", [3]),
        "end",
    ]
    (op,) = log.ops
    assert (op.file, op.line, op.stream) == (__file__, line, None)
    assert str(op.schema).startswith("aten::add.Tensor(Tensor self, Tensor other")


def test_optionals_and_ragged_lists_are_flattened_in_order():
    with torch.library._scoped_library("hooked", "DEF") as library:
        arguments = "Tensor? a, Tensor? b, Tensor[][] rows, Tensor?[] c, Tensor(a!) d"
        library.define(f"f({arguments}) -> (Tensor[], Tensor)")
        library.impl("f", lambda a, b, rows, c, d: ([b * 10, b * 20], b * 30), "CPU")
        t = [torch.tensor(number) for number in range(8)]
        with Log() as log:
            torch.ops.hooked.f(None, t[1], [[t[2]], [], [t[3], t[4], t[5]]], [None, t[6]], t[7])
    assert [event[1:] for event in log.events[1:-1]] == [
        ("b", "read", 1),
        *(("rows", "read", number) for number in (2, 3, 4, 5)),
        ("c", "read", 6),
        ("d", "write", 7),
        ("result0", "write", 10),
        ("result0", "write", 20),
        ("result1", "write", 30),
    ]


def test_roles_correct_the_schema():
    norm, x = nn.BatchNorm1d(2), torch.randn(3, 2)
    for training, role in ((True, "write"), (False, "read")):
        with Log() as log:
            norm.train(training)(x)
        (op,) = [op for op in log.ops if "batch_norm" in op.name]
        assert dict(op.inputs)["running_mean"] == role


def test_end_runs_when_the_operator_raises():
    a, b = torch.ones(2), torch.ones(3)
    with Log() as log, pytest.raises(RuntimeError, match="size of tensor"):
        a + b
    assert log.events[-1] == "failed" and len(log.events) == 4


def test_a_hooks_exception_is_raised_at_the_operator_and_end_still_runs():
    class Refuse(Log):
        def pre(self, op, tensor):
            raise KeyError(op.name)

    a, reached = torch.ones(2), []
    with Refuse() as hook, pytest.raises(KeyError, match="div"):
        reached = a / a
        torch.ones(1)
    assert hook.events == ["aten::div.Tensor", ("post", "result", "write", [1, 1]), "end"]
    assert sys.gettrace() or reached == []  # under a debugger it comes a little later


def test_many_hooks_see_backward_and_every_thread():
    class Balance(opscope.OpHook):
        def __init__(self):
            self.open, self.names = {}, []

        def begin(self, op):
            assert self.open.setdefault(threading.get_ident(), op) is op

        def end(self, op):
            assert self.open.pop(threading.get_ident()) is op
            self.names.append(op.name)

    def work():
        for _ in range(25):
            torch.ones(3, requires_grad=True).sigmoid().sum().backward()

    with Balance() as first, Balance() as second:
        threads = [threading.Thread(target=work) for _ in range(4)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert first.names.count("aten::sigmoid_backward") == 100
    assert sorted(first.names) == sorted(second.names) and not first.open


def test_hooking_changes_no_class_graph_or_lifetime(engine):
    class Tagged(torch.Tensor):
        pass

    gc.disable()
    try:
        with Log():
            weight = nn.Parameter(torch.ones(2))
            assert type(weight.as_subclass(Tagged)) is Tagged
            assert engine == "python" or type(Tagged([1.0])) is Tagged  # no dispatch mode allows it
            result = weight * 2
            reference = weakref.ref(result)
            assert result.grad_fn.name() == "MulBackward0"
            del result
            assert reference() is None
    finally:
        gc.enable()


def test_nothing_is_left_installed(engine):
    modes = torch._C._len_torch_dispatch_stack()
    with Log():
        pass
    assert torch._C._len_torch_dispatch_stack() == modes
    x, calls = torch.ones(1), []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    x + x
    sys.setprofile(None)
    assert not [code for code in calls if "capture/hooks" in code.co_filename]
