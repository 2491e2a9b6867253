"""What `pytest --opscope` does: record each marked test, and fail it on what that shows."""

from __future__ import annotations

import contextlib
import re
import shlex
import shutil
from collections.abc import Generator, Iterator
from pathlib import Path

import pytest

from opscope.api.config import load_options
from opscope.api.loading import load_trace
from opscope.api.recording import record, step
from opscope.common.errors import OpscopeError
from opscope.common.text import printable
from opscope.common.units import format_bytes
from opscope.integrations.pytest_plugin import MARKERS
from opscope.integrations.pytest_plugin.expectations import Expectations, Verdict, evaluate

_PEAK = "opscope_peak_bytes"  # a property of the test, so it reaches xdist's controller and JUnit
_LARGEST = 5
_FOLDERS = pytest.StashKey[pytest.TempPathFactory]()


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Recorder())


@pytest.fixture(autouse=True, scope="session")
def _opscope_folders(pytestconfig: pytest.Config, tmp_path_factory: pytest.TempPathFactory) -> None:
    """A hook has no other way to pytest's temporary folders."""
    pytestconfig.stash[_FOLDERS] = tmp_path_factory


class _Recorder:
    def __init__(self) -> None:
        self._peaks: dict[str, int] = {}
        self._marked = False
        try:
            self._options = load_options()
        except OpscopeError as error:
            raise pytest.UsageError(f"opscope: {error}") from None

    # The innermost wrapper, so that neither fixtures nor other plugins are recorded.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        if not any(item.get_closest_marker(name) for name in MARKERS):
            return (yield)
        folder = item.config.stash[_FOLDERS].mktemp("opscope")
        path = folder / (re.sub(r"\W", "_", item.name, flags=re.ASCII)[:60] + ".opscope")
        with _failing_plainly():
            expected = _expectations(item)
        with contextlib.ExitStack() as recording:
            with _failing_plainly():
                recording.enter_context(
                    record(path, expected.level, expected.rules, check_ops=expected.ops)
                )
            try:
                for _ in range(expected.repeat - 1):
                    item.runtest()
                    step()
                yield
                if expected.repeat > 1:
                    step()
            except (Exception, pytest.fail.Exception):
                # The test's own failure stands. A finding may well be its cause.
                recording.close()
                with contextlib.suppress(OpscopeError, OSError):
                    if problems := self._evaluate(item, path, expected).problems:
                        item.add_report_section("call", "opscope", _explain(problems, path))
                raise
        with _failing_plainly():
            verdict = self._evaluate(item, path, expected)
        if problems := verdict.problems + verdict.unchecked:
            pytest.fail(_explain(problems, path), pytrace=False)
        shutil.rmtree(folder, ignore_errors=True)
        return None

    def _evaluate(self, item: pytest.Item, path: Path, expected: Expectations) -> Verdict:
        verdict = evaluate(load_trace(path), expected, self._options)
        item.user_properties.append((_PEAK, verdict.peak))
        return verdict

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._marked |= any(name in report.keywords for name in MARKERS)
        if isinstance(peak := dict(report.user_properties).get(_PEAK), int):
            self._peaks[report.nodeid] = peak

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if not self._marked:
            terminalreporter.line(f"opscope: no test was recorded: mark it {' or '.join(MARKERS)}")
        elif self._peaks:
            terminalreporter.section("opscope: highest peaks")
            for test, peak in sorted(self._peaks.items(), key=lambda item: -item[1])[:_LARGEST]:
                terminalreporter.line(f"{format_bytes(peak):>10}  {printable(test)}")


def _expectations(item: pytest.Item) -> Expectations:
    expected = Expectations()
    for name in MARKERS:
        # A test's own marker is applied last, so that it outranks its class's and its module's.
        for marker in reversed(list(item.iter_markers(name))):
            try:
                getattr(expected, name.removeprefix("opscope_"))(*marker.args, **marker.kwargs)
            except TypeError:
                usage = name + MARKERS[name].partition(":")[0]
                raise OpscopeError(f"wrong arguments to a marker: write {usage}") from None
    return expected


@contextlib.contextmanager
def _failing_plainly() -> Iterator[None]:
    try:
        yield
    except (OpscopeError, OSError) as error:
        message = f"opscope could not check this test: {printable(str(error))}"
        raise pytest.fail.Exception(message, pytrace=False) from None


def _explain(problems: list[str], path: Path) -> str:
    command = f"opscope report {shlex.quote(str(path))} --html report.html"
    return "\n".join([*problems, f"Next: {command}"])
