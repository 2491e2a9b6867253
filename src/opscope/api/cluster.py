"""A Dask cluster as a pool of workers."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterator
from concurrent.futures import CancelledError
from functools import partial
from typing import Any

import opscope
from opscope.api.workers import Pool
from opscope.common.errors import OpscopeError

_CONNECT_SECONDS = 5
_DASK_WORKER_SECONDS = 60  # an adaptive cluster may have none yet
# For plain `eval`, since a worker that lacks opscope could not load one of its functions.
_VERSION = (
    "__import__('importlib.util').util.find_spec('opscope') and __import__('opscope').__version__"
)


@contextlib.contextmanager
def dask_cluster(address: str, folder: str) -> Iterator[Pool]:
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
