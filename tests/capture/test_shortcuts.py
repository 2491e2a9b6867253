"""The native engine switches its callback off inside an operator, and must switch it back on."""

import ctypes
import os
import platform
import sys
from pathlib import Path

import pytest
import torch

import opscope


@pytest.fixture
def engine():
    return "native"


@pytest.fixture
def inside():
    """Runs a function as the kernel of an operator."""
    library = torch.library.Library("shortcuts", "DEF")
    library.define("run(Tensor x) -> ()")
    x, functions = torch.ones(1), []
    library.impl("run", lambda x: functions.pop()(), "CPU")

    def run(function):
        functions.append(function)
        torch.ops.shortcuts.run(x)

    yield run
    library._destroy()


def callbacks_are_on():
    """Asks torch itself. The answer is an optional, whose flag follows 96 bytes of value."""
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
    answer = ctypes.create_string_buffer(256)
    library._ZN2at27getStepCallbacksUnlessEmptyENS_11RecordScopeE(answer, 0)
    return answer.raw[96] == 1


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it relies on this calling convention")
def test_callbacks_are_off_inside_an_operator_and_after_the_stop(record, inside):
    seen = []
    with record():
        inside(lambda: seen.append(callbacks_are_on()))
        seen.append(callbacks_are_on())
    assert [*seen, callbacks_are_on()] == [False, True, False]


def fail():
    raise ValueError


def differentiate():
    with torch.enable_grad():
        torch.ones(1, requires_grad=True).sum().backward()  # it rebuilds torch's lists


@pytest.mark.parametrize("kernel", [fail, differentiate])
def test_next_operator_is_recorded(record, inside, kernel):
    with record() as run:
        try:
            inside(kernel)
        except ValueError:
            assert kernel is fail
        torch.arange(2)
    assert run.column("SELECT name FROM ops ORDER BY id") == ["shortcuts::run", "aten::arange"]


def test_profiler_and_hook_that_start_inside_an_operator_see_what_follows(record, inside):
    names = []

    class Names(opscope.OpHook):
        def begin(self, op):
            names.append(op.name)

    def kernel():
        with torch.profiler.profile() as profiler:
            torch.zeros(2)
        names.extend(event.name for event in profiler.events())
        with Names():
            torch.arange(2)

    with record() as run:
        inside(kernel)
        torch.ones(2)
    assert {"aten::zeros", "aten::zero_", "aten::arange"} <= set(names)
    assert run.column("SELECT name FROM ops ORDER BY id") == ["shortcuts::run", "aten::ones"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_child_forked_inside_an_operator_is_recorded(record, inside):
    def kernel():
        if not (pid := os.fork()):
            try:
                torch.arange(2)
            finally:
                os._exit(int(sys.exc_info()[0] is not None))
        assert os.waitpid(pid, 0)[1] == 0

    with record() as run:
        inside(kernel)
    assert set(run.column("SELECT name FROM ops")) == {"shortcuts::run", "aten::arange"}


def test_operator_that_gives_its_argument_new_memory_logs_that_memory(record):
    x, out = torch.ones(4), torch.empty(0)
    with record() as run:
        x.resize_(100)
        torch.neg(x, out=out)
    query = """SELECT role, size FROM accesses JOIN blocks ON blocks.id = block_id
               WHERE role IN ('empty', 'output') ORDER BY role"""
    assert run.rows(query) == [("empty", 400), ("output", 400)]
