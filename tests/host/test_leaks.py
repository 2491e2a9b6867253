"""`host_leak` on programs that leak, and silence on those that have a reason to grow."""

import os

import pytest
from host import corpus
from host.corpus import alarms, report_of
from host.programs import mock_cgroup, output_of, record_all
from support import line_of

from opscope.capture.host.system import CGROUP_VARIABLE

MIB = 2**20
LIMIT, USED = 1024 * MIB, 924 * MIB

OTHERS = {
    "killed": """
        kept = []
        for _ in range(80):
            step()
            kept.append(np.ones(2**18))  # <-
        import os
        os.kill(os.getpid(), 9)
    """,
    "observed": """
        import sys, weakref
        class Probe:
            pass
        collections_before = sum(each["collections"] for each in gc.get_stats()[1:])
        late = traced = 0
        kept = []
        for number in range(100):
            step()
            kept.append(array())
            probe = Probe()
            alive, probes = weakref.ref(probe), [probe]
            del probe, probes
            late += alive() is not None
            traced += sys.gettrace() is not None
        collections_after = sum(each["collections"] for each in gc.get_stats()[1:])
        print(late, traced, collections_after - collections_before, gc.isenabled())
    """,
}
SOURCES = {name: corpus.program(corpus.SOURCES[name]) for name in corpus.CORE}
SOURCES |= {name: corpus.program(source) for name, source in OTHERS.items()}


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("host")
    cgroup = mock_cgroup(folder / "cgroup", limit=LIMIT, used=USED)
    return record_all(folder, SOURCES, env={**os.environ, CGROUP_VARIABLE: str(cgroup)})


@pytest.mark.parametrize("name", corpus.CORE)
def test_leaks_are_named_and_other_growth_gets_no_warning(recordings, name):
    corpus.check(recordings[name], name)


def test_growth_that_is_read_gets_advice_with_the_line_that_reads(recordings):
    name = "results_that_are_returned"
    (finding,) = [f for f in report_of(recordings[name])["findings"] if f["kind"] == "growth"]
    lines = {each["role"]: each["line"] for each in finding["related"]}
    assert finding["location"]["line"] == line_of(SOURCES[name], "vectors.append")
    assert lines["read"] == line_of(SOURCES[name], "np.stack")


@pytest.mark.parametrize(
    ("name", "reason"),
    [("deque_below_its_bound", "it has a bound"), ("cache_of_a_data_set", "it levelled off")],
)
def test_growth_that_has_no_finding_is_explained(recordings, name, reason):
    explained = report_of(recordings[name])["explained_growth"]
    assert [each["reason"] for each in explained if each["device"] == "host"] == [reason]


def test_it_gives_the_step_at_which_the_limit_is_reached(recordings):
    (finding,) = alarms(recordings["arrays"])
    expected = 120 + (LIMIT - USED) / (256 * 1024)
    assert int(finding["message"].rpartition(" step ")[2]) == pytest.approx(expected, rel=0.1)


def test_the_least_leak_can_be_raised(recordings):
    assert alarms(recordings["arrays"], "--host-leak-min-bytes", "40MiB") == []


def test_after_sigkill_it_says_how_near_the_limit_was_and_what_filled_it(recordings):
    crash, leak = alarms(recordings["killed"])
    line = line_of(SOURCES["killed"], "# <-")
    assert "924.0 MiB of its limit of 1.0 GiB (90%)" in crash["message"]
    assert "resident: NumPy arrays 1" in crash["message"]
    assert "Host memory ran out" in crash["remedy"]
    assert ("most arrays made", line) in [(r["role"], r["line"]) for r in crash["related"]]
    assert (leak["kind"], leak["location"]["line"]) == ("host_leak", line)


def test_tracing_keeps_nothing_alive_and_does_not_run_the_collector(recordings):
    assert [f["kind"] for f in alarms(recordings["observed"])] == ["host_leak"]
    assert output_of(recordings["observed"]) == "0 0 0 True\n"
