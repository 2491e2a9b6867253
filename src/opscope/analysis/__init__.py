"""Pure functions from a Trace to tables and findings."""
