"""Turn the reports of a job's ranks, each made without the others, into one."""

from __future__ import annotations

from collections.abc import Collection

_MOST_RANGES = 8


def describe_ranks(ranks: Collection[int], full: bool = False) -> str:
    """As in `ranks 0-3, 7`. A long list is cut short unless `full`."""
    ranges: list[list[int]] = []
    for rank in sorted(ranks):
        if ranges and rank == ranges[-1][-1] + 1:
            ranges[-1][1:] = [rank]
        else:
            ranges.append([rank])
    shown = ranges if full else ranges[:_MOST_RANGES]
    listed = ", ".join("-".join(map(str, ends)) for ends in shown)
    if rest := sum(ends[-1] - ends[0] + 1 for ends in ranges[len(shown) :]):
        listed += f" and {rest} more"
    return f"{'ranks' if len(ranks) > 1 else 'rank'} {listed}"
