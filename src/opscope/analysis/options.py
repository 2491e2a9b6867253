"""What the user chose: the values of the passes' thresholds, and the findings to leave out."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from opscope.analysis.results import Finding

T = TypeVar("T", bound=Struct)


class Suppression(Struct, frozen=True, forbid_unknown_fields=True):
    kind: str = "*"
    location: str = "*"  # FILE or FILE:LINE, where FILE is a glob for the end of the path
    reason: str = ""


class Options(Struct, frozen=True):
    thresholds: dict[str, Any] = {}  # those that differ from their defaults
    suppress: tuple[Suppression, ...] = ()

    def of(self, declared: type[T]) -> T:
        """The values of the thresholds that one pass declares."""
        return msgspec.convert(self.thresholds, declared, strict=False)


def threshold(metavar: str, meaning: str, **limits: Any) -> Meta:
    """Annotate a field of a pass's `Thresholds`. It becomes a flag and a key of [tool.opscope]."""
    return Meta(title=metavar, description=meaning, **limits)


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
