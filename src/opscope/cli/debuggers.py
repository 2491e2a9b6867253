"""Have gdb or lldb start a thread in a Python process, which then runs some code.

It borrows the main thread only to make another, and only where that cannot be inside malloc.
A thread starts with one function, and this one needs three: take the GIL, run the code, and release
it. So they are registered as a library's destructors, last first, and it "unloads" that.
No breakpoint is set, and nothing waits for the GIL while the process is held.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile

STARTED, TRY_AGAIN = "opscope: started", "opscope: try again"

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
if {is_unsafe}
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

# lldb's commands have no conditions, so it is all one expression, whose value is printed.
# Its outcomes are written in two parts, since lldb also prints the expression itself.
_LLDB_EXPRESSION = """
unsigned long $at = (unsigned long) $pc;
const char *outcome = "opscope: " "try again";
if (!({is_unsafe}) && ((int (*)()) Py_IsInitialized)()) {{
  int *error = ((int *(*)()) __errno_location)(), saved = *error;
  char *code = ((char *(*)(const char *)) strdup)("{code}");
  typedef void (*Function)();
  Function release = (Function) PyGILState_Release, run = (Function) PyRun_SimpleString;
  Function ensure = (Function) PyGILState_Ensure, unload = (Function) __cxa_finalize;
  auto add = (int (*)(Function, void *, void *)) __cxa_atexit;
  add(release, (void *) 1, code);
  add(run, code, code);
  add(ensure, 0, code);
  long thread;
  if (!((int (*)(long *, void *, Function, void *)) pthread_create)(&thread, 0, unload, code)) {{
    ((int (*)(long)) pthread_detach)(thread);
    outcome = "opscope: " "started";
  }}
  *error = saved;
}}
outcome
"""
_LLDB_SCRIPT = """
settings set target.preload-symbols false
settings set symbols.enable-external-lookup false
process attach --pid {pid}
process handle --stop false --notify false --pass true {signals}
thread select 1
expression --language c++ -- {expression}
process detach
"""
_SIGNALS = "SIGHUP SIGINT SIGQUIT SIGUSR1 SIGUSR2 SIGPIPE SIGALRM SIGTERM SIGCHLD SIGURG SIGWINCH"


def installed() -> str | None:
    return next(filter(shutil.which, ("gdb", "lldb")), None)


def start_thread(debugger: str, pid: int, code: str, is_unsafe: str) -> str:
    """`is_unsafe` is a C expression of `$at`, where the main thread has stopped.

    Returns what the debugger printed.
    """
    if debugger == "gdb":
        options = ["-batch", "-nx", "-readnever", "-iex", "set auto-load off", "-x"]
        script = _GDB_SCRIPT.format(pid=pid, code=code, is_unsafe=is_unsafe)
    else:
        options = ["--batch", "--no-lldbinit", "--source"]
        expression = _LLDB_EXPRESSION.format(code=code, is_unsafe=is_unsafe).replace("\n", " ")
        script = _LLDB_SCRIPT.format(pid=pid, signals=_SIGNALS, expression=expression)
    return _run([debugger, *options, "/dev/stdin"], script)


def _run(command: list[str], script: str) -> str:
    """It must finish whatever becomes of us, so it shares no pipe, file name or process group."""
    with tempfile.TemporaryFile("w+") as commands, tempfile.TemporaryFile("w+") as output:
        commands.write(script)
        commands.flush()
        environment = {**os.environ, "DEBUGINFOD_URLS": "", "LC_ALL": "C"}
        debugger = subprocess.Popen(
            command,
            stdin=commands,
            stdout=output,
            stderr=output,
            env=environment,
            start_new_session=True,
        )
        debugger.wait()  # `subprocess.run` would kill it on Ctrl-C
        output.seek(0)
        return output.read()
