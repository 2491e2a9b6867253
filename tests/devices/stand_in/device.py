"""A real PrivateUse1 device, with a caching allocator that keeps a history as torch_npu's does."""

import ctypes
import functools
import mmap
import sys
import time
from collections import defaultdict, deque
from pathlib import Path

import torch

PAGE = 2 * 2**20
CAPACITY = 64 * 2**20
CONTEXT = 5 * 2**20


class Books:
    """One device's state, changed only by entries of a history."""

    def __init__(self):
        self.blocks = {}  # address: size
        self.segments = {}  # address: size, and whether it is a page of an expandable one
        self.level = self.peak = self.reserved = self.peak_reserved = 0
        self.history = None

    def apply(self, entry):
        action, address, size = entry["action"], entry.get("addr"), entry["size"]
        if action == "alloc":
            self.blocks[address] = size
            self.level += size
        elif action == "free_completed":
            self.level -= self.blocks.pop(address)
        elif action.startswith("segment"):
            mapped = "map" in action
            step = PAGE if mapped else size
            for start in range(address, address + size, step):
                if action in ("segment_alloc", "segment_map"):
                    self.segments[start] = step, mapped
                    self.reserved += step
                else:
                    self.reserved -= self.segments.pop(start)[0]
        self.peak = max(self.peak, self.level)
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        if self.history is not None:
            self.history.append(entry)

    def snapshot(self, index):
        segments = []
        for address, (size, mapped) in sorted(self.segments.items()):
            last = segments[-1] if segments else {}
            if mapped and last.get("is_expandable") and _end(last) == address:
                last["total_size"] += size
            else:
                shape = {"address": address, "total_size": size, "is_expandable": mapped}
                segments.append({"device": index, "stream": 0, "blocks": [], **shape})
        blocks = deque(sorted(self.blocks.items()))
        for segment in segments:
            position = segment["address"]
            while blocks and blocks[0][0] < _end(segment):
                address, size = blocks.popleft()
                segment["blocks"] += [
                    {"state": "inactive", "size": address - position, "requested_size": 1},
                    {"state": "active_allocated", "size": size, "requested_size": size},
                ]
                position = address + size
        return segments


def _end(segment):
    return segment["address"] + segment["total_size"]


class Allocator:
    """Gives a freed block to the next request of its size, so that addresses recur at once."""

    def __init__(self):
        self.devices = [Books(), Books()]
        self.observers = []
        self.lifetimes = []  # the truth: address, size, and the times of allocation and free
        self._live = {}
        self._memory = mmap.mmap(-1, CAPACITY)
        self._next = self._end = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self._cached = defaultdict(list)

    def allocate(self, size):
        rounded, books = _rounded(size), self.devices[0]
        if not self._cached[rounded]:
            if self._next + rounded > self._end:
                wanted, free = -(-rounded // PAGE) * PAGE, CAPACITY - books.reserved
                if wanted > free:
                    self._record("oom", None, rounded)
                    for observer in self.observers:
                        observer(0, wanted, CAPACITY, free)
                    return None
                self._record("segment_alloc", self._end, wanted)
                self._next, self._end = self._end, self._end + wanted
            self._cached[rounded].append(self._next)
            self._next += rounded
        address = self._cached[rounded].pop()
        self._record("alloc", address, size)
        self._live[address] = [address, size, time.monotonic_ns(), None]
        self.lifetimes.append(self._live[address])
        return address

    def free(self, address):
        size = self.devices[0].blocks[address]
        self._record("free_requested", address, size)
        self._record("free_completed", address, size)
        self._cached[_rounded(size)].append(address)
        self._live.pop(address)[3] = time.monotonic_ns()

    def _record(self, action, address, size):
        frames, frame = [], sys._getframe(1)
        while frame:
            code = frame.f_code
            if code.co_filename != __file__:
                frames.append(
                    {"filename": code.co_filename, "line": frame.f_lineno, "name": code.co_name}
                )
            frame = frame.f_back
        where = {"addr": address} if address else {}
        self.devices[0].apply(
            {"action": action, "size": size, "stream": 0, "frames": frames, **where}
        )


def _rounded(size):
    return -(-size // 512) * 512


@functools.cache
def backend():
    from opscope.capture.native.build import load_extension

    source = Path(__file__).with_name("backend.cpp")
    return load_extension("_test_device", source, "the test device", ["-O0"])


def install(name, module):
    """Make `name` a device of torch's. Gives its allocator."""
    allocator = Allocator()
    backend().install(allocator)
    torch.utils.rename_privateuse1_backend(name)
    torch._register_device_module(name, module)
    return allocator
