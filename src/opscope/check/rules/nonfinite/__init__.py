"""A NaN or an infinity that does harm, reported where it began.

Having one is often harmless: torch's own gradient formulas divide by zero and mask the result, a
sampler rejects a wild proposal, and a table marks what is missing. So each one is followed as a
taint: `sources` says where it began, `flow` carries it from storage to storage, `rule` sees what
the program does with it, and `harms` decides whether to report that.
"""

from opscope.check.rules.nonfinite.rule import Nonfinite

__all__ = ["Nonfinite"]
