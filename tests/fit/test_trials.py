"""`fit` on a command: it chooses sizes, ends each run, and leaves nothing behind."""

import functools
import json
import re
import signal
import subprocess
import sys
import time

import psutil
from support import cli, write_program

from opscope.cli import trials

ENDLESS = """
    import os, subprocess, sys, torch

    rows = int(sys.argv[1])
    sleep = [sys.executable, "-c", "import time; time.sleep(600)"]
    helper = subprocess.Popen(sleep, start_new_session=True)
    print(os.getpid(), helper.pid, file=open("pids", "a"), flush=True)
    weight = torch.ones(1000, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0)
    while True:
        (torch.ones(rows + -rows % 4, 1000) @ weight).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        __import__("time").sleep(0.02)
"""


def survivors(folder):
    pids = [
        pid for pid in map(int, (folder / "pids").read_text().split()) if psutil.pid_exists(pid)
    ]
    return [pid for pid in pids if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE]


def test_an_endless_program_is_tried_ended_and_verified(tmp_path):
    command = ["--", sys.executable, write_program(tmp_path, ENDLESS), "{}"]
    done = cli("fit", "--budget", 500_000, "--json", "--verify", *command, cwd=tmp_path)
    answer = json.loads(done.stdout)
    # A row has 4,000 bytes and 8 more of results, beside 8,000 for the weight and its gradient.
    assert (answer["largest"], answer["verified"]) == (120, True)
    assert "An evaluation, a checkpoint" in answer["caveats"][0]
    assert "trying size 120" in done.stderr
    assert not survivors(tmp_path)


def test_a_failing_program_shows_its_own_error(tmp_path):
    command = ["--", sys.executable, "-c", "open('data.csv') # {}"]
    done = cli("fit", *command, status=2, cwd=tmp_path)
    assert "FileNotFoundError" in done.stderr and "the program failed at size" in done.stderr


def test_an_interrupt_leaves_no_process(tmp_path):
    script = write_program(tmp_path, ENDLESS.replace("optimizer.step()", "pass"))
    command = [sys.executable, "-m", "opscope", "fit", "--", sys.executable, script, "{}"]
    heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, cwd=tmp_path, preexec_fn=heed) as fit:
        while fit.poll() is None and not any(f.stat().st_size for f in tmp_path.glob("pids")):
            time.sleep(0.05)
        fit.send_signal(signal.SIGINT)
    assert fit.returncode in (130, -signal.SIGINT)
    assert not survivors(tmp_path)


def test_a_program_that_follows_no_formula_is_not_tried_beyond_the_budget(tmp_path):
    source = """
        import sys, torch

        size = int(sys.argv[1])
        torch.ones(1000 * size * (10 + size % 7), dtype=torch.uint8)
    """
    command = ["--", sys.executable, write_program(tmp_path, source), "{}"]
    done = cli("fit", "--budget", 120_000, *command, status=2, cwd=tmp_path)
    assert max(map(int, re.findall(r"trying size (\d+)", done.stderr))) == 8
    assert "85.9 KiB at size 8" in done.stderr and "cannot predict" in done.stderr


def test_a_trial_waits_for_the_training_that_follows_a_long_evaluation(tmp_path, monkeypatch):
    source = """
        import sys, time, torch

        model = torch.nn.Linear(8, 8)
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(40):
            with torch.no_grad():
                model(torch.ones(int(sys.argv[1]), 8))
            time.sleep(0.1)
        while True:
            model(torch.ones(int(sys.argv[1]), 8)).sum().backward()
            optimizer.step()
            time.sleep(0.02)
    """
    monkeypatch.setattr(trials, "_LOOP_SECONDS", 0)
    trace = trials.run_trial(
        [sys.executable, str(write_program(tmp_path, source)), "{}"], 4, tmp_path
    )
    assert trace.processes[0].step_source == "optimizer"
