"""`--fail-on`, thresholds and suppressions."""

import json
from pathlib import Path

import pytest
from support import cli, cli_here

LEAKY = Path(__file__).parents[1] / "log" / "recordings" / "v1"


def leaks(*arguments, **options):
    report = json.loads(cli_here("report", LEAKY, "--json", *arguments, **options).stdout)
    return [finding for finding in report["findings"] if finding["kind"] == "leak"]


@pytest.fixture(scope="module")
def leak_line(tmp_path_factory):
    return leaks(cwd=tmp_path_factory.mktemp("plain"))[0]["location"]["line"]


@pytest.mark.parametrize(
    ("kinds", "status"), [("leak", 1), ("oom, leak", 1), ("warning", 1), ("oom", 0), ("error", 0)]
)
def test_fail_on(tmp_path, kinds, status):
    assert (
        "leak" in cli_here("report", LEAKY, "--fail-on", kinds, status=status, cwd=tmp_path).stdout
    )


@pytest.mark.parametrize(
    ("kinds", "status"),
    [("nonfinite", 2), ("oom,nonfinite", 2), ("leak,nonfinite", 1), ("error", 0)],
)
def test_what_could_not_be_looked_for_is_named_and_never_passes_by_name(tmp_path, kinds, status):
    done = cli("report", LEAKY, "--fail-on", kinds, status=status, cwd=tmp_path)
    (line,) = done.stderr.splitlines()
    assert "could not look for" in line and "nonfinite" in line and "(needs run --check)" in line
    assert ("overlap" in line) == (kinds == "error")
    assert "leak" in done.stdout


def test_a_severity_does_not_name_milder_kinds(tmp_path):
    cli_here("export", LEAKY, "--to", "snapshot", "-o", tmp_path / "snapshot.pickle")
    for severity in ("error", "advice"):
        done = cli_here(
            "report", "snapshot.pickle", "--fail-on", severity, status=None, cwd=tmp_path
        )
        assert "nonfinite" in done.stderr and ("late_free" in done.stderr) == (severity == "advice")


@pytest.mark.parametrize(
    ("rule", "suppressed"),
    [
        ('kind = "leak"', True),
        ('kind = "leak", location = "train.py:{line}"', True),
        ('location = "*.py"', True),
        ('kind = "leak", location = "train.py:1"', False),
        ('kind = "leak", location = "rain.py"', False),
        ('kind = "oom"', False),
    ],
)
def test_suppressions_are_found_from_a_subfolder(tmp_path, leak_line, rule, suppressed):
    text = f"[tool.opscope]\nsuppress = [{{{rule.format(line=leak_line)}}}]"
    (tmp_path / "pyproject.toml").write_text(text)
    (tmp_path / "sub").mkdir()
    done = cli_here(
        "report", LEAKY, "--fail-on", "leak", status=int(not suppressed), cwd=tmp_path / "sub"
    )
    assert ("suppressed" in done.stdout) == suppressed


def test_flag_overrides_the_file(tmp_path):
    (tmp_path / "pyproject.toml").write_text("[tool.opscope]\nleak-min-steps = 100")
    assert not leaks(cwd=tmp_path)
    assert leaks("--leak-min-steps", "4", cwd=tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[tool.opscope]\nmin_savings = 0.1", "unknown field `min_savings`"),
        ("[tool.opscope]\nmin_saving = 2", "min_saving"),
        ('[tool.opscope]\nleak_min_bytes = "lots"', "`leak_min_bytes`"),
        ('[tool.opscope]\nsuppress = [{kind = "leek"}]', "unknown kind 'leek'"),
        ("[tool.opscope", "not valid TOML"),
    ],
)
def test_bad_configuration_is_one_line(tmp_path, text, message):
    (tmp_path / "pyproject.toml").write_text(text)
    (line,) = cli_here("report", LEAKY, status=2, cwd=tmp_path).stderr.splitlines()
    assert message in line
    assert "pyproject.toml" in line
