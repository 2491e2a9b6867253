"""Run each public function of a module in a checked recording of its own.

usage: programs.py MODULE FOLDER ENGINE [NAME...]
"""

import contextlib
import ctypes
import inspect
import itertools
import runpy
import sys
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


def main(module, folder, engine, *names):
    for name, function in runpy.run_path(module).items():
        own = inspect.isfunction(function) and function.__code__.co_filename == module
        if own and not name.startswith("_") and (name in names or not names):
            torch.manual_seed(0)
            with (
                opscope.record(Path(folder, name), check=True, engine=engine),
                contextlib.redirect_stdout(None),
            ):
                function()


if __name__ == "__main__":
    main(*sys.argv[1:])
