"""Evidence of which rank died by itself, and which were stopped because it had.

A killed process can log nothing, but a launcher that is recorded too sees how each child ends.
"""

from __future__ import annotations

import contextlib
import faulthandler
import fcntl
import json
import os
import resource
import signal
import socket
import subprocess
import time
from multiprocessing import popen_fork, popen_forkserver
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opscope.capture import patches
from opscope.log import contract

if TYPE_CHECKING:
    from opscope.capture.session import Session

_MAX_DESCRIPTORS = 2**14  # the kernel's table grows to hold the highest
_STOPPING = (signal.SIGTERM, signal.SIGKILL, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


def watch_children(session: Session) -> None:
    recording, host = Path(session.settings.path), socket.gethostname()
    stopped: set[int] = set()

    def is_recorded(pid: int) -> bool:
        return (recording / f"{host}-{pid}").is_dir()

    def on_signal(pid: int, number: int) -> None:
        if number in _STOPPING and abs(pid) != os.getpid() and is_recorded(abs(pid)):
            stopped.add(abs(pid))

    def on_poll(child: Any, *_: Any, **__: Any) -> None:
        if not child.returncode or not is_recorded(child.pid):
            return
        ending = {"status": child.returncode, "time_ns": time.time_ns()}
        file = recording / contract.exit_file(host, child.pid)
        with contextlib.suppress(OSError), open(file, "x") as stream:  # only the first poll counts
            stream.write(json.dumps(ending | {"stopped": child.pid in stopped}))

    patches.after(session, os, "kill", on_signal)
    patches.after(session, os, "killpg", on_signal)
    patches.after(session, subprocess.Popen, "_handle_exitstatus", on_poll)
    patches.after(session, popen_fork.Popen, "poll", on_poll)
    patches.after(session, popen_forkserver.Popen, "poll", on_poll)


def watch_termination(session: Session) -> None:
    """Leave a mark if SIGTERM ends this process: mpirun and srun are not recorded.

    faulthandler acts at once, even while the rank waits in a collective, and then lets the signal
    take its course. A handler that the program sets later replaces it.
    """
    if signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        return
    path = session.files.folder / contract.TERMINATED
    # The program may close it, as `os.closerange` does. A high number is the last to be reused.
    limit = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], _MAX_DESCRIPTORS)
    with open(path, "wb") as stream:
        file = fcntl.fcntl(stream, fcntl.F_DUPFD_CLOEXEC, limit - 8)
    opened = os.fstat(file)
    # Reading the frames of other threads while they run could crash.
    faulthandler.register(signal.SIGTERM, file, all_threads=False, chain=True)

    def forget() -> None:
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:  # else the program's would go too
            faulthandler.unregister(signal.SIGTERM)
            with contextlib.suppress(OSError):
                if os.path.samestat(os.fstat(file), opened):
                    os.close(file)

    session.cleanup.callback(forget)
