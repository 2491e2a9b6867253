"""Leave out the findings that the user has accepted."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase

from opscope.analysis.options import Suppression
from opscope.analysis.results import Finding


def unsuppressed(findings: list[Finding], suppressions: Sequence[Suppression]) -> list[Finding]:
    return [f for f in findings if not any(_matches(rule, f) for rule in suppressions)]


def _matches(rule: Suppression, finding: Finding) -> bool:
    if rule.kind not in ("*", finding.kind):
        return False
    if not finding.location:
        return rule.location == "*"
    pattern, _, line = rule.location.rpartition(":")
    if not line.isdecimal():
        pattern = rule.location
    elif int(line) != finding.location.line:
        return False
    file, pattern = finding.location.file.replace("\\", "/"), pattern.removeprefix("./")
    return fnmatchcase(file, pattern) or fnmatchcase(file, f"*/{pattern}")
