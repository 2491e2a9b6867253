"""The pytest plugin. Every pytest run loads this file, so it only declares what there is."""

from __future__ import annotations

import pytest

MARKERS = {
    "opscope_budget": "(size, device=None): with --opscope, fail if the test's own tensors ever"
    " take more than `size`, such as '200MiB', on a device",
    "opscope_no_leaks": "(repeat=1): with --opscope, fail if memory leaks over the steps of the"
    " test's loop, or over `repeat` runs of the test",
    "opscope_check": "(*rules, ops=()): with --opscope, fail if an operator breaks a rule of the"
    " checker",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("opscope").addoption(
        "--opscope", action="store_true", help="record and check the tests with an opscope marker"
    )


def pytest_configure(config: pytest.Config) -> None:
    for name, description in MARKERS.items():
        config.addinivalue_line("markers", name + description)
    if config.getoption("opscope"):
        if int(pytest.__version__.partition(".")[0]) < 8:
            raise pytest.UsageError("--opscope needs pytest 8 or later: upgrade pytest")
        config.pluginmanager.import_plugin("opscope.integrations.pytest_plugin.recorder")


def pytest_terminal_summary(
    terminalreporter: pytest.TerminalReporter, config: pytest.Config
) -> None:
    if config.getoption("opscope"):
        return
    passed = terminalreporter.stats.get("passed", ())
    if count := sum(any(name in report.keywords for name in MARKERS) for report in passed):
        tests = "1 test" if count == 1 else f"{count} tests"
        terminalreporter.line(f"opscope: the markers of {tests} were not checked: add --opscope")
