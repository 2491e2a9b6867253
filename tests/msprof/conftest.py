"""Write raw collections field by field with `struct`, sharing nothing with the reader."""

import json
import struct
from collections import defaultdict

import pytest

EPOCH_NS = 1_750_000_000_000_000_000
HOST_ORIGIN, DEVICE_ORIGIN = 5_000_000_000, 900_000_000


class Collection:
    """Times are microseconds since the start. The host counts 100 ticks in one, a device 50."""

    def __init__(self, folder, platform=5, expanded=False, driver=467992, level=1, rank=-1):
        self.folder, self.platform, self.expanded = folder, platform, expanded
        self.driver, self.level, self.rank = driver, level, rank
        self.files, self.hashes, self.devices = defaultdict(bytearray), {}, {0}

    @staticmethod
    def ns(us):
        return EPOCH_NS + us * 1000

    def _hash(self, name):
        return self.hashes.setdefault(name, 2**64 - 1 - len(self.hashes)) if name else 0

    def _host(self, stem, size, level, kind, us, payload, thread=7):
        head = struct.pack("<HHIIIQ", 0x5A5A, level, kind, thread, 0, HOST_ORIGIN + us * 100)
        self.files[f"host/data/aging.{stem}"] += (head + payload).ljust(size, b"\0")

    def call(self, begin, end, name="", level=10000, kind=5, thread=7):
        payload = struct.pack("<QQ", HOST_ORIGIN + end * 100, self._hash(name))
        self._host("api_event.data", 40, level, kind, begin, payload, thread)

    def node(self, us, name, op_type):
        payload = struct.pack("<QIQ", self._hash(name), 0, self._hash(op_type))
        self._host("compact.node_basic_info", 64, 10000, 0, us, payload)

    def contexts(self, us, name, ids):
        payload = struct.pack(f"<QI{len(ids)}I", self._hash(name), len(ids), *ids)
        self._host("additional.context_id_info", 256, 10000, 4, us, payload)

    def task(self, us, stream, task_id, kind=0, name="", device=0, thread=7):
        payload = struct.pack("<HHIQQ", device, stream, task_id, kind, self._hash(name))
        self._host("compact.task_track", 64, 5000, 802, us, payload, thread)

    def run(self, begin, end, stream, task_id, context=None, device=0):
        self.devices.add(device)
        for function, us in enumerate((begin, end)):
            ticks = DEVICE_ORIGIN + us * 50
            if self.platform in (15, 16):
                log, record = "stars_soc", struct.pack("<HHIQ16x", function, 0x6BD3, task_id, ticks)
            elif self.platform <= 4:
                fields = (function | 0x50, 0x6BD3, task_id, ticks, stream | 0x800)
                log, record = "hwts", struct.pack("<BxH2xHQI44x", *fields)
            else:
                head = function + (0 if context is None else 34) | 9 << 6
                fields = (head, 0x6BD3, *self._pack(stream, task_id), ticks, context or 0)
                log, record = "stars_soc", struct.pack("<4HQ2xH44x", *fields)
            self.files[f"device_{device}/data/{log}.data.{device}"] += record

    def _pack(self, stream, task_id):
        """Take turns among the ways that each packing has."""
        if self.expanded and task_id % 2:
            return 0x8000 | task_id & 0x7FFF, task_id & 0x8000 | stream
        if not self.expanded and task_id % 3 == 1:
            return task_id & 0xE000 | 0x1000 | stream, task_id & 0x1FFF
        if not self.expanded and task_id % 3 == 2:
            return 0x2000 | task_id & 0x0FFF, task_id & 0xF000 | stream
        return stream, task_id

    def flip(self, us, stream, task_id, number, device=0):
        self.task(us, stream, task_id | number << 16, kind=98, device=device)
        fields = (14, 40, DEVICE_ORIGIN + (us + 20) * 50, stream, number, task_id)
        record = struct.pack("<xBH4xQHH2xH16x", *fields)
        self.files[f"device_{device}/data/ts_track.data.{device}"] += record

    def kernel(self, us, name, stream, task_id, duration=5, device=0):
        """A launch that submits one task, which runs 20 us later. Gives what a reader must find."""
        self.call(us, us + 3, name)
        self.task(us + 1, stream, task_id, device=device)
        self.run(us + 21, us + 21 + duration, stream, task_id, device=device)
        return name, f"npu:{device}", stream, task_id, self.ns(us + 21), duration * 1000

    def write(self, slice_bytes=1 << 20, markers=True):
        lines = "".join(f"{key}:{name}\n" for name, key in self.hashes.items())
        streams = self.files | {"host/data/unaging.additional.hash_dic": lines.encode()}
        files = {}
        for stem, data in streams.items():
            for number, start in enumerate(range(0, len(data), slice_bytes)):
                files[f"{stem}.slice_{number}"] = bytes(data[start : start + slice_bytes])
        files["host/data/unaging.additional.type_info_dic.slice_0"] = b"20000_9:aclrtLaunchKernel\n"
        if self.expanded:
            record = struct.pack("<HHI16xB39x", 0x5A5A, 5000, 804, 1)
            files["host/data/unaging.compact.expand_stream_spec.slice_0"] = record
        for side, suffix in [("host", ""), *((f"device_{n}", f".{n}") for n in self.devices)]:
            for name, content in self._metadata().items():
                text = content if isinstance(content, str) else json.dumps(content)
                files[f"{side}/{name}{'' if name == 'sample.json' else suffix}"] = text.encode()
        for name, data in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_bytes(data)
            if markers:
                (self.folder / f"{name}.done").write_text(f"filesize:{len(data)}\n")
        return self.folder

    def _metadata(self):
        begin_us = EPOCH_NS // 1000
        return {
            "info.json": {
                "platform_version": str(self.platform),
                "drvVersion": self.driver,
                "pid": "4242",
                "rank_id": self.rank,
                "CPU": [{"Frequency": "100.000000"}],
                "DeviceInfo": [{"hwts_frequency": "50"}],
            },
            "sample.json": {"prof_level": f"level{self.level}"},
            "start_info": {"collectionTimeBegin": str(begin_us), "clockMonotonicRaw": "7000000"},
            "end_info": {"collectionTimeEnd": str(begin_us + 10**7)},
            "host_start.log": f"[Host]\nclock_monotonic_raw: 7000000\ncntvct: {HOST_ORIGIN}\n",
            "dev_start.log": f"cntvct: {DEVICE_ORIGIN}\n",
        }


@pytest.fixture
def collection(tmp_path):
    """Makes a new, empty collection at each call."""
    made = []

    def make(**options):
        made.append(Collection(tmp_path / f"PROF_{len(made):06}", **options))
        return made[-1]

    return make
