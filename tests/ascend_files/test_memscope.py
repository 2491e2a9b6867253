import random

import pytest
from ascend_files.generated import (
    EPOCH_NS,
    Dump,
    aten_messages,
    random_dump,
    write_csv,
    write_tables,
)
from ascend_files.reading import contents, peaks, summary, texts
from support import report

from opscope.common.errors import OpscopeError
from opscope.formats.registry import read
from opscope.log.codes import Role
from opscope.trace.model import BEFORE, NEVER


@pytest.fixture
def load(tmp_path):
    return lambda dump: read(write_csv(tmp_path / "dump", dump.rows()))


def test_report_names_the_users_line_and_does_not_add_the_driver(tmp_path):
    dump = random_dump(1)
    result = report(write_csv(tmp_path / "any.name", dump.rows()))
    device = result["devices"]["npu:0"]
    assert (result["source"]["format"], result["source"]["complete"]) == ("memscope", True)
    assert (result["counts"]["ops"], result["counts"]["allocations"]) == (40, 40)
    assert device["peak_allocated_bytes"] == dump.peak
    assert {line["file"] for line in device["by_line"]} == {"/job/训练.py"}


@pytest.mark.parametrize("seed", range(5))
def test_every_generation_gives_the_peak_whatever_the_order_of_rows(tmp_path, seed):
    dump = random_dump(seed, used=4096 * seed)
    random.Random(seed).shuffle(dump.events)
    header, *rows = dump.rows()
    micro = [[*row[:4], row[4] // 1000, *row[5:]] for row in rows]
    early = [["Record Index", "Timestamp(us)", "Event", "Event Type", "Process Id", "Thread Id"]]
    early[0] += ["Device Id", "Addr", "Size(byte)", "Total Allocated(byte)", "Call Stack(Python)"]
    for serial, event, kind, _, time, pid, tid, device, ptr, attr, *_ in dump.events:
        if event in ("MALLOC", "FREE"):
            names = ["pytorch", event.lower()] if kind == "PTA" else ["malloc", "N/A"]
            size = attr["size"] * (-1 if event == "FREE" else 1)
            place = [pid, tid, device, int(ptr, 16)]
            early.append([serial, time // 1000, *names, *place, size, attr.get("used", "N/A")])
    old_names = "id event eventType name timestamp processId threadId deviceId ptr attr"
    old = [[*row[:4], row[4] // 1000, *row[5:9], row[9] or None] for row in dump.rows(True)[1:]]
    files = [
        write_csv(tmp_path / "now", [header, *rows]),
        write_csv(tmp_path / "mislabelled", [header, *micro]),
        write_csv(tmp_path / "may", [[h.replace("(ns)", "(us)") for h in header], *micro]),
        write_csv(tmp_path / "early", early),
        write_tables(tmp_path / "db", {"memscope_dump": dump.rows(as_json=True)}),
        write_tables(tmp_path / "old db", {"leaks_dump": [old_names.split(), *old]}),
    ]
    for file in files:
        assert peaks(file) == {"npu:0": dump.peak}, file
        assert read(file).span()[0] == EPOCH_NS + 1000
        assert read(file).segments.size.tolist() == ([] if seed else [2**21])
    assert contents(files[4]) == contents(files[0])


def test_accesses_find_their_block_operator_and_role(load):
    dump = Dump()
    dump.malloc(4096, 512)
    dump.free(4096, 512)
    dump.malloc(4096, 1024, owner="PTA@fsdp2@weight")
    dump.op("START", "add.Tensor", line=5)
    dump.add("ACCESS", "READ", ptr=4104, size=24, dtype="torch.float32", shape="torch.Size([2, 3])")
    dump.malloc(16384, 512, thread=2, owner="PTA@vllm@kv_cache@ops")
    dump.malloc(8192, 512, owner="PTA@ops")
    for kind, ptr in (("WRITE", 8192), ("WRITE", 4096), ("READ", 99)):
        dump.add("ACCESS", kind, ptr=ptr, size=4, dtype="ACL_FLOAT16", shape="[7,]")
    dump.op("END", "add.Tensor")
    trace = load(dump)
    accesses = trace.accesses
    assert texts(trace, trace.ops.name) == ["aten::add.Tensor"]
    assert trace.blocks.op.tolist() == [-1, -1, -1, 0]
    assert trace.sites[trace.blocks.site[3]].location.line == 5
    assert texts(trace, trace.blocks.category) == ["", "parameter", "kv_cache", ""]
    assert accesses.block.tolist() == [1, 1, -1, 3]
    assert accesses.role.tolist() == [Role.READ, Role.UPDATE, Role.READ, Role.OUTPUT]
    assert accesses.offset.tolist() == [2, 0, 0, 0]
    layouts = [trace.layouts[index][:2] for index in accesses.layout[:2]]
    assert layouts == [("float32", (2, 3)), ("float16", (7,))]
    assert trace.features == {"allocations", "operators", "accesses", "stacks"}


def test_an_operator_that_raised_or_is_nested_does_not_hide_others(load):
    dump = Dump()
    for edge in ("END a", "START raised", "START b", "START c", "END c", "END b", "START last"):
        dump.op(*edge.split())
    trace = load(dump)
    assert texts(trace, trace.ops.name) == ["aten::raised", "aten::b", "aten::last"]
    assert (trace.ops.end_ns == NEVER).tolist() == [False, False, True]


def test_steps_marks_kernels_and_ooms(load):
    dump = Dump()
    for _ in range(2):
        dump.add("MSTX", "Range_start", "step start")
        dump.add("MSTX", "Range_start", "forward")
        dump.add("MSTX", "Range_end")
        dump.add("MSTX", "Mark", "a, mark")
        dump.add("MSTX", "Range_end")
    dump.op("START", "mm.default")
    dump.add("KERNEL_LAUNCH", "KERNEL_LAUNCH", "MatMul", streamId=3, taskId=8)
    dump.add("OOM_DETAIL", "OOM_TRIGGER", func="halMemAlloc", req_size=12345, line=6)
    dump.add("OOM_DETAIL", "OOM_TOP_ALLOC", size=99)
    dump.op("END", "mm.default")
    for edge in ("START", "END"):
        dump.add("KERNEL_LAUNCH", f"KERNEL_EXECUTE_{edge}", thread=5, streamId=3, taskId=8)
    trace = load(dump)
    kernels = trace.kernels
    assert (trace.steps.end_ns - trace.steps.begin_ns).tolist() == [4000, 4000]
    assert texts(trace, trace.marks.name) == ["forward", "a, mark"] * 2
    assert (trace.ooms.size.tolist(), trace.ooms.op.tolist()) == ([12345], [0])
    assert (texts(trace, kernels.name), kernels.op[0], kernels.stream[0]) == (["MatMul"], 0, 3)
    assert kernels.end_ns[0] - kernels.begin_ns[0] == 1000

    dump = Dump()
    for number in ("7", "8"):
        dump.add("SYSTEM", "STEP", number)
    assert load(dump).steps.number.tolist() == [7, 8]


def test_earlier_blocks_and_the_frees_made_up_at_exit(load):
    dump = Dump(used=5000)
    dump.free(64, 1000)
    dump.malloc(4096, 512)
    dump.add("FREE", "PTA", ptr=4096, size=512, shadow="true")
    blocks = load(dump).blocks
    assert blocks.size.tolist() == [1000, 512, 4000]
    assert (blocks.alloc_ns == BEFORE).tolist() == [True, False, True]
    assert (blocks.free_ns == NEVER).tolist() == [False, True, True]


def test_the_counter_gives_the_peak_when_rows_are_missing(tmp_path):
    dump = Dump()
    for ptr in (4096, 8192, 12288):
        dump.malloc(ptr, 1024)
    del dump.events[1]
    result = summary(write_csv(tmp_path / "dump", dump.rows()))
    assert result.devices["npu:0"].peak_allocated_bytes == 3072
    assert "rows are missing" in result.caveats[0]


def test_workspace_rows_labelled_pta_keep_their_own_counter(tmp_path):
    dump = Dump()
    for ptr in (4096, 8192):
        dump.malloc(ptr, 1024)
    dump.add("MALLOC", "PTA", ptr=2**30, size=512, used=512)
    dump.add("FREE", "PTA", ptr=2**30, size=512, used=0)
    dump.free(4096, 1024)
    result = summary(write_csv(tmp_path / "dump", dump.rows()))
    assert result.devices["npu:0"].by_category == {"unknown": 2048, "workspace": 512}
    assert not result.caveats


def test_a_block_in_a_pool_that_was_emptied_is_not_workspace(tmp_path):
    dump = Dump()
    dump.malloc(4096, 8192)
    dump.malloc(2**20, 4)
    dump.free(2**20, 4)
    dump.free(4096, 8192)
    for size in (8192, 512, 4096):
        dump.malloc(4096, size)
        dump.free(4096, size)
    dump.malloc(4096, 8192)
    dump.malloc(2**20, 1024)
    result = summary(write_csv(tmp_path / "dump", dump.rows()))
    assert result.devices["npu:0"].by_category == {"unknown": dump.peak}
    assert not result.caveats


def test_devices_can_share_an_address_in_a_dump_with_no_driver_rows(tmp_path):
    dump = Dump()
    for device, ptr, size, used in ((0, 4096, 64, 64), (1, 4096, 32, 32), (0, 8192, 16, 80)):
        dump.add("MALLOC", "PTA", ptr=ptr, device=device, size=size, used=used)
    trace = read(write_csv(tmp_path / "dump", dump.rows()))
    assert trace.blocks.free_ns.tolist() == [NEVER] * 3
    assert peaks(tmp_path / "dump") == {"npu:0": 80, "npu:1": 32}


def test_pools_add_up_unless_one_lies_inside_a_tensor(tmp_path):
    dump = Dump()
    dump.malloc(4096, 1024)
    dump.add("MALLOC", "ATB", ptr=4608, size=100)
    dump.add("MALLOC", "ATB", ptr=2**20, size=30)
    dump.add("MALLOC", "MINDSPORE", ptr=2**21, size=4)
    dump.add("SNAPSHOT", "SNAPSHOT", allocated=1, reserved=9)
    dump.add("SNAPSHOT", "SNAPSHOT", device=1, max_allocated=8, allocated=7, reserved=9)
    assert peaks(write_csv(tmp_path / "dump", dump.rows())) == {"npu:0": 1058, "npu:1": 7}


def test_driver_rows_are_the_blocks_of_a_device_without_a_pool(tmp_path):
    dump = Dump(device=3)
    dump.add("MALLOC", "HAL", ptr=4096, size=100)
    dump.add("FREE", "HAL", ptr=4096, size=0, device="N/A")
    dump.add("MALLOC", "HAL", ptr=8192, size=70)
    dump.add("MALLOC", "HAL", ptr=2**20, size=9, device="host")
    assert peaks(write_csv(tmp_path / "dump", dump.rows())) == {"npu:3": 100, "cpu": 9}


@pytest.mark.parametrize("expandable", [False, True])
def test_driver_rows_that_back_no_pool_are_kept_apart(load, expandable):
    dump = Dump()
    dump.add("MALLOC", "HAL", ptr=2**30, size=100)
    for page in range(2):
        dump.add("MALLOC", "HAL", ptr=2**40 + page * 2**20, size=2**20)
    for page in range(2):
        dump.malloc((2**44 if expandable else 2**40) + page * 2**20, 512)
    dump.add("MALLOC", "HAL", ptr=2**31, size=300, line=8)
    dump.free(2**44 if expandable else 2**40, 512)
    trace = load(dump)
    assert trace.driver_blocks.size.tolist() == [100, 300]
    assert trace.sites[trace.driver_blocks.site[1]].location.line == 8
    assert (trace.blocks.size.tolist(), len(trace.segments)) == ([512, 512], 0 if expandable else 2)


def test_a_folder_sums_processes_counts_copies_once_and_refuses_separate_runs(tmp_path):
    first, second, other = Dump(pid=1), Dump(pid=2), Dump(pid=3, device=1)
    for dump in (first, second, other):
        dump.malloc(4096, 512 * dump.pid)
        dump.op("START", "add")
        write_csv(tmp_path / f"run/device_{dump.pid}/dump/a.csv", dump.rows())
    write_tables(tmp_path / "run/same.db", {"memscope_dump": first.rows(as_json=True)})
    assert peaks(tmp_path) == {"npu:0": 1536, "npu:1": 1536}
    write_csv(tmp_path / "later.csv", random_dump(0, start_ns=EPOCH_NS + 10**12).rows())
    with pytest.raises(OpscopeError, match="separate runs"):
        read(tmp_path)


def test_a_dump_in_a_folder_that_cannot_be_read_is_named(tmp_path):
    write_csv(tmp_path / "device_0/dump/memscope_dump_1.csv", random_dump(0).rows())
    lost = write_csv(tmp_path / "device_1/dump/memscope_dump_1.csv", random_dump(1).rows()[1:])
    trace = read(tmp_path)
    assert not trace.complete
    assert f"{lost} is cut short, damaged or not saved as UTF-8: left out." in trace.caveats


def test_a_log_of_messages(tmp_path):
    log = tmp_path / "train.out"
    log.write_text(
        "loading\n" * 20_000
        + aten_messages("mul.Tensor", [(1000, 10)], [(2000, 10)])
        + aten_messages("t.default")
        + aten_messages("add_.Tensor", [(1008, 2)], [(2000, 10)], updated=[(2000, 10)])
        + aten_messages("sum.default", [(1000, 10)], [(2000, 1)])
    )
    trace = read(log)
    assert texts(trace, trace.ops.name) == [
        "aten::mul.Tensor",
        "aten::t",
        "aten::add_.Tensor",
        "aten::sum",
    ]
    assert trace.accesses.block.tolist() == [0, 1, 0, 1, 1, 0, 2]
    assert trace.accesses.offset.tolist() == [0, 0, 2, 0, 0, 0, 0]
    assert trace.accesses.role[2:5].tolist() == [Role.READ, Role.UPDATE, Role.UPDATE]
    assert trace.complete
    assert not trace.timed
    assert "allocations" not in trace.features
    assert peaks(log) == {"npu:0": 80}
    log.write_bytes(log.read_bytes()[:-100])
    assert not read(log).complete


def test_the_three_mark_check_sees_a_leak_outside_the_pools(tmp_path):
    dump = Dump()
    dump.add("MSTX", "Mark", "m")
    dump.add("MALLOC", "HAL", ptr=2**40, size=2**21)  # a segment, which stays cached
    dump.malloc(2**40, 512)
    dump.add("MALLOC", "HAL", ptr=2**30, size=300, line=8)
    dump.add("MSTX", "Mark", "m")
    dump.free(2**40, 512)
    dump.add("MSTX", "Mark", "m")
    (leak,) = report(write_csv(tmp_path / "dump", dump.rows()), "--leak-marks", "m")["findings"]
    assert (leak["kind"], leak["bytes"], leak["location"]["line"]) == ("leak", 300, 8)
