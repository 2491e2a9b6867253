"""Workspaces, private pools, caps, graphs, pinned memory and two GPUs, on torch's allocator."""

import pytest
import support

from opscope.analysis.options import Options
from opscope.analysis.summary import summarise
from opscope.api.loading import load_trace

PROGRAM = "cuda_scenes.py"
MIB = 2**20


class Scenes:
    def __init__(self, gpu, folder, engine):
        self.folder, self.facts = folder, gpu.run(PROGRAM, folder, engine)
        assert "may lack detail" not in self.facts["stderr"]

    def trace(self, name):
        return load_trace(self.folder / name)

    def report(self, name):
        return summarise(self.trace(name), Options())


@pytest.fixture(scope="module")
def tracked(gpu, tmp_path_factory):
    return Scenes(gpu, tmp_path_factory.mktemp("scenes"), "native")


@pytest.fixture(scope="module", params=["tracker", "history"])
def scenes(request, gpu, tmp_path_factory):
    if request.param == "tracker":
        return request.getfixturevalue("tracked")
    return Scenes(gpu, tmp_path_factory.mktemp("scenes"), "python")


@pytest.mark.parametrize("name", ["mlp", "mlp_at_memory_level"])
def test_workspaces_have_a_category_and_no_line_of_the_users(tracked, gpu, name):
    report, facts = tracked.report(name), tracked.facts[name]
    device = report.devices["cuda:0"]
    assert device.by_category["workspace"] == facts["workspaces"] > 0
    lines = {(line.file, line.line): line.bytes for line in device.by_line}
    assert lines["<cuBLAS workspace>", 0] == facts["workspaces"]
    assert lines[str(gpu.path(PROGRAM)), gpu.line(PROGRAM, "lookalike =")] == facts["lookalike"]
    assert not [finding for finding in report.findings if finding.kind != "idle"]


def test_a_history_shows_the_same_workspaces(scenes):
    by_category = scenes.report("mlp").devices["cuda:0"].by_category
    assert by_category["workspace"] == scenes.facts["mlp"]["workspaces"]


def test_a_new_stream_each_step_is_growth_with_no_holder(scenes, gpu):
    (finding,) = scenes.report("stream_each_step").findings
    assert (finding.kind, finding.holder) == ("growth", None)
    assert finding.location.line == gpu.line(PROGRAM, "weight @ weight")
    assert finding.bytes == 11 * finding.bytes_per_step and "on 12 streams" in finding.message


def test_backward_has_its_callers_line_and_scope_on_each_devices_thread(tracked, gpu):
    for name, scope, text in (("mlp", "learn", "loss.backward()"), ("two_gpus", "both", ".sin()")):
        trace = tracked.trace(name)
        sites = [trace.sites[site] for site in set(trace.ops.site) if trace.sites[site].node]
        assert {site.scope for site in sites} == {scope}
        accumulating = {site.location.line for site in sites if "AccumulateGrad" in site.node}
        assert accumulating == {gpu.line(PROGRAM, text)}
    assert len(set(trace.ops.thread)) == 3


@pytest.mark.parametrize("name", ["beside_a_pool", "beside_a_graph", "pool.pickle"])
def test_an_oom_beside_a_private_pool_is_not_fragmentation(scenes, name):
    findings = scenes.report(name).findings
    assert "fragmentation" not in [finding.kind for finding in findings]
    oom = next(f for f in findings if f.kind == "oom" and f.bytes == 500 * MIB)
    assert "idle in private pools" in oom.message and "not full" in oom.message


def test_an_oom_under_a_cap_says_so(scenes):
    for name, said in (("under_a_cap", "capped the process at 1.0 GiB"), ("cap.pickle", "a cap")):
        (oom,) = [finding for finding in scenes.report(name).findings if finding.kind == "oom"]
        assert said in oom.message and "exhausted" not in oom.message


def test_a_graphs_capture_is_recorded_and_left_intact(scenes):
    report = scenes.report("beside_a_graph")
    assert report.counts.steps == 4
    assert report.devices["cuda:0"].peak_allocated_bytes == scenes.facts["beside_a_graph"]


def test_pinned_memory_counts_on_the_host_and_its_copy_on_the_device(scenes):
    devices = scenes.report("pinned").devices
    assert scenes.facts["pinned"] == [True, devices["cuda:0"].peak_allocated_bytes]
    assert devices["cpu"].peak_allocated_bytes == 2 * 3 * MIB


def test_a_second_gpu_has_its_own_peak_and_identity(scenes):
    assert (
        scenes.report("two_gpus").devices["cuda:1"].peak_allocated_bytes == scenes.facts["two_gpus"]
    )
    first, second = scenes.trace("two_gpus").processes[0].hardware.values()
    assert first.uuid != second.uuid and first.uuid.startswith("GPU-") and first.capacity > 2**30


RANKS = """
    import os, subprocess, sys
    if len(sys.argv) == 1:
        cards = [("0", 0), ("1", 0), ("1,0", 1)]
        ranks = [
            subprocess.Popen(
                [sys.executable, __file__, str(index)],
                env=os.environ | {"RANK": str(n), "WORLD_SIZE": "3", "CUDA_VISIBLE_DEVICES": seen},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
            for n, (seen, index) in enumerate(cards)
        ]
        assert all(rank.stdout.readline() for rank in ranks)
        for rank in ranks:
            rank.communicate()
        print("{}")
    else:
        import torch
        size = 2 ** (20 + int(os.environ["RANK"]))
        held = torch.empty(size, dtype=torch.uint8, device=f"cuda:{sys.argv[1]}")
        print("ready", flush=True)
        sys.stdin.read()
"""


def test_ranks_are_added_up_only_where_they_share_a_card(pretend_gpu, tmp_path):
    pretend_gpu.run(support.write_program(tmp_path, RANKS), opscope=["-o", tmp_path / "run"])
    devices = support.report(tmp_path / "run")["devices"]
    cards = {name: device for name, device in devices.items() if name != "cpu"}
    peaks = {name: device["peak_allocated_bytes"] for name, device in cards.items()}
    assert peaks == {"cuda:0": 2 * MIB, "cuda:1": 5 * MIB}
    assert {device["capacity_bytes"] for device in cards.values()} == {4 * 2**30}
