"""Raw msprof collections: the `PROF_*` folders that Ascend's profiler writes before any export."""

from opscope.formats.msprof.flips import batch_ids
from opscope.formats.msprof.reader import detect, read

__all__ = ["batch_ids", "detect", "read"]
