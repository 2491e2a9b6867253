"""Attach to real processes, which these tests start."""

import contextlib
import json
import os
import platform
import shutil
import signal
import stat
import subprocess
import sys
import time

import psutil
import pytest
from support import cli, line_of, python, write_program

import opscope

TRAINING = """
    import json, select, sys, threading, time, torch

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
            outputs.append(batch[:8] * 2)
            threading.Thread(target=time.sleep, args=[0.2]).start()  # these must not put off a stop
            steps += 1
        return steps, loss.item() + torch.cat(outputs[:steps])[0, 0].item()

    def told_to_stop(steps):
        if steps == 2:
            print("ready", flush=True)
        return select.select([sys.stdin], [], [], 0.02)[0]

    frames, history = [torch.ones(2**16) for _ in range(20)], []
    outputs = [torch.ones(8, 64) for _ in range(2000)]
    steps, loss = train(told_to_stop)
    history.clear()
    lifecycle = sys.modules["opscope.capture.lifecycle"]
    print(json.dumps([loss, train(lambda done: done == steps)[1], repr(lifecycle.current)]))
"""

WAITING = """
    import os, sys, torch

    teacher, table = torch.nn.Linear(512, 512), torch.ones(2**26)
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
            loss = (weight * torch.cat(parts).sum()).sum()
            loss.backward()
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


# Runs Python under a seccomp filter that refuses ptrace and process_vm_*, as a pod's may.
NO_PTRACE = """
import ctypes, os, struct, sys
LOAD, JUMP, RETURN, ALLOW, EPERM = 0x20, 0x15, 6, 0x7FFF0000, 0x50001
rules = [(LOAD, 0, 0, 0), (JUMP, 3, 0, 101), (JUMP, 2, 0, 310), (JUMP, 1, 0, 311)]
rules += [(RETURN, 0, 0, ALLOW), (RETURN, 0, 0, EPERM)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong
assert not prctl(38, *map(word, (1, 0, 0, 0)))
assert not prctl(22, word(2), struct.pack("HP", len(rules), ctypes.addressof(code)))
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
"""

RANK = """
    import time, torch

    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
    optimizer, history = torch.optim.Adam(model.parameters()), []
    for step in range(10**6):
        batch = torch.randn(64, 64)
        model(batch).sum().backward()
        optimizer.step()
        if torch.distributed.get_rank():
            history.append(batch)
        elif step == 2:
            print("ready", flush=True)
        time.sleep(0.02)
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
    # This list is read only after the recording, and was mostly filled before it.
    assert [(f.kind, f.holder) for f in result.findings[1:]] == [("growth", "outputs[*]")]
    assert "held by frames[*]" in done.stdout
    assert result.host.peak_resident_bytes > 20 * 2**18
    assert stat.S_IMODE((tmp_path / "run").stat().st_mode) == 0o700


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the filter has its call numbers")
def test_a_refused_ptrace_names_the_remedy(training, tmp_path):
    command = ["-m", "opscope", "attach", training.pid, "-o", tmp_path]
    refused = python("-c", NO_PTRACE, *command, status=2).stderr
    assert "no permission" in refused and "--standby" in refused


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
        assert "opscope" not in "".join(line for line in maps if sys.prefix not in line)
    monkeypatch.setenv("PATH", str(tmp_path))
    with attaching(program, tmp_path / "run") as attacher:
        assert program.communicate(timeout=200)[1] == ""
        assert "held by frames[*]" in attacher.communicate(timeout=200)[0]
    assert (program.returncode, attacher.returncode) == (0, 0)


@pytest.mark.libraries
@pytest.mark.parametrize("debugger", ["gdb", "lldb"])
def test_processes_that_only_wait(start, tmp_path, debugger):
    if not shutil.which(debugger):
        pytest.skip(f"{debugger} is not installed")
    program = start(write_program(tmp_path, WAITING))
    alone = {**os.environ, "PATH": str(tmp_path)}
    if sys.version_info < (3, 14):
        refused = attach(program, tmp_path / "no", env=alone, status=2).stderr
        assert "install gdb or lldb" in refused and "leaving out 1 process" in refused
    (tmp_path / debugger).symlink_to(shutil.which(debugger))
    attach(program, tmp_path / "run", "--children", "--duration", 0, "-q", env=alone)
    result = opscope.load(tmp_path / "run").report()
    assert [each.state for each in result.processes] == ["finished"] * 2
    assert result.devices["cpu"].by_category["held by extra"] == 2**20
    assert result.devices["cpu"].by_category["held by table"] == 2**28  # which both have
    assert result.devices["cpu"].final_allocated_bytes > 2**28
    assert result.host.peak_resident_bytes < psutil.Process(program.pid).memory_info().rss + 2**28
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
@pytest.mark.parametrize("standby", [[], ["-m", "opscope", "run", "--standby"]])
def test_the_ranks_of_torchrun(start, tmp_path, standby):
    launch = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2]
    launcher = start(*standby, *launch, write_program(tmp_path, RANK))
    try:
        env = {**os.environ, "PATH": ""} if standby else None
        attach(launcher, tmp_path / "run", "--children", "--steps", 12, "-q", env=env)
    finally:
        launcher.terminate()  # which ends the ranks too
        launcher.wait()
    result = opscope.load(tmp_path / "run").report()
    assert result.counts.steps == 12
    assert [(f.kind, f.rank, f.holder) for f in result.findings] == [("leak", 1, "history[*]")]
    assert [rank.state for rank in result.ranks] == ["detached"] * 2


@pytest.mark.parametrize("attaches", [2, pytest.param(100, marks=pytest.mark.libraries)])
def test_threads_that_allocate_all_the_time_come_to_no_harm(start, tmp_path, attaches):
    program = start(write_program(tmp_path, THREADS))
    allocations = 0
    for number in range(attaches):
        attach(program, tmp_path / str(number), "--duration", 0.1, "-q")
        result = opscope.load(tmp_path / str(number)).report()
        assert result.source.complete
        allocations += result.counts.allocations
    assert allocations > 10 * attaches
    assert program.communicate(timeout=200) == ("{(19020.0, 100000)}\n", "")
