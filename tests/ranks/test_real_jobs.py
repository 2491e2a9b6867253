"""Two real ranks on gloo, under each kind of launcher."""

import json
import signal
import subprocess
import sys

import pytest
from ranks.jobs import TRAINING, environment, serious, torchrun, training_line
from support import cli, line_of, python, write_program

import opscope


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("case", ["healthy", "check"])
def test_healthy_jobs_are_quiet(recorded, strategy, case):
    result = opscope.load(recorded / f"{strategy}-{case}").report()
    assert result.source.complete and not result.findings and not result.caveats
    assert "leak" not in result.not_analysed
    assert case != "check" or "undeclared_write" not in result.not_analysed
    rows = [(r.rank, r.state, r.steps, r.outlier_bytes, r.failure) for r in result.ranks]
    assert rows == [(rank, "finished", 12, 0, None) for rank in (0, 1)]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_leak_on_rank_1_is_reported_for_it_alone(recorded, strategy):
    trace = opscope.load(recorded / f"{strategy}-leak")
    result, line, size = trace.report(), training_line("history.append"), 32 * 32 * 64 * 4
    (leak,) = serious(result)
    assert (leak.kind, leak.rank, leak.ranks, leak.location.line) == ("leak", 1, [1], line)
    assert leak.bytes_per_step == size and "history" in leak.holder
    ids = ", ".join(map(str, leak.blocks))
    query = "SELECT size, rank FROM blocks JOIN processes ON process_id = processes.id"
    blocks = [tuple(row) for row in trace.sql(f"{query} WHERE blocks.id IN ({ids})")]
    assert blocks.count((size, 1)) == 12 and {rank for _, rank in blocks} == {1}
    usual, outlier = result.ranks
    assert not usual.outlier_lines
    assert (outlier.outlier_lines[0].line, outlier.outlier_lines[0].bytes) == (line, 12 * size)


def test_torchrun_restarts_a_job_whose_rank_was_killed(tmp_path):
    recording = tmp_path / "run"
    command = torchrun("--max-restarts", 1, TRAINING, "ddp", "kill")
    done = cli(
        "run", "-o", recording, "--", sys.executable, *command, env=environment(), cwd=tmp_path
    )
    assert "Attempt 1 ended when rank 1 was killed by SIGKILL" in done.stderr
    result = opscope.load(recording).report()
    (crash,) = serious(result)
    assert (crash["kind"], crash["rank"], crash["evidence"]["attempt"]) == ("crash", 1, 1)
    assert crash["evidence"]["followed_by"] == "rank 0"
    rows = [(row["state"], row["steps"], row["restarts"]) for row in result["ranks"]]
    assert rows == [("finished", 12, 1)] * 2
    # Each attempt has a main process and a data loader's worker. The launcher is no rank.
    assert [process["rank"] for process in result["processes"]] == [0] * 4 + [1] * 4
    assert not result["source"]["complete"]


SPAWNED = """
    import os, sys, time
    import torch, torch.distributed as dist, torch.multiprocessing as mp
    import opscope

    def work(index, fault):
        rank, kept = 1 - index, torch.ones(1000)
        if fault == "early":
            rank = index
            if rank == 1:
                while not os.path.exists(fault):  # until rank 0 waits in the rendezvous
                    time.sleep(0.01)
                os.kill(os.getpid(), 9)
        dist.init_process_group("gloo", f"file://{os.getcwd()}/{fault}", rank=rank, world_size=2)
        if rank == 1 and fault == "raise":
            raise ValueError("a bad batch")
        if rank == 1:
            os.kill(os.getpid(), 15) if fault == "term" else sys.exit(3)
        dist.all_reduce(kept)

    for fault in ("early", "raise", "term", "exit"):
        opscope.start(f"{fault}.opscope")
        try:
            mp.start_processes(work, (fault,), 2, start_method="fork")
        except (mp.ProcessExitedException, mp.ProcessRaisedException):
            opscope.stop()
"""


def test_the_first_spawned_rank_to_die_is_named(tmp_path):
    cli("run", "-q", write_program(tmp_path, SPAWNED), cwd=tmp_path, env=environment())
    for fault, failure, crashes in [
        ("early", "was killed by SIGKILL", [1]),
        ("term", "was killed by SIGTERM", [1]),
        ("exit", "exited with status 3", []),
        ("raise", "raised ValueError", []),
    ]:
        result = opscope.load(tmp_path / f"{fault}.opscope").report()
        other, first = result.ranks
        assert (first.first_to_die, first.failure) == (True, failure), fault
        assert first.state == ("died" if "killed" in failure else "failed"), fault
        assert other.followed and not other.first_to_die, fault
        assert [finding.rank for finding in serious(result)] == crashes, fault
    assert first.failure_location.line == line_of(SPAWNED, "a bad batch")
    assert "Rank 1 died first: it raised ValueError at" in repr(result)


UNRECORDED_LAUNCHER = """
    import os, sys, torch
    kept = torch.ones(1000)
    os.kill(os.getpid(), int(sys.argv[1]))
"""


def test_hosts_start_at_once_in_one_folder_under_mpirun_or_srun(tmp_path):
    """Only the marks that the ranks leave themselves tell who followed."""
    program, recording = write_program(tmp_path, UNRECORDED_LAUNCHER), tmp_path / "run"
    launchers = {
        signal.SIGTERM: environment(OMPI_COMM_WORLD_RANK=0, OMPI_COMM_WORLD_SIZE=3),
        signal.SIGKILL: environment(SLURM_PROCID=2, SLURM_STEP_NUM_TASKS=3),
    }
    run = [sys.executable, "-m", "opscope", "run", "-q", "--job", "7", "-o", recording, program]
    hosts = [subprocess.Popen([*run, str(int(n))], env=env) for n, env in launchers.items()]
    assert [host.wait(240) for host in hosts] == [128 + number for number in launchers]
    for file in recording.glob("exit.*"):
        file.unlink()
    result = opscope.load(recording).report()
    rows = [(row["state"], row["first_to_die"], row["followed"]) for row in result["ranks"]]
    assert rows == [("died", False, True), ("missing", False, False), ("died", True, False)]
    assert [(finding["kind"], finding["rank"]) for finding in serious(result)] == [("crash", 2)]


CLAIMS = """
    import json, os, sys
    import torch, opscope

    for number, variables in enumerate(json.loads(sys.argv[1])):
        if not os.fork():
            os.environ.update(variables)
            with opscope.record(str(number)):
                torch.ones(1)
            os._exit(0)
        os.wait()
"""


def test_launchers_variables(tmp_path):
    step = {"SLURM_JOB_ID": "9", "SLURM_STEP_ID": "0", "SLURM_PROCID": "1", "SLURM_NTASKS": "2"}
    cases = [
        (step, 1),
        (step | {"RANK": "5", "WORLD_SIZE": "8"}, 5),  # srun started torchrun
        ({"SLURM_JOB_ID": "9", "SLURM_PROCID": "0", "SLURM_NTASKS": "2"}, None),  # a batch script
        ({"PMI_RANK": "3", "PMI_SIZE": "4"}, 3),
        ({"LOCAL_RANK": "2", "NODE_RANK": "0", "WORLD_SIZE": "4"}, 2),
        ({"RANK": "16"}, None),  # a LoRA's, perhaps
        ({"RANK": "x", "WORLD_SIZE": "2"}, None),
    ]
    given = json.dumps([variables for variables, _ in cases])
    python(write_program(tmp_path, CLAIMS), given, cwd=tmp_path, env=environment())
    found = [opscope.load(tmp_path / str(n)).report().processes[0].rank for n in range(len(cases))]
    assert found == [rank for _, rank in cases]
