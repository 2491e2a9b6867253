"""Terminal, JSON and HTML views of the same results."""
