"""Signals, the terminal and job control work as they do without opscope.

Each job is a session of its own, so a signal to its group reaches nothing else.
"""

import contextlib
import os
import pty
import select
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import write_program

# The wakeup pipe gets a byte for each delivery, where a Python handler could run once for two.
COUNTER = """
    import os, signal, sys
    if sys.argv[1:]:
        os.setpgid(0, 0)
    received, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    for name in "INT QUIT TERM HUP USR1 USR2 ALRM".split():
        signal.signal(getattr(signal, "SIG" + name), lambda *_: None)
    print("ready", flush=True)
    while (number := os.read(received, 1)[0]) != signal.SIGALRM:
        print("got", number, flush=True)
"""
SIGNALS = [signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1]


def command(folder, source, *arguments):
    script = write_program(folder, source)
    return [sys.executable, "-m", "opscope", "run", "-q", str(script), *arguments]


def default_signals():
    for number in (signal.SIGINT, signal.SIGQUIT):  # a background job ignores them
        signal.signal(number, signal.SIG_DFL)


@contextlib.contextmanager
def started(arguments, folder, preexec_fn=default_signals, **options):
    options = options or {"stdout": subprocess.PIPE, "text": True}
    job = subprocess.Popen(
        arguments, cwd=folder, start_new_session=True, preexec_fn=preexec_fn, **options
    )
    with job:
        try:
            yield job
        finally:
            job.kill()


def received_until_the_end(job):
    """Signals are passed on in order, so a second copy of any would come before this last one."""
    job.send_signal(signal.SIGALRM)
    return [int(line.split()[1]) for line in job.stdout]


@pytest.mark.parametrize(
    ("send", "arguments"),
    [(os.killpg, []), (os.kill, []), (os.killpg, ["own group"])],
    ids=["to the group", "to opscope", "to a group that the program has left"],
)
def test_a_signal_reaches_the_program_once(tmp_path, send, arguments):
    with started(command(tmp_path, COUNTER, *arguments), tmp_path) as job:
        assert job.stdout.readline() == "ready\n"
        for number in SIGNALS:
            send(job.pid, number)
            assert job.stdout.readline() == f"got {number:d}\n"
        job.send_signal(signal.SIGUSR2)
        assert job.stdout.readline() == f"got {signal.SIGUSR2:d}\n"
        assert received_until_the_end(job) == []
        assert job.wait() == 0


def test_a_signal_to_the_group_does_not_hide_a_later_one_to_opscope(tmp_path):
    with started(command(tmp_path, COUNTER), tmp_path) as job:
        assert job.stdout.readline() == "ready\n"
        for send, number in [(os.killpg, 15), (os.kill, 1), (os.kill, 15)]:
            send(job.pid, number)
            assert job.stdout.readline() == f"got {number}\n"
        assert received_until_the_end(job) == []


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("raise KeyboardInterrupt", -signal.SIGINT),
        ("raise SystemExit(130)", 130),
        ("import signal; signal.raise_signal(signal.SIGTERM)", 128 + signal.SIGTERM),
    ],
)
def test_only_an_interrupted_run_dies_by_its_signal(tmp_path, source, status):
    with started(command(tmp_path, source), tmp_path) as job:
        assert job.wait() == status


def test_an_ignored_signal_stays_ignored(tmp_path):
    source = "import signal; print(signal.getsignal(signal.SIGHUP).name)"
    with started(["nohup", *command(tmp_path, source)], tmp_path) as job:
        assert job.stdout.read() == "SIG_IGN\n"


def test_killing_opscope_kills_the_program(tmp_path):
    with started(command(tmp_path, COUNTER), tmp_path) as job:
        assert job.stdout.readline() == "ready\n"
        job.kill()
        assert job.communicate(timeout=50)[0] == ""  # the pipe closes when the program ends


def test_a_terminal_keeps_its_input_job_control_and_ctrl_c(tmp_path):
    source = """
        import os
        open("pid", "w").write(str(os.getpid()))
        print("ready")
        while True:
            print("read", input())
    """
    ours, theirs = pty.openpty()
    screen = ""

    def type_and_see(keys, text):
        nonlocal screen
        os.write(ours, keys.encode())
        while text not in screen:
            assert select.select([ours], [], [], 60)[0], screen
            screen += os.read(ours, 4096).decode()
        before, _, screen = screen.partition(text)
        return before

    def wait_until(state):
        status = Path("/proc", (tmp_path / "pid").read_text(), "status")
        deadline = time.monotonic() + 60
        while f"({state})" not in status.read_text():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def take_terminal():
        default_signals()
        os.close(os.open(os.ttyname(0), os.O_RDWR))

    run = shlex.join(command(tmp_path, source))
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    env = os.environ | {"PS1": "prompt>", "HISTFILE": os.devnull}
    with started(["bash", "--norc", "-i"], tmp_path, take_terminal, env=env, **streams):
        type_and_see(f"{run}\n", "ready")
        type_and_see("one\n", "read one")
        type_and_see("\x1a", "Stopped")
        wait_until("stopped")
        type_and_see("fg\n", "fg")
        wait_until("sleeping")
        type_and_see("two\n", "read two\r\n")
        wait_until("sleeping")  # Python misses a signal that comes just before `input` blocks
        assert type_and_see("\x03", "prompt>").count("KeyboardInterrupt") == 1
        type_and_see(f"bash -c {shlex.quote(f'for n in 1 2; do {run}; done')}\n", "ready")
        assert "ready\r\n" not in type_and_see("\x03", "prompt>")  # a traceback may quote it
        type_and_see("echo status $?\n", "status 130")
    os.close(ours)
    os.close(theirs)
