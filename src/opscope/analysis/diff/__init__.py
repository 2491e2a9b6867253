"""Compare two runs, or two steps."""
