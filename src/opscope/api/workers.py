"""A pool of local processes, and how many of them a job is worth."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor
from typing import Any

from opscope.common.errors import OpscopeError

# Starts a task and gives its future; and how many tasks may be under way.
Pool = tuple[Callable[[Callable[[], Any]], Any], int]

WORTH_WORKERS = 48 * 2**20  # of log: starting a worker takes as long as analysing 8 MiB
_MEMORY_FOR_A_BYTE = 12  # of log, at the height of its analysis
_MOST_WORKERS = 32
_WORKER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e15",  # or loky takes a large rank for a leak, and warns
}


def worker_count(sizes: list[int]) -> int:
    if asked := os.environ.get("OPSCOPE_WORKERS"):
        if not asked.isdecimal() or not int(asked):
            raise OpscopeError(f"OPSCOPE_WORKERS is {asked!r}: set it to 1 or more, or unset it")
        return min(int(asked), len(sizes))
    if sum(sizes) < WORTH_WORKERS:
        return 1
    import loky

    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError), open("/sys/fs/cgroup/memory.max") as file:
        memory = min(memory, int(file.read()))
    fitting = memory // 2 // (_MEMORY_FOR_A_BYTE * max(sizes))  # the job may still be running
    return min(loky.cpu_count(), len(sizes), _MOST_WORKERS, fitting)


@contextlib.contextmanager
def local_processes(count: int) -> Iterator[Pool]:
    """Not multiprocessing's: its `spawn` runs an unguarded script again, and `fork` is unsafe."""
    import loky

    pool = loky.ProcessPoolExecutor(
        count, initializer=_end_with, initargs=(os.getpid(),), env=_WORKER_ENVIRONMENT
    )
    try:
        yield pool.submit, 2 * count
    except BrokenExecutor:
        raise OpscopeError(
            "a process that analysed a rank died, perhaps for memory: set OPSCOPE_WORKERS=1"
        ) from None
    except BaseException:
        pool.shutdown(kill_workers=True)  # an interrupted one may have minutes to go
        raise
    finally:
        pool.shutdown()


def _end_with(parent: int) -> None:
    """In a worker. Ctrl-C is for its parent to handle, and a killed parent must not leave it."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
