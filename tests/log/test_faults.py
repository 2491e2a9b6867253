"""The recorder never hangs or crashes the program, and what it wrote stays readable."""

import json
import signal

import pytest
from log.forked import run_all
from support import run_program

import opscope

ENGINES = ["native", "python"]
KILLS = {"native": 200, "python": 30}


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    programs = {"daemon": [DAEMON]}
    for engine, kills in KILLS.items():
        programs[f"killed {engine}"] = [KILLED, engine, kills]
        for name, source in {"segfault": SEGFAULT, "full": FULL_DISK, "forks": FORKS}.items():
            programs[f"{name} {engine}"] = [source, engine]
    return run_all(tmp_path_factory.mktemp("faults"), programs)


KILLED = """
    import json, mmap, os, random, signal, sys, time
    import opscope, torch

    engine, kills = sys.argv[1], int(sys.argv[2])
    with opscope.record("warm-up", engine=engine):
        torch.ones(1)
    random.seed(0)
    done = memoryview(mmap.mmap(-1, 8)).cast("q")
    x, completed = torch.ones(16), []
    # Each child inherits this recording, and so starts its own without a search for tensors.
    opscope.start("run", engine=engine)
    for _ in range(kills):
        done[0] = 0
        if not (pid := os.fork()):
            while True:
                x.neg()
                done[0] += 1
        while not done[0]:
            time.sleep(0.0005)
        time.sleep(random.random() * 0.004)
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        completed.append([pid, done[0]])
    print(json.dumps(completed))
"""


@pytest.mark.parametrize(("engine", "kills"), KILLS.items())
def test_every_completed_operator_survives_a_kill_at_any_instant(ran, engine, kills):
    folder, done = ran(f"killed {engine}")
    query = """SELECT pid, count(ops.end_ns), count(*) FROM ops
               JOIN processes ON processes.id = process_id WHERE state = 'died' GROUP BY pid"""
    trace = opscope.load(folder / "run")
    recorded = {pid: counts for pid, *counts in trace.sql(query)}
    assert len(recorded) == kills
    for pid, completed in json.loads(done.stdout):
        ended, begun = recorded[pid]
        assert completed <= ended <= begun <= completed + 1
    assert not any("damaged" in caveat for caveat in trace.report().caveats)


SEGFAULT = """
    import ctypes, sys, opscope, torch
    opscope.start("run", engine=sys.argv[1])
    library = torch.library.Library("faulty", "DEF")
    library.define("read(Tensor x) -> Tensor")
    library.impl("read", lambda x: ctypes.string_at(0), "CPU")
    torch.ops.faulty.read(torch.ones(4))
"""


@pytest.mark.parametrize("engine", ENGINES)
def test_segfault_leaves_its_operator_open(ran, engine):
    folder, _ = ran(f"segfault {engine}", -signal.SIGSEGV)
    trace = opscope.load(folder / "run")
    assert not trace.report().source.complete
    assert list(trace.sql("SELECT name, line FROM ops WHERE end_ns IS NULL")) == [
        ("faulty::read", 6)
    ]


FULL_DISK = """
    import resource, sys, torch, opscope
    opscope.start("run", engine=sys.argv[1])
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    x = torch.zeros(1)
    for step in range(3000):
        x = x + 1
        opscope.step()
    print(x.item())
    opscope.stop()
"""


@pytest.mark.parametrize("engine", ENGINES)
def test_full_disk_warns_once_and_the_program_goes_on(ran, engine):
    folder, done = ran(f"full {engine}")
    assert done.stdout == "3000.0\n"
    assert done.stderr.count("recording stopped") == 1
    result = opscope.load(folder / "run").report()
    assert 0 < result.counts.ops < 3000 < result.counts.dropped
    assert not result.source.complete


FORKS = """
    import os, sys, threading
    import numpy, opscope, torch

    running = True
    def work():
        model = torch.nn.Sequential(torch.nn.Tanh())
        while running:
            model(torch.from_numpy(numpy.ones(8)))

    with opscope.record("forks", engine=sys.argv[1]):
        threads = [threading.Thread(target=work) for _ in range(3)]
        for thread in threads:
            thread.start()
        for _ in range(15):
            if not (pid := os.fork()):
                torch.arange(5)
                os._exit(0)
            assert os.waitpid(pid, 0)[1] == 0
    for number in range(5):
        with opscope.record(f"again{number}", engine=sys.argv[1]):
            torch.arange(5)
    running = False
"""


@pytest.mark.parametrize("engine", ENGINES)
def test_forks_and_restarts_with_threads_running(ran, engine):
    folder, _ = ran(f"forks {engine}")
    query = "SELECT count(*), count(DISTINCT process_id) FROM ops WHERE name = 'aten::arange'"
    for name, count in {"forks": 15, "again0": 1, "again4": 1}.items():
        trace = opscope.load(folder / name)
        assert list(trace.sql(query)) == [(count, count)]
        assert trace.report().source.complete


def test_ctrl_c_inside_a_callback_reaches_the_program(tmp_path):
    source = """
        import signal, torch

        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it

        class Interrupting(torch.nn.Tanh):
            def __hash__(self):  # called while the recorder names this module
                signal.raise_signal(signal.SIGINT)

        try:
            Interrupting()(torch.ones(1))
            torch.ones(1)
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert run_program(tmp_path, source)[1].stdout == "interrupted\n"


DAEMON = """
    import os, sys
    import opscope, torch

    def work(steps):
        for step in range(steps):
            for size in range(1, 40):
                torch.ones(step * 40 + size)  # new shapes are defined all the time
            opscope.mark(f"step {step}")
            opscope.step()

    for engine in ("native", "python"):
        opscope.start(engine, engine=engine, max_size="4MiB")
        work(2)
        os.closerange(3, 256)
        files = [open(f"{engine}.{number}", "w") for number in range(12)]
        assert opscope.load(engine).report().processes[0].state == "running"
        work(150)
        taken = {file.fileno() for file in files}
        for number in set(range(3, 40)) - taken:  # whichever the recorder has by now
            os.dup2(files[0].fileno(), number)
        work(2)
        if not (pid := os.fork()):
            os._exit(any(os.write(number, b"") for number in range(3, 40)))
        assert os.waitpid(pid, 0)[1] == 0
        opscope.stop()
        for number in range(3, 40):
            os.fstat(number)
        for file in files:
            with file:
                file.write("mine")
"""


def test_a_program_that_closes_our_descriptors_keeps_its_files_and_its_recording(ran):
    folder, _ = ran("daemon")
    for engine in ENGINES:
        assert [file.read_text() for file in folder.glob(f"{engine}.*")] == ["mine"] * 12
        result = opscope.load(folder / engine).report()
        assert result.source.complete
        assert (result.counts.steps, result.counts.ops) == (154, 154 * 39)
