"""The thresholds of the analyses, and the findings to leave out."""

from __future__ import annotations

from msgspec import Struct


class Options(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    min_saving: float = 0.02  # advice must lower the peak by this share of it
    idle_ops: int = 3000  # operators between two uses that make a block idle
    leak_min_steps: int = 4  # steps over which memory must pile up
    leak_min_bytes: int = 1024  # a step; growth of the autograd graph counts at any size
    pinned_view_ratio: float = 4.0  # how many times larger than its views a storage must be
    pinned_view_min_bytes: int = 2**20  # kept alive for nothing, in all
    leak_marks: tuple[str, ...] = ()  # A, B and C of the three-mark check, or one name for all
    fragmentation_min_share: float = 0.2  # of reserved memory that is not allocated
