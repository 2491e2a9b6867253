"""Readers, which give a Trace, and exporters, which take one."""
