"""How far apart two tensors are, by their fingerprints."""

from __future__ import annotations

import numpy as np

from opscope.analysis.divergence.run import Run
from opscope.trace.table import Column

ALIKE = 0.5  # two unrelated tensors differ by 1 or more
_SAME_STATISTICS = 2e-6  # of the norm


def differences(a: Run, in_a: Column | int, b: Run, in_b: Column | int) -> Column:
    """Estimates of |b - a| over the larger of their norms. Infinite where no rounding explains."""
    relative = ordered_differences(a, in_a, b, in_b)
    # Other dimensions with the same norm and mean are another layout, as with the batch second.
    is_transposed = a.shape[in_a] != b.shape[in_b]
    is_transposed &= unordered_differences(a, in_a, b, in_b) < _SAME_STATISTICS
    relative = np.where(is_transposed, np.minimum(relative, _SAME_STATISTICS), relative)
    is_same = a.values.hash[in_a] == b.values.hash[in_b]
    unlike = a.elements[in_a] != b.elements[in_b]
    unlike |= a.is_integer[in_a] & b.is_integer[in_b]
    # One run may mask with minus infinity, and the other with the lowest number.
    is_zero = (a.norm[in_a] == 0) & (b.norm[in_b] == 0) & (relative == 0)
    unlike |= (a.values.nonfinite[in_a] != b.values.nonfinite[in_b]) & is_zero
    return np.where(is_same, 0.0, np.where(unlike, np.inf, relative))


def ordered_differences(a: Run, in_a: Column | int, b: Run, in_b: Column | int) -> Column:
    """From the projections, which compare the elements in their order, whatever the shape."""
    first, second = (x.projections[rows].astype(float) for x, rows in ((a, in_a), (b, in_b)))
    distance = np.sqrt(np.mean((first - second) ** 2, axis=-1))
    norms = np.maximum(a.norm[in_a], b.norm[in_b]).astype(float)
    # The squares of very small numbers vanish from a norm, but they still project.
    norms = np.where(norms > 0, norms, np.sqrt(np.mean(first**2 + second**2, axis=-1)))
    return distance / np.maximum(norms, np.finfo(float).tiny)


def unordered_differences(a: Run, in_a: Column | int, b: Run, in_b: Column | int) -> Column:
    """Lower bounds of `differences` from the norms and the means, which no permutation changes."""
    first, second = a.norm[in_a].astype(float), b.norm[in_b].astype(float)
    means = np.abs(a.values.mean[in_a] - b.values.mean[in_b]) * np.sqrt(a.elements[in_a])
    apart = np.maximum(np.abs(first - second), means) / np.maximum(np.maximum(first, second), 1e-30)
    return np.where(a.elements[in_a] == b.elements[in_b], apart, np.inf)
