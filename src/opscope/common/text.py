"""Keep text from a user's program or file from acting on the terminal."""

from __future__ import annotations


def printable(text: str) -> str:
    """One line, with control characters and lone surrogates written as escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
