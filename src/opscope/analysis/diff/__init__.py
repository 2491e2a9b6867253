"""Compare two runs, or two steps."""

from opscope.analysis.diff.compare import compare
from opscope.analysis.diff.results import Diff

__all__ = ["Diff", "compare"]
