"""Fold the findings that several ranks have in common."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from opscope.analysis.results import SEVERITIES, Finding


@dataclass
class _Fold:
    worst: Finding
    position: int  # the earliest at which a rank listed it
    ranks: set[int] = field(default_factory=set)
    varies: bool = False


class Folds:
    """Keeps one finding a cause: the instance that costs most."""

    def __init__(self) -> None:
        self._folds: dict[Hashable, _Fold] = {}

    def add(self, findings: Iterable[Finding], cause: Hashable = None) -> None:
        """Those of one attempt of one rank, worst first. A `cause` overrides where they are."""
        seen: Counter[Hashable] = Counter()
        for position, finding in enumerate(findings):
            # Sizes, counts and device numbers differ from rank to rank, and so do messages.
            device_type = (finding.device or "").partition(" ")[0].partition(":")[0]
            where = cause or (finding.location, finding.op, device_type)
            key = finding.kind, finding.severity, finding.rank is None, where
            seen[key] += 1  # what one rank tells apart stays apart
            fold = self._folds.setdefault((key, seen[key]), _Fold(finding, position))
            fold.varies |= (finding.message, finding.location) != (
                fold.worst.message,
                fold.worst.location,
            )
            if _cost(finding) > _cost(fold.worst):
                fold.worst = finding
            fold.position = min(fold.position, position)
            if finding.rank is not None:
                fold.ranks.add(finding.rank)

    def findings(self, first_to_die: int | None) -> list[Finding]:
        """Worst first. What ended the first rank to die comes before all."""

        def order(fold: _Fold) -> tuple[int, bool, bool, int, int]:
            worst = fold.worst
            fatal = worst.kind in ("oom", "crash")
            first = fatal and first_to_die in fold.ranks
            severity = SEVERITIES.index(worst.severity)
            return severity, not first, not fatal, fold.position, -worst.bytes

        return [_folded(fold) for fold in sorted(self._folds.values(), key=order)]


def _cost(finding: Finding) -> tuple[int, int]:
    return finding.bytes_per_step, finding.bytes


def _folded(fold: _Fold) -> Finding:
    finding = replace(fold.worst, ranks=sorted(fold.ranks))
    if len(fold.ranks) > 1:
        if fold.varies:
            finding.evidence = finding.evidence | {"shown_for": f"rank {finding.rank}"}
        finding.rank = None
    return finding
