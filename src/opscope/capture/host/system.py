"""What Linux says of a process's memory, of its cgroup's and of the machine's."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

CGROUP_VARIABLE = "OPSCOPE_CGROUP"  # the cgroup's folder, where it is not under /sys/fs/cgroup
PAGE = os.sysconf("SC_PAGE_SIZE")

_STATUS = {
    "anonymous": b"\nRssAnon:",
    "file_backed": b"\nRssFile:",
    "shared": b"\nRssShmem:",
    "swapped": b"\nVmSwap:",
    "peak_resident": b"\nVmHWM:",
}
_NO_LIMIT = 2**60  # version 1 gives a huge number where version 2 gives "max"
_NUMBER = re.compile(rb"\s*(\d+)")


def _read(path: str) -> bytes:
    """No file stays open: the program may close any descriptor, and then reuse its number."""
    try:
        file = os.open(path, os.O_RDONLY | os.O_CLOEXEC)
    except OSError:
        return b""
    try:
        return b"\n" + os.read(file, 16384)
    except OSError:
        return b""
    finally:
        os.close(file)


def _number(text: bytes, label: bytes = b"", unit: int = 1) -> int:
    start = text.find(label)
    found = _NUMBER.match(text, start + len(label)) if start >= 0 else None
    return int(found[1]) * unit if found else -1


def resident_memory(pid: int | str = "self") -> dict[str, int]:
    """Fields of a `Sample`. There are none if the process has ended."""
    status = _read(f"/proc/{pid}/status")
    fields = {name: _number(status, label, 1024) for name, label in _STATUS.items()}
    if fields["anonymous"] < 0:  # a sandbox such as gVisor gives only the total
        total = _number(status, b"\nVmRSS:", 1024)
        return {**fields, "anonymous": total, "file_backed": 0, "shared": 0} if total > 0 else {}
    return fields


def data_bytes() -> int:
    """The address space that this process has mapped privately for writing, touched or not."""
    pages = _read("/proc/self/statm").split()
    return int(pages[5]) * PAGE if len(pages) > 5 else 0


def extent() -> int:
    """A number of bytes that rises when this process maps more memory, or touches more of it."""
    pages = _read("/proc/self/statm").split()
    return (int(pages[1]) - int(pages[2]) + int(pages[5])) * PAGE if len(pages) > 5 else 0


def private_bytes(shared: int) -> int:
    """The anonymous pages that only this process has. It walks the page tables, so it is slow."""
    rollup = _read("/proc/self/smaps_rollup")
    anonymous, private_dirty, shared_dirty = (
        _number(rollup, label, 1024)
        for label in (b"\nAnonymous:", b"\nPrivate_Dirty:", b"\nShared_Dirty:")
    )
    # Both are a little too high: dirty pages include those of files and of shared memory.
    return max(min(private_dirty, anonymous - shared_dirty + shared), 0)


def count_private_pages(addresses: Sequence[int]) -> int | None:
    """How many of these addresses lie in pages that no other process maps."""
    exclusive = 1 << 56
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as file:
            entries = [os.pread(file.fileno(), 8, address // PAGE * 8) for address in addresses]
    except OSError:
        return None
    return sum(bool(int.from_bytes(entry, "little") & exclusive) for entry in entries)


def find_cgroup(pid: int | str = "self") -> str | None:
    """The folder of the cgroup whose limit binds the process, or else of its own."""
    chosen = os.environ.get(CGROUP_VARIABLE)
    own = Path(chosen) if chosen else _own_cgroup(_read(f"/proc/{pid}/cgroup"))
    # In a container the path may be the host's, while the mount's root is the container's own.
    folders = [str(f) for f in (own, *own.parents) if _usage(str(f)) >= 0]
    limited = [folder for folder in folders if _limit(folder) >= 0]
    return min(limited, key=_limit, default=next(iter(folders), None))


def _own_cgroup(membership: bytes) -> Path:
    paths = {}
    for line in os.fsdecode(membership).split("\n"):
        if line.count(":") >= 2:
            _, controllers, path = line.split(":", 2)
            paths.update(dict.fromkeys(controllers.split(","), path.lstrip("/")))
    if "memory" in paths:
        return Path("/sys/fs/cgroup/memory", paths["memory"])
    return Path("/sys/fs/cgroup", paths.get("", ""))


def _usage(cgroup: str) -> int:
    return _number(_read(f"{cgroup}/memory.current") or _read(f"{cgroup}/memory.usage_in_bytes"))


def _limit(cgroup: str) -> int:
    limit = _number(_read(f"{cgroup}/memory.max") or _read(f"{cgroup}/memory.limit_in_bytes"))
    return limit if limit < _NO_LIMIT else -1


def limits(cgroup: str | None) -> dict[str, int]:
    """The fields of a `Sample` that tell how near the cgroup and the machine are to being full."""
    machine = _read("/proc/meminfo")
    total = _number(machine, b"\nMemTotal:", 1024)
    available = _number(machine, b"\nMemAvailable:", 1024)
    fields = {"machine_total": total, "machine_used": total - available if available >= 0 else -1}
    if cgroup and (usage := _usage(cgroup)) >= 0:
        stat = _read(f"{cgroup}/memory.stat")
        prefix = b"\ntotal_" if b"\ntotal_" in stat else b"\n"  # version 1, with its descendants
        cache = sum(max(_number(stat, prefix + n), 0) for n in (b"active_file ", b"inactive_file "))
        events = _read(f"{cgroup}/memory.events") or _read(f"{cgroup}/memory.oom_control")
        fields["cgroup_used"] = max(usage - cache, 0)
        fields["cgroup_limit"] = _limit(cgroup)
        fields["oom_kills"] = _number(events, b"\noom_kill ")
    return fields
