"""Get a running Python process to start a thread that runs some code."""

from __future__ import annotations

import os
import re
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

import opscope
from opscope.cli import debuggers
from opscope.common.errors import OpscopeError
from opscope.log.settings import STANDBY_VARIABLE, VARIABLE

_ANSWER_SECONDS = 5  # for which the main thread is awaited, before a debugger is tried
_ATTEMPTS = 30
_FORKED_WITHOUT_EXEC = 0x40  # one of the kernel's flags of a process
_NO_PERMISSION = (
    "attach as its user or as root, with CAP_SYS_PTRACE in a container and"
    " kernel.yama.ptrace_scope=0, or start it with opscope run --standby"
)
_ALLOCATORS = re.compile(r"/(libc[.-]|libpthread|ld-|lib\w*malloc)[^/]*$")

# The target need not have opscope installed.
IMPORT_OPSCOPE = f"""
import importlib.util, sys
if "opscope" not in sys.modules:
    spec = importlib.util.spec_from_file_location("opscope", {opscope.__file__!r})
    sys.modules["opscope"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["opscope"])
"""

_BUILD = """
from opscope.capture import devices, engine
try:
    engine.load("native")
except Exception as error:
    sys.exit(str(error))
devices.features()  # builds what they need
"""


class Target:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        try:
            self.process = process = psutil.Process(pid)
            if not self.is_alive():
                raise psutil.NoSuchProcess(pid)
            self._maps = [row.split(None, 5) for row in self._read("maps").splitlines()]
            self._python, self._environment = process.exe(), process.environ()
            self.owner = process.uids().effective, process.gids().effective
            _, parent, *_, flags = self._read("stat").rpartition(")")[2].split()[:7]
            self.forked_from = int(parent) if int(flags) & _FORKED_WITHOUT_EXEC else None
            elsewhere = os.readlink(f"/proc/{pid}/ns/mnt") != os.readlink("/proc/self/ns/mnt")
        except (psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
            raise OpscopeError(f"there is no process {pid}: find yours with ps") from None
        except (psutil.AccessDenied, PermissionError):
            raise self._denied() from None
        if elsewhere:
            raise OpscopeError(f"process {pid} is in another container: run opscope attach in it")
        self._torch = next((f for f in self._files() if "/libtorch_python.so" in f), None)

    @property
    def has_torch(self) -> bool:
        return self._torch is not None

    def is_alive(self) -> bool:
        with suppress(psutil.NoSuchProcess):
            return bool(self.process.is_running() and self.process.status() != "zombie")
        return False

    def _read(self, name: str) -> str:
        return Path(f"/proc/{self.pid}/{name}").read_text(errors="surrogateescape")

    def _files(self) -> list[str]:
        return [row[5] for row in self._maps if len(row) == 6]

    def _status(self, field: str) -> list[int]:
        row = self._read("status").partition(f"\n{field}:")[2].partition("\n")[0]
        return list(map(int, row.split()))

    def _denied(self) -> OpscopeError:
        if tracer := sum(self._status("TracerPid")):
            return OpscopeError(f"process {tracer} is debugging process {self.pid}: end that first")
        return OpscopeError(f"no permission to debug process {self.pid}: {_NO_PERMISSION}")

    def _run_its_python(self, code: str, **options: Any) -> subprocess.CompletedProcess[str]:
        """As its user, since the program is that user's to choose."""
        environment = {**self._environment, **{k: os.environ[k] for k in {"CXX"} & {*os.environ}}}
        environment.pop(VARIABLE, None)
        if self.owner[0] != os.geteuid():
            user, group = self.owner
            options |= {"user": user, "group": group, "extra_groups": self._status("Groups")}
        command = [self._python, "-c", code]
        return subprocess.run(
            command, env=environment, cwd="/", stdin=subprocess.DEVNULL, text=True, **options
        )

    def prepare(self, built: set[tuple[str, str | None]]) -> None:
        """Fail before the process is touched, and build the engine for its Python and torch."""
        if self.process.status() in ("stopped", "tracing-stop"):
            raise OpscopeError(f"process {self.pid} is stopped: let it continue, and attach again")
        if not (self._standby or self._has_remote_exec or debuggers.installed()):
            raise self._no_debugger()
        loaded = any("/_opscope_engine" in file for file in self._files())
        if loaded or (self._python, self._torch) in built:
            return
        packages = str(Path(self._torch or "").parents[2])
        code = f"import sys; sys.path.insert(0, {packages!r})\n{IMPORT_OPSCOPE}{_BUILD}"
        done = self._run_its_python(code, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
        if done.returncode:
            cause = done.stderr.strip().rpartition("\n")[2]
            raise OpscopeError(f"cannot build the engine for process {self.pid}: {cause}")
        built.add((self._python, self._torch))

    def check_can_write(self, folder: str) -> None:
        code = f"import os, sys; sys.exit(not os.access({folder!r}, os.W_OK))"
        if self.owner[0] != os.geteuid() and self._run_its_python(code).returncode:
            raise OpscopeError(
                f"the user of process {self.pid} cannot reach {folder}: give -o a folder under /tmp"
            )

    def _no_debugger(self) -> OpscopeError:
        if self._standby or self._has_remote_exec:
            return OpscopeError(
                f"the main thread of process {self.pid} does not answer, as when it waits in one"
                " long call: install gdb or lldb, or attach once it is at work"
            )
        return OpscopeError(
            f"attaching to process {self.pid} needs a debugger: install gdb or lldb, or start"
            " the program with opscope run --standby"
        )

    @property
    def _standby(self) -> str | None:
        return self._environment.get(STANDBY_VARIABLE)

    @property
    def _has_remote_exec(self) -> bool:
        names = (os.path.basename(file) for file in (self._python, *self._files()))
        versions = (re.match(r"(?:lib)?python3\.(\d+)", name) for name in names)
        return any(int(version[1]) >= 14 for version in versions if version)

    def start_thread(self, code: str, folder: Path, has_begun: Callable[[], bool]) -> None:
        """The first two ways need the main thread, so the code may be started more than once."""
        source = f"bytes.fromhex('{code.encode().hex()}')"
        start = f"__import__('_thread').start_new_thread(exec, ({source}, {{}}))"
        file = folder / f"start-{self.pid}.py"
        with open(file, "x") as stream:  # the folder may be another user's, so follow no link
            os.chown(stream.fileno(), *self.owner)
            stream.write(start)
        patience = _ANSWER_SECONDS if debuggers.installed() else 12 * _ANSWER_SECONDS

        def answers() -> bool:
            deadline = time.monotonic() + patience
            while not has_begun() and self.is_alive() and time.monotonic() < deadline:
                time.sleep(0.01)
            return has_begun() or not self.is_alive()

        if self._standby:
            link = Path(f"{self._standby}{self.pid}")
            link.unlink(missing_ok=True)
            link.symlink_to(file)
            try:
                os.chown(link, *self.owner, follow_symlinks=False)
                self.process.send_signal(signal.SIGURG)  # which does nothing without a handler
                if answers():
                    return
            finally:
                link.unlink()
        if self._has_remote_exec:
            try:
                if self._remote_exec(file) and answers():
                    return
            finally:
                if not has_begun():  # it would run whatever has that name once this file is gone
                    self._remote_exec(Path(os.devnull))
        if not (debugger := debuggers.installed()):
            raise self._no_debugger()
        self._start_with(debugger, start)

    def _remote_exec(self, file: Path) -> bool:
        """Have the main thread run the file at its next safe point, in place of any earlier one."""
        call = f"import sys; sys.remote_exec({self.pid}, {str(file)!r})"
        done = self._run_its_python(call, capture_output=True)
        if done.returncode and self.is_alive() and not debuggers.installed():
            if "PermissionError" in done.stderr:
                raise self._denied()
            cause = done.stderr.strip().rpartition("\n")[2]
            raise OpscopeError(f"cannot enter process {self.pid} ({cause}): install gdb or lldb")
        return not done.returncode

    def _start_with(self, debugger: str, code: str) -> None:
        spans = (row[0].split("-") for row in self._maps if _ALLOCATORS.search(row[-1]))
        in_allocator = " || ".join(f"($at >= 0x{low} && $at < 0x{high})" for low, high in spans)
        waits: set[str] = set()
        for _ in range(_ATTEMPTS):
            waits |= self._places_of_waiting()
            waiting = " || ".join(f"$at == {place}" for place in waits) or "0"
            is_unsafe = f"({in_allocator or 0}) && !({waiting})"
            output = debuggers.start_thread(debugger, self.pid, code, is_unsafe)
            if debuggers.STARTED in output or not self.is_alive():
                return
            if "not permitted" in output:
                raise self._denied()
            if debuggers.TRY_AGAIN not in output:
                break
        cause = output.strip().rpartition("\n")[2]
        raise OpscopeError(
            f"{debugger} could not enter process {self.pid} ({cause}): use opscope run --standby"
        )

    def _places_of_waiting(self) -> set[str]:
        """The addresses of the system calls in which its threads are asleep."""
        places = set()
        with suppress(OSError):
            for thread in os.listdir(f"/proc/{self.pid}/task"):
                call, status, again = (
                    self._read(f"task/{thread}/{name}") for name in ("syscall", "status", "syscall")
                )
                if "State:\tS" in status and call == again and len(call.split()) > 3:
                    places.add(call.split()[-1])
        return places
