"""Analyse ranks in local processes.

multiprocessing would not do: `spawn` runs an unguarded script again, and `fork` is not safe beside
threads. These workers are new interpreters that import opscope and nothing of their caller's.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from opscope.api.reporting.runners import Runner, in_order, perform
from opscope.api.reporting.shares import Share
from opscope.trace.model import Trace

_START = (
    "import sys; sys.path[:] = sys.argv[1:];"
    " from opscope.api.reporting.workers import serve; serve()"
)
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


@contextlib.contextmanager
def local_runner(count: int) -> Iterator[Runner]:
    started: list[subprocess.Popen[bytes]] = []
    own = threading.local()  # each thread of the pool talks to one worker

    def call(share: Share, work: Callable[[Trace], Any]) -> Any:
        if not getattr(own, "worker", None):
            own.worker = _start()
            started.append(own.worker)
        try:
            pickle.dump((share, work), own.worker.stdin)
            own.worker.stdin.flush()
            result, fault = pickle.load(own.worker.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            own.worker = None
            return "the process that analysed it died, perhaps for memory; set OPSCOPE_WORKERS=1"
        if fault:
            raise RuntimeError(f"the analysis of rank {share.rank} failed:\n{fault}")
        return result

    pool = ThreadPoolExecutor(count)
    try:
        yield lambda tasks: in_order(
            (pool.submit(call, *task) for task in tasks), 2 * count, Future.result
        )
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for worker in started:  # at once, since an interrupted one may have minutes to go
            worker.kill()
        pool.shutdown()
        for worker in started:
            with contextlib.suppress(OSError), worker:
                worker.kill()


def _start() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-c", _START, *map(str, sys.path)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | _ONE_THREAD,
    )


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the caller gets it too, and ends this process
    requests, replies = sys.stdin.buffer, sys.stdout.buffer
    sys.stdout = sys.stderr
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            task = pickle.load(requests)
            reply: tuple[Any, str | None]
            try:
                reply = perform(*task), None
            except Exception:
                reply = None, traceback.format_exc()
            pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
            replies.flush()
            del reply
