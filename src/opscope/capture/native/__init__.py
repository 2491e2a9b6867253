"""The C++ engine, and what builds and loads it."""
