"""Run a command with recording switched on for every Python that it starts."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import opscope
from opscope.common.errors import OpscopeError
from opscope.log import contract
from opscope.log.settings import VARIABLE, Settings

_BOOT = Path(opscope.__file__).parent / "capture" / "boot"
_PR_SET_PDEATHSIG = 1
_PASSED_ON = ("SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


def launch(command: list[str], settings: Settings) -> int:
    """Wait for the command, and give its exit status: 128 plus the signal if one killed it."""
    search_path = os.pathsep.join(filter(None, (str(_BOOT), os.environ.get("PYTHONPATH"))))
    environment = {**os.environ, "PYTHONPATH": search_path, VARIABLE: settings.to_json()}
    try:
        child = subprocess.Popen(
            command, env=environment, close_fds=False, preexec_fn=_die_with_parent
        )
    except OSError as error:
        raise OpscopeError(f"cannot run {command[0]}: {error.strerror}") from None

    def pass_on(number: int, frame: object) -> None:
        # The terminal sends these two to the whole foreground group, so the child has it already.
        if number not in (signal.SIGINT, signal.SIGQUIT) or not _in_foreground():
            child.send_signal(number)

    numbers = [getattr(signal, name) for name in _PASSED_ON]
    before = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        status = child.wait()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    with contextlib.suppress(OSError):
        outcome = Path(settings.path, contract.exit_file(socket.gethostname(), child.pid))
        outcome.write_text(json.dumps({"status": status}))
    return 128 - status if status < 0 else status


def _die_with_parent() -> None:
    """SIGKILL cannot be passed on, so the kernel is asked to."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
