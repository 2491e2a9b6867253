"""A reader skips what a later opscope adds, and a new kind of event needs no code in the reader."""

from dataclasses import dataclass, field

import numpy as np
import pytest
from log.handwritten import Log

from opscope.log import contract
from opscope.log.contract import Field, Kind
from opscope.log.reader import events, read
from opscope.trace.model import Trace
from opscope.trace.table import Column, Table, column, text_column

PREFETCH = 20


@pytest.fixture
def log(tmp_path, request):
    log = Log(tmp_path, lambda file: request.addfinalizer(file.close) or file)
    with open(tmp_path / contract.DEFINITIONS, "a") as file:
        print('["a later table", 1, {}]', file=file)
    log.alloc(1, 50)
    log.write(1, Kind.BEGIN, 1 << 24)
    log.alloc(1, 100)
    log.write(1, PREFETCH, 2, Kind.MORE << 56 | 2, Kind.MORE << 56 | 2**50)
    log.write(1, 200, 1, Kind.DETAIL << 56 | 1)
    log.write(1, Kind.END, 0)
    log.free(1, 1)
    log.state.close()  # as when the process has died
    return log


def test_unknown_kinds_are_skipped(log):
    trace = read(log.folder)
    assert not trace.caveats
    assert trace.blocks.size.tolist() == [50, 100]
    assert [trace.strings[device] for device in trace.blocks.device] == ["cpu", "cpu"]
    assert (trace.ops.end_ns - trace.ops.begin_ns).tolist() == [4000]
    assert trace.blocks.free_ns[0] == log.now


@dataclass(eq=False)
class Prefetches(Table):
    time_ns: Column = column(np.int64)  # noqa: RUF009
    op: Column = column(np.int32, -1, "ops")  # noqa: RUF009
    block: Column = column(np.int32, -1, "blocks")  # noqa: RUF009
    name: Column = text_column()  # noqa: RUF009
    size: Column = column(np.int64)  # noqa: RUF009


@dataclass(eq=False)
class LaterTrace(Trace):
    prefetches: Prefetches = field(default_factory=Prefetches)


def test_a_new_kind_takes_a_row_in_the_contract_and_a_table(log, monkeypatch):
    fields = Field("block", 0, 40, "block"), Field("name", 1, 24, "label"), Field("size", 2, 56)
    record = contract.Record("prefetches", fields)
    monkeypatch.setitem(contract.RECORDS, PREFETCH, record)
    monkeypatch.setattr(events, "Trace", LaterTrace)
    trace = read(log.folder)
    found = trace.prefetches
    assert (found.op.tolist(), found.size.tolist()) == ([0], [2**50])
    assert trace.blocks.size[found.block].tolist() == [100]
    assert trace.strings[found.name[0]] == "ready"
    assert trace.ops.begin_ns[0] < found.time_ns[0] < trace.ops.end_ns[0]
