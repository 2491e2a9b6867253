import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from support import line_of, report

pytest_plugins = ["pytester"]

HOME = str(Path.home())  # pytester moves it, and the native engine would be built again

SUITE = """
    import unittest, opscope, pytest, torch

    MIB = 2**18  # floats
    history = []
    budget, no_leaks, check = (
        pytest.mark.opscope_budget, pytest.mark.opscope_no_leaks, pytest.mark.opscope_check
    )

    @pytest.fixture
    def data():
        return [torch.ones(64 * MIB)]

    @budget("4MiB")
    def test_within(data):
        for _ in range(3):
            data[0][: 4 * MIB].clone()

    @budget("4MiB")
    def test_over(data):
        data.clear()
        scratch = torch.ones(5 * MIB)  # too much

    @budget(1)
    class TestMarkedClass(unittest.TestCase):
        @budget("1MiB")
        def test_own_marker(self):
            torch.ones(MIB)

        def test_inherited(self):
            torch.ones(1)

    @budget("1GiB")
    @budget(8, device="cpu")
    def test_by_device():
        torch.ones(3)

    @budget("1GiB", device="cdua")
    def test_unknown_device():
        torch.ones(3)

    @budget("lots")
    def test_bad_size(): ...

    @budget()
    def test_no_size(): ...

    @check("typo")
    def test_bad_rule(): ...

    @budget(1)
    def test_skips():
        torch.ones(3)
        pytest.skip()

    def test_unmarked(tmp_path):
        with opscope.record(tmp_path / "own"):
            pass

    def train(keep):
        model = torch.nn.Linear(64, 64)
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(20):
            output = model(torch.ones(64, 64))
            output.sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            if keep:
                history.append(output.detach())

    @no_leaks
    @check
    def test_healthy():
        train(keep=False)

    @no_leaks
    def test_leaks():
        train(keep=True)

    @no_leaks
    def test_no_loop():
        torch.ones(3)

    @no_leaks(repeat=4)
    def test_too_few_runs():
        history.append(torch.ones(MIB) + 1)

    @no_leaks(repeat=5)
    @pytest.mark.parametrize("keep", [False, True])
    def test_repeated(keep):
        result = torch.ones(MIB) + 1
        if keep:
            history.append(result)

    @check
    def test_nan():
        torch.zeros(3).sub(1).log()  # makes NaN

    @check(ops="aten::lgo")
    def test_unknown_operator():
        torch.zeros(3).sub(1).log()

    @check("overlap", ops=["sub"])
    def test_other_rule():
        torch.zeros(3).sub(1).log()

    @check
    def test_fails_by_itself():
        assert torch.zeros(3).sub(1).sqrt().sum() == 0, "its own words"
"""


def run(pytester, *options):
    """The plugin is named, so this works whether or not its entry point is installed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        patch.setenv("HOME", HOME)
        plugin = ["-p", "opscope.integrations.pytest_plugin", "--strict-markers"]
        return pytester.runpytest_subprocess(*plugin, *options, timeout=240)


def test_markers_pass_and_fail_tests(pytester):
    pytester.makepyfile(test_suite=SUITE)
    result = run(pytester, "--opscope", "--junitxml=out.xml")
    cases = list(ElementTree.parse(pytester.path / "out.xml").iter("testcase"))
    failures = {
        case.get("name"): failure.text for case in cases for failure in case.iter("failure")
    }
    expected = {
        "test_over": r"over budget by 1\.0 MiB: a peak of 5\.0 MiB on cpu, where 4\.0 MiB is"
        rf" allowed\n +5\.0 MiB +test_suite.py:{line_of(SUITE, '# too much')} +scratch = ",
        "test_inherited": "over budget by 3 B",
        "test_by_device": "over budget by 4 B",
        "test_unknown_device": "could not check the budget for cdua",
        "test_bad_size": "'lots' is not a size",
        "test_no_size": r"write opscope_budget\(size",
        "test_bad_rule": "unknown rule 'typo'",
        "test_leaks": "warning: leak.*held by +[^\n]*history",
        "test_no_loop": "could not check leak.*repeat=",
        "test_too_few_runs": "could not check leak.*it had 4",
        "test_repeated[True]": r"warning: leak.*1\.0 MiB",
        "test_nan": f"nonfinite.*test_suite.py:{line_of(SUITE, '# makes NaN')}",
        "test_unknown_operator": "could not check aten::lgo: no such operator ran",
        "test_fails_by_itself": "its own words",
    }
    assert failures.keys() == expected.keys()
    for name, pattern in expected.items():
        assert re.search(pattern, failures[name], re.DOTALL), failures[name]
    result.assert_outcomes(passed=6, failed=len(expected), skipped=1, warnings=0)
    result.stdout.fnmatch_lines(["*its own words*", "*Captured opscope call*", "*nonfinite*sqrt*"])
    result.stdout.fnmatch_lines(["*highest peaks*", "*4.0 MiB  test_suite.py::test_within"])

    kept = Path(re.search(r"opscope report (\S+)", failures["test_nan"])[1])
    assert "nonfinite" in [finding["kind"] for finding in report(kept)["findings"]]
    assert not list(kept.parents[1].glob("*/test_within.opscope"))


def test_unused_it_loads_nothing_and_says_what_went_unchecked(pytester):
    pytester.makepyfile("""
        import sys, pytest

        @pytest.mark.opscope_budget(0)
        @pytest.mark.opscope_no_leaks
        @pytest.mark.opscope_check
        def test_modules():
            ours = {name for name in sys.modules if name.startswith("opscope.")}
            assert ours - {"opscope.common", "opscope.integrations"} == {
                "opscope.common.errors", "opscope.integrations.pytest_plugin"
            }
            assert not {"torch", "numpy", "rich"} & sys.modules.keys()
    """)
    result = run(pytester)
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["*markers of 1 test were not checked: add --opscope"])


def test_the_option_without_a_marker_says_so(pytester):
    pytester.makepyfile("def test_nothing(): ...")
    run(pytester, "--opscope").stdout.fnmatch_lines(["opscope: no test was recorded*"])
