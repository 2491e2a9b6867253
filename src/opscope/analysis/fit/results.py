"""What `fit` is asked, and what it gives. Field names are the keys of `fit --json`."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct

from opscope.analysis.results import LineBytes
from opscope.common.errors import OpscopeError

FEWEST_RUNS = 3


class Unpredictable(OpscopeError):
    """Runs at more sizes may still help."""


class Prediction(Struct, kw_only=True):
    size: int
    peak_allocated_bytes: int
    peak_reserved_bytes: int | None = None
    peak_reserved_expandable_bytes: int | None = None
    needed_bytes: int  # what is compared with the budget
    growth_bytes_per_step: int = 0
    measured_bytes: int | None = None  # the allocated peak, if the program was run at this size


class Check(Struct):
    """The largest run's peak, and what the other runs alone predicted for it."""

    size: int
    measured_bytes: int
    predicted_bytes: int
    error: float


class Fit(Struct, kw_only=True):
    schema: int = 1
    device: str
    budget_bytes: int | None
    driver_bytes: int = 0
    begin_ns: int = 0  # of the run whose lines are shown
    largest: int | None = None  # 0 if not even size 1 fits
    predictions: list[Prediction] = []
    check: Check
    verified: bool | None = None
    explained_size: int  # that of the next two: `largest`, or else the last size asked for
    by_line: list[LineBytes] = []
    by_category: dict[str, int] = {}
    caveats: list[str] = []


class Question(Struct, kw_only=True):
    budget: int | None = None
    at: Sequence[int] = ()
    steps: int = 0  # how long the real job is, to count growth
    multiple: int = 1  # of which the answer must be
