"""Building, choosing and describing the engine."""

import functools
import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
from support import python, run_program, write_program

import opscope
from opscope.capture import engine
from opscope.capture.native import build
from opscope.common.features import Feature, negotiate

PROGRAM = "import torch; print(torch.ones(3).sum().item())"


def environment(tmp_path, **variables):
    return {**os.environ, "OPSCOPE_CACHE": str(tmp_path / "cache"), **variables}


def assert_python_engine_explained(recording, errors, cause):
    (warning,) = [line for line in errors.splitlines() if "using the Python engine" in line]
    assert cause in warning
    assert "workspaces" in warning
    result = opscope.load(recording).report()
    (process,) = result["processes"]
    features = {row["name"]: row for row in process["features"]}
    assert (process["engine"], result.counts.ops > 0) == ("python", True)
    assert features["operators"]["usable"]
    assert cause in features["workspaces"]["reason"]


def test_without_a_compiler_the_python_engine_records(tmp_path):
    env = environment(tmp_path, CXX="no-such-compiler")
    recording, done = run_program(tmp_path, PROGRAM, "-q", env=env)
    assert done.stdout == "3.0\n"
    assert_python_engine_explained(recording, done.stderr, "was not found")


@pytest.mark.parametrize(
    ("script", "cause"),
    [("exit 1", "the build failed"), ('for last; do :; done; echo x > "$last"', "did not load")],
)
def test_a_build_that_fails_or_does_not_load_gives_way(tmp_path, monkeypatch, capfd, script, cause):
    compiler = tmp_path / "compiler"
    compiler.write_text(f"#!/bin/sh\n{script}\n")
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("OPSCOPE_CACHE", str(tmp_path))
    monkeypatch.setattr(engine, "_native", functools.cache(engine._native.__wrapped__))
    with opscope.record(tmp_path / "run"):
        assert torch.ones(3).sum().item() == 3
    assert_python_engine_explained(tmp_path / "run", capfd.readouterr().err, cause)


def test_native_engine_asked_for_by_name_must_be_there(tmp_path):
    env = environment(tmp_path, CXX="no-such-compiler")
    recording, done = run_program(tmp_path, PROGRAM, "--engine", "native", env=env, status=2)
    assert "install g++" in done.stderr
    assert not recording.exists()


def test_concurrent_first_uses_build_once_and_the_portable_stack_reader_works(tmp_path):
    env = environment(tmp_path, OPSCOPE_CXXFLAGS="-O0 -DOPSCOPE_PORTABLE_STACKS")
    command = [sys.executable, "-m", "opscope", "doctor", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    jobs = [subprocess.Popen(command, env=env, **pipes) for _ in range(2)]
    outputs = [job.communicate() for job in jobs]
    assert sum("building the native engine" in errors for _, errors in outputs) == 1
    for output, _ in outputs:
        doctor = json.loads(output)
        assert doctor["engine"] == "native"
        assert not next(f for f in doctor["features"] if f["name"] == "direct_stacks")["usable"]

    source = """
        import torch
        model = torch.nn.Sequential(torch.nn.Tanh())
        result = model(torch.ones(1))
        del result
    """
    recording, _ = run_program(tmp_path, source, "-q", env=env)
    rows = opscope.load(recording).sql("SELECT line, module FROM ops ORDER BY id")
    assert list(rows) == [(3, None), (3, "model.0")]
    frees = opscope.load(recording).sql("SELECT free_line FROM blocks ORDER BY alloc_ns")
    assert list(frees) == [(3,), (4,)]


def test_the_engine_compiles_without_warnings():
    library = Path(engine.load("native").engine.__file__)
    assert {"-Wall", "-Wextra"} <= set(build.torch_flags())
    assert library.with_suffix(".warnings").read_text() == ""


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:4096] + bytes(4096) + b[8192:]],
    ids=["cut", "empty", "zeroed"],
)
def test_a_damaged_build_is_rebuilt(tmp_path, monkeypatch, damage):
    source = tmp_path / "tiny.cpp"
    source.write_text("""
        #include <Python.h>
        static PyModuleDef module = {PyModuleDef_HEAD_INIT, "tiny", "whole", -1};
        PyMODINIT_FUNC PyInit_tiny() { return PyModule_Create(&module); }
    """)
    flags = ["-shared", "-fPIC", f"-I{sysconfig.get_path('include')}"]
    monkeypatch.setattr(build, "torch_flags", lambda: flags)
    monkeypatch.setenv("OPSCOPE_CACHE", str(tmp_path / "first"))
    library = Path(build.load_extension("tiny", source, "a module").__file__)
    damaged = tmp_path / "second" / library.name  # the first is mapped, and must stay as it is
    damaged.parent.mkdir()
    damaged.write_bytes(damage(library.read_bytes()))
    monkeypatch.setenv("OPSCOPE_CACHE", str(damaged.parent))
    assert build.load_extension("tiny", source, "a module").__doc__ == "whole"
    assert damaged.stat().st_size == library.stat().st_size


@pytest.mark.parametrize(
    ("offered", "wanted", "usable"),
    [
        (Feature("x", "1", "0"), "1", True),
        (Feature("x", "1.0", "0"), "1", True),
        (Feature("x", "02", "1"), "1", True),
        (Feature("x", "02", "0"), "1", False),
        (Feature("x", "10", "1"), "2", True),
        (Feature("x", "2", "1"), "10", False),
        (Feature("x", "1.10", "1"), "1.9", True),
        (Feature("x", "2", "yes"), "1", False),
        (Feature("x", "beta"), "1", False),
        (Feature("x", component="other"), "1", False),
        (Feature("x", component_version="9"), "1", False),
        (Feature("y"), "1", False),
    ],
)
def test_negotiation(offered, wanted, usable):
    (row,) = negotiate("provider", [offered], {"x": wanted})
    assert row["usable"] == usable
    assert row["reason"]


def test_the_last_duplicate_wins():
    (row,) = negotiate("provider", [Feature("x", "1"), Feature("x", "0")], {"x": "1"})
    assert (row["version"], row["usable"]) == ("0", False)


def test_stop_gives_torch_its_allocator_back_and_the_next_recording_is_whole(tmp_path):
    source = """
        import copy, ctypes, opscope, torch

        current = ctypes.CDLL("libc10.so")._ZN3c1015GetCPUAllocatorEv
        current.restype = ctypes.POINTER(ctypes.c_void_p)

        def allocator():
            return ctypes.addressof(current().contents), current()[0]  # and its virtual table

        own = allocator()
        with opscope.record("first", engine="native"):
            assert allocator() != own
            from_the_first = torch.ones(100)
        assert allocator() == own
        between = torch.ones(200)
        with opscope.record("second", level="memory", engine="native"):
            copy.deepcopy(torch.ones(300))
            between.resize_(400)
            del from_the_first
        assert allocator() == own
    """
    python(write_program(tmp_path, source), cwd=tmp_path)
    query = "SELECT size, free_ns IS NULL FROM blocks WHERE size > 8 ORDER BY size"
    found = list(opscope.load(tmp_path / "second").sql(query))
    assert found == [(400, False), (800, False), (1200, False), (1200, False), (1600, True)]
