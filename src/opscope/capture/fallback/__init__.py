"""The pure-Python engine, for machines with no compiler. It writes the same log."""
