"""Raw msprof collections: the `PROF_*` folders that Ascend's profiler writes before any export."""

from opscope.formats.msprof.flips import batch_ids

__all__ = ["batch_ids"]
