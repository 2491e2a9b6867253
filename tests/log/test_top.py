import os
import pty
import re
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest
from support import cli_here, line_of, write_program

import opscope
from opscope.analysis.status import job_status, process_status
from opscope.common.units import format_bytes
from opscope.log.reader.follow import JobFollower
from opscope.log.settings import create_recording

# It does as it is told on stdin, so that the tests never race with it.
PUPPET = """
    import os, sys, threading, torch, opscope

    @torch.library.custom_op("test::wait", mutates_args=())
    def wait(x: torch.Tensor) -> torch.Tensor:
        print(os.getpid(), flush=True)
        sys.stdin.readline()
        return x.clone()

    weights, kept = torch.ones(2**20), []

    def loop(count, end_step=lambda: None):
        for _ in range(count):
            batch = weights[:4096] * 2
            kept.append(batch[:512] + 1)  # grows
            end_step()

    def churn(made):
        made += [torch.ones(n) for n in range(1, 300)]
        kept.append(made[-1])

    def threads():
        lists = [[] for _ in range(8)]
        for work in (churn, list.clear):
            workers = [threading.Thread(target=work, args=[made]) for made in lists]
            [worker.start() for worker in workers], [worker.join() for worker in workers]

    def stall():
        wait(weights)  # stalls

    for command in sys.stdin:
        exec(command)
        print(os.getpid(), flush=True)
"""
GROWS = f"program.py:{line_of(PUPPET, '# grows')}"
OPSCOPE = [sys.executable, "-m", "opscope"]


@contextmanager
def started(*command, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True} | options
    with subprocess.Popen([*OPSCOPE, *map(str, command)], **pipes) as process:
        watchdog = threading.Timer(240, process.terminate)  # so that a read cannot hang
        watchdog.start()
        try:
            yield process
        finally:
            watchdog.cancel()
            process.terminate()


def tell(job, command):
    print(command, file=job.stdin, flush=True)
    return int(job.stdout.readline())


def row(frame, *parts):
    (found,) = [line for line in frame.splitlines() if all(part in line for part in parts)]
    return re.split(r"\s{2,}", found.strip())


def level(path):
    return opscope.load(path).report().devices["cpu"].final_allocated_bytes


@pytest.mark.parametrize("engine", ["native", "python"])
def test_it_follows_a_live_job_to_its_death(tmp_path, engine):
    path, program = tmp_path / "run.opscope", write_program(tmp_path, PUPPET)
    options = ["--engine", engine, "--max-size", "1MiB"]
    with started("run", "-q", "-o", path, *options, program) as job:
        pid = tell(job, "loop(40)")
        frame = cli_here("top", path, "--once").stdout
        assert "running for" in frame
        figures = row(frame, f"pid {pid}", "cpu")
        assert figures[1:4] == ["~40", "cpu", format_bytes(2**22 + 40 * 2048)]
        assert figures[5] == "+2.0 KiB"
        if engine == "native":
            with open(f"/proc/{pid}/statm") as file:
                resident = int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
            assert float(row(frame, " host ")[1].removesuffix(" MiB")) * 2**20 == pytest.approx(
                resident, rel=0.35
            )
        assert row(frame, GROWS, "cpu")[:2] == ["80.0 KiB", "+2.0 KiB a step"]

        followed, statuses = JobFollower(path), {}
        for command in ("pass", "threads()", "loop(50, opscope.step)"):
            tell(job, command)
            statuses |= {trace.path: process_status(trace) for trace in followed.poll()}
        assert job_status(statuses.values()).allocated == {"cpu": level(path)}
        assert list(path.glob("*/live.*"))

        tell(job, "stall()")
        with started("top", path, "--interval", "0.05") as top:
            stalled = next(line for line in top.stdout if "test::wait" in line)
            os.kill(pid, signal.SIGKILL)
            frames = top.stdout.read()
            assert top.wait() == 0
    assert re.search(rf"for .*program.py:{line_of(PUPPET, '# stalls')}  wait\(weights\)", stalled)
    last = frames[frames.rindex(f"{path}  ") :]
    assert "died after" in last and "\x1b" not in frames
    figures = row(last, f"pid {pid} died", "cpu")
    assert (figures[1], figures[3], figures[5]) == ("50", format_bytes(level(path)), "+2.0 KiB")
    assert row(last, "test::wait")[2] == "in flight"
    assert last.endswith(f"Next: opscope report {path}\n")


RANK = """
    import os, sys, torch

    kept = []
    for _ in range(10):
        batch = torch.ones(1024 * (int(os.environ["RANK"]) + 1))
        kept.append(batch * 2)
    os.write(1, b"ready\\n")
    sys.stdin.read()
"""


def test_on_a_terminal_it_waits_for_the_ranks_and_ends_with_them(tmp_path):
    path, program = tmp_path / "run.opscope", write_program(tmp_path, RANK, "\x1b[31m.py")
    script = 'exec 3<&0; for r in 0 1; do RANK=$r WORLD_SIZE=2 "$0" "$1" <&3 & done; wait'
    create_recording(path, "job")
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "80", "LINES": "24"}
    command = ["--job", "job", "--", "sh", "-c", script, sys.executable, program]
    options = {"stdout": terminal, "stderr": subprocess.PIPE, "env": environment}
    with started("top", path, "--interval", "0.2", **options) as top:
        os.close(terminal)
        assert "waiting" in top.stderr.readline()
        with started("run", "-q", "-o", path, *command) as job:
            shown = b""
            while b"cpu 132.0 KiB" not in shown:
                shown += os.read(screen, 2**16)
            frame = cli_here("top", path, "--once").stdout
            assert level(path) == 11 * (4096 + 8192)
            job.stdin.close()
            while b"Next: " not in shown:
                shown += os.read(screen, 2**16)
            assert top.wait() == job.wait() == 0
    os.close(screen)
    assert [row(frame, f"rank {n}", "cpu")[5] for n in (0, 1)] == ["+4.0 KiB", "+8.0 KiB"]
    assert row(frame, "batch * 2", "cpu")[:2] == ["120.0 KiB", "+12.0 KiB a step"]
    assert b"\x1b[31m.py" not in shown and b"\\x1b[31m.py" in shown
    main_screen = shown.rpartition(b"\x1b[?1049l")[2]
    assert b"finished after" in b" ".join(main_screen.split())  # a long path wraps the line


def test_what_cannot_be_followed_gets_one_line(tmp_path):
    (other := tmp_path / "trace.json").write_text("{}")
    with started("run", "-q", "-o", tmp_path / "idle", "--", "true") as job:
        assert job.wait() == 0
    for arguments, expected in (
        ([other], "is not a recording"),
        ([tmp_path], "is not a recording"),
        ([tmp_path / "nowhere"], "does not exist"),
        ([tmp_path / "idle"], "holds no events"),
        ([tmp_path / "idle", "--interval", "0"], "--interval must be"),
    ):
        (line,) = cli_here("top", *arguments, status=2).stderr.splitlines()
        assert expected in line
