"""What a comparison of values gives. Field names are keys of `diff --json`: add, never rename."""

from __future__ import annotations

from msgspec import Struct

from opscope.analysis.results import Place

CAUSES = {
    "input": "the input data differ",
    "weights": "the weights differ",
    "scalar": "an argument differs",
    "random": "the random state differs",
    "operator": "a different operator computes it",
    "nondeterminism": "the same operator gave another result on the same inputs",
}


class Statistics(Struct, kw_only=True):
    """Of one tensor, without its elements that are not finite."""

    dtype: str
    shape: list[int]
    norm: float | None
    mean: float | None
    nonfinite: int


class Divergence(Struct, kw_only=True):
    """The first place where the values differ by more than rounding. `base_*` is of run A."""

    cause: str  # a key of CAUSES
    location: Place | None
    base_location: Place | None
    inside: Place | None = None  # in B, the line of the optimizer or the library that computed it
    op: str
    base_op: str
    step: int | None
    base_step: int | None
    module: str = ""
    backward: bool = False
    rank: int | None = None
    detail: str = ""  # such as "alpha is 0.1 in A and 0.2 in B"
    from_other_ranks: bool = False  # it arrived through a collective
    statistics: Statistics
    base_statistics: Statistics
    difference: float | None  # an estimate of |B - A| / |A|; None if their shapes differ
    tolerance: float  # what rounding could have explained


class Level(Struct):
    """The relative difference that a tenth of the values of a step or a module exceed."""

    name: str
    difference: float


class ValueComparison(Struct, kw_only=True):
    compared: int  # pairs of values
    differing: int  # in any bit
    only_a: int
    only_b: int
    other_sizes: int = 0  # of those that differ, as with a key-value cache in one run
    step_offset: int = 0  # B's step N is A's step N plus this, as when B was resumed
    by_step: list[Level] = []  # by B's numbers, merged if there are many
    by_module: list[Level] = []  # in the first step that differs, in order of the forward pass
