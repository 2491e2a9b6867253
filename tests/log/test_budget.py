"""The log stays small, and within its limit, without losing what is live."""

import json

import pytest
from log.forked import run_all

import opscope

STEPS = {"native": 3000, "python": 300}


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    programs = {"names": [NEW_NAMES], "flat": [FLAT]}
    for engine, steps in STEPS.items():
        programs |= {
            f"long {engine}": [LONG_RUN, engine, steps],
            f"low {engine}": [LOW_DISK, engine],
        }
    for saves, line in {False: "pass", True: "pickle.dumps(globals()['be' + 'st'])"}.items():
        programs[f"saves {saves}"] = [MANY_SAVES.format(last_line=line)]
    return run_all(tmp_path_factory.mktemp("budget"), programs)


LONG_RUN = """
    import json, os, sys, threading
    import opscope, torch

    def size(folder):
        files = (os.path.join(root, name) for root, _, names in os.walk(folder) for name in names)
        return sum(map(os.path.getsize, files))

    engine, steps = sys.argv[1], int(sys.argv[2])
    opscope.start("run", engine=engine, max_size="1MiB")
    weights, old = torch.ones(1000), torch.ones(3000)
    opscope.label(weights, "weights")
    kept, largest = [], 0
    for step in range(steps):
        for _ in range(40):
            weights.neg()
        if step % 10 == 0:
            kept.append(torch.ones(7))
            largest = max(largest, size("run"))
        if step == steps // 2:
            del old
        opscope.step()
    opscope.stop()
    print(largest)
"""


@pytest.mark.parametrize(("engine", "steps"), STEPS.items())
def test_old_detail_goes_and_the_live_set_stays_exact(ran, engine, steps):
    folder, done = ran(f"long {engine}")
    assert 2**19 < int(done.stdout) <= 2**20
    trace = opscope.load(folder / "run")
    result = trace.report()
    assert result.source.complete
    assert result.counts.steps == steps
    assert result.counts.ops < 40 * steps * 0.8
    assert any("--max-size" in caveat for caveat in result.caveats)
    live = (
        "SELECT size, category, count(*) FROM blocks WHERE free_ns IS NULL GROUP BY ALL ORDER BY 1"
    )
    assert list(trace.sql(live)) == [(28, "temporary", steps // 10), (4000, "weights", 1)]
    summary = list(trace.sql("SELECT step, allocated FROM step_memory ORDER BY step"))
    assert [step for step, _ in summary[-250:]] == list(range(steps - 250, steps))
    for step, allocated in summary:
        assert allocated == 4000 + 12000 * (step < steps // 2) + 28 * (step // 10 + 1)


NEW_NAMES = """
    import pickle, opscope, torch

    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
    with opscope.record("run", max_size="2MiB"):
        for step in range(6000):
            with opscope.scope(f"request {step}"):
                model(torch.ones(4))
            opscope.mark("done " + "".join(chr(97 + int(digit)) for digit in str(step)))
            pickle.dumps(torch.ones(256))
            opscope.step()
"""


def test_new_names_and_saves_in_every_step_stay_within_the_budget(ran):
    folder, _ = ran("names")
    (definitions,) = folder.glob("run/*/definitions")
    assert definitions.stat().st_size < 2 * 2**20 // 16
    trace = opscope.load(folder / "run")
    scopes = trace.sql("SELECT scope FROM ops WHERE scope IS NOT NULL ORDER BY begin_ns")
    assert list(scopes)[-1] == ("request #",)
    assert list(trace.marks["name"])[-1] == "(other)"
    assert any("replaced by #" in caveat for caveat in trace.report().caveats)


MANY_SAVES = """
    import pickle, opscope, torch

    small = torch.ones(256)
    with opscope.record("run", max_size="8MiB"):
        for _ in range(2100):
            pickle.dumps(small)
        best = torch.ones(2**20)
        best.sum()
        torch.ones(2**21)
        {last_line}
"""


@pytest.mark.parametrize(("saves", "advised"), [(False, True), (True, False)])
def test_a_save_past_the_budget_for_notes_still_counts_as_a_use(ran, saves, advised):
    folder, _ = ran(f"saves {saves}")
    kinds = [finding.kind for finding in opscope.load(folder / "run").report().findings]
    assert kinds == ["late_free"] * advised


LOW_DISK = """
    import sys, opscope, torch
    from opscope.capture import session

    session.disk_budget = lambda *_: (2**20, 2**62)  # as if the free space had shrunk
    x = torch.ones(1)
    with opscope.record("run", engine=sys.argv[1]):
        for _ in range(6000):
            x.neg()
"""


@pytest.mark.parametrize("engine", ["native", "python"])
def test_default_budget_stops_growing_on_a_disk_that_others_fill(ran, engine):
    folder, _ = ran(f"low {engine}")
    assert len(list(folder.glob("run/*/events.*"))) == 2
    assert opscope.load(folder / "run").report().source.complete


FLAT = """
    import json, os, opscope, torch
    from torch import nn

    def resident():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    model = nn.TransformerEncoderLayer(8, 2, 8)
    optimizer = torch.optim.AdamW(model.parameters())

    def train(steps):
        for _ in range(steps):
            nn.MSELoss()(model(torch.ones(2, 2, 8)), torch.ones(2, 2, 8)).backward()
            optimizer.step()
        return resident()

    with opscope.record("run", engine="native"):
        print(json.dumps([train(80), train(720)]))
"""


def test_log_takes_under_100_bytes_an_operator_and_the_recorder_stays_flat(ran):
    folder, done = ran("flat")
    short, long = json.loads(done.stdout)
    size = sum(file.stat().st_size for file in (folder / "run").rglob("*"))
    assert size / len(opscope.load(folder / "run").ops) <= 100
    assert long - short < 2 * 2**20 < size / 4
