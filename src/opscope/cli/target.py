"""Get a running Python process to start a thread that runs some code."""

from __future__ import annotations

import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

import opscope
from opscope.common.errors import OpscopeError
from opscope.log.settings import STANDBY_VARIABLE, VARIABLE

_ANSWER_SECONDS = 5  # for which the main thread is awaited, before a debugger is tried
_ATTEMPTS = 30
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

# gdb borrows the main thread only to make another, and only where it cannot be inside malloc.
# A thread starts with one function, and this one needs three: take the GIL, run the code, and
# release it. So they are registered as a library's destructors, last first, and it "unloads" that.
# No breakpoint is set, and nothing waits for the GIL while the process is held.
_GDB_SCRIPT = """
set auto-solib-add off
set print thread-events off
set unwindonsignal on
handle all SIGINT nostop noprint pass
attach {pid}
sharedlibrary /libc[.-]\\|/libpthread\\|/libpython
set language c
thread 1
set $at = (unsigned long) $pc
if ({in_allocator}) && !({waiting})
  echo opscope: try again\\n
else
  set $errno = ((int *(*)()) __errno_location)()
  set $saved = *$errno
  if ((int (*)()) Py_IsInitialized)()
    set $code = ((char *(*)(char *)) strdup)("{code}")
    set $thread = ((long *(*)(long)) malloc)(8)
    set $register = (int (*)(void *, void *, void *)) __cxa_atexit
    call $register(PyGILState_Release, 1, $code)
    call $register(PyRun_SimpleString, $code, $code)
    call $register(PyGILState_Ensure, 0, $code)
    set $create = (int (*)(long *, void *, void *, void *)) pthread_create
    call $create($thread, 0, __cxa_finalize, $code)
    call ((int (*)(long)) pthread_detach)(*$thread)
    echo opscope: started\\n
  end
  set *$errno = $saved
end
detach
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

    def _denied(self) -> OpscopeError:
        return OpscopeError(f"no permission to debug process {self.pid}: {_NO_PERMISSION}")

    def _run_its_python(self, code: str, **options: Any) -> subprocess.CompletedProcess[str]:
        """As its user, since the program is that user's to choose."""
        environment = {**self._environment, **{k: os.environ[k] for k in {"CXX"} & {*os.environ}}}
        environment.pop(VARIABLE, None)
        if self.owner[0] != os.geteuid():
            options |= {"user": self.owner[0], "group": self.owner[1], "extra_groups": []}
        command = [self._python, "-c", code]
        return subprocess.run(
            command, env=environment, cwd="/", stdin=subprocess.DEVNULL, text=True, **options
        )

    def prepare(self, built: set[tuple[str, str | None]]) -> None:
        """Fail before the process is touched, and build the engine for its Python and torch."""
        if self.process.status() in ("stopped", "tracing-stop"):
            raise OpscopeError(f"process {self.pid} is stopped: let it continue, and attach again")
        if not (self._standby or self._has_remote_exec or shutil.which("gdb")):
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

    def _no_debugger(self) -> OpscopeError:
        return OpscopeError(
            f"attaching to process {self.pid} needs a debugger: install gdb, or start the program"
            " with opscope run --standby"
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
        patience = _ANSWER_SECONDS if shutil.which("gdb") else 12 * _ANSWER_SECONDS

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
            call = f"import sys; sys.remote_exec({self.pid}, {str(file)!r})"
            if not self._run_its_python(call, capture_output=True).returncode and answers():
                return
        if not shutil.which("gdb"):
            raise self._no_debugger()
        self._start_with_gdb(start)

    def _start_with_gdb(self, code: str) -> None:
        spans = (row[0].split("-") for row in self._maps if _ALLOCATORS.search(row[-1]))
        in_allocator = " || ".join(f"($at >= 0x{low} && $at < 0x{high})" for low, high in spans)
        waits: set[str] = set()
        for _ in range(_ATTEMPTS):
            waits |= self._places_of_waiting()
            waiting = " || ".join(f"$at == {place}" for place in waits) or "0"
            fields = {"in_allocator": in_allocator or "0", "waiting": waiting, "code": code}
            output = _run_gdb(_GDB_SCRIPT.format(pid=self.pid, **fields))
            if "opscope: started" in output or not self.is_alive():
                return
            if "not permitted" in output:
                raise self._denied()
            if "opscope: try again" not in output:
                break
        cause = output.strip().rpartition("\n")[2]
        raise OpscopeError(
            f"gdb could not enter process {self.pid} ({cause}): use opscope run --standby"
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


def _run_gdb(script: str) -> str:
    """It must finish whatever becomes of us, so it shares no pipe, file name or process group."""
    with tempfile.TemporaryFile("w+") as commands, tempfile.TemporaryFile("w+") as output:
        commands.write(script)
        commands.flush()
        options = ["-batch", "-nx", "-readnever", "-iex", "set auto-load off", "-x", "/dev/stdin"]
        environment = {**os.environ, "DEBUGINFOD_URLS": "", "LC_ALL": "C"}
        gdb = subprocess.Popen(
            ["gdb", *options],
            stdin=commands,
            stdout=output,
            stderr=output,
            env=environment,
            start_new_session=True,
        )
        gdb.wait()  # `subprocess.run` would kill it on Ctrl-C
        output.seek(0)
        return output.read()
