"""Name sets of ranks."""

from __future__ import annotations

from collections.abc import Collection

_MOST_RUNS = 8


def describe_ranks(ranks: Collection[int], full: bool = False) -> str:
    """As in `ranks 0-3, 7`. A long list is cut short unless `full`."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and rank == runs[-1][-1] + 1:
            runs[-1][1:] = [rank]
        else:
            runs.append([rank])
    shown = runs if full else runs[:_MOST_RUNS]
    listed = ", ".join("-".join(map(str, run)) for run in shown)
    if rest := sum(run[-1] - run[0] + 1 for run in runs[len(shown) :]):
        listed += f" and {rest} more"
    return f"rank{'s' * (len(ranks) > 1)} {listed}"
