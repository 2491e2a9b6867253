import json

import pytest
from ascend_files.generated import EPOCH_NS, Profile, us, write_csv, write_tables
from ascend_files.reading import peaks, summary, texts
from support import cli, report

from opscope.common.errors import OpscopeError
from opscope.formats import ascend, memscope
from opscope.formats.registry import read
from opscope.trace.model import KernelKind

PROFILE = Profile(device=2)


@pytest.mark.parametrize(("text", "database"), [(True, False), (False, True), (True, True)])
def test_a_folder_counts_each_event_once_and_links_it(tmp_path, text, database):
    folder = PROFILE.write(tmp_path / "w_ascend_pt", rank=5, text=text, database=database)
    nested = folder / "PROF_1/mindstudio_profiler_output/op_summary_1.csv"
    write_csv(nested, PROFILE.kernel_rows())
    result, trace = report(folder), read(folder)
    counts, device = result["counts"], result["devices"]["npu:2"]
    assert (counts["kernels"], counts["kernel_time_ns"]) == (12, PROFILE.kernel_time_ns)
    assert (counts["ops"], counts["allocations"], counts["frees"]) == (12, 12, 6)
    assert [(p["pid"], p["rank"]) for p in result["processes"]] == [(9, 5)]
    assert device["peak_allocated_bytes"] == PROFILE.peak
    assert {"file": "/job/train.py", "line": 1, "bytes": PROFILE.sizes[0]} in [
        {key: line[key] for key in ("file", "line", "bytes")} for line in device["by_line"]
    ]
    assert trace.kernels.begin_ns[:12].tolist() == [begin + 5001 for begin in PROFILE.begins]
    assert trace.kernels.op.tolist() == [*range(12), -1]
    assert trace.kernels.kind[-1] == KernelKind.COMMUNICATION
    assert trace.blocks.op.tolist() == list(range(12))
    assert set(texts(trace, trace.kernels.device)) == {"npu:2"}
    assert (trace.steps.number.tolist(), trace.steps.begin_ns[0]) == ([4], PROFILE.start)


def test_each_file_alone_under_any_name(tmp_path):
    (tmp_path / "a").write_text(PROFILE.timeline())
    for file in (
        tmp_path / "a",
        write_csv(tmp_path / "b.json", PROFILE.kernel_rows()),
        write_tables(tmp_path / "c.csv", PROFILE.tables()),
    ):
        result = summary(file)
        assert result.source.format == "ascend"
        assert (result.counts.kernels, result.counts.kernel_time_ns) == (12, PROFILE.kernel_time_ns)
    assert read(tmp_path / "a").kernels.op.tolist() == [*range(12), -1]
    for rows in (PROFILE.level_rows(), PROFILE.block_rows()):
        assert peaks(write_csv(tmp_path / "d", rows)) == {"npu:2": PROFILE.peak}


def test_flows_survive_a_tool_that_writes_long_integers_as_floats(tmp_path):
    (tmp_path / "a").write_text(json.dumps(json.loads(PROFILE.timeline(), parse_int=float)))
    assert read(tmp_path / "a").kernels.op.tolist() == [*range(12), -1]


def test_levels_without_a_pool_say_what_is_missing(tmp_path):
    rows = [row for row in PROFILE.level_rows() if not row[0].startswith("PTA")]
    with pytest.raises(OpscopeError, match="npu:2 has only samples"):
        read(write_csv(tmp_path / "a", rows))


def test_a_timeline_whose_ids_were_saved_as_text_keeps_its_process_and_device(tmp_path):
    events = json.loads(PROFILE.timeline())
    as_text = [event | {key: str(event[key]) for key in ("pid", "tid")} for event in events]
    (tmp_path / "a").write_text(json.dumps(as_text))
    trace = read(tmp_path / "a")
    assert trace.processes[0].pid == 9
    assert set(texts(trace, trace.kernels.device)) == {"npu:2"}


def test_a_summary_says_which_file_to_give(tmp_path):
    rows = [["Step", "Computing", "Communication(Not Overlapped)"], [1, 2.0, 3.0]]
    done = cli("report", write_csv(tmp_path / "step_trace_time.csv", rows), status=2)
    assert "kernel_details.csv" in done.stderr
    assert len(done.stderr.splitlines()) == 1


def test_other_readers_files_are_left_alone(tmp_path):
    args = {"External id": 1, "Sequence number": 1, "Fwd thread id": 0}
    event = {"ph": "X", "cat": "cpu_op", "name": "aten::add", "ts": 1.5, "dur": 1, "args": args}
    (tmp_path / "trace_view.json").write_text(json.dumps({"traceEvents": [event]}))
    (tmp_path / "bare.json").write_text(json.dumps([event]))
    (raw := tmp_path / "PROF_1/host/data").mkdir(parents=True)
    (raw / "unaging.compact.task_track.slice_0").write_bytes(bytes(64))
    write_csv(tmp_path / "losses.csv", [["Name", "Event"], ["a", 1]])
    for path in (tmp_path, *tmp_path.iterdir()):
        assert not ascend.detect(path)
        assert not memscope.detect(path)


def test_msprof_slices_and_repeated_exports(tmp_path):
    header = ["Device_id", "Op Name", "OP Type", "Task Type", "Task Start Time(us)"]
    header.append("Task Duration(us)")
    rows = [[3, "Add", "N/A", "N/A", us(EPOCH_NS + 9000 * i), "1.001"] for i in range(6)]
    rows.append([3, "N/A", "N/A", "EVENT_WAIT", us(EPOCH_NS), "50"])
    output = tmp_path / "PROF_1/mindstudio_profiler_output"
    for name, part in (("slice_0_1", rows[:2]), ("slice_1_1", rows[2:]), ("2", rows)):
        write_csv(output / f"op_summary_{name}.csv", [header, *part])
    (output / "memory_record_1.csv").touch()
    workspace = ["Name", "Size(KB)", "Allocation Time(us)", "Duration(us)"]
    workspace += ["Allocation Total Allocated(KB)", "Device"]
    write_csv(output / "operator_memory_1.csv", [workspace, ["Add", 2, rows[0][4], 5, 3, "NPU:3"]])
    result = summary(tmp_path)
    assert (result.counts.kernels, result.counts.kernel_time_ns) == (6, 6006)
    assert (result.counts.frees, result.source.complete) == (1, True)
    assert peaks(tmp_path) == {"npu:3": 3072}


def test_a_folder_of_ranks(tmp_path):
    profiles = [Profile(seed=rank, device=rank) for rank in range(2)]
    for rank, profile in enumerate(profiles):
        profile.write(tmp_path / f"{rank}_ascend_pt", rank, text=not rank, database=bool(rank))
    Profile(seed=9, start_ns=EPOCH_NS - 10**12).write(tmp_path / "earlier_ascend_pt", rank=0)
    result = summary(tmp_path)
    assert [process.rank for process in result.processes] == [0, 1]
    assert result.counts.kernel_time_ns == sum(profile.kernel_time_ns for profile in profiles)
    assert peaks(tmp_path) == {"npu:0": profiles[0].peak, "npu:1": profiles[1].peak}
    assert "earlier profiles" in result.caveats[0]

    profiles[0].write(tmp_path / "other_host_ascend_pt", rank=8)
    assert sorted(peaks(tmp_path).values()) == sorted(profiles[i].peak for i in (0, 0, 1))
    assert "npu:0 (rank 8)" in peaks(tmp_path)


def test_an_intact_source_replaces_a_cut_one(tmp_path):
    output = PROFILE.write(tmp_path) / "ASCEND_PROFILER_OUTPUT"
    kernels = output / "kernel_details.csv"
    kernels.write_bytes(kernels.read_bytes()[:400])
    assert summary(tmp_path).counts.kernel_time_ns == PROFILE.kernel_time_ns
    (output / "trace_view.json").unlink()
    result = summary(tmp_path)
    assert 0 < result.counts.kernels < 12
    assert not result.source.complete


def span(name, thread, begin, duration, **args):
    place = {"pid": 1, "tid": thread, "ts": us(EPOCH_NS + begin), "dur": duration}
    return {"ph": "X", "cat": "cpu_op", "name": name, **place, "args": args}


def test_without_a_schedule_steps_end_with_the_optimizer(tmp_path):
    updates = [span("Optimizer.step#SGD.step", 1, begin, 1) for begin in (4000, 9000)]
    (tmp_path / "trace").write_text(json.dumps([span("aten::mul", 1, 0, 1), *updates]))
    steps = read(tmp_path / "trace").steps
    assert (steps.begin_ns - EPOCH_NS).tolist() == [0, 5000]
    assert (steps.end_ns - EPOCH_NS).tolist() == [5000, 10_000]


def test_a_backward_operator_is_placed_at_its_forward_line(tmp_path):
    numbered = {"Sequence number": 3}
    events = [
        span("aten::mul", 1, 0, 1, **numbered, **{"Call stack": "/m.py(8): f;\r\n/m.py(20): g"}),
        span("autograd::engine::evaluate_function: MulBackward0", 2, 5000, 9, **numbered),
        span("autograd::engine::evaluate_function: AddBackward0", 2, 6000, 1),  # a checkpoint's
        span("aten::mul", 2, 8000, 1),
    ]
    (tmp_path / "trace").write_text(json.dumps(events))
    trace = read(tmp_path / "trace")
    site = trace.sites[trace.ops.site[1]]
    assert (site.node, site.location.line) == ("MulBackward0", 8)


def test_a_database_without_a_needed_column_is_refused(tmp_path):
    tables = PROFILE.tables()
    tables["TASK"][0][1] = "renamed"
    with pytest.raises(OpscopeError, match="TASK has no column endNs"):
        read(write_tables(tmp_path / "db", tables))
