"""One module a command, with `add_arguments(parser)` and `run(args) -> int`.

Its docstring's first line is its help. Heavy imports go inside `run`, to keep `--help` quick.
"""
