"""`opscope run` leaves the program as it is."""

import json
import os
import signal
import subprocess
import sys

import duckdb
import numpy
import pytest
from support import cli, python, run_program, write_program

import opscope
from opscope.api.loading import load_trace
from opscope.cli.main import main
from opscope.log.settings import CHECK_RULES, Settings


def report(path):
    return opscope.load(path).report()


SELF_PORTRAIT = """
    import json, os, sys
    print("torch" in sys.modules)
    if "OPSCOPE_SETTINGS" in os.environ:  # the plain run is spared the import
        import torch
        torch.ones(3)
    own = [sys.argv, __name__, sys.path[0], sys.stdin.read(), os.environ.get("SITE_RAN")]
    print(json.dumps(own))
    sys.exit(7)
"""


@pytest.mark.parametrize(
    "form", [["program.py"], ["-m", "program"], ["--", sys.executable, "program.py"]]
)
def test_program_sees_what_it_would_without_opscope(tmp_path, form):
    write_program(tmp_path, SELF_PORTRAIT)
    (tmp_path / "site").mkdir()
    write_program(tmp_path / "site", "import os; os.environ['SITE_RAN'] = '1'", "sitecustomize.py")
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    options = {
        "cwd": tmp_path,
        "input": "fed",
        "status": 7,
        "env": {**os.environ, "PYTHONPATH": path},
    }
    arguments = ["-o", "x", "--", "-m", "--help"]
    plain = python(*form[2 if form[0] == "--" else 0 :], *arguments, **options)
    assert cli("run", "-qo", "out", *form, *arguments, **options).stdout == plain.stdout
    assert json.loads(plain.stdout.splitlines()[1])[-2:] == ["fed", "1"]
    assert report(tmp_path / "out")["counts"]["ops"] == 1


def test_signal_reaches_the_program(tmp_path):
    script = write_program(
        tmp_path,
        """
        import signal, time, torch
        signal.signal(signal.SIGUSR1, lambda *_: print("handled", flush=True))
        torch.ones(1)
        print("ready", flush=True)
        time.sleep(60)
        """,
    )
    command = [sys.executable, "-m", "opscope", "run", "-o", tmp_path / "out", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout.readline() == "ready\n"
        running = report(tmp_path / "out")
        job.send_signal(signal.SIGUSR1)
        assert job.stdout.readline() == "handled\n"
        job.terminate()
    assert job.returncode == 128 + signal.SIGTERM
    assert (running["source"]["complete"], running["processes"][0]["state"]) == (False, "running")
    assert report(tmp_path / "out")["processes"][0]["state"] == "died"


LOADER = """
    import torch
    from torch.utils.data import DataLoader

    class Samples:
        def __init__(self):
            self.table = torch.ones(5_000_000)
        def __len__(self):
            return 8
        def __getitem__(self, index):
            return torch.full((1234,), float(index)) + self.table[0]

    if __name__ == "__main__":
        loader = DataLoader(Samples(), 2, num_workers=2, multiprocessing_context="METHOD")
        print(sum(batch.sum().item() for batch in loader))
"""


@pytest.mark.parametrize(
    ("method", "engine"), [("fork", "native"), ("fork", "python"), ("spawn", "native")]
)
def test_workers_write_their_own_files(tmp_path, method, engine):
    recording, done = run_program(
        tmp_path, LOADER.replace("METHOD", method), "-q", "--engine", engine
    )
    assert float(done.stdout) == 36 * 1234
    result = report(recording)
    assert result["source"]["complete"]
    assert len({process["pid"] for process in result["processes"]}) == 3
    # Workers share the table. Spawning them first copies it to shared memory.
    tables = result["devices"]["cpu"]["peak_allocated_bytes"] // 20_000_000
    assert tables == (2 if method == "spawn" else 1)
    outermost = {frame.file for site in load_trace(recording).sites for frame in site.stack[-1:]}
    assert "<string>" not in outermost  # the `python -c` that starts a spawned worker
    query = "SELECT count(*) AS n FROM ops WHERE name = 'aten::full' GROUP BY process_id"
    assert list(opscope.load(recording).sql(query)) == [(4,), (4,)]


def test_program_that_records_itself_gets_its_own_recording(tmp_path):
    source = """
        import opscope, torch
        torch.ones(1)
        with opscope.record("inner"):
            torch.ones(1), torch.ones(1)
        torch.ones(1), torch.ones(1), torch.ones(1)
    """
    recording, _ = run_program(tmp_path, source, "-q", cwd=tmp_path)
    assert report(tmp_path / "inner")["counts"]["ops"] == 2
    assert report(recording)["counts"]["ops"] == 4


def test_program_without_torch_keeps_its_status(tmp_path):
    _, done = run_program(tmp_path, "raise SystemExit(3)", status=3)
    assert "did not start a Python that imported torch" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run"], "nothing to run"),
        (["run", "missing.py"], "missing.py does not exist"),
        (["run", "--", "no-such-command"], "no such command"),
        (["run", "sh", "program.py"], "put -- before it"),
        (["run", "-o", ".", "program.py"], "is not empty"),
        (["run", "-o", "program.py/x", "program.py"], "cannot record to"),
        (["run", "--level", "all", "program.py"], "invalid choice"),
        (["run", "--max-size", "big", "program.py"], "is not a size"),
        (["run", "--steps", "5-2", "program.py"], "is not a list of steps"),
        (["run", "--watch", "aten::add", "program.py"], "is not a watch window"),
        (["run", "--check-rules", "nan", "program.py"], "unknown rule 'nan'"),
        (["report", "missing"], "missing does not exist"),
        (["report", "program.py"], "not in a format"),
        (["report", "\x1b[2Jx"], "\\x1b[2Jx does not exist"),
        (["report", "program.py", "--fail-on", "leek"], "no kind 'leek'"),
    ],
)
def test_bad_input_is_one_line_and_leaves_nothing(tmp_path, arguments, message):
    write_program(tmp_path, "print('ran')")
    done = cli(*arguments, cwd=tmp_path, status=2)
    assert done.stdout == ""
    assert message in done.stderr
    assert len(done.stderr.splitlines()) == 1
    assert [file.name for file in tmp_path.iterdir()] == ["program.py"]


@pytest.mark.parametrize(
    ("flags", "keywords", "expected"),
    [
        ("", {}, {"level": "ops", "check": [], "max_size": None}),
        ("--check", {"check": True}, {"check": list(CHECK_RULES)}),
        ("--check --check-rules overlap", {"check": ["overlap"]}, {"check": ["overlap"]}),
        (
            "--check-ops a*,b --max-size 2MiB",
            {"check_ops": ["a*", "b"], "max_size": 2**21},
            {"check": list(CHECK_RULES), "check_ops": ["a*", "b"], "max_size": 2**21},
        ),
        (
            "--watch a,b --watch-dump 1kB",
            {"watch": "a,b", "watch_dump": "1kB"},
            {"check": [], "watch": ["a,b"], "watch_dump": 1000},
        ),
    ],
)
def test_a_flag_means_what_its_keyword_does(tmp_path, flags, keywords, expected):
    show = ["--", "printenv", "OPSCOPE_SETTINGS"]
    handed_over = json.loads(cli("run", "-q", *flags.split(), *show, cwd=tmp_path).stdout)
    for settings in (Settings(**handed_over), Settings("path", **keywords)):
        assert {name: getattr(settings, name) for name in expected} == expected


def exhaust_numpy(args):
    numpy.empty(2**50, "u1")


def exhaust_duckdb(args):
    database = duckdb.connect(config={"memory_limit": "10MB", "temp_directory": ""})
    database.execute("SELECT list(range) FROM range(100_000_000)").fetchall()


@pytest.mark.parametrize("exhaust", [exhaust_numpy, exhaust_duckdb])
def test_running_out_of_memory_is_one_line(monkeypatch, capsys, exhaust):
    monkeypatch.setattr("opscope.cli.commands.report.run", exhaust)
    assert main(["report", "anything"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("opscope: out of memory")


def test_help_imports_nothing_heavy():
    imported = python("-X", "importtime", "-m", "opscope", "--help").stderr
    modules = {line.split("|")[-1].strip() for line in imported.splitlines()}
    assert "opscope.cli.main" in modules
    assert not modules & {"torch", "numpy", "rich", "duckdb", "msgspec"}
