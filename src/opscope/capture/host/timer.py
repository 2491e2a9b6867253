"""`opscope run` samples its processes from outside, on a timer.

So a process needs no thread or signal of ours, and is still seen while it sits in one long call.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from opscope.capture.faults import contained
from opscope.capture.host import system
from opscope.capture.host.samples import SampleFile
from opscope.log import contract, host

_SECONDS = 0.1
_CPU_SHARE = 0.005  # with many processes, the timer slows down to keep within it
_LEAST_CHANGE = 2**20
_LONGEST_GAP_NS = 5 * 10**9


@contextlib.contextmanager
def sampling(recording: str) -> Iterator[None]:
    """Enter it once the command has started: a process with threads should not fork."""
    done = threading.Event()
    thread = threading.Thread(target=_Timer(Path(recording)).run, args=[done], daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


class _Process:
    def __init__(self, folder: Path, pid: int, max_size: int) -> None:
        self.pid, self.cgroup = pid, system.find_cgroup(pid)
        self.file = SampleFile(folder / host.TIMER_SAMPLES, max_size)
        self._last: host.Sample | None = None

    def sample(self, time_ns: int, limits: dict[str, int]) -> bool:
        """Gives whether it is still alive."""
        last, resident = self._last, system.resident_memory(self.pid)
        if resident:
            sample = host.Sample(time_ns, **resident, **limits)
            if not last or _differ(last, sample):
                self.file.append(sample)
                self._last = sample
        elif last and (kills := limits.get("oom_kills", -1)) > last.oom_kills:
            self.file.append(last._replace(time_ns=time_ns, oom_kills=kills))
        return bool(resident)


def _differ(last: host.Sample, new: host.Sample) -> bool:
    changes = (
        new.anonymous + new.shared - last.anonymous - last.shared,
        new.peak_resident - last.peak_resident,
        (new.cgroup_used - last.cgroup_used) // 16,  # every process of the job would log it
    )
    overdue = new.time_ns - last.time_ns > _LONGEST_GAP_NS or new.oom_kills != last.oom_kills
    return overdue or max(map(abs, changes)) >= _LEAST_CHANGE


class _Timer:
    def __init__(self, recording: Path) -> None:
        self._recording = recording
        self._clock_offset = time.time_ns() - time.monotonic_ns()
        self._seen: set[str] = set()
        self._processes: list[_Process] = []
        self._next_search = 0.0

    @contained
    def run(self, done: threading.Event) -> None:
        wait = _SECONDS
        while not done.wait(wait):
            self._find_processes()
            began = time.thread_time()
            self._sample()
            wait = max(_SECONDS, (time.thread_time() - began) / _CPU_SHARE)
        self._sample()  # to learn whether the OOM killer ended the command
        for process in self._processes:
            process.file.close()

    def _sample(self) -> None:
        now = time.monotonic_ns() + self._clock_offset
        limits = {cgroup: system.limits(cgroup) for cgroup in {p.cgroup for p in self._processes}}
        for process in list(self._processes):
            if not process.sample(now, limits[process.cgroup]):
                process.file.close()
                self._processes.remove(process)

    def _find_processes(self) -> None:
        if time.monotonic() < self._next_search:
            return
        began, prefix = time.monotonic(), f"{socket.gethostname()}-"
        try:
            names = {name for name in os.listdir(self._recording) if name.startswith(prefix)}
        except OSError:
            return
        # A long job leaves a folder for each worker of each epoch, perhaps on a slow file system.
        self._next_search = began + min((time.monotonic() - began) / _CPU_SHARE, len(names) / 100)
        for name in names - self._seen:
            folder = self._recording / name
            with contextlib.suppress(OSError, ValueError, KeyError):  # it is still being made
                meta = json.loads((folder / contract.META).read_bytes())
                self._seen.add(name)
                if _has_mapped(meta["pid"], folder / contract.STATE):
                    self._processes.append(_Process(folder, meta["pid"], meta["max_size"]))


def _has_mapped(pid: int, file: Path) -> bool:
    """A pid from another container may belong to a stranger here."""
    ending = os.fsencode(f"/{file.parent.name}/{file.name}\n")
    return ending in Path(f"/proc/{pid}/maps").read_bytes()
