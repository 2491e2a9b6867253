"""Run functions, each in a checked recording of its own: FOLDER/MODULE/NAME.

usage: programs.py FOLDER ENGINE MODULE:NAME...
"""

import contextlib
import ctypes
import gc
import itertools
import multiprocessing
import runpy
import sys
from functools import cache
from pathlib import Path

import torch

import opscope

_namespaces = (f"lib{number}" for number in itertools.count())


def define(schema, kernel, key="CPU"):
    """A custom operator with a Python kernel, and none of `custom_op`'s own checks."""
    namespace, name = next(_namespaces), schema.partition("(")[0]
    torch.library.define(f"{namespace}::{name}", schema[len(name) :])
    torch.library.impl(f"{namespace}::{name}", key, kernel)
    return getattr(getattr(torch.ops, namespace), name)


def floats_at(tensor, count, start=0):
    return (ctypes.c_float * count).from_address(tensor.data_ptr() + 4 * start)


@cache
def functions(module):
    return runpy.run_path(str(Path(__file__).with_name(module)))


def main(folder, engine, *programs):
    for module, name in (program.split(":") for program in programs):
        function = functions(module)[name]
        torch.manual_seed(0)
        gc.freeze()  # each recording would search all that has been imported for modules
        with (
            opscope.record(Path(folder, module, name), check=True, engine=engine),
            contextlib.redirect_stdout(None),
        ):
            function()


if __name__ == "__main__":
    multiprocessing.set_start_method("fork")  # the programs' data sets cannot be pickled
    main(*sys.argv[1:])
