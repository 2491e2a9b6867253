"""What the adapters' notes add to hand-written traces, and the verdicts that follow."""

from dataclasses import asdict

import numpy as np
import pytest

from opscope.analysis.fragmentation.oom_causes import explain_oom
from opscope.analysis.options import Options
from opscope.analysis.summary import summarise
from opscope.log.notes.devices import Attached, OomDetail, PrivateSegment, Workspace
from opscope.log.reader.devices import apply_device_notes
from opscope.trace.model import (
    NEVER,
    Accesses,
    Blocks,
    Note,
    Ooms,
    Ops,
    Process,
    Segments,
    Steps,
    Trace,
)
from opscope.trace.sites import Frame, Site

MIB = 2**20


def noted(trace, *notes):
    trace.notes = [Note(note.KIND, 1000, 0, asdict(note)) for note in notes]
    apply_device_notes(trace)
    return trace


def failure(requested, device_free, *notes):
    """Two segments of 500 MiB: the first is full, and the second holds 2 MiB."""
    trace = Trace("opscope", processes=[Process()], features={"segments"})
    device, addresses = trace.strings.add("cuda:0"), [2**30, 2**31]
    trace.segments = Segments([500 * MIB] * 2, device, addresses, serial=[1, 2])
    trace.blocks = Blocks([500 * MIB, 2 * MIB], device, addresses)
    trace.ooms = Ooms([999], requested * MIB, device, device_free * MIB)
    cause = explain_oom(noted(trace, *notes), 0)
    return {name for name in ("fragmented", "in_other_pools", "capped") if getattr(cause, name)}


POOL = PrivateSegment(serial=2, pool=7)
CAP, NO_CAP = OomDetail(limit=1100 * MIB), OomDetail(limit=4096 * MIB)


@pytest.mark.parametrize(
    ("requested", "device_free", "notes", "causes"),
    [
        (550, 100, [NO_CAP], {"fragmented"}),
        (550, 100, [NO_CAP, POOL], {"in_other_pools"}),
        (550, 100, [NO_CAP, POOL, OomDetail(pool=7)], {"fragmented"}),
        (550, 100, [NO_CAP, OomDetail(pool=7)], {"in_other_pools"}),
        (700, 100, [NO_CAP, POOL], set()),
        (700, 3000, [CAP], {"capped"}),
        (550, 3000, [CAP], {"capped", "fragmented"}),
        (550, 3000, [CAP, POOL], {"capped", "in_other_pools"}),
        (3500, 3000, [CAP], set()),  # the whole device would not have held it
        (700, 3000, [NO_CAP], set()),  # another process let go just after
    ],
)
def test_the_cause_of_an_oom(requested, device_free, notes, causes):
    assert failure(requested, device_free, *notes) == causes


def test_a_history_has_one_workspace_for_each_stream_and_no_tensor_is_one():
    trace = Trace("opscope", processes=[Process()])
    trace.ops = Ops([10, 30, 50, 70], [20, 40, 60, 80])
    trace.blocks = Blocks(
        size=[32 * MIB] * 5 + [33 * MIB],
        device=trace.strings.add("cuda:0"),
        alloc_ns=[11, 12, 13, 31, 51, 71],
        free_ns=[19, NEVER, NEVER, 90, NEVER, NEVER],
        stream=[0, 0, 0, 0, 1, 2],
    )
    trace.accesses = Accesses(op=[0], block=[1])
    blocks = noted(trace, Attached("cuda", True, (32 * MIB,))).blocks
    assert blocks.alloc_ns[blocks.category == trace.strings.find("workspace")].tolist() == [13, 51]


def workspaces_on(streams, steps):
    """Step after step makes a workspace on the next stream, and the later steps make none."""
    trace, numbers = Trace("opscope", processes=[Process()]), np.arange(streams)
    trace.blocks = Blocks(
        size=np.full(streams, 32 * MIB),
        device=trace.strings.add("cuda:0"),
        alloc_ns=10 * numbers + 5,
        site=trace.sites.add(Site((Frame("serve.py", 9),), module="head")),
        stream=numbers + 1,
        serial=numbers,
    )
    trace.steps = Steps(10 * np.arange(steps), 10 * np.arange(steps) + 10, np.arange(steps))
    return summarise(noted(trace, *map(Workspace, numbers.tolist())), Options())


@pytest.mark.parametrize(
    ("streams", "steps", "grows"), [(12, 12, True), (32, 90, True), (8, 40, False), (2, 2, False)]
)
def test_workspaces_grow_only_with_ever_new_streams(streams, steps, grows):
    report = workspaces_on(streams, steps)
    device = report.devices["cuda:0"]
    assert device.by_category == {"workspace": streams * 32 * MIB}
    assert "head" not in device.by_module and device.by_line[0].file != "serve.py"
    found = [(f.kind, f.location.line, f.bytes_per_step, f.holder) for f in report.findings]
    assert found == [("growth", 9, 32 * MIB, None)] * grows
