"""Find how each of many byte counts depends on the size that a program was run at.

A tensor's bytes are a product of dimensions, so most follow a short formula exactly. It should
have fewer coefficients than there are runs, which leaves one run to refute it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opscope.trace.table import Column

# The powers of the size in each polynomial, simplest first. Attention over an image has the fourth.
_POWERS = (
    *((0,), (1,), (2,), (3,), (4,)),
    *((0, 1), (1, 2), (0, 2), (2, 3), (2, 4)),
    *((0, 1, 2), (0, 2, 4), (0, 1, 2, 3)),
)
_ROUGH_POWERS = ((0,), (1,), (2,), (0, 1), (1, 2), (0, 2))
_SHIFTS = (-1, 1, -2, 2)
_MOST_OFFSET = 16
_MULTIPLES = (*(2**power for power in range(1, 11)), 3, 5, 6, 7, 10, 12, 14, 24, 28, 48, 100)
_NOISE = 0.02  # a rough formula that misses by less needs no second term
_CLEARLY_BETTER = 3  # times less error, for a rough formula to replace a simpler one


class Form(NamedTuple):
    """A polynomial in `(size + shift) // multiple`, which covers padding and strides."""

    powers: tuple[int, ...]
    shift: int = 0
    multiple: int = 1

    def terms(self, sizes: Column) -> Column:
        base = ((sizes + self.shift) // self.multiple).clip(0).astype(float)
        return base[:, None] ** np.array(self.powers)


@dataclass
class Formulas:
    groups: list[tuple[Form, Column, Column]]  # a form, its distinct series and their coefficients
    error: Column  # of each distinct series, relative; 0 where its formula is exact
    series: Column  # the distinct series of each row

    def at(self, size: int, cautious: bool = False) -> Column:
        """Each row's bytes. `cautious` adds what its formula was seen to miss by."""
        values = np.zeros(len(self.error))
        for form, series, coefficients in self.groups:
            values[series] = coefficients @ form.terms(np.array([size]))[0]
        values *= 1 + self.error * cautious
        return values.round().clip(0, 2**50).astype(np.int64)[self.series]


def fit_formulas(sizes: Column, values: Column) -> Formulas:
    """`values` has a row for each byte count, and a column for each of the rising `sizes`."""
    distinct, series = np.unique(values, axis=0, return_inverse=True)
    result = Formulas([], np.zeros(len(distinct)), series.ravel())
    left = np.arange(len(distinct))
    for form, first in _candidates(len(sizes)):
        terms, observed = form.terms(sizes[first:]), distinct[left, first:]
        if not len(left):
            break
        if len(np.unique(terms, axis=0)) < len(form.powers) or not terms.any(axis=0).all():
            continue
        coefficients, misses = _solve(terms, observed)
        exact = (misses <= 0.01 + 1e-12 * observed).all(axis=1) & (coefficients[:, -1] >= -1e-9)
        spare = len(terms) - len(form.powers)
        if not spare:
            exact &= _is_product_of_dimensions(coefficients)
        elif first and spare < len(form.powers):
            exact &= ~distinct[left, :first].any(axis=1)
        if exact.any():
            result.groups.append((form, left[exact], coefficients[exact]))
            left = left[~exact]
    if len(left):
        _fit_roughly(sizes, distinct[left], left, result)
    return result


def _candidates(runs: int) -> Iterator[tuple[Form, int]]:
    """Each form with the first run that it must explain: kernels differ at the smallest sizes."""
    for first in range(max(runs - 2, 1)):
        allowed = [powers for powers in _POWERS if len(powers) < runs - first]
        yield from ((Form(powers), first) for powers in allowed)
        yield from ((Form((power,), shift), first) for shift in _SHIFTS for power in (1, 2))
        if runs == 3:
            yield Form((0, 1, 2)), 0
        for powers in allowed[1:] if runs > 2 else ():
            for multiple in _MULTIPLES:
                yield Form(powers, multiple - 1, multiple), first
                yield Form(powers, 0, multiple), first


def _is_product_of_dimensions(quadratics: Column) -> Column:
    """Any three numbers lie on a parabola, but a shape's is like `(size - 4) * (size + 1)`."""
    constant, linear, square = quadratics.T
    with np.errstate(all="ignore"):
        spread = (linear**2 - 4 * square * constant) / square**2
        gap = np.sqrt(spread.round())
        root = (gap - linear / square) / 2
        whole = np.isclose(spread, gap.round() ** 2, 0, 1e-4)
        whole &= np.isclose(root, root.round(), 0, 1e-4)
        return whole & (np.abs(root) + gap <= _MOST_OFFSET)


def _solve(terms: Column, observed: Column) -> tuple[Column, Column]:
    scale = terms.max(axis=0)
    coefficients = observed @ np.linalg.pinv(terms / scale).T / scale
    return coefficients, np.abs(coefficients @ terms.T - observed)


def _fit_roughly(sizes: Column, observed: Column, series: Column, result: Formulas) -> None:
    """Least squares, for sizes that depend on the data. No term may be negative."""
    best, errors, solutions = np.zeros(len(series), int), np.full(len(series), np.inf), []
    for number, powers in enumerate(_ROUGH_POWERS):
        coefficients, misses = _solve(Form(powers).terms(sizes), observed)
        error = misses.max(axis=1) / observed.max(axis=1)
        needed = (errors > _NOISE) * errors / _CLEARLY_BETTER if len(powers) > 1 else errors
        better = (coefficients >= 0).all(axis=1) & (error < needed)
        best[better], errors[better] = number, error[better]
        solutions.append(coefficients)
    for number, powers in enumerate(_ROUGH_POWERS):
        chosen = best == number
        result.groups.append((Form(powers), series[chosen], solutions[number][chosen]))
    result.error[series] = np.maximum(errors, 1e-9)
