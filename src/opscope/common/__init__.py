"""Errors, units, paths and printable text, for every layer."""
