"""Attach to real processes, which these tests start."""

import contextlib
import json
import os
import signal
import stat
import subprocess
import sys
import time

import pytest
from support import cli, line_of, write_program

import opscope

TRAINING = """
    import json, select, sys, torch

    def train(until):
        torch.manual_seed(0)
        model = torch.nn.Linear(64, 64)
        optimizer = torch.optim.Adam(model.parameters())
        steps = 0
        while not until(steps):
            batch = torch.randn(64, 64)
            loss = model(batch).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            history.append(batch)
            steps += 1
        return steps, loss.item()

    def told_to_stop(steps):
        if steps == 2:
            print("ready", flush=True)
        return select.select([sys.stdin], [], [], 0.02)[0]

    frames, history = [torch.ones(2**16) for _ in range(20)], []
    steps, loss = train(told_to_stop)
    history.clear()
    lifecycle = sys.modules["opscope.capture.lifecycle"]
    print(json.dumps([loss, train(lambda done: done == steps)[1], repr(lifecycle.current)]))
"""

WAITING = """
    import os, sys, torch

    teacher, table = torch.nn.Linear(512, 512), torch.ones(2**20)
    if os.fork():
        print("ready", flush=True)
    else:
        extra = torch.ones(2**18)
    sys.stdin.read()
"""

THREADS = """
    import sys, threading, torch

    def allocate(results):
        while not done.is_set():
            parts = tuple(torch.ones(size) for size in range(1, 2000, 100))
            weight = torch.ones(8, requires_grad=True)
            (weight * torch.cat(parts).sum()).sum().backward()
            results.add((weight.grad[0].item(), len(bytearray(100_000))))

    done, results = threading.Event(), set()
    threads = [threading.Thread(target=allocate, args=[results]) for _ in range(3)]
    for thread in threads:
        thread.start()
    threading.Thread(target=lambda: (sys.stdin.read(), done.set())).start()
    print("ready", flush=True)
    allocate(results)
    print(results)
"""


def attach(process, folder, *options, **kwargs):
    return cli("attach", process.pid, "-o", folder, *options, **kwargs)


def wait_until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@contextlib.contextmanager
def attaching(process, folder):
    """The command, once the recording is under way."""
    command = [sys.executable, "-m", "opscope", "attach", str(process.pid), "--duration", "1000"]
    with subprocess.Popen([*command, "-o", folder], stdout=subprocess.PIPE, text=True) as attacher:
        try:
            wait_until(lambda: any(file.stat().st_size for file in folder.glob("*/steps")))
            yield attacher
        finally:
            attacher.kill()


@pytest.fixture(scope="module")
def training(start, tmp_path_factory):
    return start(write_program(tmp_path_factory.mktemp("training"), TRAINING))


def test_old_tensors_have_holders_and_new_growth_is_a_leak(training, tmp_path):
    done = attach(training, tmp_path / "run", "--steps", 12)
    result = opscope.load(tmp_path / "run").report()
    assert (result.source.complete, result.counts.steps) == (True, 12)
    categories = result.devices["cpu"].by_category
    assert categories["held by frames[*]"] == 20 * 2**18
    assert categories["parameter"] == 65 * 64 * 4
    assert categories["optimizer_state"] == 2 * categories["parameter"] + 8
    leak = result.findings[0]
    assert (leak.kind, leak.holder, leak.bytes_per_step) == ("leak", "history[*]", 2**14)
    assert leak.location.line == line_of(TRAINING, "history.append")
    assert "held by frames[*]" in done.stdout
    assert result.host.peak_resident_bytes > 20 * 2**18
    assert stat.S_IMODE((tmp_path / "run").stat().st_mode) == 0o700


def test_ctrl_c_gives_the_summary_and_a_second_attach_is_refused(training, tmp_path):
    with attaching(training, tmp_path / "run") as attacher:
        assert "already being recorded" in attach(training, tmp_path / "second", status=2).stderr
        attacher.send_signal(signal.SIGINT)
        assert "Peak on cpu" in attacher.communicate(timeout=200)[0]
    assert (attacher.returncode, list((tmp_path / "second").iterdir())) == (0, [])


def test_killing_the_command_ends_the_recording_and_no_result_changes(training, tmp_path):
    with attaching(training, tmp_path / "run") as attacher:
        attacher.kill()
    wait_until(lambda: opscope.load(tmp_path / "run").report().source.complete)
    output, errors = training.communicate(timeout=200)
    loss, undisturbed_loss, session = json.loads(output)
    assert (loss, session, errors) == (undisturbed_loss, "None", "")


def test_standby_needs_no_debugger_and_the_program_may_end_meanwhile(start, tmp_path, monkeypatch):
    program = start("-m", "opscope", "run", "--standby", write_program(tmp_path, TRAINING))
    with open(f"/proc/{program.pid}/maps") as maps:
        assert "opscope" not in "".join(line for line in maps if "site-packages" not in line)
    monkeypatch.setenv("PATH", str(tmp_path))
    with attaching(program, tmp_path / "run") as attacher:
        assert program.communicate(timeout=200)[1] == ""
        assert "held by frames[*]" in attacher.communicate(timeout=200)[0]
    assert (program.returncode, attacher.returncode) == (0, 0)


@pytest.mark.libraries
def test_processes_that_only_wait(start, tmp_path):
    program = start(write_program(tmp_path, WAITING))
    no_gdb = {**os.environ, "PATH": str(tmp_path)}
    if sys.version_info < (3, 14):
        assert "install gdb" in attach(program, tmp_path / "no", env=no_gdb, status=2).stderr
    attach(program, tmp_path / "run", "--children", "--duration", 0, "-q")
    result = opscope.load(tmp_path / "run").report()
    assert [each.state for each in result.processes] == ["finished"] * 2
    assert result.devices["cpu"].by_category["held by extra"] == 2**20
    assert "teacher" in result.devices["cpu"].by_module
    assert (program.communicate(timeout=200), program.returncode) == (("", ""), 0)


def test_each_refusal_names_its_cause(start, tmp_path):
    plain = start("-c", "print('ready', flush=True); input()")
    assert "has not imported torch" in attach(plain, tmp_path / "run", status=2).stderr
    assert "--steps must be" in attach(plain, tmp_path / "run", "--steps", 0, status=2).stderr
    plain.kill()  # and not waited for, so that no other process can have its pid
    wait_until(lambda: os.waitid(os.P_PID, plain.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))
    assert "there is no process" in attach(plain, tmp_path / "run", status=2).stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.libraries
def test_threads_that_allocate_all_the_time_come_to_no_harm(start, tmp_path):
    program = start(write_program(tmp_path, THREADS))
    allocations = 0
    for number in range(100):
        attach(program, tmp_path / str(number), "--duration", 0.1, "-q")
        result = opscope.load(tmp_path / str(number)).report()
        assert result.source.complete
        allocations += result.counts.allocations
    assert allocations > 1000
    assert program.communicate(timeout=200) == ("{(19020.0, 100000)}\n", "")
