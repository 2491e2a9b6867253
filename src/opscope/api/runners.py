"""Where a job's ranks are read and analysed: here, in local processes, or on a Dask cluster."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from functools import cache, partial
from typing import Any, TypeVar

from opscope.analysis.ranks.attempts import Attempt
from opscope.api.cluster import dask_cluster
from opscope.api.jobs import Job, RankReader, Spans
from opscope.api.workers import WORTH_WORKERS, Pool, local_processes, worker_count
from opscope.common.errors import OpscopeError
from opscope.trace.model import Trace

A = TypeVar("A")
R = TypeVar("R")

_COST_OF_A_RANK = 2**18  # in bytes of log that take as long to analyse
_FEW_RANKS = 16


class Runner:
    def __init__(self, job: Job, scheduler: str | None = None) -> None:
        self.problems: dict[Attempt, str] = {}  # why a rank could not be read
        self._job, self._scheduler = job, scheduler
        sizes = [reader.disk_bytes() + _COST_OF_A_RANK for reader in job.readers.values()]
        self._workers = 1 if job.whole else worker_count(sizes)
        is_small = len(sizes) <= _FEW_RANKS and sum(sizes) < WORTH_WORKERS
        self._load = cache(RankReader.load) if is_small else RankReader.load
        self._pool: Pool | None = None

    @contextlib.contextmanager
    def in_parallel(self) -> Iterator[None]:
        """Within this, `map` uses the cluster, or local processes where they are worth it."""
        pool: contextlib.AbstractContextManager[Pool | None] = contextlib.nullcontext()
        if self._scheduler and not self._job.whole:
            pool = dask_cluster(self._scheduler, self._job.location)
        elif self._workers > 1:
            pool = local_processes(self._workers)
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
