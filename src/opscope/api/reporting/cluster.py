"""Analyse ranks on a Dask cluster. Its workers read the files themselves."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from functools import partial
from typing import Any

import opscope
from opscope.api.reporting.runners import Runner, Task, in_order, perform
from opscope.api.reporting.shares import Share
from opscope.common.errors import OpscopeError

_CONNECT_SECONDS = 5
_WORKER_SECONDS = 60  # an adaptive cluster may have none yet
# Plain `eval`, since a worker that lacks opscope could not load one of its functions.
_VERSION = (
    "__import__('importlib.util').util.find_spec('opscope') and __import__('opscope').__version__"
)


@contextlib.contextmanager
def cluster_runner(address: str, shares: Sequence[Share]) -> Iterator[Runner]:
    with _quiet_client(), _connect(address) as client:
        _check_workers(client, address, str(shares[0].paths[0].parent))
        ahead = 2 * sum(client.nthreads().values())

        def run(tasks: Iterable[Task[Any]]) -> Iterator[Any]:
            # In a partial, since Dask takes arguments apart to look for futures in them.
            futures = (client.submit(partial(perform, *task), pure=False) for task in tasks)
            return in_order(futures, ahead, _result)

        try:
            yield run
        except (CancelledError, _distributed().comm.CommClosedError):
            raise OpscopeError(
                f"lost the Dask scheduler at {address}: start it again, or leave out --scheduler"
            ) from None


def _distributed() -> Any:
    try:
        import distributed
    except ImportError:
        raise OpscopeError("--scheduler needs Dask: pip install 'dask[distributed]'") from None
    return distributed


@contextlib.contextmanager
def _quiet_client() -> Iterator[None]:
    """Dask logs a traceback for each failure that is given one line here."""
    loggers = [logging.getLogger(f"distributed.{name}") for name in ("client", "utils")]
    before = [each.disabled for each in loggers]
    for each in loggers:
        each.disabled = True
    try:
        yield
    finally:
        for each, disabled in zip(loggers, before, strict=True):
            each.disabled = disabled


def _connect(address: str) -> Any:
    distributed = _distributed()
    try:
        # A client that fails on the form of its address hangs as it is collected.
        distributed.comm.get_address_host_port(address)
        return distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise OpscopeError(
            f"cannot reach a Dask scheduler at {address} ({error}): give the address that"
            " `dask scheduler` prints, or leave out --scheduler"
        ) from None


def _check_workers(client: Any, address: str, folder: str) -> None:
    try:
        client.wait_for_workers(1, timeout=_WORKER_SECONDS)
    except (TimeoutError, _distributed().TimeoutError):
        raise OpscopeError(
            f"the Dask scheduler at {address} has no workers: start some with `dask worker`"
        ) from None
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


def _result(future: Any) -> Any:
    try:
        return future.result()
    except _distributed().KilledWorker:
        return "the Dask workers that analysed it died, perhaps for memory"
