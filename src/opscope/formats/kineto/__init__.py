"""Traces from torch.profiler: one file, plain or gzipped, or a folder of ranks."""

from opscope.formats.kineto.folder import detect, read

__all__ = ["detect", "read"]
