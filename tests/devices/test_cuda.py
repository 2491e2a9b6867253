"""Each test runs on a GPU if there is one (`pytest -m cuda`), and on a pretend one."""

import json
from pathlib import Path

import pytest
import support

from opscope.formats.registry import read

TRAINING = "cuda_training.py"
EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
WAYS = {
    "tracker": ([], [], {}),
    "expandable": ([], [], EXPANDABLE),
    "memory_level": (["--level", "memory"], [], {}),
    "history": ([], ["--as-rocm"], EXPANDABLE),
    "python_engine": (["--engine", "python"], [], {}),
}


@pytest.fixture(scope="module", params=WAYS)
def training(request, gpu, tmp_path_factory):
    options, args, environment = WAYS[request.param]
    path = tmp_path_factory.mktemp("cuda") / "run"
    facts = gpu.run(TRAINING, *args, opscope=["-o", path, *options], **environment)
    return request.param, facts, read(path), support.report(path)


def block_of_size(trace, size):
    (row,) = (trace.blocks.size == size).nonzero()[0]
    return trace.blocks.take(slice(row, row + 1))


def test_the_totals_are_the_allocators_own(training):
    _, facts, trace, report = training
    stats, device = facts["stats"], report["devices"]["cuda:0"]
    assert device["peak_allocated_bytes"] == stats["requested_bytes.all.peak"] > 300 * 2**20
    assert device["peak_reserved_bytes"] == stats["reserved_bytes.all.peak"]
    assert device["peak_driver_bytes"] > stats["reserved_bytes.all.current"]
    assert not device["approximate"]
    held = trace.segments.size[trace.segments.free_ns == 2**62]
    assert held.sum() == stats["reserved_bytes.all.current"] < stats["reserved_bytes.all.peak"]
    assert not [caveat for caveat in trace.caveats if "missed" in caveat]


def test_blocks_have_their_lines_and_streams_on_every_thread(training, gpu):
    way, _, trace, _ = training
    for size, text in ((1001, "first ="), (1003, "threading.Thread("), (1005, "on_side =")):
        block = block_of_size(trace, size)
        assert trace.sites[block.site[0]].location.line == gpu.line(TRAINING, text)
        assert bool(block.stream[0]) == (size == 1005)
    waiting = block_of_size(trace, 200 * 2**20 + 1)
    if way in ("history", "python_engine"):  # a stack at a free would take the GIL
        assert waiting.free_site[0] == 0
    else:
        assert trace.sites[waiting.free_site[0]].location.line == gpu.line(TRAINING, "del waiting")
    gradients = trace.blocks.site[trace.blocks.size == 256 * 512 * 4]
    in_backward = [trace.sites[site] for site in gradients if trace.sites[site].node]
    assert len(in_backward) >= 5
    if way != "python_engine":  # it cannot tell autograd's threads apart
        assert {site.location.line for site in in_backward} == {gpu.line(TRAINING, "loss =")}


def test_a_failed_allocation_is_logged_once(training, gpu):
    ooms, sites = training[2].ooms, training[2].sites
    assert ooms.size.tolist() == [2**40]
    assert 0 < ooms.device_free[0] < 2**40
    assert sites[ooms.site[0]].location.line == gpu.line(TRAINING, "2**40")


def test_recording_neither_initialises_nor_synchronises(training):
    facts = training[1]
    assert not facts["initialised_at_start"]
    assert facts["synchronisations"] == 0
    assert facts["contexts"][0] and not any(facts["contexts"][1:])


def test_only_a_fallback_says_what_is_lost(training):
    way, facts, trace, _ = training
    said = [line for line in facts["stderr"].splitlines() if line.startswith("opscope: CUDA")]
    assert len(said) == (way in ("history", "python_engine"))
    assert ("crash_proof" in trace.features) == (not said)


@pytest.mark.parametrize("engine", ["native", "python"])
def test_later_recordings_begin_with_what_is_live(gpu, tmp_path, engine):
    facts = gpu.run("cuda_recordings.py", tmp_path, engine)
    reports = [support.report(tmp_path / str(number)) for number in range(3)]
    assert [r["devices"]["cuda:0"]["peak_allocated_bytes"] for r in reports] == facts["peaks"]
    assert [len(report["processes"]) for report in reports] == [1, 2, 1]
    assert facts["child_status"] == 0
    assert facts["own_history"] == [3_000_001, 3_000_002, 3_000_003]


@pytest.fixture(scope="module")
def findings(gpu, tmp_path_factory):
    path = tmp_path_factory.mktemp("cuda") / "run"
    facts = gpu.run("cuda_leak.py", opscope=["-o", path], status=1)
    assert "OutOfMemoryError" in facts["stderr"]
    return {finding["kind"]: finding for finding in support.report(path)["findings"]}


def test_a_real_oom_is_explained(findings):
    assert findings["oom"]["severity"] == "error"
    assert findings["oom"]["location"]["file"].endswith("cuda_leak.py")


def test_a_leaks_holder_is_found(findings):
    assert findings["leak"]["holder"].startswith("outputs")
    assert findings["leak"]["bytes_per_step"] == 4 * 2**21


def test_a_killed_process_loses_nothing(gpu, tmp_path):
    gpu.run("cuda_leak.py", "--killed", opscope=["-o", tmp_path / "run"], status=128 + 9)
    assert len(block_of_size(read(tmp_path / "run"), 1007)) == 1


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync", "cudaMallocAsync"),
        ("PYTORCH_NO_CUDA_MEMORY_CACHING", "1", "PYTORCH_NO_CUDA_MEMORY_CACHING"),
    ],
)
def test_other_allocators_are_followed_approximately(gpu, tmp_path, variable, value, cause):
    source = "import torch; x = torch.empty(1000, device='cuda'); print('{}')"
    program = support.write_program(tmp_path, source)
    facts = gpu.run(program, opscope=["-o", tmp_path / "run"], **{variable: value})
    (said,) = [line for line in facts["stderr"].splitlines() if line.startswith("opscope: CUDA")]
    device = support.report(tmp_path / "run")["devices"]["cuda:0"]
    assert cause in said and device["approximate"] and device["peak_allocated_bytes"] == 4000


def test_doctor_offers_everything(gpu):
    rows = json.loads(support.cli("doctor", "--json", env=gpu.environment).stdout)["features"]
    assert [row["usable"] for row in rows if row["provider"] == "CUDA"] == [True] * 5


def test_the_benchmark_runs(gpu):
    benchmark = Path(__file__).parents[2] / "benchmarks" / "cuda_overhead.py"
    table = support.python(benchmark, "--rounds", 1, env=gpu.environment).stdout
    print(table)
    assert "_record_memory_history" in table and "opscope" in table
