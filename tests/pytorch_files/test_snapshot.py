import gzip
import json
import os
import pickle
import random

import pytest
from support import cli_here

from opscope.analysis.fragmentation.oom_causes import explain_oom
from opscope.analysis.options import Options
from opscope.analysis.summary import summarise
from opscope.common.errors import OpscopeError
from opscope.formats.registry import read

MIB = 2**20


def frames(line):
    return [
        {"filename": "??", "line": 0, "name": "c10::cuda::malloc"},
        {
            "filename": "C:\\env\\Lib\\site-packages\\torch\\nn\\functional.py",
            "line": 9,
            "name": "f",
        },
        {"filename": "train.py", "line": line, "name": "main"},
    ]


class Allocator:
    """A small caching allocator that keeps its own totals, to check the reader against."""

    def __init__(self):
        self.segments, self.blocks, self.entries, self.levels = {}, {}, [], []
        self.top = 2**40

    def log(self, action, address, size, line=1, **more):
        time = 1_700_000_000_000_000 + len(self.entries) // 3
        entry = {"action": action, "addr": address, "size": size, "stream": 0, "time_us": time}
        self.entries.append(entry | {"frames": frames(line)} | more)
        allocated = sum(size for size, _ in self.blocks.values())
        self.levels.append((allocated, sum(self.segments.values())))

    def layout(self, start):
        """(address, rounded size, whether it is in use) of each part of a segment."""
        position, end = start, start + self.segments[start]
        for address in sorted(a for a in self.blocks if start <= a < end):
            if address > position:
                yield position, address - position, False
            position = address + -(-self.blocks[address][0] // 512) * 512
            yield address, position - address, True
        if position < end:
            yield position, end - position, False

    def alloc(self, size, line=1, at=None):
        parts = [part for start in self.segments for part in self.layout(start)]
        at = at or next((a for a, room, used in parts if not used and room >= size), None)
        if at is None:
            at, room = self.top, -(-size // (2 * MIB)) * 2 * MIB
            self.top += room
            self.segments[at] = room
            self.log("segment_alloc", at, room, line)
        self.blocks[at] = size, line
        self.log("alloc", at, size, line)
        return at

    def free(self, address):
        self.log("free_requested", address, self.blocks[address][0])
        self.log("free_completed", address, self.blocks.pop(address)[0])

    def empty_cache(self):
        for start in list(self.segments):
            if not any(used for _, _, used in self.layout(start)):
                self.log("segment_free", start, self.segments.pop(start))

    def snapshot(self, first=0):
        def block(address, size, used):
            requested, line = self.blocks[address] if used else (size, 0)
            state = "active_allocated" if used else "inactive"
            known = {"requested_size": requested, "frames": frames(line) if used else []}
            return {"address": address, "size": size, "state": state} | known

        segments = [
            {"device": 0, "address": start, "total_size": size, "stream": 0}
            | {"segment_pool_id": (0, 0), "blocks": [block(*part) for part in self.layout(start)]}
            for start, size in self.segments.items()
        ]
        return {"segments": segments, "device_traces": [self.entries[first:]]}


def busy(rng, actions=40):
    allocator = Allocator()
    allocator.alloc(100)
    for _ in range(actions):
        choice = rng.random()
        if choice < 0.55 or len(allocator.blocks) < 2:
            allocator.alloc(rng.randrange(1, 5 * MIB), rng.randrange(1, 6))
        elif choice < 0.9:
            allocator.free(rng.choice(list(allocator.blocks)))
        else:
            allocator.empty_cache()
    return allocator


def save(folder, value, protocol=4):
    path = folder / "snapshot"
    path.write_bytes(value if isinstance(value, bytes) else pickle.dumps(value, protocol))
    return path


def analyse(folder, value, protocol=4):
    return summarise(read(save(folder, value, protocol)), Options())


def fragmentation(result):
    return [finding for finding in result.findings if finding.kind == "fragmentation"]


@pytest.mark.parametrize("seed", range(18))
def test_any_window_of_the_ring_buffer_gives_the_allocators_own_peaks(tmp_path, seed):
    rng = random.Random(seed)
    allocator = busy(rng)
    first = rng.randrange(1, len(allocator.entries))
    result = analyse(tmp_path, allocator.snapshot(first), protocol=seed % 6)
    device, levels = result.devices["cuda:0"], allocator.levels[first - 1 :]
    assert device.peak_allocated_bytes == max(allocated for allocated, _ in levels)
    assert device.peak_reserved_bytes == max(reserved for _, reserved in levels)
    assert device.final_allocated_bytes == levels[-1][0]
    actions = [entry["action"] for entry in allocator.entries[first:]]
    assert result.counts.allocations == actions.count("alloc")
    assert result.counts.frees == actions.count("free_completed")
    assert {line.file for line in device.by_line} <= {"train.py", ""}
    assert not any("disagree" in caveat for caveat in result.caveats)


def test_old_blocks_in_a_bare_gzipped_list_from_an_npu(tmp_path):
    stack = ({"filename": "/x/site-packages/torch_npu/a.py", "line": 1, "name": "f"}, *frames(7))
    blocks = [
        {"size": 1024, "state": "inactive", "history": [{"real_size": 9, "frames": frames(3)}]},
        {
            "size": 512,
            "state": "active_pending_free",
            "history": [{"real_size": 400, "frames": stack}],
        },
    ]
    segments = [{"device": 2, "address": 4096, "total_size": 1536, "blocks": blocks}]
    path = save(tmp_path, gzip.compress(pickle.dumps(segments)))
    assert read(path).blocks.address.tolist() == [5120]
    (line,) = json.loads(cli_here("report", path, "--json").stdout)["devices"]["npu:2"]["by_line"]
    assert (line["file"], line["line"], line["bytes"]) == ("train.py", 7, 400)


def test_an_unmap_can_split_and_span_mapped_ranges(tmp_path):
    actions = [("segment_map", 20, 20), ("segment_map", 40, 20), ("segment_unmap", 10, 40)]
    entries = [{"action": a, "addr": at * MIB, "size": size * MIB} for a, at, size in actions]
    segments = [
        {"address": at * MIB, "total_size": 10 * MIB, "is_expandable": True, "blocks": []}
        for at in (0, 50)
    ]
    trace = read(save(tmp_path, {"segments": segments, "device_traces": [entries]}))
    table = trace.segments
    live = [table.size[(table.alloc_ns <= t) & (t < table.free_ns)].sum() // MIB for t in range(4)]
    assert live == [20, 40, 60, 20]
    assert not trace.timed


@pytest.mark.parametrize(
    ("names", "numbers", "source"),
    [
        (["ProfilerStep#4", "ProfilerStep#5"], [4, 5], "profiler"),
        (["Optimizer.step#SGD.step"] * 3, [0, 1, 2], "optimizer"),
    ],
)
def test_steps_come_from_annotations(tmp_path, names, numbers, source):
    snapshot = busy(random.Random(0)).snapshot()
    start = snapshot["device_traces"][0][0]["time_us"]
    snapshot["external_annotations"] = [
        {"name": name, "stage": stage, "device": 0, "time_us": start + 4 * n + offset}
        for n, name in enumerate([*names, "eval"])
        for offset, stage in enumerate(["START", "END"])
    ]
    trace = read(save(tmp_path, snapshot))
    assert trace.steps.number.tolist() == numbers
    assert trace.processes[0].step_source == source
    assert [trace.strings[name] for name in trace.marks.name] == ["eval"]


def test_a_class_is_refused_and_never_called(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for protocol in range(6):
        path = save(tmp_path, {"segments": [Payload()]}, protocol)
        with pytest.raises(OpscopeError, match=r"names \w+\.mkdir"):
            read(path)
    assert len(cli_here("report", path, status=2).stderr.splitlines()) == 1
    assert not (tmp_path / "ran").exists()


def repeated_lists():
    segment = {"address": 0, "total_size": 0, "blocks": [{"size": 0, "state": "inactive"}] * 10**4}
    return pickle.dumps([segment] * 10**4)


@pytest.mark.parametrize(
    "content",
    [
        b"\x80\x04}r\xff\xff\xff\x7f.",
        b"\x80\x05\x96" + (2**40).to_bytes(8, "little") + b".",
        b"\x80\x04\x8e" + (2**40).to_bytes(8, "little") + b".",
        b"\x80\x04})" + b"\x85" * 10**5 + b"Ns.",
        b"\x80\x04})" + b"2\x86" * 200 + b"Ns.",
        b"\x80\x04" + b"]" * 10**5 + b"a" * (10**5 - 1) + b".",
        repeated_lists(),
        pickle.dumps({"weights": [1.0]}),
    ],
    ids=["memo", "bytearray", "bytes", "deep key", "wide key", "deep list", "repeats", "other"],
)
def test_small_pickles_that_would_cost_much_are_refused(tmp_path, content):
    with pytest.raises(OpscopeError):
        read(save(tmp_path, content))


def test_a_cut_file_gives_a_lower_bound_marked_incomplete(tmp_path):
    rng = random.Random(1)
    allocator = busy(rng, 25)
    content = pickle.dumps(allocator.snapshot())
    peak, allocations = max(allocator.levels)[0], []
    for cut in [*sorted(rng.sample(range(40, len(content)), 80)), len(content) - 1]:
        result = analyse(tmp_path, content[:cut])
        assert not result.source.complete
        assert all(device.peak_allocated_bytes <= peak for device in result.devices.values())
        allocations.append(result.counts.allocations)
    assert allocations == sorted(allocations)
    assert allocations[-1] >= sum(e["action"] == "alloc" for e in allocator.entries) - 1


def test_mutations_give_a_consistent_report_or_one_line(tmp_path):
    rng = random.Random(2)
    content, refused = pickle.dumps(busy(rng, 12).snapshot()), 0
    for _ in range(300):
        mutant = bytearray(content)
        mutant[rng.randrange(len(mutant))] = rng.randrange(256)
        try:
            result = analyse(tmp_path, bytes(mutant))
        except OpscopeError as error:
            assert "\n" not in str(error)
            refused += 1
            continue
        for device in result.devices.values():
            assert sum(line.bytes for line in device.by_line) == device.peak_allocated_bytes
    assert 0 < refused < 300


def pinned(segments=8):
    """Segments of 64 MiB, each emptied but for 2 MiB in its middle."""
    allocator = Allocator()
    for start in [allocator.alloc(64 * MIB, line=10) for _ in range(segments)]:
        allocator.free(start)
        allocator.alloc(2 * MIB, line=20, at=start + 40 * MIB)
    return allocator


def test_small_blocks_that_make_the_cache_grow_are_named(tmp_path):
    allocator = pinned()
    allocator.alloc(400 * MIB, line=30)
    (finding,) = fragmentation(analyse(tmp_path, allocator.snapshot()))
    assert (finding.severity, finding.location.line) == ("advice", 20)
    assert finding.bytes == 400 * MIB  # 912 reserved, where 512 was once allocated
    assert finding.evidence["pinned_segments"] == len(finding.blocks) == 8


def test_the_state_alone_shows_pinned_segments(tmp_path):
    (finding,) = fragmentation(analyse(tmp_path, pinned().snapshot()["segments"]))
    assert (finding.bytes, finding.location.line) == (8 * 62 * MIB, 20)
    assert finding.evidence["largest_free_gap_bytes"] == 40 * MIB


def test_healthy_caches_are_quiet(tmp_path):
    assert not fragmentation(analyse(tmp_path, pinned().snapshot()))  # pinned, at no cost
    allocator = Allocator()
    allocator.alloc(2 * MIB)
    for size in (100, 200, 300):  # free segments pile up, but all can be released
        allocator.free(allocator.alloc(size * MIB))
    assert not fragmentation(analyse(tmp_path, allocator.snapshot()))
    segments = [s | {"is_expandable": True} for s in pinned().snapshot()["segments"]]
    assert not fragmentation(analyse(tmp_path, segments))


@pytest.mark.parametrize(("request_mib", "fragmented"), [(100, True), (600, False)])
def test_an_oom_is_told_fragmented_or_exhausted(tmp_path, request_mib, fragmented):
    allocator = pinned()
    allocator.log("oom", 0, request_mib * MIB, line=40, device_free=3 * MIB)
    for address in list(allocator.blocks):  # unwinding frees them before the snapshot
        allocator.free(address)
    trace = read(save(tmp_path, allocator.snapshot()))
    cause = explain_oom(trace, 0)
    assert cause.fragmented == fragmented
    assert (cause.allocated, cause.reserved, cause.largest_gap) == (16 * MIB, 512 * MIB, 40 * MIB)
    assert trace.sites[trace.ooms.site[0]].location.line == 40
    assert len(fragmentation(summarise(trace, Options()))) == fragmented


def test_an_oom_under_a_cap_or_without_segments(tmp_path):
    allocator = Allocator()
    allocator.log("oom", 0, MIB, device_free=0)
    allocator.alloc(64 * MIB)
    allocator.log("oom", 0, 8 * MIB, device_free=2**33)
    trace = read(save(tmp_path, allocator.snapshot()))
    assert explain_oom(trace, 0) is None
    cause = explain_oom(trace, 1)
    assert cause.capped and not cause.fragmented and "exhausted" not in cause.message


def test_a_driver_that_refuses_its_last_bytes_is_no_cap(tmp_path):
    allocator = Allocator()
    allocator.alloc(64 * MIB)
    allocator.log("oom", 0, 2 * MIB, device_free=23 * MIB)
    assert "exhausted" in explain_oom(read(save(tmp_path, allocator.snapshot())), 0).message


@pytest.mark.parametrize("named_in", ["entries", "segments"])
def test_a_private_pools_idle_bytes_are_not_fragmentation(tmp_path, named_in):
    allocator = pinned()
    allocator.log("oom", 0, 100 * MIB, device_free=3 * MIB)
    snapshot = allocator.snapshot()
    for segment in snapshot["segments"]:
        segment["segment_pool_id"] = (0, 1)
    if named_in == "entries":  # and the pool has gone by the time of the snapshot
        for entry in allocator.entries[:-1]:
            entry["pool_id"] = (0, 1)
        snapshot["segments"] = []
    (oom,) = analyse(tmp_path, snapshot).findings
    assert "496.0 MiB lay idle in private pools" in oom.message and "MemPools" in oom.remedy
    assert not fragmentation(analyse(tmp_path, snapshot["segments"]))

    allocator.entries[-1]["pool_id"] = (0, 1)  # the pool's own request could have used them
    assert explain_oom(read(save(tmp_path, snapshot)), 0).fragmented
    allocator.entries[-1]["pool_id"] = (2, 0)
    assert "made in a private pool" in explain_oom(read(save(tmp_path, snapshot)), 0).message


def test_a_workspace_is_known_by_its_native_frames(tmp_path):
    allocator = Allocator()
    allocator.alloc(32 * MIB, line=5)
    allocator.alloc(32 * MIB, line=5)
    maker = {"filename": "??", "line": 0, "name": "at::cuda::getCurrentCUDABlasHandle()"}
    allocator.entries[-1]["frames"].insert(1, maker)
    device = analyse(tmp_path, allocator.snapshot()).devices["cuda:0"]
    assert device.by_category["workspace"] == 32 * MIB
    assert {(line.file, line.bytes // MIB) for line in device.by_line} == {
        ("train.py", 32),
        ("<cuBLAS workspace>", 32),
    }
