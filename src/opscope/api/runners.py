"""Where a job's ranks are read and analysed: here, in local processes, or on a Dask cluster."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import BrokenExecutor, CancelledError, Future
from functools import cache, partial
from typing import Any, TypeVar

import opscope
from opscope.analysis.ranks.attempts import Attempt
from opscope.api.jobs import Job, RankReader, Spans
from opscope.common.errors import OpscopeError
from opscope.trace.model import Trace

A = TypeVar("A")
R = TypeVar("R")
# Starts a task and gives its future; and how many tasks may be under way.
Pool = tuple[Callable[[Callable[[], Any]], Any], int]

# Starting a worker takes about as long as analysing 8 MiB of log, and a rank costs 256 KiB's worth.
_WORTH_WORKERS = 48 * 2**20
_COST_OF_A_RANK = 2**18
_MEMORY_FOR_A_BYTE = 12  # of log, at the height of its analysis
_FEW_RANKS = 16
_MOST_WORKERS = 32
_WORKER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e15",  # or loky takes a large rank for a leak, and warns
}
_CONNECT_SECONDS = 5
_DASK_WORKER_SECONDS = 60  # an adaptive cluster may have none yet
# For plain `eval`, since a worker that lacks opscope could not load one of its functions.
_VERSION = (
    "__import__('importlib.util').util.find_spec('opscope') and __import__('opscope').__version__"
)


class Runner:
    def __init__(self, job: Job, scheduler: str | None = None) -> None:
        self.problems: dict[Attempt, str] = {}  # why a rank could not be read
        self._job, self._scheduler = job, scheduler
        sizes = [reader.disk_bytes() + _COST_OF_A_RANK for reader in job.readers.values()]
        self._workers = 1 if job.whole else _worker_count(sizes)
        is_small = len(sizes) <= _FEW_RANKS and sum(sizes) < _WORTH_WORKERS
        self._load = cache(RankReader.load) if is_small else RankReader.load
        self._pool: Pool | None = None

    @contextlib.contextmanager
    def in_parallel(self) -> Iterator[None]:
        """Within this, `map` uses the cluster, or local processes where they are worth it."""
        pool: contextlib.AbstractContextManager[Pool | None] = contextlib.nullcontext()
        if self._scheduler and not self._job.whole:
            pool = _cluster(self._scheduler, self._job.location)
        elif self._workers > 1:
            pool = _local_processes(self._workers)
        try:
            with pool as self._pool:
                yield
        finally:
            self._pool = None

    def map(
        self,
        work: Callable[[Trace, A], R],
        arguments: Mapping[Attempt, A],
        detail: Mapping[Attempt, Spans] | None = None,
    ) -> Iterator[tuple[Attempt, R]]:
        """In order, for the ranks that can be read. Few results wait in memory at a time."""
        submit, ahead = self._pool or (_run_here, 0)
        load = RankReader.load if self._pool else self._load
        waiting: deque[tuple[Attempt, Any]] = deque()
        for number, (attempt, argument) in enumerate(arguments.items(), 1):
            read = partial(load, self._job.readers[attempt], tuple((detail or {}).get(attempt, ())))
            task = partial(_perform, read, work, argument)
            waiting.append((attempt, submit(task)))
            while len(waiting) > (ahead if number < len(arguments) else 0):
                done, future = waiting.popleft()
                result, problem = future.result()
                if problem is None:
                    yield done, result
                else:
                    self.problems.setdefault(done, problem)


def _perform(
    read: Callable[[], Trace],
    work: Callable[[Trace, A], R],
    argument: A,
) -> tuple[R | None, str | None]:
    try:
        return work(read(), argument), None
    except (OpscopeError, OSError) as error:
        return None, str(error)


def _run_here(task: Callable[[], R]) -> Future[R]:
    future: Future[R] = Future()
    future.set_result(task())
    return future


def _worker_count(sizes: list[int]) -> int:
    if asked := os.environ.get("OPSCOPE_WORKERS"):
        if not asked.isdecimal() or not int(asked):
            raise OpscopeError(f"OPSCOPE_WORKERS is {asked!r}: set it to 1 or more, or unset it")
        return min(int(asked), len(sizes))
    if sum(sizes) < _WORTH_WORKERS:
        return 1
    import loky

    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError), open("/sys/fs/cgroup/memory.max") as file:
        memory = min(memory, int(file.read()))
    fitting = memory // 2 // (_MEMORY_FOR_A_BYTE * max(sizes))  # the job may still be running
    return min(loky.cpu_count(), len(sizes), _MOST_WORKERS, fitting)


@contextlib.contextmanager
def _local_processes(count: int) -> Iterator[Pool]:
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


@contextlib.contextmanager
def _cluster(address: str, folder: str) -> Iterator[Pool]:
    """Its workers read the files themselves."""
    try:
        import distributed
    except ImportError:
        raise OpscopeError("--scheduler needs Dask: pip install 'dask[distributed]'") from None
    with contextlib.ExitStack() as stack:
        # Dask logs a traceback for each failure that is given one line here.
        for logger in map(logging.getLogger, ("distributed.client", "distributed.utils")):
            stack.callback(setattr, logger, "disabled", logger.disabled)
            logger.disabled = True
        try:
            # A client that fails on the form of its address hangs as it is collected.
            distributed.comm.get_address_host_port(address)
            client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError, TypeError) as error:
            raise OpscopeError(
                f"cannot reach a Dask scheduler at {address} ({error}): give the address that"
                " `dask scheduler` prints, or leave out --scheduler"
            ) from None
        stack.enter_context(client)
        try:
            client.wait_for_workers(1, timeout=_DASK_WORKER_SECONDS)
        except (TimeoutError, distributed.TimeoutError):
            raise OpscopeError(
                f"the Dask scheduler at {address} has no workers: start some with `dask worker`"
            ) from None
        _check_workers(client, folder)
        try:
            yield partial(client.submit, pure=False), 2 * sum(client.nthreads().values())
        except distributed.KilledWorker:
            raise OpscopeError(
                "the Dask workers that analysed a rank died, perhaps for memory: give them more"
            ) from None
        except (CancelledError, distributed.comm.CommClosedError):
            raise OpscopeError(
                f"lost the Dask scheduler at {address}: start it again, or leave out --scheduler"
            ) from None


def _check_workers(client: Any, folder: str) -> None:
    for worker, version in client.run(eval, _VERSION, {}).items():
        if version != opscope.__version__:
            has = f"has opscope {version}" if version else "lacks opscope"
            raise OpscopeError(
                f"the Dask worker {worker} {has}: install opscope {opscope.__version__} there"
            )
    for worker, is_there in client.run(os.path.isdir, folder).items():
        if not is_there:
            raise OpscopeError(
                f"the Dask worker {worker} cannot see {folder}: put it on a shared file system"
            )
