"""Write the files of Huawei's tools for a made-up job whose totals are known."""

import csv
import io
import json
import random
import sqlite3
from contextlib import closing
from pathlib import Path

EPOCH_NS = 1_764_000_000_123_456_000
DUMP_HEADER = [
    *("ID", "Event", "Event Type", "Name", "Timestamp(ns)", "Process Id", "Thread Id"),
    *("Device Id", "Ptr", "Attr", "Call Stack(Python)", "Call Stack(C)"),
]
STACK = "/opt/msmemscope/aten_collection.py(9): __torch_dispatch__\n/job/训练.py({}): main\n"


def csv_text(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return text.getvalue()


def write_csv(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(csv_text(rows), "utf-8")
    return path


def write_tables(path, tables):
    """`tables` maps a name to its rows, the first of them the column names."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("PRAGMA page_size = 1024")
        database.execute("PRAGMA synchronous = OFF")
        for name, (header, *_) in tables.items():
            database.execute(f"CREATE TABLE {name} ({', '.join(map(json.dumps, header))})")
        for name, (header, *rows) in tables.items():
            database.executemany(f"INSERT INTO {name} VALUES ({','.join('?' * len(header))})", rows)
    return path


class Dump:
    """Rows of an msMemScope dump, a microsecond apart."""

    def __init__(self, pid=7, device=0, start_ns=EPOCH_NS, used=0):
        self.pid, self.device, self.now, self.used, self.peak = pid, device, start_ns, used, used
        self.events = []

    def add(self, event, kind, name="N/A", ptr=None, line=0, thread=1, device=None, **attributes):
        self.now += 1000
        device = self.device if device is None else device
        place = [self.now, self.pid, thread, device, "N/A" if ptr is None else hex(ptr)]
        stack = STACK.format(line) if line else ""
        self.events.append([len(self.events), event, kind, name, *place, attributes, stack, ""])

    def malloc(self, ptr, size, **more):
        self.used += size
        self.peak = max(self.peak, self.used)
        self.add("MALLOC", "PTA", ptr=ptr, size=size, total=2**21, used=self.used, **more)

    def free(self, ptr, size, **more):
        self.used -= size
        self.add("FREE", "PTA", ptr=ptr, size=size, total=2**21, used=self.used, **more)

    def op(self, edge, name, **more):
        self.add("OP_LAUNCH", f"ATEN_{edge}", f"torch._ops.aten.{name}", **more)

    def rows(self, as_json=False):
        def attr(values):
            if as_json:
                return json.dumps({key: str(value) for key, value in values.items()})
            return "{" + ",".join(f"{key}:{value}" for key, value in values.items()) + "}"

        return [DUMP_HEADER] + [[*e[:9], attr(e[9]) if e[9] else "", *e[10:]] for e in self.events]


def random_dump(seed, operators=40, **options):
    """A pool that reuses addresses, inside one driver allocation."""
    chance, dump, live = random.Random(seed), Dump(**options), {}
    dump.add("MALLOC", "HAL", ptr=2**44, size=2**21)
    for index in range(operators):
        ptr = 2**44 + 2**16 * chance.randrange(12)
        if ptr in live:
            dump.free(ptr, live.pop(ptr))
        live[ptr] = 512 * chance.randrange(1, 100)
        dump.op("START", "mul.Tensor")
        dump.malloc(ptr, live[ptr], line=1 + index % 3)
        dump.add("ACCESS", "WRITE", ptr=ptr, size=8, dtype="torch.int8", shape="torch.Size([2, 4])")
        dump.op("END", "mul.Tensor")
    return dump


def aten_messages(name, inputs=(), outputs=(), updated=()):
    """Each tensor is an address and a number of float32 elements."""
    name = f"name=torch._ops.aten.{name}"
    lines = [f"memscope-aten-b: {name}"]
    groups = (inputs, "False", "False"), (updated, "True", "False"), (outputs, "True", "True")
    for tensors, write, output in groups:
        lines += [
            f"memscope-aten-ac:ptr={ptr};is_write={write};is_read={write == 'False'};"
            f"is_output={output};{name};shape=torch.Size([{count}]);dtype=torch.float32;"
            f"tensor_size={4 * count};device=npu:0"
            for ptr, count in tensors
        ]
    return "".join(f"[INFO] {line}\n" for line in [*lines, f"memscope-aten-e: {name}"])


def us(time_ns):
    return f"{time_ns // 1000}.{time_ns % 1000:03}"


class Profile:
    """One step in which each operator allocates a block and launches a kernel."""

    OPENING = 3 * 2**20

    def __init__(self, seed=0, operators=12, device=0, start_ns=EPOCH_NS):
        chance = random.Random(seed)
        self.device, self.start = device, start_ns
        self.begins = [start_ns + 10**7 * (i + 1) + chance.randrange(999) for i in range(operators)]
        self.durations = [chance.randrange(1000, 4 * 10**6) for _ in self.begins]
        self.sizes = [512 * chance.randrange(1, 5000) for _ in self.begins]
        self.end = self.begins[-1] + 10**7
        self.kernel_time_ns = sum(self.durations)
        # Every second block is freed before the next is allocated.
        self.levels, self.blocks, level = [], [], self.OPENING
        for index, (begin, size) in enumerate(zip(self.begins, self.sizes, strict=True)):
            level += size
            self.levels.append((begin + 100, level))
            self.blocks.append((size, begin + 100, begin + 10**6 if index % 2 else None, level))
            if index % 2:
                level -= size
                self.levels.append((begin + 10**6, level))
        self.peak = max(level for _, level in self.levels)

    def kernel_rows(self):
        header = ["Step Id", "Stream ID", "Name", "Type", "Accelerator Core", "Start Time(us)"]
        rows = [[*header, "Duration(us)", "Input Shapes", "Block Dim"]]
        for begin, duration in zip(self.begins, self.durations, strict=True):
            start = us(begin + 5001) + "\t"
            rows.append([4, 2, "矩阵乘_Mul", "Mul", "AI_CORE", start, us(duration), '"1,024;2"', 8])
        return [
            *rows,
            [4, "N/A", "hcom_allReduce__1", "N/A", "HCCL", us(self.end), "7.5", "N/A", 0],
        ]

    def level_rows(self):
        rows = [["Component", "Timestamp(us)", "Total Allocated(MB)", "Total Reserved(MB)"]]
        for time, level in self.levels:
            rows.append(["PTA", us(time) + "\t", level / 2**20, 64.0])
            rows.append(["PTA+GE", us(time) + "\t", level / 2**20 + 5, 70.0])
        rows.append(["APP", us(self.start), "", 99.5])
        return [[*row, f"NPU:{self.device}" if i else "Device Type"] for i, row in enumerate(rows)]

    def block_rows(self):
        header = ["Name", "Size(KB)", "Allocation Time(us)", "Release Time(us)"]
        rows = [[*header, "Allocation Total Allocated(MB)", "Device Type"]]
        for size, begin, end, level in self.blocks:
            times = [us(begin), us(end) if end else ""]
            rows.append(["aten::empty", size / 1024, *times, level / 2**20, f"NPU:{self.device}"])
        return [*rows, ["cann::Mul", 5120.0, us(self.start), "", 5.0, f"NPU:{self.device}"]]

    def spans(self):
        yield "ProfilerStep#4", self.start, self.end, ""
        for line, begin in enumerate(self.begins, 1):
            yield "aten::mul", begin, begin + 900, f"/job/train.py({line}): main"
            yield "aten::empty", begin + 50, begin + 150, ""
            yield "aclnnMul", begin + 200, begin + 800, ""

    def timeline(self):
        def event(phase, name, pid, tid, begin, **more):
            return {"ph": phase, "name": name, "pid": pid, "tid": tid, "ts": us(begin), **more}

        npu, hccl = (9 << 10) + (13 << 5) + self.device, (9 << 10) + (15 << 5) + self.device
        events = [
            event("X", name, 9, 9, b, dur=(e - b) / 1000, cat="cpu_op", args={"Call stack": stack})
            for name, b, e, stack in self.spans()
        ]
        for begin, duration in zip(self.begins, self.durations, strict=True):
            task, flow = {"Task Type": "AI_CORE"}, {"cat": "async_npu", "id": begin}
            events += [
                event("X", "矩阵乘_Mul", npu, 2, begin + 5001, dur=duration / 1000, args=task),
                event("X", "EVENT_WAIT", npu, 2, begin, dur=3, args={"Task Type": "Other"}),
                event("X", "Computing", 77, 0, begin + 5001, dur=duration / 1000),
                event("s", "torch_to_npu", 9, 9, begin + 200, **flow),
                event("f", "torch_to_npu", npu, 2, begin + 5001, **flow),
            ]
        events.append(event("X", "hcom_allReduce__1", hccl, 0, self.end, dur=7.5))
        events.append(event("X", "Notify_Wait", hccl, 1, self.end, dur=7))
        names = {npu: "Ascend Hardware", hccl: "HCCL", 77: "Overlap Analysis"}
        events += [event("M", "process_name", p, 0, 0, args={"name": n}) for p, n in names.items()]
        events.append(event("M", "thread_name", hccl, 0, 0, args={"name": "Group 0 Communication"}))
        return json.dumps(events)

    def tables(self, rank=0):
        strings = {}

        def text(value):
            return strings.setdefault(value, len(strings))

        api = [["startNs", "endNs", "globalTid", "connectionId", "name", "callchainId", "type"]]
        chains = [["id", "stack", "stackDepth"]]
        for name, begin, end, stack in self.spans():
            connection = begin - 200 if name == "aclnnMul" else None
            api.append([str(begin), str(end), 9 << 32 | 9, connection, text(name), begin, 50001])
            chains += [[begin, text(stack), 0]] if stack else []
        tasks = [["startNs", "endNs", "deviceId", "streamId", "connectionId", "globalTaskId"]]
        for i, (begin, duration) in enumerate(zip(self.begins, self.durations, strict=True)):
            tasks.append([begin + 5001, begin + 5001 + duration, self.device, 2, 100 + i, i])
        tasks.append([self.start, self.end, self.device, 2, 5, 10**6])  # a wait
        count = range(len(self.begins))
        tables = {
            "TASK": tasks,
            "COMPUTE_TASK_INFO": [
                ["name", "globalTaskId"],
                *([text("矩阵乘_Mul"), i] for i in count),
            ],
            "COMMUNICATION_OP": [
                ["opName", "startNs", "endNs"],
                [text("hcom_allReduce__1"), self.end, self.end + 7500],
            ],
            "PYTORCH_API": api,
            "PYTORCH_CALLCHAINS": chains,
            "CONNECTION_IDS": [["id", "connectionId"], *([self.begins[i], 100 + i] for i in count)],
            "MEMORY_RECORD": [
                ["component", "timestamp", "totalAllocated", "totalReserved", "deviceId"],
                *([text("PTA"), time, level, 2**26, self.device] for time, level in self.levels),
            ],
            "OP_MEMORY": [
                ["name", "size", "allocationTime", "releaseTime", "deviceId"],
                *([text("aten::empty"), *block[:3], self.device] for block in self.blocks),
            ],
            "STEP_TIME": [["id", "startNs", "endNs"], [4, self.start, self.end]],
            "RANK_DEVICE_MAP": [["rankId", "deviceId"], [rank, self.device]],
        }
        return {"STRING_IDS": [["id", "value"], *([i, s] for s, i in strings.items())], **tables}

    def write(self, folder, rank=0, text=True, database=False):
        output = Path(folder, "ASCEND_PROFILER_OUTPUT")
        output.mkdir(parents=True)
        Path(folder, f"profiler_info_{rank}.json").write_text("{}")
        if text:
            write_csv(output / "kernel_details.csv", self.kernel_rows())
            write_csv(output / "memory_record.csv", self.level_rows())
            write_csv(output / "operator_memory.csv", self.block_rows())
            (output / "trace_view.json").write_text(self.timeline())
        if database:
            write_tables(output / f"ascend_pytorch_profiler_{rank}.db", self.tables(rank))
        return folder
