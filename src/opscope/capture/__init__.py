"""Turn a running program into events. Needs only torch and the standard library."""
