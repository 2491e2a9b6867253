"""The merged report, against the whole trace and against plain sums."""

import gzip
import io
import json
import os
import random
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier, get_ident

import numpy as np
import pytest
from ranks.jobs import clone_job, environment, free_port, main_parts, training_line
from support import cli, cli_here, python, write_program

import opscope
from opscope.analysis.options import Options
from opscope.analysis.outline import Outline
from opscope.analysis.ranks import attempts
from opscope.analysis.ranks.curves import CurveStore
from opscope.analysis.ranks.deaths import Blame, Death, order_deaths
from opscope.analysis.summary import summarise
from opscope.analysis.timeline import accumulate
from opscope.api import jobs
from opscope.api.loading import load_trace
from opscope.api.reporting import analyse, report_path
from opscope.api.runners import Runner
from opscope.log.settings import create_recording
from opscope.report.terminal import report_text
from opscope.trace import model


@pytest.fixture(scope="module")
def parts(recorded):
    """A healthy rank and a leaking one."""
    found = main_parts(recorded / "ddp-leak")
    return found[0], found[1]


@pytest.fixture(scope="module")
def job(parts, tmp_path_factory):
    """Twelve ranks on three hosts: 3, 4 and 9 leak, 5 is missing, and 7 is damaged."""
    chosen = [None if rank == 5 else parts[rank in (3, 4, 9)] for rank in range(12)]
    folder = clone_job(tmp_path_factory.mktemp("job") / "run", chosen, hosts=3)
    (folder / "node1-9" / "process.json").write_text("{")
    return folder


def report(*args, **options):
    return json.loads(cli_here("report", *args, "--json", **options).stdout)


def assert_same_as_whole(path):
    merged, whole = report_path(path, Options()), summarise(load_trace(path), Options())
    assert merged.ranks and list(merged.devices) == list(whole.devices)
    assert (merged.counts, merged.operators) == (whole.counts, whole.operators)
    for name, device in merged.devices.items():
        for key in ("peak_allocated_bytes", "peak_reserved_bytes", "by_category", "by_module"):
            assert getattr(device, key) == getattr(whole.devices[name], key), (name, key)
        lines = [
            [(x.file, x.line, x.bytes) for x in d.by_line] for d in (device, whole.devices[name])
        ]
        assert lines[0] == lines[1]
        assert sum(line.bytes for line in device.by_line) == device.peak_allocated_bytes
    return merged, whole


@pytest.mark.parametrize("name", ["ddp-leak", "fsdp-healthy"])
def test_ranks_that_share_the_cpu_add_up_as_one_trace_would(recorded, name):
    merged, whole = assert_same_as_whole(recorded / name)
    cpu, peaks = merged.devices["cpu"], [row.peak_allocated_bytes["cpu"] for row in merged.ranks]
    assert max(peaks) < cpu.peak_allocated_bytes <= sum(peaks)
    for key in ("timeline", "peak_time_ns", "peak_op", "peak_location", "peak_step"):
        assert getattr(cpu, key) == getattr(whole.devices["cpu"], key), key


def test_the_ranks_of_a_host_add_up_in_its_memory(recorded, job):
    merged, whole = assert_same_as_whole(recorded / "ddp-leak")
    host, own = merged.host, [row.peak_resident_bytes for row in merged.ranks]
    assert max(own) < host.peak_resident_bytes < sum(own)  # their libraries count once
    assert host.peak_resident_bytes == pytest.approx(whole.host.peak_resident_bytes, rel=0.05)
    assert sum(host.by_kind.values()) == max(host.timeline) == host.peak_resident_bytes
    assert not host.name
    fullest = report_path(job, Options())  # the second host has lost two of its four ranks
    assert fullest.host.name in ("node0", "node2")
    assert f"Host memory on {fullest.host.name}: " in report_text(fullest)


def test_many_ranks_fold_and_bad_ones_spoil_nothing(job):
    result, _ = assert_same_as_whole(job)
    assert list(result.devices) == [f"cpu (node{number})" for number in range(3)]
    (leak,) = [finding for finding in result.findings if finding.severity != "advice"]
    assert (leak.kind, leak.rank, leak.ranks) == ("leak", None, [3, 4, 9])
    assert [row.rank for row in result.ranks if row.outlier_bytes] == [3, 4, 9]
    unusual = {row.rank: row.state for row in result.ranks if row.state != "finished"}
    assert unusual == {5: "missing", 7: "unreadable"} and not result.source.complete

    text = cli_here("report", job).stdout
    table = text[text.index("12 ranks on 3 hosts") : text.index("Peak on")].splitlines()
    assert len(table) <= 11 and "(alike: ranks 4, 9)" in text
    assert any(f"training.py:{training_line('history.append')}" in line for line in table)


def test_each_rank_is_read_and_analysed_once_for_the_report_and_its_page(job, monkeypatch):
    load, loaded, analysed = jobs.RankReader.load, [], []
    monkeypatch.setattr(
        jobs.RankReader, "load", lambda *args: loaded.append(args[0]) or load(*args)
    )
    monkeypatch.setattr(attempts, "summarise", lambda *args: analysed.append(1) or summarise(*args))
    result = opscope.load(job).report()
    assert "<iframe" in result._repr_html_()
    assert len(analysed) == 10 and len(loaded) == len(set(loaded)) == 11
    shown = [rank for rank, _ in analyse(jobs.open_path(job), Options()).overviews()]
    assert len(shown) == 8 and 3 in shown and not {5, 7} & set(shown)


def test_diff_of_one_rank_covers_that_rank_alone(recorded):
    def growth(*flags):
        arguments = ("diff", recorded / "ddp-leak", "--steps", "3,8", "--json", *flags)
        result = json.loads(cli_here(*arguments).stdout)
        return result["rank"], result["devices"]["cpu"]["end"]["change"], len(result["caveats"])

    assert growth("--rank", 0) == (0, 0, 0)
    assert growth("--rank", 1) == (1, 5 * 32 * 32 * 64 * 4, 0)
    assert growth()[::2] == (None, 1)


@pytest.mark.parametrize(
    ("cards", "peaks"),
    [
        ("AB", {"cuda:0 (rank 0)": 3 * 2**30, "cuda:0 (rank 1)": 2**29}),
        ("AA", {"cuda:0": 3 * 2**30 + 2**29}),
    ],
)
def test_ranks_are_added_up_only_on_the_same_card(cards, peaks):
    trace = model.Trace("test")
    for rank, uuid in enumerate(cards):
        hardware = {"cuda:0": model.Hardware(uuid, 2**32)}
        trace.processes.append(
            model.Process(rank, rank, "a", begin_ns=1, end_ns=9, hardware=hardware)
        )
    trace.blocks = model.Blocks(
        [3 * 2**30, 2**29], trace.strings.add("cuda:0"), 0, [2, 3], process=[0, 1]
    )
    result = analyse(jobs.split_ranks(trace), Options()).report
    assert {name: each.peak_allocated_bytes for name, each in result.devices.items()} == peaks
    assert {each.capacity_bytes for each in result.devices.values()} == {2**32}
    assert "GiB of 4.0 GiB" in report_text(result)


def test_local_processes_agree_and_leave_an_unguarded_script_alone(job, tmp_path):
    source = f"""
        import json, os, opscope
        open("runs", "a").write("x")
        result = opscope.load({str(job)!r}).report()
        assert os.times().children_user > 0
        print(json.dumps(result))
    """
    done = python(write_program(tmp_path, source), cwd=tmp_path, env=environment(OPSCOPE_WORKERS=2))
    assert json.loads(done.stdout) == opscope.load(job).report()
    assert (tmp_path / "runs").read_text() == "x"


def test_a_worker_that_is_killed_gives_one_line(recorded, monkeypatch, capfd):
    monkeypatch.setenv("OPSCOPE_WORKERS", "2")
    opened = jobs.open_path(recorded / "ddp-leak")
    runner, signals = Runner(opened), dict.fromkeys(opened.readers, signal.SIGKILL)
    with pytest.raises(opscope.OpscopeError, match="OPSCOPE_WORKERS=1"), runner.in_parallel():
        list(runner.map(lambda _, number: os.kill(os.getpid(), number), signals))
    assert capfd.readouterr().err == ""


def test_one_ranks_folder_names_the_rank_however_it_is_read(parts, tmp_path):
    result = report(parts[1], "--html", tmp_path / "page.html")
    assert {finding["rank"] for finding in result["findings"]} == {1}
    assert result["findings"][0]["ranks"] == [1]
    assert result == report(parts[1]) == opscope.load(parts[1]).report()


def test_a_loaded_job_outlasts_a_change_of_folder(job, tmp_path, monkeypatch):
    monkeypatch.chdir(job.parent)
    trace = opscope.load(job.name)
    monkeypatch.chdir(tmp_path)
    assert len(trace.report().ranks) == 12


def test_a_dask_cluster_agrees(job, tmp_path):
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(
        n_workers=1,
        threads_per_worker=2,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        local_directory=str(tmp_path),
    ) as cluster:
        result = report(job.name, "--scheduler", cluster.scheduler_address, cwd=job.parent)
        assert cluster.scheduler.n_tasks >= 11
    assert result == report(job.name, cwd=job.parent)


def test_a_cluster_that_cannot_be_used_gives_one_line(job, tmp_path):
    address = f"tcp://127.0.0.1:{free_port()}"
    (tmp_path / "distributed.py").write_text("raise ImportError")
    lacking = cli("report", job, "--scheduler", address, status=2, cwd=tmp_path).stderr
    assert lacking == "opscope: --scheduler needs Dask: pip install 'dask[distributed]'\n"
    pytest.importorskip("distributed")
    for wrong in (address, "127.0.0.1:port"):
        (line,) = cli("report", job, "--scheduler", wrong, status=2).stderr.splitlines()
        assert f"cannot reach a Dask scheduler at {wrong}" in line


def test_merge_joins_the_hosts_folders(job, tmp_path):
    hosts = [tmp_path / f"node{number}" for number in range(3)]
    for host in hosts:
        others = [f"{other.name}-*" for other in hosts if other != host]
        shutil.copytree(job, host, ignore=shutil.ignore_patterns(*others))
    shutil.copytree(hosts[0], tmp_path / "again")
    cli_here("merge", *hosts, tmp_path / "again", "-o", tmp_path / "all")
    merged, expected = opscope.load(tmp_path / "all").report(), opscope.load(job).report()
    assert [merged[key] == expected[key] for key in ("devices", "ranks", "findings")] == [True] * 3

    header = hosts[1] / "recording.json"
    header.write_text(header.read_text().replace('"test"', '"other"'))
    for sources, output, words in [
        (hosts[:1], "all", "is not empty"),
        (hosts[:1], "node0/inner", "is inside a recording"),
        ([tmp_path / "none"], "new", "is not a recording"),
        (hosts, "new", "different job ids"),
    ]:
        assert words in cli_here("merge", *sources, "-o", tmp_path / output, status=2).stderr
    assert not (tmp_path / "new").exists()


def test_hosts_of_one_job_create_its_folder_at_once(tmp_path):
    barrier = Barrier(8)

    def start(folder):
        barrier.wait()
        (create_recording(folder, "job") / Path(str(get_ident()))).mkdir()

    with ThreadPoolExecutor(8) as pool:
        for number in range(40):
            list(pool.map(start, [tmp_path / str(number) / "run"] * 8))
    with pytest.raises(opscope.OpscopeError, match="not empty"):
        create_recording(tmp_path / "0" / "run", "another job")


@pytest.mark.parametrize("seed", range(20))
def test_the_sum_of_stored_curves_is_exact_whatever_the_window(seed):
    rng = np.random.default_rng(seed)
    store, ranks = CurveStore(io.BytesIO(), int(rng.choice([1, 600, 10**6]))), rng.integers(1, 8)
    total, events = np.zeros(6000, np.int64), []
    for rank in range(ranks):
        start = rng.integers(0, 3000)
        times = np.unique(rng.integers(start, start + 3000, rng.integers(1, 3000)))
        changes = np.diff(rng.integers(0, 1000, len(times)), prepend=0)
        store.put(rank, accumulate(times, changes))
        own = np.bincount(times, changes, 6000).astype(np.int64).cumsum()
        assert all(store.level_at(rank, t) == own[t] for t in rng.integers(0, 6000, 20))
        total += own
        events += times[changes != 0].tolist()
    found = store.add_up(range(ranks), (0, 5999))
    outline = Outline(0, 5999)
    outline.add(accumulate(np.arange(6000), np.diff(total, prepend=0)), np.sort(events))
    assert found == (total.max(), total.argmax(), outline.points())


@pytest.mark.parametrize("at_start", [True, False])
def test_profiler_ranks_on_one_gpu_peak_together(tmp_path, at_start):
    """A rank that is named only at the end of its file is found by reading all."""
    rng, levels = random.Random(1), np.zeros((3, 200), np.int64)
    for rank in range(3):
        events, live = [], []
        for time in sorted(rng.sample(range(rank + 1, 200, 3), 50)):
            if live and rng.random() < 0.45:
                address, size = live.pop(rng.randrange(len(live)))
                size = -size
            else:
                live.append((64 * time, size := rng.randrange(1, 999)))
                address = 64 * time
            levels[rank, time:] += size
            args = {"Device Type": 1, "Device Id": 0, "Bytes": size, "Addr": address}
            args["Total Allocated"] = int(levels[rank, time])
            events.append({"ph": "i", "name": "[memory]", "pid": rank, "ts": time, "args": args})
        about = {"host_name": "a", "distributedInfo": {"rank": rank, "world_size": 3}}
        body = {"traceEvents": events, "padding": " " * 2**18}
        (tmp_path / f"{rank}.json").write_text(
            json.dumps(about | body if at_start else body | about)
        )
    result, _ = assert_same_as_whole(tmp_path)
    assert result.devices["cuda:0"].peak_allocated_bytes == levels.sum(axis=0).max()
    assert [row.peak_allocated_bytes["cuda:0"] for row in result.ranks] == levels.max(1).tolist()
    if at_start:
        (tmp_path / "2.json").unlink()
        (tmp_path / "2.json.gz").write_bytes(gzip.compress(b"{}")[:10] + b"\xff" * 99)
        rest = report_path(tmp_path, Options())
        assert rest.devices["cuda:0"].peak_allocated_bytes == levels[:2].sum(axis=0).max()
        assert not rest.source.complete and "2.json.gz" in " ".join(rest.caveats)


SECOND = 10**9


@pytest.mark.parametrize(
    ("deaths", "first", "followers"),
    [
        # A peer's error is logged before the launcher sees the kill that caused it.
        ([(Blame.PEER, "error", 1), (Blame.UNCLEAR, "kill", 2)], 1, {0}),
        # The launcher's SIGKILL, or NCCL's abort, long after a rank ran out of memory.
        ([(Blame.UNCLEAR, "kill", 30 * SECOND), (Blame.OWN, "error", 0)], 1, {0}),
        ([(Blame.UNCLEAR, "silent", None), (Blame.OWN, "error", 0)], 1, {0}),
        ([(Blame.OWN, "error", 5), (Blame.OWN, "fault", 3), (Blame.STOPPED, "term", 9)], 1, {2}),
        ([(Blame.UNCLEAR, "kill", 0), (Blame.UNCLEAR, "kill", 5)], 0, set()),
        ([(Blame.STOPPED, "term", 9), (Blame.PEER, "timeout", 1)], 1, {0}),
        # Nothing tells these apart, so none is blamed.
        ([(Blame.STOPPED, "term", 1), (Blame.STOPPED, "term", 2)], None, set()),
        ([(Blame.UNCLEAR, "silent", None), (Blame.UNCLEAR, "silent", None)], None, set()),
    ],
)
def test_who_died_first(deaths, first, followers):
    deaths = [Death(*death) for death in deaths]
    order_deaths(deaths)
    assert [death.was_first for death in deaths] == [rank == first for rank in range(len(deaths))]
    assert {rank for rank, death in enumerate(deaths) if death.followed} == followers
