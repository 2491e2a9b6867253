import gzip
import json
import pickle
import random
import sqlite3
from collections import Counter
from contextlib import closing
from decimal import Decimal

import duckdb
import msgspec
import numpy as np
import pyarrow.parquet as pq
import pytest
from support import SHARED, cli, line_of, needs_shared, report, run_program
from torch.cuda import _memory_viz

from opscope.analysis.results import Finding, Place
from opscope.analysis.timeline import allocated, device_names, reserved
from opscope.api.loading import load_trace
from opscope.cli.main import main
from opscope.cli.outputs import open_output
from opscope.common.errors import OpscopeError
from opscope.formats.export import snapshot
from opscope.formats.export.common import Export, Memory
from opscope.formats.export.output import write_export
from opscope.log.codes import Origin
from opscope.trace import model
from opscope.trace.model import BEFORE, NEVER, KernelKind, Process, Trace
from opscope.trace.sites import Frame, Site
from opscope.trace.sql import Source, table, table_names

FORMATS = ("perfetto", "snapshot", "memscope", "parquet")
EPOCH = 1_750_000_000_000_000_001
HOSTILE = "</script>\"'\\\n名"
PROGRAM = """
    import torch, opscope

    net = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 8))
    optimizer, kept = torch.optim.SGD(net.parameters(), lr=0.1), []
    for _ in range(8):
        net(torch.randn(32, 64)).sum().backward()
        kept.append(torch.ones(100_000))
        optimizer.step()
        optimizer.zero_grad()
    opscope.mark("done")
"""


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    path, _ = run_program(tmp_path_factory.mktemp("recorded"), PROGRAM)
    return path, report(path)


def run_export(source, to, out):
    return main(["export", str(source), "--to", to, "-o", str(out)])


def peaks(trace):
    return {name: allocated(trace, name).peak for name in device_names(trace)}


def written(trace, to, path):
    curves = {d: Memory(allocated(trace, d), reserved(trace, d)) for d in device_names(trace)}
    export = Export(trace, curves)
    write_export(export, to, path)
    return export.notes


def insight_peaks(path):
    """Replay a database by MindStudio Insight's rules, and fail where it would skip a row."""
    live, level, peak = set(), Counter(), Counter()
    with closing(sqlite3.connect(path)) as database:
        rows = database.execute('SELECT * FROM memscope_dump ORDER BY "Timestamp(ns)"').fetchall()
    for _, event, kind, _, time, _, _, device, pointer, attributes, *_ in rows:
        assert time > 0 and device not in ("N/A", "host", "")
        values = json.loads(attributes or "{}")
        assert all(isinstance(value, str) for value in values.values())
        if event in ("MALLOC", "FREE"):
            assert int(values["size"]) > 0
            assert ((device, kind, pointer) in live) == (event == "FREE")
            live ^= {(device, kind, pointer)}
            level[device, kind] += int(values["size"]) * (1 if event == "MALLOC" else -1)
            peak[device, kind] = max(peak[device, kind], level[device, kind])
    return {device: size for (device, kind), size in peak.items() if kind == "PTA"}


def viewed(path):
    """Load a snapshot, and have PyTorch check that its parts add up."""
    data = pickle.loads(path.read_bytes())
    assert f"segments: {len(data['segments'])}" in _memory_viz.segsum(data)
    assert "add_local_files" in _memory_viz.trace_plot(data)
    return data


def test_perfetto(recording, tmp_path):
    source, expected = recording
    out = tmp_path / "new" / "trace.json.gz"
    done = cli("export", source, "--to", "perfetto", "-o", out)
    assert (done.stdout, "ui.perfetto.dev" in done.stderr) == ("", True)
    events = json.loads(gzip.decompress(out.read_bytes()))["traceEvents"]
    ops = [event for event in events if event.get("cat") == "cpu_op"]
    assert len(ops) == expected["counts"]["ops"]
    ones = next(event["args"] for event in reversed(ops) if event["name"] == "aten::ones")
    assert ones["line"].endswith(f"program.py:{line_of(PROGRAM, 'kept.append')}")
    assert ones["tensors"] == ["output float32[100000]"]
    peak = expected["devices"]["cpu"]["peak_allocated_bytes"]
    assert max(event["args"]["bytes"] for event in events if event["ph"] == "C") == peak
    findings = [event["args"]["message"] for event in events if event.get("cat") == "finding"]
    assert findings == [finding["message"] for finding in expected["findings"]]
    back = load_trace(out)
    assert (peaks(back), len(back.ops), len(back.steps)) == ({"cpu": peak}, len(ops), 8)


def test_snapshot(recording, tmp_path):
    source, expected = recording
    assert run_export(source, "snapshot", tmp_path) == 0
    data = viewed(tmp_path / "snapshot.pickle")
    assert "cudaMalloc" in _memory_viz.trace(data)
    where = f"program.py:{line_of(PROGRAM, 'kept.append')}:<module> 400000"
    assert _memory_viz.memory(data, format_flamegraph=str).count(where) == 8
    back = load_trace(tmp_path / "snapshot.pickle")
    assert list(peaks(back).values()) == [expected["devices"]["cpu"]["peak_allocated_bytes"]]
    assert (back.counts["allocations"], len(back.steps)) == (expected["counts"]["allocations"], 8)


def test_memscope(recording, tmp_path):
    source, expected = recording
    assert run_export(source, "memscope", tmp_path) == 0
    out = tmp_path / "memscope_dump_0.db"
    with closing(sqlite3.connect(out)) as database:
        columns = [row[1] for row in database.execute("PRAGMA table_info(memscope_dump)")]
    assert ",".join(columns) == (
        "ID,Event,Event Type,Name,Timestamp(ns),Process Id,Thread Id,Device Id,Ptr,Attr,"
        "Call Stack(Python),Call Stack(C)"
    )
    cpu, back = expected["devices"]["cpu"], report(out)
    assert insight_peaks(out) == {"cpu": cpu["peak_allocated_bytes"]}
    for key in ("peak_allocated_bytes", "by_category"):
        assert back["devices"]["cpu"][key] == cpu[key]
    assert back["devices"]["cpu"]["by_line"][0] == cpu["by_line"][0]
    assert (back["counts"]["ops"], back["counts"]["steps"]) == (expected["counts"]["ops"], 8)
    accesses = load_trace(out).accesses
    assert len(accesses) and (accesses.block >= 0).all()


def test_parquet(recording, tmp_path):
    source, expected = recording
    out = tmp_path / "it's"
    assert run_export(source, "parquet", out) == 0
    (out / "mine.txt").write_text("kept")
    assert run_export(source, "parquet", out) == 0
    assert {file.stem for file in out.iterdir()} == {"mine", *table_names()}
    trace = load_trace(source)
    for name in table_names():
        read, rows = pq.read_table(out / f"{name}.parquet"), table(Source(trace), name)
        assert read.column_names == rows.columns
        assert [tuple(row.values()) for row in read.to_pylist()] == list(rows)
    assert pq.read_table(out / "ops.parquet").num_rows == expected["counts"]["ops"]


def test_kernels_and_flows(tmp_path):
    trace = Trace("test", processes=[Process()])
    text = trace.strings.add
    trace.ops = model.Ops([EPOCH, EPOCH + 500], [EPOCH + 100, NEVER], text("aten::mm"))
    trace.kernels = model.Kernels(
        begin_ns=EPOCH + np.array([1000, 1500, 2000, 3000, 4000]),
        end_ns=EPOCH + np.array([1700, 1900, 2001, 3500, 4001]),
        name=[text(HOSTILE), text("b\udcff"), text("ncclAllReduce"), text("copy"), text("hcom")],
        kind=[0, 0, KernelKind.COMMUNICATION, KernelKind.COPY, KernelKind.COMMUNICATION],
        device=text("cuda:1"),
        stream=7,
        op=[0, 1, 0, -1, -1],
        launch_ns=EPOCH + np.array([50, 600, 900, 0, 0]),
    )
    written(trace, "perfetto", out := tmp_path / "trace.json")
    events = json.loads(out.read_text(), parse_float=Decimal)["traceEvents"]
    first, second, third = (event for event in events if event.get("cat") == "kernel")
    assert first["tid"] == third["tid"] != second["tid"]  # Perfetto would drop an overlap
    ends = [(e["id"], e["tid"], e["ts"]) for e in events if e["ph"] == "f"]
    assert ends == [(k["args"]["correlation"], k["tid"], k["ts"]) for k in (first, second, third)]
    assert [e["ts"] * 1000 for e in events if e["ph"] == "s"] == [50, 600, 99]
    back = load_trace(out)
    kernels = back.kernels.take(slice(4))
    for column in ("begin_ns", "end_ns", "kind", "stream", "op"):
        assert getattr(kernels, column).tolist() == getattr(trace.kernels, column)[:4].tolist()
    assert [back.strings[name] for name in kernels.name[:2]] == [HOSTILE, "b\\udcff"]
    assert (back.kernels.kind == KernelKind.COMPUTE).sum() == 2


def test_a_finding_stands_at_its_cause(tmp_path):
    trace = Trace("test", processes=[Process(begin_ns=1000, end_ns=9000)])
    cpu = trace.strings.add("cpu")
    trace.blocks = model.Blocks([8, 64], cpu, 0, [2000, 4000], [NEVER, 5000])
    trace.ooms = model.Ooms([7000], 2**30, cpu)
    findings = [
        Finding(
            kind="leak", severity="warning", message=HOSTILE, blocks=[0], location=Place("a", 7)
        ),
        Finding(kind="fragmentation", severity="advice", message="", device="cpu"),
        Finding(kind="oom", severity="error", message="", blocks=[0]),
        Finding(kind="crash", severity="error", message="", device="cpu"),
    ]
    export = Export(trace, {"cpu": Memory(allocated(trace, "cpu"))}, msgspec.to_builtins(findings))
    write_export(export, "perfetto", out := tmp_path / "trace.json")
    found = [e for e in json.loads(out.read_text())["traceEvents"] if e.get("cat") == "finding"]
    assert [event["ts"] for event in found] == [1, 3, 6, 8]
    assert (found[0]["args"]["message"], found[0]["args"]["line"]) == (HOSTILE, "a:7")


def random_trace(rng):
    """Processes that share devices and addresses, with blocks of every awkward sort."""
    trace = Trace("test", timed=rng.random() < 0.7, processes=[Process(pid=9), Process(pid=9)])
    devices = [trace.strings.add(name) for name in ("cpu", "cuda:1")]
    start, count = EPOCH if trace.timed else 0, rng.randrange(1, 60)
    times = rng.sample(range(start, start + 200), 2 * count)
    lives = [sorted(times[2 * n : 2 * n + 2]) for n in range(count)]
    device = np.array(rng.choices(devices, k=count), np.uint64)
    address = np.array(rng.choices([0, 2**40, 2**40 + 512, 2**63], k=count), np.uint64)
    trace.blocks = model.Blocks(
        size=[64, *rng.choices([0, 1, 24, 4096, 2**33], k=count - 1)],
        device=device,
        address=np.where(address, address + device * 2**36, 0),
        alloc_ns=[BEFORE if rng.random() < 0.2 else life[0] for life in lives],
        free_ns=[NEVER if rng.random() < 0.3 else life[1] for life in lives],
        site=trace.sites.add(Site((Frame(f"{HOSTILE}\udcff.py", 3, "f"),))),
        process=rng.choices([0, 1], k=count),
        origin=[0, *rng.choices([0, 0, 0, Origin.INHERITED], k=count - 1)],
    )
    trace.ooms = model.Ooms([start + 50], 2**30, trace.blocks.device[0])
    if rng.random() < 0.5:
        trace.segments = model.Segments([2**21], devices[1], 2**40 + devices[1] * 2**36)
    return trace


@pytest.mark.parametrize("to", ["perfetto", "snapshot", "memscope"])
def test_peaks_and_failures_survive(tmp_path, to):
    for seed in range(40):
        trace, out = random_trace(random.Random(seed)), tmp_path / f"{seed}.out"
        written(trace, to, out)
        back = load_trace(out)
        expected = sorted(filter(None, peaks(trace).values()))
        assert sorted(filter(None, peaks(back).values())) == expected, seed
        assert (back.ooms.size.tolist(), back.complete) == ([2**30], True)
        if to == "memscope":
            assert sorted(insight_peaks(out).values()) == expected
        elif to == "snapshot":
            viewed(out)


@pytest.mark.parametrize("to", ["snapshot", "memscope"])
def test_work_in_compiled_code_or_on_a_pool_keeps_the_users_line(tmp_path, to):
    own = Frame("/job/train.py", 7, "main")
    runtime = (Frame("/lib/python3.11/site-packages/torch/_inductor/utils.py", 1, "run"),)
    trace = Trace("test", processes=[Process()])
    sites = [trace.sites.add(Site(runtime, **{key: (own,)})) for key in ("compiled", "submitter")]
    begins = EPOCH + np.array([1000, 2000])
    trace.blocks = model.Blocks([512, 512], trace.strings.add("cuda:0"), 0, begins, site=sites)
    written(trace, to, tmp_path / "out")
    back = load_trace(tmp_path / "out")
    assert [back.sites[site].location for site in back.blocks.site] == [own, own]


def test_a_long_history_is_cut_around_its_peak(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "MAX_CHANGES", 20)
    trace, begins = Trace("test", processes=[Process()]), EPOCH + np.arange(100) * 10_000
    sizes = np.where(np.arange(100) == 70, 10**6, 8)
    trace.blocks = model.Blocks(sizes, trace.strings.add("cuda:0"), 0, begins, begins + 15_000)
    (note,) = written(trace, "snapshot", out := tmp_path / "long.pickle")
    back = load_trace(out)
    assert "around the peak" in note and sum(back.counts.values()) == 20
    assert peaks(back) == {"cuda:0": 10**6 + 8}


@needs_shared
@pytest.mark.parametrize("to", ["perfetto", "snapshot", "memscope"])
@pytest.mark.parametrize(
    "name",
    [
        "torch-snapshot/npu_expandable.pkl",
        "kineto/h100_bert_memory.json.gz",
        "ascend/db_level2_rank0_ascend_pt",
    ],
)
def test_other_tools_files_keep_their_peak(tmp_path, name, to):
    manifest = json.loads((SHARED / "corpus/manifest.json").read_text())
    (expected,) = (entry["expect"] for entry in manifest if entry["path"] == name)
    assert run_export(SHARED / "corpus" / name, to, tmp_path / "out") == 0
    back = load_trace(tmp_path / "out")
    peak = max(expected["peak_allocated_bytes"].values())
    assert max(peaks(back).values()) == pytest.approx(peak, rel=1e-6)
    if to == "snapshot":
        viewed(tmp_path / "out")


@pytest.fixture
def kernel_table(tmp_path):
    path = tmp_path / "input" / "kernel_details.csv"
    path.parent.mkdir()
    path.write_text("Name,Type,Accelerator Core,Start Time(us),Duration(us)\na,A,AI_CORE,10,2\n")
    return path


@pytest.mark.parametrize("to", FORMATS)
def test_the_input_is_never_written_to(kernel_table, tmp_path, capsys, to):
    before = kernel_table.read_bytes()
    (tmp_path / "link").symlink_to(kernel_table)
    folder = kernel_table.parent
    for source, out in [
        (kernel_table, kernel_table),
        (kernel_table, tmp_path / "link"),
        (folder, folder),
        (folder, folder / "new" / "out"),
    ]:
        assert run_export(source, to, out) == 2
        assert "would change the input" in capsys.readouterr().err
    assert (list(folder.iterdir()), kernel_table.read_bytes()) == ([kernel_table], before)


def test_a_failure_leaves_what_was_there(kernel_table, tmp_path, capsys, monkeypatch):
    def fill_the_disk(data, file, protocol):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    out = tmp_path / "out"
    out.touch()
    for to, message in [
        ("snapshot", "no memory events"),
        ("memscope", "no allocations"),
        ("parquet", "not a folder"),
    ]:
        assert run_export(kernel_table, to, out) == 2
        assert message in capsys.readouterr().err
    out.write_text("earlier")
    monkeypatch.setattr(pickle, "dump", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        written(random_trace(random.Random(0)), "snapshot", out)
    assert (sorted(tmp_path.iterdir()), out.read_text()) == ([kernel_table.parent, out], "earlier")


@pytest.fixture
def source(tmp_path):
    written(random_trace(random.Random(0)), "snapshot", path := tmp_path / "source.pickle")
    return path


@pytest.mark.parametrize("to", FORMATS)
def test_an_earlier_export_is_replaced_and_keeps_its_mode(source, tmp_path, to):
    out = tmp_path / "out"
    assert run_export(source, to, out) == 0
    file = out / "ops.parquet" if to == "parquet" else out
    file.chmod(0o600)
    before = file.stat().st_ino
    assert run_export(source, to, out) == 0
    assert file.stat().st_ino != before and file.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("to", FORMATS)
def test_a_file_of_another_kind_is_left_alone(source, tmp_path, capsys, to):
    out = tmp_path / "mine"
    file = out / "steps.parquet" if to == "parquet" else out
    file.parent.mkdir(exist_ok=True)
    duckdb.sql("SELECT 1 AS id, 0.5 AS loss").write_parquet(str(file))
    for content in (file.read_bytes(), b"import torch\n", b'{"lr": 1}', pickle.dumps({"lr": 1})):
        file.write_bytes(content)
        assert run_export(source, to, out) == 2
        assert "would replace a file that is not" in capsys.readouterr().err
        assert file.read_bytes() == content


@pytest.mark.parametrize("to", ["perfetto", "snapshot", "memscope"])
def test_a_file_that_was_not_named_is_left_alone(source, tmp_path, capsys, to):
    (folder := tmp_path / "profiles").mkdir()
    assert run_export(source, to, folder) == 0
    (file,) = folder.iterdir()
    before = file.stat().st_ino
    assert run_export(source, to, folder) == 2
    assert f"{file} exists" in capsys.readouterr().err
    assert [each.stat().st_ino for each in folder.iterdir()] == [before]


def test_a_page_replaces_only_a_page(source, tmp_path, capsys):
    script, page = tmp_path / "train.py", tmp_path / "page"
    script.write_text("import torch\n")
    (tmp_path / "link.html").symlink_to(script)
    for command in (["report", source], ["diff", source, source]):
        for name in (script, tmp_path / "link.html"):
            assert main([*map(str, command), "--html", str(name)]) == 2
            assert "is not an HTML page" in capsys.readouterr().err
    assert main(["diff", str(source), str(source), "--csv", str(script)]) == 2
    assert script.read_text() == "import torch\n"
    page.write_text("<!DOCTYPE html>")
    page.chmod(0o640)
    with pytest.raises(OpscopeError, match="No space"), open_output(str(page)) as stream:
        stream.write("half")
        raise OSError(28, "No space left on device")
    assert page.read_text() == "<!DOCTYPE html>"
    assert main(["report", str(source), "--html", str(page)]) == 0
    assert page.stat().st_size > 10_000 and page.stat().st_mode & 0o777 == 0o640
