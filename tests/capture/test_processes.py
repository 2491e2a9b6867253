"""Programs that fork, exec and send tensors to each other. One interpreter runs them all."""

import pytest
from support import python, write_program

import opscope

MIB = 2**20
PROGRAMS = """
    import json, os, signal, subprocess, sys, traceback
    import opscope, torch, torch.multiprocessing as mp
    from torch.utils.data import DataLoader

    def produce(queue, done, keep):
        if "SPAWNED" in os.environ:  # as `opscope run` would have it
            opscope.start(os.environ["SPAWNED"], job="one")
        kept = []
        for _ in range(8):
            kept += [torch.empty(2**20).share_memory_().fill_(1)]
            queue.put(kept[-1])
            done.get()
            kept = kept if keep else []
        done.get()

    def send(method="fork", strategy="file_descriptor", sender_keeps=True, receiver_keeps=True):
        mp.set_sharing_strategy(strategy)
        context = mp.get_context(method)
        queue, done = context.SimpleQueue(), context.SimpleQueue()
        child = context.Process(target=produce, args=(queue, done, sender_keeps))
        child.start()
        kept = []
        for _ in range(8):
            kept += [queue.get()]
            kept = kept if receiver_keeps else []
            done.put(None)
        done.put(None)
        child.join()

    def both_keep():
        send()

    def both_keep_by_file_name():
        send(strategy="file_system")

    def both_keep_after_spawn():
        os.environ["SPAWNED"] = "both_keep_after_spawn"
        send(method="spawn")

    def only_the_sender_keeps():
        send(receiver_keeps=False)

    def only_the_receiver_keeps():
        send(sender_keeps=False)

    def one_batch():
        class Samples:
            __len__ = lambda self: 32
            __getitem__ = lambda self, index: torch.ones(1).expand(2**18)
        loader = DataLoader(Samples(), 32, num_workers=1, multiprocessing_context="fork")
        for batch in loader:
            batch.sum()

    def loops_in_a_child():
        def serve():
            for _ in range(9):
                torch.ones(4).neg()
        child = mp.get_context("fork").Process(target=serve)
        child.start()
        child.join()

    def execs():
        torch.ones(2**20).sum()
        os.execvp("sh", ["sh", "-c", "exit 3"])

    def fails_to_exec():
        open("not a program", "w").close()
        os.chmod("not a program", 0o755)
        for path in ("missing", "not a program"):
            try:
                os.execv(path, [path])
            except OSError:
                torch.ones(1)

    def runs_a_command_with_preexec_fn():
        subprocess.run(["false"], preexec_fn=os.getpid)

    def profiles():
        with open("imported_late.py", "w") as module:
            module.write("x = len('')")
        sys.path.insert(0, os.getcwd())
        model = torch.nn.Linear(4, 4)
        optimizer = torch.optim.Adam(model.parameters())
        with torch.profiler.profile(with_stack=True) as profiler:
            import imported_late
            model(torch.ones(4)).sum().backward()
            optimizer.step()
        reuse = [bytes([255]) * size for size in range(8, 200) for _ in range(200)]
        profiler.export_chrome_trace("profile.json")  # in torch 2.8 only this has Python's calls
        with open("profile.json") as file:
            names = [event["name"] for event in json.load(file)["traceEvents"]]
        assert any("imported_late" in name and name.endswith("<module>") for name in names)

    def closes_its_files_and_is_terminated():
        from opscope.capture import lifecycle
        from opscope.capture.ranks.endings import watch_termination
        watch_termination(lifecycle.current)
        os.closerange(3, 256)
        files = [open(f"own{number}.txt", "w") for number in range(20)]
        signal.raise_signal(signal.SIGTERM)

    if __name__ == "__main__":
        import torch._dynamo  # optimizers import it, which takes seconds
        for name in sys.argv[1:]:
            if not (pid := os.fork()):
                try:
                    with opscope.record(name, job="one"):
                        globals()[name]()
                except BaseException:
                    traceback.print_exc()
                    os._exit(1)
                os._exit(0)
            print(name, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
"""
SENDERS = [
    *("both_keep", "both_keep_by_file_name", "only_the_sender_keeps", "only_the_receiver_keeps"),
    *("both_keep_after_spawn", "one_batch"),
]
STATUSES = dict.fromkeys(SENDERS, 0) | {
    "loops_in_a_child": 0,
    "execs": 3,
    "fails_to_exec": 0,
    "runs_a_command_with_preexec_fn": 0,
    "profiles": 0,
    "closes_its_files_and_is_terminated": -15,
}


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    """Gives the recording of a program, which must have ended as expected."""
    folder = tmp_path_factory.mktemp("processes")
    done = python(write_program(folder, PROGRAMS), *STATUSES, cwd=folder)

    def recording(name):
        assert f"{name} {STATUSES[name]}" in done.stdout.splitlines(), done.stderr
        return folder / name

    return recording


@pytest.mark.parametrize("name", SENDERS)
def test_a_tensor_that_is_sent_counts_once(ran, name):
    report = opscope.load(ran(name)).report()
    peak = report.devices["cpu"].peak_allocated_bytes
    assert len(report.processes) == 2
    # `share_memory_` copies, so for a moment the last of the eight tensors is there twice.
    assert peak // MIB == (32 if name == "one_batch" else 36)


@pytest.mark.parametrize(
    ("name", "operators"),
    [("execs", 2), ("fails_to_exec", 2), ("runs_a_command_with_preexec_fn", 0)],
)
def test_an_exec_is_no_crash(ran, name, operators):
    report = opscope.load(ran(name)).report()
    assert (report.source.complete, report.findings, report.counts.ops) == (True, [], operators)


def test_a_forked_childs_loop_gives_steps(ran):
    assert opscope.load(ran("loops_in_a_child")).report().counts.steps == 9


def test_torch_profiler_can_name_a_module_that_was_imported_under_it(ran):
    assert opscope.load(ran("profiles")).report().counts.steps == 1


def test_the_mark_of_sigterm_never_goes_into_the_programs_files(ran):
    recording = ran("closes_its_files_and_is_terminated")
    assert [file.stat().st_size for file in recording.parent.glob("own*.txt")] == [0] * 20
    assert [mark.stat().st_size > 0 for mark in recording.glob("*/terminated")] == [True]
