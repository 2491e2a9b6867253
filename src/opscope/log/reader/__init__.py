"""Reads opscope's own recordings. docs/log-format.md describes them."""

from opscope.log.reader.recording import (
    SHARED_PEAK_CAVEAT,
    detect,
    has_events,
    list_ranks,
    read,
    read_rank,
)

__all__ = ["SHARED_PEAK_CAVEAT", "detect", "has_events", "list_ranks", "read", "read_rank"]
