import gzip
import json
import random

import numpy as np
import pytest
from support import cli, line_of, python, report, write_program

from opscope.analysis.options import Options
from opscope.analysis.summary import summarise
from opscope.common.errors import OpscopeError
from opscope.formats.registry import read

BASE = 1_751_410_836_000_000_001


def span(category, name, ts, dur, tid=5, **args):
    track = {"pid": 5, "tid": tid}
    return {"ph": "X", "cat": category, "name": name, **track, "ts": ts, "dur": dur, "args": args}


def task(name, ts, dur, correlation, stream=7, category="kernel", **args):
    return span(category, name, ts, dur, correlation=correlation, device=0, stream=stream, **args)


def memory(ts, size, address, total, name="[memory]"):
    args = {"Device Type": 1, "Device Id": 0, "Bytes": size, "Addr": address}
    args |= {"Total Allocated": total, "Total Reserved": 4096}
    return {"ph": "i", "name": name, "pid": 5, "tid": 5, "ts": ts, "args": args}


EVENTS = [
    span("user_annotation", "ProfilerStep#3", 0, 200),
    span("gpu_user_annotation", "ProfilerStep#3", 0, 200),
    span("cpu_op", "CompiledFunction", 5, 60),
    span("cpu_op", "aten::linear", 10, 30),
    span("cpu_op", "aten::t", 11, 2),
    span("cpu_op", "aten::addmm", 15, 20),
    span("cuda_runtime", "cudaLaunchKernel", 20, 1, correlation=1),
    span("cpu_op", "triton_fused", 45, 10),
    span("cuda_driver", "cuLaunchKernel", 46, 1, correlation=2),
    span("cpu_op", "aten::mul", 18, 50, tid=6, **{"External id": 90}),
    task("gemm", 100, 10.001, 1),
    task("fused", 105, 10, 2, stream=8),
    task("mul", 130, 5, 3, **{"External id": 90}),
    task("stray", 135, 0, 90, **{"External id": 90}),
    task("ncclDevKernel_AllReduce", 132, 18, 5, stream=9),
    task("Memcpy HtoD", 160, 4, 6, category="gpu_memcpy"),
    memory(16, 512, 64, 1512),
    memory(17, -200, 32, 1312),
    memory(47, -512, 64, 800),
    memory(48, 100, 64, 900),
    memory(49, 9000, 0, 900, name="[OutOfMemory]"),
]


def document(events=EVENTS, rank=0, host="a", base=BASE):
    job = {"distributedInfo": {"rank": rank, "world_size": 2}, "host_name": host}
    return {"schemaVersion": 1, "baseTimeNanoseconds": base, **job, "traceEvents": events}


def save(path, value):
    content = value if isinstance(value, bytes) else json.dumps(value).encode()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def analyse(path):
    return summarise(read(path), Options())


def test_kernels_are_linked_whatever_the_order_of_events(tmp_path):
    for seed in range(4):
        events = random.Random(seed).sample(EVENTS, len(EVENTS))
        trace = read(save(tmp_path / "t.gz", document(events)))
        kernels, text = trace.kernels, trace.strings
        names = [text[name] for name in trace.ops.name]
        assert sorted(names) == ["aten::linear", "aten::mul", "triton_fused"]
        links = {
            text[name]: (names[op], text[inner])
            for name, op, inner in zip(kernels.name, kernels.op, kernels.type, strict=True)
            if op >= 0
        }
        assert links == {
            "gemm": ("aten::linear", "aten::addmm"),
            "fused": ("triton_fused", "triton_fused"),
            "mul": ("aten::mul", "aten::mul"),
        }
        assert (kernels.launch_ns[0], kernels.end_ns[0]) == (BASE + 20_000, BASE + 110_001)
        assert trace.steps.number.tolist() == [3]


def test_the_report_divides_device_time_and_memory(tmp_path):
    result = report(save(tmp_path / "t.gz", document()))
    counts = {"kernels": 4, "kernel_time_ns": 25_001, "allocations": 2, "frees": 2, "oom_events": 1}
    assert counts.items() <= result["counts"].items()
    time = result["device_time"]["cuda:0"]
    assert {key: value // 1000 for key, value in time.items() if key.endswith("_ns")} == {
        "span_ns": 64,
        "compute_ns": 20,
        "communication_ns": 18,
        "exposed_communication_ns": 15,
        "copy_ns": 4,
        "idle_ns": 25,
    }
    by_op = [cost["name"] for cost in time["by_op"]]
    assert by_op == ["aten::addmm", "triton_fused", "aten::mul", "(no operator)"]
    by_stream = {cost["name"]: cost["time_ns"] for cost in time["by_stream"]}
    assert by_stream == {"7": 19_001, "8": 10_000, "9": 18_000}
    device = result["devices"]["cuda:0"]
    assert (device["peak_allocated_bytes"], device["final_allocated_bytes"]) == (1512, 900)
    assert (device["peak_op"], device["peak_step"]) == ("aten::linear", 3)


def test_numbers_rewritten_by_another_tool_change_nothing(tmp_path):
    text = json.dumps(document(base=0))
    expected = analyse(save(tmp_path / "t", text.encode()))
    for spell in (float, str):
        rewritten = json.loads(text, parse_int=spell) | {"distributedInfo": {"rank": 0}}
        assert analyse(save(tmp_path / "t", rewritten)) == expected


@pytest.mark.parametrize("damage", ['"dur": NaN', '"dur": null', '"dux": 10.001'])
def test_a_lost_duration_is_not_taken_for_zero(tmp_path, damage):
    text = json.dumps(document()).replace('"dur": 10.001', damage)
    with pytest.raises(OpscopeError, match="a time is missing"):
        read(save(tmp_path / "t", text.encode()))


def test_pythons_own_files_are_not_the_users(tmp_path):
    calls = ["trace.py(9): <module>", "trace.py(3): step", "contextlib.py(78): inner"]
    events = [span("python_function", name, n, 20 - 2 * n) for n, name in enumerate(calls)]
    result = analyse(save(tmp_path / "t", [*events, memory(5, 8, 64, 8)]))
    assert [(line.file, line.line) for line in result.devices["cuda:0"].by_line] == [
        ("trace.py", 3)
    ]


def test_without_a_schedule_steps_end_with_the_optimizer(tmp_path):
    updates = [span("user_annotation", "Optimizer.step#SGD.step", ts, 2) for ts in (28, 8, 18)]
    steps = read(save(tmp_path / "t", [memory(1, 8, 64, 8), *updates])).steps
    assert steps.begin_ns.tolist() == [1000, 10_000, 20_000]
    assert steps.end_ns.tolist() == [10_000, 20_000, 30_000]


def test_the_opening_level_can_be_the_peak(tmp_path):
    result = analyse(save(tmp_path / "t", [memory(1, -700, 64, 300)]))
    assert result.devices["cuda:0"].peak_allocated_bytes == 1000


def test_frees_without_addresses_end_the_latest_block_of_their_size(tmp_path):
    events = [memory(ts, size, 0, -1) for ts, size in enumerate([-8, 8, 4, 8, -8, -4, 8], 1)]
    blocks = read(save(tmp_path / "t", events)).blocks
    times = [np.clip(t // 1000, -1, 99).tolist() for t in (blocks.alloc_ns, blocks.free_ns)]
    lives = sorted(zip(*times, blocks.size.tolist(), strict=True))
    assert lives == [(-1, 1, 8), (2, 99, 8), (3, 6, 4), (4, 5, 8), (7, 99, 8)]


@pytest.mark.parametrize(
    ("hosts", "peaks"),
    [("ab", {"cuda:0 (a)": 1512, "cuda:0 (b)": 1512}), ("aa", {"cuda:0": 3024})],
)
def test_ranks_share_a_device_only_on_one_host(tmp_path, hosts, peaks):
    for rank, host in enumerate(hosts):
        save(tmp_path / f"{9 - rank}.gz", document(rank=rank, host=host))
    save(tmp_path / "config.json", {"schemaVersion": 2})
    result = analyse(tmp_path)
    assert [process.rank for process in result.processes] == [0, 1]
    assert {name: d.peak_allocated_bytes for name, d in result.devices.items()} == peaks
    assert [time.compute_ns for time in result.device_time.values()] == [20_000, 20_000]


def test_windows_and_copies_of_one_process_do_not_add_up(tmp_path):
    for name, base in (("1.json", BASE), ("1.json.gz", BASE), ("2.json", BASE + 10**9)):
        save(tmp_path / name, document(base=base))
    result = analyse(tmp_path)
    assert (len(result.processes), result.counts.steps, result.counts.kernels) == (1, 2, 8)
    assert result.devices["cuda:0"].peak_allocated_bytes == 1512
    assert result.source.complete
    (tmp_path / "3.json").touch()
    assert not analyse(tmp_path).source.complete


@pytest.mark.parametrize("name", ["rank{}.json", "rank{}/trace.json"])
def test_a_rank_that_is_not_utf8_is_named_and_other_files_are_not(tmp_path, name):
    files = [tmp_path / name.format(rank) for rank in range(3)]
    for rank, file in enumerate(files):
        file.parent.mkdir(exist_ok=True)
        save(file, document(rank=rank))
    files[0].with_name("notes.json").write_text("{}", "utf-16")
    assert report(tmp_path)["source"]["complete"]
    files[2].write_text(files[2].read_text(), "utf-16")
    result = report(tmp_path)
    assert not result["source"]["complete"]
    assert f"{name.format(2)} is cut short, damaged or not saved as UTF-8" in str(result["caveats"])


def test_a_cut_trace_gives_what_came_before(tmp_path):
    text, rng = json.dumps(document()), random.Random(0)
    ends = [text.index(json.dumps(e)) + len(json.dumps(e)) for e in EVENTS]
    for cut in rng.sample(range(ends[0], len(text)), 50):
        kept = [event for event, end in zip(EVENTS, ends, strict=True) if end <= cut]
        result = analyse(save(tmp_path / "t", text[:cut].encode()))
        assert not result.source.complete
        assert result.counts == analyse(save(tmp_path / "t", document(kept))).counts


def test_mutations_give_a_consistent_report_or_one_line(tmp_path):
    rng, refused = random.Random(1), 0
    strange = [None, -1, 2**70, 2**62, 1e300, "x", "", [], {}, True, 0.5]
    for turn in range(400):
        mutant = json.loads(json.dumps(document()))
        if turn % 2:
            event = rng.choice(mutant["traceEvents"])
            target = rng.choice([mutant, event, event, event["args"] or event])
            target[rng.choice(list(target))] = rng.choice(strange)
        else:
            content = bytearray(json.dumps(mutant).encode())
            content[rng.randrange(len(content))] = rng.randrange(256)
            mutant = bytes(content)
        try:
            result = analyse(save(tmp_path / "t", mutant))
        except OpscopeError:
            refused += 1
            continue
        for device in result.devices.values():
            assert sum(line.bytes for line in device.by_line) == device.peak_allocated_bytes
        for time in result.device_time.values():
            assert 0 <= time.idle_ns <= time.span_ns - time.compute_ns
    assert 0 < refused < 400


def test_another_tools_chrome_trace_is_refused(tmp_path):
    done = cli("report", save(tmp_path / "t", [span("v8", "gc", 0, 1)]), status=2)
    assert "no PyTorch operators" in done.stderr
    assert len(done.stderr.splitlines()) == 1


PROGRAM = """
    import json, sys, torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(64, 4096)

        def forward(self, x):
            return self.layer(x).sum()

    net, x = Net(), torch.ones(500, 64)
    with torch.profiler.profile(
        profile_memory=True, with_stack=True, record_shapes=True,
        schedule=torch.profiler.schedule(wait=0, warmup=1, active=2, repeat=1),
    ) as profiler:
        for _ in range(3):
            with torch.profiler.record_function("train"):
                net(x).backward()
            try:
                torch.empty(2**55)
            except RuntimeError:
                profiler.step()
    profiler.export_chrome_trace(sys.argv[1])
"""


def test_real_profiler_output(tmp_path):
    path = tmp_path / "trace.json"
    python(write_program(tmp_path, PROGRAM), path)
    events = json.loads(path.read_text())["traceEvents"]
    totals = [e["args"]["Total Allocated"] for e in events if e["name"] == "[memory]"]
    trace = read(path)
    result = summarise(trace, Options())
    cpu = result.devices["cpu"]
    assert cpu.peak_allocated_bytes == max(totals) >= 500 * 4096 * 4
    assert result.counts.allocations + result.counts.frees == len(totals)
    assert (result.counts.steps, result.counts.oom_events) == (2, 2)
    assert cpu.by_line[0].line == line_of(PROGRAM, "def forward")
    assert next(iter(cpu.by_module)) == "Net_0.Linear_0"
    assert next(iter(cpu.by_scope)) == "train"

    names = [trace.strings[name] for name in trace.ops.name]
    assert names.count("aten::linear") == 2
    assert "aten::addmm" not in names
    backward = trace.sites[trace.ops.site[names.index("aten::mm")]]
    assert (backward.node, backward.module) == ("AddmmBackward0", "Net_0.Linear_0")
    assert backward.location.function == "forward"
    inputs = trace.accesses.layout[trace.accesses.op == names.index("aten::linear")]
    assert [trace.layouts[layout].shape for layout in inputs] == [(500, 64), (4096, 64), (4096,)]


def test_a_collective_is_communication_whatever_its_name(tmp_path):
    events = [task("hcom_allReduce", 100, 30, 1, category="collective"), task("mm", 90, 20, 2, 8)]
    result = analyse(save(tmp_path / "trace.json", document(events)))
    time = result.device_time["cuda:0"]
    assert (time.compute_ns, time.communication_ns) == (20_000, 30_000)
    assert (time.exposed_communication_ns, result.counts.kernels) == (20_000, 1)
