"""The public functions, and the way from a path to its results."""
