"""Where the ranks are loaded and analysed: here, in local processes, or on a Dask cluster."""

from __future__ import annotations

import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any, Protocol, TypeVar

from opscope.api.reporting.shares import Share
from opscope.common.errors import OpscopeError
from opscope.trace.model import Trace

R = TypeVar("R")
Task = tuple[Share, Callable[[Trace], R]]

# Starting a worker takes about as long as analysing 8 MiB of log, and a rank costs 256 KiB's worth.
_WORTH_WORKERS = 48 * 2**20
_COST_OF_A_SHARE = 2**18
_MEMORY_FOR_A_BYTE = 12  # of log, at the height of its analysis
_FEW_SHARES = 16
_MOST_WORKERS = 32


class Runner(Protocol):
    def __call__(self, tasks: Iterable[Task[R]], /) -> Iterator[R | str]:
        """Each task's result, in order; or, as text, why its share could not be read."""


def perform(
    share: Share, work: Callable[[Trace], R], load: Callable[[Share], Trace] = Share.load
) -> R | str:
    try:
        return work(load(share))
    except (OpscopeError, OSError) as error:
        return str(error)
    except MemoryError:
        return "there is too little memory here to analyse it"


def in_order(futures: Iterable[Any], ahead: int, result: Callable[[Any], Any]) -> Iterator[Any]:
    """Results, with few tasks under way, so that finished ones do not pile up in memory."""
    waiting: deque[Any] = deque()
    for future in futures:
        waiting.append(future)
        if len(waiting) > ahead:
            yield result(waiting.popleft())
    while waiting:
        yield result(waiting.popleft())


@contextlib.contextmanager
def open_runner(shares: Sequence[Share], scheduler: str | None) -> Iterator[Runner]:
    if not all(share.paths for share in shares):  # they are in memory already
        yield _here(Share.load)
    elif scheduler:
        from opscope.api.reporting.cluster import cluster_runner

        with cluster_runner(scheduler, shares) as runner:
            yield runner
    else:
        sizes = [share.disk_bytes() + _COST_OF_A_SHARE for share in shares]
        if (workers := _worker_count(sizes)) > 1:
            from opscope.api.reporting.workers import local_runner

            with local_runner(workers) as runner:
                yield runner
        else:
            small = len(shares) <= _FEW_SHARES and sum(sizes) < _WORTH_WORKERS
            yield _here(cache(Share.load) if small else Share.load)


def _here(load: Callable[[Share], Trace]) -> Runner:
    return lambda tasks: (perform(share, work, load) for share, work in tasks)


def _worker_count(sizes: list[int]) -> int:
    if asked := os.environ.get("OPSCOPE_WORKERS"):
        if not asked.isdecimal() or not int(asked):
            raise OpscopeError(f"OPSCOPE_WORKERS is {asked!r}: set it to 1 or more, or unset it")
        return min(int(asked), len(sizes))
    if sum(sizes) < _WORTH_WORKERS:
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(
        cores or 1, len(sizes), _MOST_WORKERS, _memory() // (_MEMORY_FOR_A_BYTE * max(sizes))
    )


def _memory() -> int:
    """Half of what this machine or container has: the job itself may still be running."""
    limits = [2**40]
    with contextlib.suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError, ValueError), open("/sys/fs/cgroup/memory.max") as file:
        limits.append(int(file.read()))
    return min(limits) // 2
