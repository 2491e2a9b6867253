"""Real processes that run out of memory, or die."""

import pickle
import signal
import subprocess
import sys

import pytest
from support import cli, line_of, report, run_program, write_program

import opscope
from opscope.analysis.postmortem.crashes import find_crashes
from opscope.api.loading import load_trace

HUGE = 2**47  # more than any address space offers, so overcommit cannot grant it
MIB = 2**20


def findings(recording, *kinds):
    found = opscope.load(recording).report()["findings"]
    return [finding for finding in found if finding["kind"] in (kinds or ("oom", "crash"))]


def holders(finding):
    return [(other["role"], other["line"]) for other in finding["related"]]


def test_an_oom_that_ends_the_job(tmp_path):
    source = f"""
        import torch
        def main():
            kept = torch.ones({MIB})
            torch.empty({HUGE})
        main()
    """
    recording, done = run_program(tmp_path, source, status=1)
    (oom,) = report(recording)["findings"]
    assert (oom["kind"], oom["severity"], oom["bytes"]) == ("oom", "error", 4 * HUGE)
    assert oom["location"]["line"] == line_of(source, "torch.empty")
    assert oom["op"] == "aten::empty.memory_format"
    assert oom["evidence"]["live_bytes"] == 4 * MIB
    assert holders(oom) == [("holds 4.0 MiB", line_of(source, "kept ="))]
    assert "error: oom" in done.stderr


def test_a_segfault_names_each_thread(tmp_path):
    source = f"""
        import ctypes, threading, time, torch
        library = torch.library.Library("demo", "DEF")
        library.define("wait(Tensor x) -> Tensor")
        library.define("fault(Tensor x) -> Tensor")
        waiting = threading.Event()
        library.impl("wait", lambda x: (waiting.set(), time.sleep(60)), "CPU")
        library.impl("fault", lambda x: ctypes.string_at(0), "CPU")
        x = torch.ones({MIB})
        threading.Thread(target=lambda: torch.ops.demo.wait(x), daemon=True).start()
        waiting.wait()
        torch.ops.demo.fault(x)
    """
    recording, _ = run_program(tmp_path, source, "-q", status=128 + signal.SIGSEGV)
    (crash,) = findings(recording)
    assert (crash["kind"], crash["severity"], crash["op"]) == ("crash", "error", "demo::fault")
    assert crash["location"]["line"] == line_of(source, "demo.fault(x)")
    assert "SIGSEGV in demo::fault" in crash["message"]
    (role, line), held = holders(crash)
    assert role.endswith("in demo::wait") and line == line_of(source, "demo.wait(x)")
    assert held == ("holds 4.0 MiB", line_of(source, "x = torch.ones"))
    cli("report", recording, "--fail-on", "crash", status=1)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_kill_is_a_crash_and_ctrl_c_is_not(tmp_path, number):
    source = f"""
        import os, signal, time, torch
        signal.signal(signal.SIGINT, signal.default_int_handler)
        torch.ones({MIB}).cos()
        os.kill(os.getpid(), {int(number)}); time.sleep(60)
    """
    status = -number if number == signal.SIGINT else 128 + number
    recording, _ = run_program(tmp_path, source, "-q", status=status)
    found = findings(recording)
    assert len(found) == (number == signal.SIGKILL)
    for crash in found:
        assert "SIGKILL after aten::cos" in crash["message"] and "OOM killer" in crash["remedy"]


def test_a_rank_that_raised_and_was_then_stopped_did_not_crash(tmp_path):
    source = """
        import atexit, os, subprocess, sys, time
        if sys.argv[1:]:
            atexit.register(lambda: (print(flush=True), time.sleep(60)))
        import torch
        torch.ones(1)
        if sys.argv[1:]:
            raise ValueError("a bad batch")
        env = os.environ | {"RANK": "0", "WORLD_SIZE": "1"}
        rank = subprocess.Popen([sys.executable, __file__, "rank"], env=env, stdout=subprocess.PIPE)
        rank.stdout.readline(), rank.terminate(), rank.wait()
    """
    recording, _ = run_program(tmp_path, source, "-q")
    trace = load_trace(recording)
    assert -signal.SIGTERM in [process.exit_status for process in trace.processes]
    assert find_crashes(trace, set()) == []


ENDINGS = f"""
    import contextlib, ctypes, multiprocessing, os, signal, sys, time, numpy, torch, opscope
    from concurrent.futures import ProcessPoolExecutor
    from torch.utils.data import DataLoader
    fork = multiprocessing.get_context("fork")

    def batch_size_search():
        for size in ({4 * HUGE}, {2 * HUGE}, {HUGE}, 8):
            with contextlib.suppress(RuntimeError):
                torch.ones(size)  # search

    def caught_at_the_end():
        with contextlib.suppress(RuntimeError):
            torch.ones({HUGE})

    def raised_again():
        try:
            torch.ones({HUGE})  # again
        finally:
            torch.ones(3).sum()

    def numpy_array():
        kept = torch.ones({MIB})
        with contextlib.suppress(RuntimeError):
            torch.ones({HUGE})
        numpy.ones({HUGE}, "u1")

    def other_exception():
        torch.ones(3) @ torch.ones(4)

    def work(_):
        return torch.ones(8).sum().item()

    def spin(started):
        while True:
            torch.ones(300, 300) @ torch.ones(300, 300)
            started.set()

    def stopped_workers():
        torch.ones(1)
        with fork.Pool(2) as pool:
            pool.map(work, range(8), chunksize=1)
        busy = fork.Process(target=spin, args=(started := fork.Event(),))
        busy.start(), started.wait(), busy.kill(), busy.join()

    class Faulty(list):
        def __getitem__(self, index):
            torch.ones(8).tan()
            ctypes.string_at(0)

    def loader_worker():
        torch.ones(1)
        list(DataLoader(Faulty([0]), num_workers=1, multiprocessing_context=fork))

    def killed_in_backward():
        weight = torch.ones(8, requires_grad=True)
        weight.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))
        hidden = weight.sin()
        hidden.sum().backward()

    def only_allocations():
        torch.ones(9)
        os.abort()

    def running():
        torch.ones(1)
        print("running", flush=True)
        sys.stdin.read()

    for ending in (batch_size_search, caught_at_the_end, raised_again, numpy_array, other_exception,
                   stopped_workers, loader_worker, killed_in_backward, only_allocations, running):
        if not os.fork():
            level = "memory" if ending is only_allocations else "ops"
            with contextlib.suppress(Exception), opscope.record(ending.__name__, level):
                ending()
            os._exit(0)
        os.wait()
"""


@pytest.fixture(scope="module")
def endings(tmp_path_factory):
    """The findings of each ending. The last is read while it is still running."""
    folder = tmp_path_factory.mktemp("endings")
    command = [sys.executable, write_program(folder, ENDINGS)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=folder, **pipes) as child:
        assert child.stdout.readline() == b"running\n"
        return {path.name: findings(path) for path in folder.iterdir() if path.is_dir()}


def test_ooms_that_the_program_expects_are_only_advice(endings):
    (oom,) = endings["batch_size_search"]
    assert (oom["severity"], oom["bytes"]) == ("advice", 4 * HUGE)
    assert oom["location"]["line"] == line_of(ENDINGS, "# search")
    assert "3 times" in oom["message"]
    assert [oom["severity"] for oom in endings["caught_at_the_end"]] == ["advice"]


def test_an_oom_is_fatal_even_if_a_handler_runs_operators(endings):
    (oom,) = endings["raised_again"]
    assert (oom["severity"], oom["location"]["line"]) == ("error", line_of(ENDINGS, "# again"))


def test_an_oom_known_only_from_its_exception(endings):
    fatal, survived = endings["numpy_array"]
    assert (fatal["severity"], survived["severity"]) == ("error", "advice")
    assert fatal["location"]["line"] == line_of(ENDINGS, "numpy.ones")
    assert (fatal["bytes"], fatal["evidence"]["live_bytes"]) == (HUGE, 4 * MIB)


@pytest.mark.parametrize("ending", ["other_exception", "stopped_workers", "running"])
def test_ordinary_endings_are_no_crash(endings, ending):
    assert endings[ending] == []


def test_a_worker_that_its_parent_did_not_stop(endings):
    (crash,) = endings["loader_worker"]
    assert (crash["op"], crash["location"]["line"]) == ("aten::tan", line_of(ENDINGS, ".tan()"))


def test_a_death_with_no_known_signal(endings):
    (crash,) = endings["killed_in_backward"]
    assert "signal is unknown" in crash["message"] and "SinBackward0" in crash["message"]
    assert crash["location"]["line"] == line_of(ENDINGS, "weight.sin()")
    (crash,) = endings["only_allocations"]
    assert crash["location"]["line"] == line_of(ENDINGS, "torch.ones(9)")


@pytest.mark.parametrize(("wanted", "word"), [(24 * MIB, "fragmented"), (60 * MIB, "exhausted")])
def test_an_oom_in_a_snapshot(tmp_path, wanted, word):
    frames = [{"filename": "/job/train.py", "line": 7, "name": "main"}]
    states = ["inactive", "active_allocated"] * 2
    blocks = [
        {"address": n * 16 * MIB + MIB, "size": 16 * MIB, "requested_size": 16 * MIB}
        | {"state": state, "frames": frames}
        for n, state in enumerate(states)
    ]
    segment = {"device": 0, "address": MIB, "total_size": 64 * MIB, "stream": 0, "blocks": blocks}
    failure = {"action": "oom", "size": wanted, "device_free": 0, "stream": 0, "frames": frames}
    file = tmp_path / "snapshot.pickle"
    file.write_bytes(pickle.dumps({"segments": [segment], "device_traces": [[failure]]}))
    (oom,) = findings(file, "oom")
    assert (oom["severity"], oom["bytes"], oom["device"]) == ("error", wanted, "cuda:0")
    assert oom["evidence"]["live_bytes"] == 32 * MIB
    assert f"Memory was {word}" in oom["message"]
