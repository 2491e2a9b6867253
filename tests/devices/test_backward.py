"""Which line memory goes to when backward allocates it."""

import pytest

from opscope.api.loading import load_trace

PROGRAM = "backward.py"


@pytest.fixture(scope="module")
def recordings(test_device, tmp_path_factory):
    folder = tmp_path_factory.mktemp("backward")
    test_device.run(PROGRAM, folder)
    return {path.name: load_trace(path) for path in folder.glob("*-*")}


def sites_of(trace, size):
    blocks = trace.blocks.take(trace.blocks.size == size)
    return [trace.sites[site] for site in blocks.site[blocks.alloc_ns.argsort()]]


@pytest.mark.parametrize("way", ["cpu-ops", "cpu-memory", "cpu-python", "npu-ops"])
def test_the_users_own_code_in_backward_gets_its_line(recordings, test_device, way):
    for size in (1001, 1003, 1005, 1007):
        last = sites_of(recordings[way], size)[-1]  # a checkpoint runs its function twice
        assert last.location.line == test_device.line(PROGRAM, f"scratch({size}")
        assert test_device.line(PROGRAM, "loss.backward()") in [frame.line for frame in last.stack]


@pytest.mark.parametrize("way", ["cpu-ops", "npu-ops"])
def test_a_librarys_function_gets_its_apply_line_and_its_own_inside(recordings, test_device, way):
    (site,) = sites_of(recordings[way], 1009)
    assert site.location.line == test_device.line(PROGRAM, "Fused.apply(")
    assert site.library_location.function == "backward"


@pytest.mark.parametrize("way", ["cpu-ops", "npu-ops"])
def test_nodes_go_to_the_lines_that_made_them(recordings, test_device, way):
    trace = recordings[way]
    found = {}
    for site in (trace.sites[row] for row in set(trace.ops.site)):
        found.setdefault(site.node.rpartition(":")[2], set()).add(site.location.line)
        assert not site.node or site.scope == "learn"
    assert found["SinBackward0"] == {test_device.line(PROGRAM, ".sin()")}  # made by recomputation
    assert found["AccumulateGrad"] == {test_device.line(PROGRAM, "loss.backward()")}
    chunked = {s.forward[0].function for s in trace.sites if s.node == "ChunkedBackward"}
    assert chunked == {"apply"}
    assert len(set(trace.ops.thread)) == (2 if way == "npu-ops" else 1)
