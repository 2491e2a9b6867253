"""Bound the number of names that a program gives to its scopes, marks and labels.

A name is never dropped from the log, and a scope's repeats every site in it. So a program that
names each step or request anew would outgrow any disk budget.
"""

from __future__ import annotations

import re
from collections.abc import Callable

_FEWEST, _MOST = 256, 4096
_BYTES_A_NAME = 4096


class Names:
    def __init__(self, quota_bytes: int, warn: Callable[[str], None]) -> None:
        self._limit = min(max(quota_bytes // _BYTES_A_NAME, _FEWEST), _MOST)
        self._known: set[str] = set()
        self._warn = warn

    def bounded(self, name: str) -> str:
        """The name itself, or past the limit with # for its numbers, or else "(other)"."""
        if name not in self._known and len(self._known) >= self._limit:
            if len(self._known) == self._limit:
                self._known.add("(other)")
                self._warn(
                    f"After {self._limit:,} names of scopes, marks and labels, the numbers in new"
                    " ones were replaced by #."
                )
            name = re.sub(r"\d+", "#", name)
            if name not in self._known and len(self._known) >= 2 * self._limit:
                return "(other)"
        self._known.add(name)
        return name
