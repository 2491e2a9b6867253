"""Run a command with recording switched on for every Python that it starts.

The program stays in our process group, so the terminal, job control and signals sent to the group
reach it as they would without opscope. Only a signal sent to this process alone is passed on.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

import opscope
from opscope.capture.host import timer
from opscope.common.errors import OpscopeError
from opscope.log import contract
from opscope.log.settings import STANDBY_VARIABLE, VARIABLE, Settings

_BOOT = Path(opscope.__file__).parent / "capture" / "boot"
_PR_SET_PDEATHSIG = 1
_PASSED_ON = [
    getattr(signal, f"SIG{name}", None)
    for name in ("HUP", "INT", "QUIT", "ABRT", "TERM", "USR1", "USR2", "ALRM", "URG", "XCPU")
]

# A signal does not say whether it was sent to a process or to its group, so an idle process in the
# group is asked whether it has just had the same one. It waits a moment first, since systemd and
# Slurm signal a job's processes one by one. It starts with the signals blocked, and misses none.
_GROUP_LISTENER = """
import os, signal, time
seen = {}
for number in signal.pthread_sigmask(signal.SIG_BLOCK, []):
    signal.signal(number, lambda number, frame: seen.update({number: time.monotonic()}))
signal.pthread_sigmask(signal.SIG_SETMASK, [])
while question := os.read(0, 1):
    if question[0] not in seen:
        time.sleep(0.05)
    recent = time.monotonic() - seen.pop(question[0], float("-inf")) < 2
    os.write(1, b"y" if recent else b"n")
"""


def launch(command: list[str], settings: Settings) -> int:
    """Wait for the command, and give its exit status: minus the signal if one killed it."""
    environment = _environment() | {VARIABLE: settings.to_json()}
    try:
        program = subprocess.Popen(
            command, env=environment, close_fds=False, preexec_fn=_die_with_parent
        )
    except OSError as error:
        raise OpscopeError(f"cannot run {command[0]}: {error.strerror}") from None
    with _passing_signals_on(program), timer.sampling(settings.path):
        status = program.wait()
    with contextlib.suppress(OSError):
        outcome = Path(settings.path, contract.exit_file(socket.gethostname(), program.pid))
        outcome.write_text(json.dumps({"status": status}))
    return status


def stand_by(command: list[str]) -> NoReturn:
    """Become the command, so that its pid is the one that the user knows."""
    prefix = os.path.join(tempfile.gettempdir(), f"opscope-{os.urandom(8).hex()}-")
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], command, _environment() | {STANDBY_VARIABLE: prefix})


def _environment() -> dict[str, str]:
    search_path = os.pathsep.join(filter(None, (str(_BOOT), os.environ.get("PYTHONPATH"))))
    return {**os.environ, "PYTHONPATH": search_path}


def die_by_sigint() -> None:
    """A shell ends a loop or a script on Ctrl-C only if the command was killed by it."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.raise_signal(signal.SIGINT)


def _die_with_parent() -> None:
    """SIGKILL cannot be passed on, so the kernel is asked to."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


@contextlib.contextmanager
def _passing_signals_on(program: subprocess.Popen[bytes]) -> Iterator[None]:
    numbers = [number for number in _PASSED_ON if number]
    received, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    earlier_wakeup = signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    handlers = {number: signal.signal(number, lambda *_: None) for number in numbers}
    # Its command line must not name opscope: `pkill -f opscope` would look like a group's signal.
    listener = subprocess.Popen(
        [os.path.realpath(sys.executable), "-ISc", _GROUP_LISTENER],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, numbers),
    )
    relay = threading.Thread(target=_relay, args=(received, listener, program), daemon=True)
    relay.start()
    with listener:
        try:
            yield
        finally:
            signal.set_wakeup_fd(earlier_wakeup)
            os.close(wakeup)
            listener.kill()
            relay.join()
            os.close(received)
            for number, handler in handlers.items():
                signal.signal(number, handler)


def _relay(
    received: int, listener: subprocess.Popen[bytes], program: subprocess.Popen[bytes]
) -> None:
    """Act on each signal's number that arrives in the pipe `received`, until that is closed."""
    waiting = b""
    while waiting := waiting or os.read(received, 256):
        number, waiting = waiting[:1], waiting[1:]
        reached_group = _ask(listener, number)
        if reached_group:  # `timeout` signals its child and then the group: that is one request
            if select.select([received], [], [], 0)[0]:
                waiting += os.read(received, 256)
            waiting = waiting.replace(number, b"")
        with contextlib.suppress(OSError):  # the program may have ended
            if not reached_group or os.getpgid(program.pid) != os.getpgrp():
                program.send_signal(number[0])


def _ask(listener: subprocess.Popen[bytes], number: bytes) -> bool:
    assert listener.stdin and listener.stdout
    try:
        listener.stdin.write(number)
        return listener.stdout.read(1) == b"y"
    except OSError:  # someone killed it, and a signal twice is better than none
        return False
