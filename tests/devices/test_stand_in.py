"""A real PrivateUse1 device: as an NPU behind a stand-in for torch_npu, and under another name."""

import numpy as np
import pytest

from opscope.analysis.options import Options
from opscope.analysis.summary import summarise
from opscope.api.loading import load_trace
from opscope.formats.registry import read
from opscope.log.codes import Origin
from opscope.trace.model import BEFORE, NEVER
from opscope.trace.sites import user_frame

PROGRAM = "npu_scenes.py"
BACKWARD = "backward.py"


class Scene:
    def __init__(self, path, facts):
        self.facts, self.trace = facts, read(path)
        on_device = self.trace.blocks.device == self.trace.strings.find("npu:0")
        self.rows = np.flatnonzero(on_device)[np.argsort(self.trace.blocks.alloc_ns[on_device])]
        self.blocks = self.trace.blocks.take(self.rows)
        self.new = self.blocks.take(self.blocks.alloc_ns != BEFORE)
        report = summarise(self.trace, Options())
        self.device, self.findings = report.devices["npu:0"], report.findings

    def lines(self, sites):
        return [self.trace.sites[site].location.line for site in sites]


@pytest.fixture(scope="module")
def runs(test_device, tmp_path_factory):
    """The folder and the facts of each program."""
    folders = {name: tmp_path_factory.mktemp(name) for name in ("native", "python", "toy", "back")}
    facts = test_device.run_each(
        (-9, PROGRAM, folders["native"], "native"),
        (-9, PROGRAM, folders["python"], "python"),
        (0, "other_device.py", folders["toy"]),
        (0, BACKWARD, folders["back"]),
    )
    return {name: (folders[name], own) for name, own in zip(folders, facts, strict=True)}


@pytest.fixture(scope="module", params=["native", "python"])
def scenes(request, runs):
    folder, facts = runs[request.param]
    return {path.name: Scene(path, facts.get(path.name)) for path in folder.iterdir()}


@pytest.mark.parametrize("name", ["training", "memory_level", "own_history"])
def test_blocks_are_the_allocators_own_each_once(scenes, name):
    scene = scenes[name]
    truth = [(address, size, freed is None) for address, size, _, freed in scene.facts["lifetimes"]]
    live = scene.new.free_ns == NEVER
    assert list(zip(scene.new.address, scene.new.size, live, strict=True)) == truth
    assert scene.device.peak_allocated_bytes == scene.facts["peak"]
    assert not scene.device.approximate
    assert not scene.facts["history_left_on"]
    assert not [caveat for caveat in scene.trace.caveats if "missed" in caveat]


def test_blocks_are_placed_in_the_operators_that_made_them(scenes):
    scene = scenes["training"]
    ops = scene.trace.ops
    times = np.array([row[2] for row in scene.facts["lifetimes"]]) + scene.facts["offset"]
    inside = (ops.begin_ns <= times[:, None]) & (times[:, None] <= ops.end_ns)
    assert inside.any(axis=1).all()
    assert scene.new.op.tolist() == inside.argmax(axis=1).tolist()
    assert scene.device.peak_op == "scenes::smooth"


def test_accesses_are_joined_to_the_blocks_that_were_live(scenes):
    scene = scenes["training"]
    trace, lifetimes = scene.trace, scene.facts["lifetimes"]
    on_device = np.array([layout.device == "npu:0" for layout in trace.layouts])
    accesses = trace.accesses.take(on_device[trace.accesses.layout])
    truth = dict(zip(scene.rows.tolist(), lifetimes, strict=True))
    assert len(accesses) > 300
    for op, block in zip(accesses.op, accesses.block, strict=True):
        _, _, allocated, freed = truth[block]
        assert allocated + scene.facts["offset"] < trace.ops.end_ns[op]
        assert (freed or NEVER) + scene.facts["offset"] > trace.ops.begin_ns[op]
        assert trace.blocks.alloc_ns[block] <= trace.ops.end_ns[op]
        assert trace.blocks.free_ns[block] > trace.ops.begin_ns[op]
    parameters = 4 * (32 * 64 + 64 + 64 * 8 + 8)
    assert scene.device.by_category["parameter"] == parameters
    assert scene.device.by_category["optimizer_state"] == 2 * parameters


def test_reserved_memory_steps_and_the_failure_are_logged(scenes, test_device):
    scene = scenes["training"]
    trace, workspace = scene.trace, 2 * 2**20
    assert not scene.facts["initialised_by_import"]
    assert scene.device.peak_reserved_bytes == scene.facts["reserved"] + workspace
    assert scene.device.peak_driver_bytes == scene.facts["reserved"] + 5 * 2**20
    steps = trace.step_memory.take(trace.step_memory.device == trace.strings.find("npu:0"))
    assert len(steps) == 4 and steps.peak.max() == scene.facts["peak"]
    assert trace.ooms.size.tolist() == [2**30 + 512]
    assert trace.strings[trace.ops.name[trace.ooms.op[0]]] == "aten::empty.memory_format"
    assert test_device.line(PROGRAM, "2**30") in [
        f.line for f in trace.sites[trace.ooms.site[0]].stack
    ]


def test_without_operators_stacks_come_from_the_history(scenes, test_device):
    scene = scenes["memory_level"]
    assert 5001 in scene.blocks.size[scene.blocks.alloc_ns == BEFORE]
    assert (scene.trace.segments.alloc_ns == BEFORE).all()
    for site, size in zip(scene.new.site, ("1001", "1002"), strict=True):
        assert test_device.line(PROGRAM, size) in [f.line for f in scene.trace.sites[site].stack]
    assert not scene.new.free_site.any()  # a stack at a free would take the GIL


def test_a_long_run_without_steps_is_read_in_batches_and_outlives_its_log(scenes):
    scene = scenes["many_operators"]
    assert scene.trace.processes[0].detail_from_ns
    assert 0 < scene.facts["longest_history"] < 3 * 9000
    assert scene.device.peak_allocated_bytes == scene.facts["peak"]


def test_the_programs_own_history_is_left_whole(scenes, test_device):
    new = scenes["own_history"].new
    assert scenes["own_history"].lines(new.free_site[1:2]) == [test_device.line(PROGRAM, "(2002)")]
    assert scenes["own_history"].facts["own"] == [2002, 2003]


def test_an_overflow_is_caught_up_with_and_admitted(scenes):
    scene = scenes["overflow"]
    assert sorted(scene.new.size[scene.new.origin == Origin.ALLOCATED]) == list(range(3001, 3041))
    assert scene.device.peak_allocated_bytes == scene.facts["peak"]
    assert any("missed" in caveat for caveat in scene.trace.caveats)


def test_after_a_kill_the_unread_tail_is_approximate(scenes):
    new = scenes["killed"].new
    assert new.size.tolist() == [4001, 4002, 4003]
    assert new.origin.tolist() == [Origin.ALLOCATED, Origin.ALLOCATED, Origin.OBSERVED]
    assert (new.free_ns == NEVER).tolist() == [True, False, True]
    assert scenes["killed"].device.approximate


def test_a_leaks_holder_is_found_and_training_is_quiet(scenes):
    (leak,) = scenes["leak"].findings
    assert (leak.kind, leak.bytes_per_step) == ("leak", 2**19)
    assert "results" in leak.holder
    assert [finding.kind for finding in scenes["training"].findings] == ["oom"]


def test_other_devices_are_followed_through_operators_and_marked_approximate(runs):
    folder, facts = runs["toy"]
    assert facts["streams"] == [["toy:0", 0]] * 2  # as a hook saw them, with each engine
    for engine in ("native", "python"):
        trace = read(folder / engine)
        device = summarise(trace, Options()).devices["toy:0"]
        assert device.approximate and device.peak_reserved_bytes is None
        assert device.peak_allocated_bytes == facts["peak"]
        assert device.final_allocated_bytes == 0
        assert (trace.blocks.device == trace.strings.find("toy:0")).sum() == facts["allocations"]


@pytest.fixture(scope="module")
def recordings(runs):
    return {path.name: load_trace(path) for path in runs["back"][0].iterdir()}


def sites_of(trace, size):
    blocks = trace.blocks.take(trace.blocks.size == size)
    return [trace.sites[site] for site in blocks.site[blocks.alloc_ns.argsort()]]


@pytest.mark.parametrize("way", ["cpu-ops", "cpu-memory", "cpu-python", "npu-ops"])
def test_the_users_own_code_in_backward_gets_its_line(recordings, test_device, way):
    for size in (1001, 1003, 1005, 1007):
        last = sites_of(recordings[way], size)[-1]  # a checkpoint runs its function twice
        assert last.location.line == test_device.line(BACKWARD, f"scratch({size}")
        assert test_device.line(BACKWARD, "loss.backward()") in [frame.line for frame in last.stack]


@pytest.mark.parametrize("way", ["cpu-ops", "npu-ops"])
def test_a_librarys_function_gets_its_apply_line_and_its_own_inside(recordings, test_device, way):
    (site,) = sites_of(recordings[way], 1009)
    assert site.location.line == test_device.line(BACKWARD, "Fused.apply(")
    assert site.library_location.function == "backward"


@pytest.mark.parametrize("way", ["cpu-ops", "npu-ops"])
def test_nodes_go_to_the_lines_that_made_them(recordings, test_device, way):
    trace = recordings[way]
    found = {}
    for site in (trace.sites[row] for row in set(trace.ops.site)):
        found.setdefault(site.node.rpartition(":")[2], set()).add(site.location.line)
        assert not site.node or site.scope == "learn"
    assert found["SinBackward0"] == {test_device.line(BACKWARD, ".sin()")}  # made by recomputation
    assert found["AccumulateGrad"] == {test_device.line(BACKWARD, "loss.backward()")}
    chunked = {user_frame(s.forward).line for s in trace.sites if s.node == "ChunkedBackward"}
    assert chunked == {test_device.line(BACKWARD, "Chunked.apply(")}
    assert len(set(trace.ops.thread)) == (2 if way == "npu-ops" else 1)
