"""The look-ups that all readers share, against a search of every row."""

import numpy as np
import pytest

from opscope.formats.nesting import Nesting, outermost
from opscope.trace.columns import find, groups, occurrence


def test_the_innermost_span():
    rng = np.random.default_rng(0)
    for _ in range(30):
        thread, begin = rng.integers(0, 3, 60), rng.integers(0, 200, 60)
        spans = Nesting({"thread": thread, "begin": begin, "end": begin + rng.integers(0, 50, 60)})
        threads, times = rng.integers(-1, 4, 40), rng.integers(0, 260, 40)
        expected = [
            max(
                np.flatnonzero((spans.thread == t) & (spans.begin <= at) & (at <= spans.end)),
                default=-1,
            )
            for t, at in zip(threads, times, strict=True)
        ]
        assert spans.innermost(threads, times).tolist() == expected


@pytest.mark.parametrize(
    ("second", "is_outermost"),
    [
        ((10, 20), False),
        ((90, 101), False),
        ((100, 100), False),
        ((99, 150), True),
        ((100, 101), True),
    ],
)
def test_rounding_neither_lifts_a_child_nor_hides_a_neighbour(second, is_outermost):
    begin, end = np.array([(0, 100), second]).T
    assert (1 in outermost(np.zeros(2, int), begin, end)) == is_outermost


@pytest.mark.parametrize("count", [0, 1, 40])
def test_keys_are_found_and_grouped(count):
    first, second = np.random.default_rng(count).integers(-1, 4, (2, count))
    for skip in (0, 2):
        having = [np.flatnonzero((first == key) & (key >= 0))[skip:] for key in range(-2, 6)]
        assert find(first, np.arange(-2, 6), skip).tolist() == [[*rows, -1][0] for rows in having]
    pairs = list(zip(first, second, strict=True))
    distinct = sorted(set(pairs))
    rows, group = groups(first, second)
    assert rows.tolist() == [pairs.index(pair) for pair in distinct]
    assert group.tolist() == [distinct.index(pair) for pair in pairs]
    assert occurrence(first, second).tolist() == [pairs[:n].count(p) for n, p in enumerate(pairs)]
