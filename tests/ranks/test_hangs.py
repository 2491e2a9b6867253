"""Real jobs on gloo that get stuck: while they are, after a timeout, and after a kill."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
from ranks.jobs import environment, serious
from support import cli_here, line_of, write_program

import opscope

# The jobs run side by side, since they spend their time waiting.
PROGRAM = """
    import datetime, os, queue, time
    import torch, torch.distributed as dist
    import opscope

    def absent(rank):
        if rank == 1:
            time.sleep(600)  # never arrives
        dist.all_reduce(torch.ones(7))

    def mismatch(rank):
        dist.all_reduce(torch.ones(2))
        if rank == 2:
            dist.barrier()  # the odd one out
        dist.all_reduce(torch.ones(3))

    def subgroup(rank):
        pair = dist.new_group([0, 1])
        if rank == 0:
            dist.all_reduce(torch.ones(5), group=pair)
        time.sleep(600)

    def receive(rank):
        dist.recv(torch.ones(1), 1 - rank)

    def timeout(rank):
        impatient = dist.new_group(timeout=datetime.timedelta(seconds=6))
        if rank == 1:
            while not os.path.exists("timed-out"):
                time.sleep(0.1)  # until rank 0 gives up
            return
        try:
            dist.broadcast(torch.ones(4), 1, group=impatient)
        finally:
            open("timed-out", "w").close()

    def slow(rank):
        if rank == 0:
            time.sleep(4)
        dist.barrier()

    def raises(rank):
        if rank == 1:
            time.sleep(4)
            raise ValueError("no space left")
        dist.barrier()

    def exchange(rank):
        while True:
            time.sleep(0.1 * rank)
            (dist.send if rank else dist.recv)(torch.ones(1), 1 - rank)

    def evaluates(rank):
        while rank == 0:
            torch.ones(8).sum()
            time.sleep(0.1)
        dist.barrier()

    def saves(rank):
        class Slow:
            def __reduce__(self):
                time.sleep(600)
        if rank == 0:
            torch.save(Slow(), "checkpoint")
        dist.barrier()

    def serves(rank):
        if rank == 0:
            queue.Queue().get()
        dist.broadcast(torch.ones(1), 0)

    def polls(rank):
        dist.broadcast(torch.ones(1), 0)
        time.sleep(600 * (rank == 0))
        dist.broadcast(torch.ones(1), 0)

    def polls_by_send(rank):
        for _ in range(2):
            (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank)
            time.sleep(600 * (rank == 0))

    def never_sends(rank):
        dist.barrier()
        time.sleep(600 * (rank == 0))  # before its first message
        dist.broadcast(torch.ones(1), 0)

    def unseen(rank):
        time.sleep(600 * (rank == 0))
        dist.all_reduce(torch.ones(1), async_op=True).wait()

    def starves(rank):
        torch.ones(1, requires_grad=True).exp().backward()
        serves(rank)

    waits = (evaluates, saves, serves, polls, polls_by_send, starves)
    listed = (absent, mismatch, subgroup, receive, timeout, slow, raises, exchange, *waits)
    runs = [(job.__name__, job, "2000") for job in listed]
    # Without torch's flight recorder, as is the default in torch 2.8.
    runs += [(f"{job.__name__}-off", job, "0") for job in (subgroup, polls, never_sends, unseen)]
    for name, job, os.environ["TORCH_FR_BUFFER_SIZE"] in runs:
        size = 3 if job in (mismatch, subgroup) else 2
        for rank in range(size):
            if not os.fork():
                try:
                    with opscope.record(name, job="test"):
                        store = f"file://{os.getcwd()}/{name}.store"
                        dist.init_process_group("gloo", store, rank=rank, world_size=size)
                        job(rank)
                finally:
                    os._exit(0)
    time.sleep(600)
"""


class Jobs:
    def __init__(self, folder):
        self.folder = folder
        command = [sys.executable, write_program(folder, PROGRAM)]
        self.process = subprocess.Popen(
            command, cwd=folder, env=environment(), start_new_session=True
        )

    def report(self, name, until):
        deadline = time.monotonic() + 200
        while True:
            done = cli_here("report", self.folder / name, "--json", status=None)
            if (
                not done.returncode
                and (report := json.loads(done.stdout))["ranks"]
                and until(report)
            ):
                return report
            assert time.monotonic() < deadline, done.stdout + done.stderr
            time.sleep(0.5)

    def hang(self, name, lines):
        def is_placed(report):  # each rank writes where it is on its own
            return any(positions(finding) == lines for finding in serious(report))

        (hang,) = serious(self.report(name, is_placed))
        assert hang["kind"] == "hang"
        return hang

    def ended(self, name):
        ends = ("finished", "failed", "died")
        return self.report(
            name, lambda report: all(row["state"] in ends for row in report["ranks"])
        )

    def kill(self):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    started = Jobs(tmp_path_factory.mktemp("hangs"))
    yield started
    started.kill()


def positions(finding):
    return {each["role"]: each["line"] for each in finding["related"]}


def line(text):
    return line_of(PROGRAM, text)


ABSENT = {"rank 1: elsewhere": line("never arrives"), "rank 0: in all_reduce": line("ones(7)")}


def test_a_rank_that_never_arrives_is_found_by_report_and_by_top(jobs):
    hang = jobs.hang("absent", ABSENT)
    assert hang["location"]["line"] == line("never arrives")
    assert "all_reduce of float32[7] (number 1 of group 0), and rank 1 had not" in hang["message"]
    frame = cli_here("top", jobs.folder / "absent", "--once").stdout
    assert "hang on ranks 0-1" in frame and "# never arrives" in frame


def test_the_first_collective_that_differs_is_named(jobs):
    lines = {"rank 2: in barrier": line("odd one"), "ranks 0-1: in all_reduce": line("ones(3)")}
    hang = jobs.hang("mismatch", lines)
    assert (hang["severity"], hang["location"]["line"]) == ("error", line("odd one"))
    assert "collective 2 of group 0 is all_reduce of float32[3] on ranks 0-1" in hang["message"]


@pytest.mark.parametrize("name", ["subgroup", "subgroup-off"])
def test_a_rank_outside_the_group_is_not_awaited(jobs, name):
    waits = line("group=pair")
    hang = jobs.hang(name, {"rank 1: elsewhere": waits + 1, "rank 0: in all_reduce": waits})
    assert hang["ranks"] == [0, 1]


def test_ranks_that_both_receive(jobs):
    assert (
        "none can go on"
        in jobs.hang("receive", {"ranks 0-1: in recv": line("dist.recv(")})["message"]
    )


def test_a_timeout_is_a_hang_and_no_rank_is_blamed_for_dying_first(jobs):
    report = jobs.ended("timeout")
    (hang,) = serious(report)
    assert (hang["kind"], hang["severity"]) == ("hang", "error")
    assert positions(hang)["rank 0: in broadcast"] == line("group=impatient")
    assert "rank 1 had not arrived" in hang["message"]
    assert not any(row["first_to_die"] for row in report["ranks"])


def test_waits_that_end_are_no_hang(jobs):
    assert serious(jobs.ended("slow")) == []
    report = jobs.ended("raises")
    assert serious(report) == [] and report["ranks"][1]["first_to_die"]
    assert serious(jobs.report("exchange", lambda report: report["counts"]["ops"] > 200)) == []


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("evaluates", "still running operators"),
        ("saves", "saving"),
        ("serves", "nothing to send"),
        ("polls", "nothing to send"),
        ("polls-off", "nothing to send"),
        ("polls_by_send", "nothing to send"),
    ],
)
def test_a_wait_that_the_program_intends_is_only_mentioned(jobs, name, why):
    report = jobs.report(name, lambda report: why in " ".join(report["caveats"]))
    assert serious(report) == []
    assert "Rank 1 waited" in report["caveats"][0] and "program.py:" in report["caveats"][0]
    assert "Rank 1 waited" in cli_here("top", jobs.folder / name, "--once").stdout


def test_a_training_job_is_no_idle_server(jobs):
    waits = line("Queue().get")
    jobs.hang("starves", {"rank 0: elsewhere": waits, "rank 1: in broadcast": waits + 1})


def test_a_first_message_that_never_comes_is_a_hang_without_the_flight_recorder(jobs):
    waits = line("before its first message")
    jobs.hang("never_sends-off", {"rank 0: elsewhere": waits, "rank 1: in broadcast": waits + 1})


def test_a_wait_that_only_the_flight_recorder_shows_is_not_called_clean(jobs):
    report = jobs.report("unseen-off", lambda report: "hang" in report["not_analysed"])
    assert "TORCH_FR_BUFFER_SIZE" in report["not_analysed"]["hang"] and serious(report) == []


def test_the_hang_comes_first_after_a_kill(jobs):
    jobs.hang("absent", ABSENT)
    jobs.kill()
    hang = jobs.ended("absent")["findings"][0]
    assert (hang["kind"], hang["severity"], positions(hang)) == ("hang", "error", ABSENT)
    assert "<iframe" in opscope.load(jobs.folder / "absent")._repr_html_()
