"""Measure this process's host memory, kind by kind."""

from __future__ import annotations

import sys
import time
from types import FrameType
from typing import Any, NamedTuple

from opscope.capture.host import system
from opscope.capture.session import Session
from opscope.common.paths import Owner, owner
from opscope.log.host import Sample

_LIMITS_NS = 1_000_000_000  # the cgroup and the machine are asked no more often
_PRIVATE_SHARE = 0.005  # of a forked process's CPU time may go to counting its own pages
_NUMPY_CORES = ("numpy._core._multiarray_umath", "numpy.core._multiarray_umath")
_PINNING_BACKENDS = ("torch.cuda", "torch_npu.npu")
_LOADERS = ("<frozen importlib._bootstrap>", "_dynamo/convert_frame.py", "_inductor/compile_fx.py")


class Counters(NamedTuple):
    allocations: int
    tensors: int
    borrowed: int  # tensors over memory that torch did not allocate, such as NumPy's
    numpy: int
    large_objects: int
    arenas: int  # where Python keeps its small objects
    malloc_used: int
    malloc_free: int

    @property
    def python(self) -> int:
        return self.large_objects + self.arenas


forked_earlier = False  # `opscope attach` sets it, in a fork of a process that it also records


class Meter:
    def __init__(self, session: Session) -> None:
        self._engine: Any = session.engine
        self._forked = session.forked or forked_earlier
        self._just_forked = session.forked
        self._cgroup = system.find_cgroup()
        self._limits: dict[str, int] = {}
        self._limits_ns = self._warm_up = 0
        self._allocated: int | None = None
        self._code_loaded: tuple[int, int] | None = None
        self._counting_arrays = False
        # Whole arenas are too coarse to follow growth by, once there is some to follow.
        self._exact = False
        self._mappings = self._most_mapped = self._anonymous = 0
        self._inherited: int | None = None  # the anonymous bytes that it shares with its parent
        self._private_due = 0.0
        self.loading_code = False  # whether the last sample was taken in an import or a compile

    def counters(self) -> Counters:
        return Counters._make(self._engine.host_counters())

    def native_bytes(self, counters: Counters) -> int:
        """What is neither a tensor, an array nor a Python object, from an arbitrary base."""
        known = counters.malloc_free + counters.tensors + counters.numpy + counters.python
        return system.data_bytes() - known

    def sample(self, steps: int, thorough: bool = False) -> Sample:
        self._count_arrays()
        now, counters, resident = self._engine.now(), self.counters(), system.resident_memory()
        if thorough or now - self._limits_ns > _LIMITS_NS:
            self._limits, self._limits_ns = system.limits(self._cgroup), now
        allocated = self._measure_allocated(counters, resident.get("anonymous", 0))
        if self._has_loaded_code() and self._allocated is not None:
            self._warm_up += allocated - self._allocated
        self._allocated = allocated
        return Sample(
            now,
            **resident,
            **self._limits,
            private=self._private(resident, thorough) if self._forked and resident else -1,
            tensors=max(counters.tensors, 0),
            numpy=counters.numpy,
            python=max(counters.python, 0),
            pinned=_pinned_bytes(),
            malloc_free=counters.malloc_free,
            allocated=allocated,
            warm_up=self._warm_up,
            allocations=counters.allocations,
            steps=steps,
        )

    def discount_own_work(self, last: Sample) -> Sample:
        """What has been allocated since the last sample is opscope's. Gives it as it now stands."""
        self._exact = True
        counters, anonymous = self.counters(), system.resident_memory().get("anonymous", 0)
        self._allocated = self._measure_allocated(counters, anonymous)
        self._warm_up += self._allocated - last.allocated
        self._code_loaded = _code_loaded()
        return last._replace(
            python=counters.python, allocated=self._allocated, warm_up=self._warm_up
        )

    def _count_arrays(self) -> None:
        if self._counting_arrays:
            return
        for name in _NUMPY_CORES:
            if api := getattr(sys.modules.get(name), "_ARRAY_API", None):
                self._counting_arrays = True
                self._engine.count_arrays(api)
                return

    def _measure_allocated(self, counters: Counters, anonymous: int) -> int:
        heap = counters.malloc_used + counters.arenas
        # Mappings that bypass malloc are mostly address space, as a thread's stack is. They count
        # only as far as resident memory rose with them.
        mapped = system.data_bytes() - heap - counters.malloc_free
        if self._allocated is not None:
            self._mappings += max(min(mapped - self._most_mapped, anonymous - self._anonymous), 0)
        self._most_mapped, self._anonymous = max(mapped, self._most_mapped), anonymous
        arrays_in_tensors = min(counters.borrowed, counters.numpy)
        if self._exact:
            heap += self._engine.small_object_bytes() - counters.arenas
        return heap + self._mappings - counters.tensors - arrays_in_tensors

    def _has_loaded_code(self) -> bool:
        """Whether the time since the last sample went partly to imports or to torch.compile."""
        before = self._code_loaded, self.loading_code
        self._code_loaded = _code_loaded()
        self.loading_code = _is_loading_code()
        return self.loading_code or before != (self._code_loaded, False)

    def _private(self, resident: dict[str, int], thorough: bool) -> int:
        """Between the slow counts, it is taken that no more pages were copied."""
        anonymous, began = resident["anonymous"], time.thread_time()
        if self._inherited is None and self._just_forked:
            self._inherited, self._private_due = anonymous, time.process_time() + 0.1
        elif self._inherited is None or thorough or time.process_time() >= self._private_due:
            self._inherited = anonymous - system.private_bytes(resident["shared"])
            cost = time.thread_time() - began
            self._private_due = time.process_time() + cost / _PRIVATE_SHARE
        return max(anonymous - self._inherited, 0)


def _code_loaded() -> tuple[int, int]:
    compiler = sys.modules.get("torch._dynamo.convert_frame")
    compiled = vars(compiler).get("FRAME_COMPILE_COUNTER", {}) if compiler else {}
    return len(sys.modules), sum(compiled.values())


def _is_loading_code() -> bool:
    """A program whose main loop runs while it is imported is not loading code for that."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        file = frame.f_code.co_filename
        if file.endswith(_LOADERS):
            return True
        if frame.f_code.co_name == "<module>" and owner(file) == Owner.USER:
            return False
        frame = frame.f_back
    return False


def _pinned_bytes() -> int:
    """All that torch's pinned allocator holds, in use or cached. Asking starts no device."""
    total = 0
    for name in _PINNING_BACKENDS:
        backend = sys.modules.get(name)
        ask = getattr(backend, "host_memory_stats_as_nested_dict", None)
        if backend and ask and backend.is_initialized():
            stats = ask()
            # Older versions count the cache only in `reserved_bytes`.
            held = stats.get("reserved_bytes") or stats.get("allocated_bytes") or {}
            total += held.get("current", 0)
    return total
