"""A flight recorder and memory debugger for PyTorch."""

__version__ = "0.1.0"
