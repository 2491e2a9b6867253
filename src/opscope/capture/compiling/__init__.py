"""Note each compilation by `torch.compile`, and what the lines of its generated code stand for."""

from opscope.capture.compiling.observer import attach

__all__ = ["attach"]
