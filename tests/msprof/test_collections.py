import json
import random
import shutil
from fractions import Fraction

import pytest
from support import SHARED, cli, needs_shared, report

from opscope.common.errors import OpscopeError
from opscope.formats.registry import read
from opscope.trace.model import KernelKind


def kernels(trace):
    k, text = trace.kernels, trace.strings
    columns = (k.name, k.device, k.stream, k.task_id, k.begin_ns, k.end_ns - k.begin_ns)
    rows = zip(*(column.tolist() for column in columns), strict=True)
    return [(text[name], text[device], *rest) for name, device, *rest in rows]


def names(trace, column):
    return [trace.strings[position] for position in column]


def wrapping(made):
    """Three rounds of the same few ids on two streams, with a late flip and a destroy."""
    expected, us = [], 100
    for batch in range(3):
        for task_id in (0, 1, 3, 40000, 65533, 65534):
            if batch and task_id == 3:
                made.flip(us, 2, 2, batch)
            for stream in (2, 5):
                us += 50
                name = f"op:{batch}_{stream}_{task_id}"
                expected.append(made.kernel(us, name, stream, task_id, duration=3 + batch))
            us += 50
        made.flip(us, 5, 65535, 65535)
    return expected


@needs_shared
@pytest.mark.parametrize("packing", ["CLASSIC", "EXPANDED"])
def test_samples_match_the_vendor_kernel_by_kernel(packing):
    (folder,) = (SHARED / "corpus/msprof-raw").glob(f"*{packing}")
    expected = json.loads(folder.with_suffix(".expected.json").read_text())
    trace = read(folder)
    k, ops = trace.kernels, trace.ops
    assert kernels(trace) == [
        (e["name"], "npu:0", e["stream"], e["task_id"], e["start_ns"], e["duration_ns"])
        for e in expected
    ]
    assert names(trace, k.type) == [e["op_type"] for e in expected]
    assert k.batch_id.tolist() == [e["batch_id"] for e in expected]
    assert ops.thread[k.op].tolist() == [e["launch"]["thread"] for e in expected]
    for times, key in ((ops.begin_ns, "begin_ticks"), (ops.end_ns, "end_ticks")):
        ticks = [e["launch"][key] - 5_000_000_000 for e in expected]
        assert times[k.op].tolist() == [1_750_000_000_001_000_000 + 10 * t for t in ticks]


@pytest.mark.parametrize(
    "options",
    [{}, {"expanded": True}, {"platform": 7, "driver": 0}, {"platform": 11}, {"platform": 4}],
)
def test_repeated_ids_keep_their_names(collection, options):
    made = collection(**options)
    expected = wrapping(made)
    trace = read(made.write(slice_bytes=333))  # records straddle, and 9 sorts before 10
    assert kernels(trace) == expected
    assert names(trace, trace.ops.name[trace.kernels.op]) == [row[0] for row in expected]
    assert trace.complete


def test_ids_of_32_bits(collection):
    made = collection(platform=15)
    expected = [made.kernel(100 * n, f"op{n}", 3 + n, 65536 * n + 1) for n in range(1, 4)]
    assert kernels(read(made.write())) == expected


def test_report_of_a_folder_of_ranks(collection, tmp_path):
    for rank in range(2):
        made = collection(rank=rank)
        made.kernel(100, "Add", 1, 1, duration=7, device=rank)
        made.kernel(200, "Mul", 1, 1, duration=2, device=rank + 2)
        made.write()
    before = sorted(tmp_path.rglob("*"))
    result = report(tmp_path)
    assert (result["source"]["format"], result["source"]["complete"]) == ("msprof-raw", True)
    assert [result["counts"][key] for key in ("ops", "kernels", "kernel_time_ns")] == [4, 4, 18000]
    assert [(p["pid"], p["rank"]) for p in result["processes"]] == [(4242, 0), (4242, 1)]
    assert sorted(tmp_path.rglob("*")) == before
    for part in ("device_1", "host/data/aging.api_event.data.slice_0"):
        assert [row[:2] for row in kernels(read(made.folder / part))] == [
            ("Add", "npu:1"),
            ("Mul", "npu:3"),
        ]


def test_the_launch_is_the_innermost_call_on_the_same_thread(collection):
    made = collection()
    made.call(10, 90, "outer")
    made.call(10, 20, "first")
    made.call(12, 14, "deep")
    made.call(30, 40, "second")
    made.call(45, 99, "other thread", thread=8)
    made.call(95, 97, level=20000, kind=9)
    made.call(200, 300, level=20000, kind=9)  # launches nothing, so it is no operator
    for task_id, us in enumerate((10, 14, 15, 40, 50, 96, 98)):
        made.task(us, 1, task_id, name="binary")
        made.run(100 + us, 101 + us, 1, task_id)
    trace = read(made.write())
    launches = ["first", "deep", "first", "second", "outer"]
    assert names(trace, trace.kernels.name) == [*launches, "binary", "binary"]
    assert names(trace, trace.ops.name[trace.kernels.op[:6]]) == [*launches, "aclrtLaunchKernel"]
    assert (trace.kernels.op[6], len(trace.ops)) == (-1, 6)


@pytest.mark.parametrize(("level", "direct_ns"), [(0, 10_000), (1, 8000)])
def test_a_mixed_kernel_counts_once(collection, level, direct_ns):
    made = collection(level=level)
    made.call(10, 20, "graph")
    for context, name in enumerate(("Attention", "Norm")):
        made.contexts(11, name, [context])
        made.node(11, name, f"{name}Type")
        made.run(31 + 3 * context, 33 + 4 * context, 1, 1, context=context)
    made.task(12, 1, 1, kind=52)
    made.run(30, 40, 1, 1)
    made.task(50, 1, 2, kind=108, name="direct")
    made.run(60, 70, 1, 2)
    made.run(61, 69, 1, 2, context=0)
    trace = read(made.write())
    found = [(row[0], row[-1]) for row in kernels(trace)]
    assert found == [("Attention", 2000), ("Norm", 3000), ("direct", direct_ns)]
    assert names(trace, trace.kernels.type) == ["AttentionType", "NormType", "direct"]


def test_kinds_of_task(collection):
    made = collection()
    made.call(10, 20, "hcom_allReduce_", level=5500)
    made.call(50, 51, "LcclAllReduce")
    tasks = [(11, 14, ""), (30, 5, ""), (40, 2, ""), (45, 1, ""), (50, 0, ""), (60, 0, "replayed")]
    for task_id, (us, kind, name) in enumerate(tasks):
        made.task(us, 1, task_id, kind, name)
        made.run(100 + us, 102 + us, 1, task_id)
    made.run(500, 502, 1, 5)
    made.task(70, 1, 5, name="on a DPU", device=0x1000)
    made.run(600, 602, 1, 99)
    trace = read(made.write())
    assert list(zip(names(trace, trace.kernels.name), trace.kernels.kind, strict=True)) == [
        ("hcom_allReduce_", KernelKind.COMMUNICATION),
        ("MEMCPY_ASYNC", KernelKind.COPY),
        ("LcclAllReduce", KernelKind.COMMUNICATION),
        ("replayed", KernelKind.COMPUTE),
        ("replayed", KernelKind.COMPUTE),
    ]
    assert ["without a name" in trace.caveats[0], "did not log" in trace.caveats[1]] == [True] * 2


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def test_an_odd_counter_rate_stays_exact_over_days(collection):
    made, us = collection(), 5 * 86400 * 10**6
    made.kernel(us, "late", 1, 1)
    folder = made.write(markers=False)
    edit(folder / "device_0/info.json.0", '"50"', '"49.999001"')
    edit(folder / "device_0/host_start.log.0", "[Host]", "[Device0]\ncntvct_diff: 30")
    for file in folder.glob("*/end_info*"):
        file.unlink()
    elapsed = round((us + 21) * 50 * 1000 / Fraction("49.999001"))
    assert read(folder).kernels.begin_ns.tolist() == [made.ns(0) + 300 + elapsed]


def test_a_host_without_a_counter_stamps_nanoseconds(collection):
    made = collection()
    made.kernel(100, "op", 1, 1)
    edit(made.write() / "host/info.json", '"100.000000"', '""')
    assert read(made.folder).ops.begin_ns.tolist() == [made.ns(0) - 7_000_000 + 5_000_010_000]


@pytest.mark.parametrize("driver", [467992, 0])
@pytest.mark.parametrize("stem", ["task_track", "stars_soc", "ts_track"])
def test_deleted_slices_never_shift_names(collection, stem, driver):
    made = collection(driver=driver)
    expected = wrapping(made)
    folder = made.write(slice_bytes=100)
    slices = [file for file in folder.rglob(f"*{stem}*") if file.suffix != ".done"]
    for file in slices:
        if int(file.suffix.removeprefix(".slice_")) <= len(slices) // 2:
            file.unlink()
    trace = read(folder)
    found = kernels(trace)
    assert len(found) >= 14 and found == expected[-len(found) :]
    assert trace.complete


@pytest.mark.parametrize("markers", [True, False])
def test_truncation_loses_kernels_and_invents_none(collection, markers):
    rng, made = random.Random(0), collection()
    expected = wrapping(made)
    folder = made.write(slice_bytes=1000, markers=markers)
    files = sorted(f for f in folder.glob("*/data/*[0-9]") if markers or "_dic" not in f.name)
    for file in files * 4:
        data = file.read_bytes()
        file.write_bytes(data[: rng.randrange(len(data) // 8) * 8 + 1])
        trace = read(folder)
        assert not trace.complete, file
        for name, *rest in kernels(trace):
            assert (name, *rest) in expected or ("_dic" in file.name and name == "KERNEL_AICORE")
        file.write_bytes(data)


def damage(data, rng):
    """Cut, flipped, overwritten, swapped, dropped and doubled bytes: one copy of each."""
    at, other = sorted(rng.randrange(len(data)) for _ in range(2))
    yield data[:at]
    yield data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]
    yield bytes(rng.choice(b"\xff\x0009-") if rng.random() < 0.02 else byte for byte in data)
    swapped = bytearray(data)
    swapped[at], swapped[other] = data[other], data[at]
    yield swapped
    yield data[other:] + data[at:other] + data[:at]
    yield data[:at] + data[other:]
    yield data[:other] + data[at:]


@pytest.mark.parametrize("options", [{"expanded": True}, {"platform": 4}, {"platform": 15}])
def test_damage_to_any_file_gives_a_trace_or_one_line(collection, options):
    rng, made = random.Random(str(options)), collection(**options)
    wrapping(made)
    made.contexts(151, "mixed", [0])
    made.node(151, "mixed", "Mixed")
    made.run(172, 173, 2, 0, context=0)
    folder, outcomes = made.write(markers=False), set()
    (folder / "host/data/aging.compact.task_track.slice_0.done").write_text("filesize:64\n")
    originals = {file: file.read_bytes() for file in sorted(folder.rglob("*")) if file.is_file()}
    # The chips differ only in their devices' files.
    chosen = [f for f in originals if "expanded" in options or "device_0/data" in f.as_posix()]
    for file, damaged in [(f, copy) for f in chosen for copy in damage(originals[f], rng)]:
        file.write_bytes(damaged)
        try:
            trace = read(folder)
        except OpscopeError as error:
            outcomes.add("refused")
            assert str(folder) in str(error) and "\n" not in str(error)
        else:
            outcomes.add("read")
            for table in (trace.kernels, trace.ops):
                assert ((table.begin_ns >= 0) & (table.begin_ns <= table.end_ns)).all()
        file.write_bytes(originals[file])
    assert "read" in outcomes and ("refused" in outcomes or "expanded" not in options)


def test_a_collection_that_never_ended_or_has_no_device_data(collection):
    made = collection()
    made.kernel(100, "op", 1, 1)
    folder = made.write()
    (folder / "host/end_info").unlink()
    shutil.rmtree(folder / "device_0")
    trace = read(folder)
    assert (trace.complete, len(trace.ops), trace.features) == (False, 1, {"operators"})
    assert "no task log of npu:0" in trace.caveats[0]


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("device_0/info.json.0", '"5"', '"9"', "platform_version 9"),
        ("device_0/info.json.0", '"50"', '"0"', "hwts_frequency"),
        ("device_0/dev_start.log.0", "900000000", "90000000000000", "do not fit the clock"),
        ("host/start_info", "}", "", "not a JSON object"),
    ],
)
def test_refusals(collection, name, old, new, message):
    made = collection()
    made.kernel(100, "op", 1, 1)
    edit(made.write() / name, old, new)
    (line,) = cli("report", made.folder, status=2).stderr.splitlines()
    assert message in line


def test_a_log_of_something_else_is_refused(collection):
    made = collection()
    made.kernel(100, "op", 1, 1)
    (made.write() / "device_0/data/stars_soc.data.0.slice_0").write_bytes(bytes(640))
    with pytest.raises(OpscopeError, match="no msprof records"):
        read(made.folder)
