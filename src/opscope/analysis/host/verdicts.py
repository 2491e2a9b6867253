"""Decide whether a cause of host growth is a leak."""

from __future__ import annotations

from enum import Enum
from typing import Annotated

from msgspec import Struct

from opscope.analysis.host.causes import Cause
from opscope.analysis.options import threshold

# In multiples of the least that counts as a leak.
_LEAST_WITHOUT_HOLDER, _PLAINLY_LARGE, _LARGER_THAN_PLANS = 2, 16, 64
_LEAST_PART_OF_RUN = 0.25  # that growth must have gone on for, unless it is plainly large
_STEADY = 0.7  # a rate that has fallen below this share of what it was is slowing down
_EVEN = 0.4  # of the mean, for each third of growth whose holder is unknown


class Thresholds(Struct, frozen=True):
    host_leak_min_bytes: Annotated[
        int, threshold("SIZE", "the least growth of host memory, in all, that is a leak", ge=1)
    ] = 8 * 2**20


class Verdict(Enum):
    """Each is the reason, as `--full` gives it."""

    LEAK = "nothing reads it"
    READ = "the program reads it"
    IN_OPERATORS = "torch's operators keep it, as they do a plan for each new shape"
    UNKNOWN = "its holder was not found"
    BOUNDED = "it has a bound"
    LEVELLED = "it levelled off"
    SLOWING = "it is slowing down"
    BRIEF = "it grew only briefly"
    RELEASED = "it was freed after the loop"
    GARBAGE = "it may be garbage that awaits the collector"


def verdict_on(cause: Cause, least: int, has_finished: bool) -> Verdict | None:
    """None if it is too little to speak of."""
    trend, holder = cause.trend, cause.holder
    if cause.bytes < least * (1 if holder else _LEAST_WITHOUT_HOLDER):
        return None
    if holder and holder.bounded:
        return Verdict.BOUNDED
    if not trend.goes_on():
        return Verdict.LEVELLED
    is_large = cause.bytes >= _PLAINLY_LARGE * least
    is_brief = trend.unit and trend.end - trend.begin < _LEAST_PART_OF_RUN * trend.end
    # With neither steps nor tensors, it is the program's loading or saving, unless that killed it.
    if (is_brief and not is_large) or (trend.is_timed and has_finished and not holder):
        return Verdict.BRIEF
    if holder and holder.weak and not is_large:  # its entries go when their keys are collected
        return Verdict.GARBAGE
    if _is_slowing(cause):
        return Verdict.SLOWING
    if cause.is_cache:
        # A data set's cache has no hits in its first epoch, which may be all that a worker lives.
        in_data_set = any(use.function == "__getitem__" for use in cause.reads)
        return Verdict.READ if in_data_set or trend.unit == "batch" else Verdict.LEAK
    if cause.reads:
        return Verdict.READ
    return Verdict.LEAK if holder else _verdict_without_holder(cause, least)


def _is_slowing(cause: Cause) -> bool:
    """The user's own container that nothing reads is a leak at any rate. Others may be caches."""
    first, middle, last = cause.trend.thirds()
    if cause.is_cache:
        return bool(last < _STEADY * max(first, middle))
    is_users = cause.holder and any(use.how == "add" for use in cause.holder.uses)
    return bool(last < _STEADY * middle and (cause.reads or not is_users))


def _verdict_without_holder(cause: Cause, least: int) -> Verdict:
    thirds, is_large = cause.trend.thirds(), cause.bytes >= _PLAINLY_LARGE * least
    if cause.accumulates and cause.kind != "native":
        return Verdict.LEAK
    if thirds.min() < _EVEN * thirds.mean():
        return Verdict.BRIEF
    if cause.trend.is_released():
        return Verdict.RELEASED
    if cause.may_be_garbage and not is_large:
        return Verdict.GARBAGE
    if cause.ran_operators and cause.bytes < _LARGER_THAN_PLANS * least:
        return Verdict.IN_OPERATORS
    # Something must hold an array or an object, and it may have a good reason.
    is_native = cause.kind == "native" and cause.added
    return Verdict.LEAK if is_native or is_large else Verdict.UNKNOWN
