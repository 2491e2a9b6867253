"""A scan changes nothing in the program, and its cost is bounded."""

import pytest
import torch
from support import line_of, python, write_program

import opscope
from opscope.api.loading import load_trace
from opscope.capture.holders import search

PROGRAM = """
    import collections, gc, sys, weakref
    import torch
    import opscope

    touched = []

    class Touchy:
        def __getattribute__(self, name):
            touched.append(name)
            return object.__getattribute__(self, name)

        __class__ = __dict__ = property(lambda self: touched.append("property"))
        __repr__ = __eq__ = __hash__ = __len__ = __bool__ = lambda *_: touched.append("special")

    class Items(list):
        __iter__ = __len__ = __getitem__ = lambda *_: touched.append("container")

    def unpack(value):
        touched.append("unpack")
        return value

    def leak():
        weight = torch.ones(128, 128, requires_grad=True)
        owner, items, total = Touchy(), Items(), 0
        owner.items = items
        for step in range(30):
            passing = torch.ones(8)
            alive = weakref.ref(passing)
            with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), unpack):
                total = total + (weight * 2).exp().sum()
            items.append(torch.ones(4096))
            cycle = [torch.ones(2048)]
            cycle.append(cycle)
            del passing
            assert alive() is None, "a scan kept a local alive"
            opscope.step()

    def rebinds():
        def producer(held):
            yield
            held = None
            yield

        window, waiting, alive = [], [], []
        for step in range(30):
            window = [*window[-7:], torch.ones(4096)]
            held = torch.ones(4096)
            waiting.append(producer(held))
            alive += [weakref.ref(window[-1]), weakref.ref(held)]
            next(waiting[-1])
            opscope.step()
        del held
        for each in waiting:
            next(each)
        assert sum(ref() is not None for ref in alive) == 8, "a scan kept old variables alive"

    def build():
        layers = [torch.nn.Linear(16, 16) for _ in range(200)]
        return torch.nn.Sequential(*layers)(torch.ones(16))

    def long_leak():
        kept = []
        for step in range(20_000):
            kept.append(torch.ones(512))
            opscope.step()

    for engine in ("native", "python"):
        with opscope.record(f"{sys.argv[1]}/{engine}", engine=engine):
            torch.ones(1)
            gc.disable()
            before = [stats["collections"] for stats in gc.get_stats()]
            leak()
            assert before == [stats["collections"] for stats in gc.get_stats()]
            assert not gc.isenabled()
            gc.enable()
        assert not touched, touched
    with opscope.record(f"{sys.argv[1]}/rebinds"):
        rebinds()
    with opscope.record(f"{sys.argv[1]}/build"):
        build()
    with opscope.record(f"{sys.argv[1]}/trimmed", max_size="1MiB"):
        long_leak()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scan")
    python(write_program(folder, PROGRAM), folder)
    return folder


def leaks(recording):
    return [f for f in opscope.load(recording).report().findings if f.kind == "leak"]


def scans(recording):
    return [note for note in load_trace(recording).notes if note.kind == "holder"]


@pytest.mark.parametrize("engine", ["native", "python"])
def test_three_causes_are_found_without_running_the_programs_code(folder, engine):
    lines = {finding.location.line for finding in leaks(folder / engine)}
    texts = ("total = total +", "items.append", "cycle = [")
    assert lines == {line_of(PROGRAM, text) for text in texts}


def test_building_a_model_is_not_scanned(folder):
    assert scans(folder / "build") == []


def test_a_long_leak_in_a_trimmed_log(folder):
    assert load_trace(folder / "trimmed").processes[0].detail_from_ns
    (finding,) = leaks(folder / "trimmed")
    assert (finding.holder, finding.bytes_per_step) == ("kept[*]", 2048)
    assert len(scans(folder / "trimmed")) <= 10


@pytest.mark.parametrize("limited", [False, True])
def test_a_scan_that_ran_out_says_so(tmp_path, monkeypatch, limited):
    if limited:
        monkeypatch.setattr(search, "WORK", 10)
        monkeypatch.setattr(search, "HEAP_WORK", 10)
    kept = {"deep": [[[[]]]]}
    with opscope.record(tmp_path / "run"):
        for _ in range(8):
            kept["deep"][0][0][0].append(torch.ones(4096))
            opscope.step()
    report = opscope.load(tmp_path / "run").report()
    (finding,) = report.findings
    assert (finding.kind, finding.holder is None) == ("leak", limited)
    assert any("stopped at its limit" in caveat for caveat in report.caveats) == limited
