"""Turn a fix into edits of the source, if the source shows that they are safe.

The recording tells what did happen. These checks cover what could: a branch that did not run, one
more turn of a loop, a callback, an exception handler. Each raises Unproven when in doubt.
"""
