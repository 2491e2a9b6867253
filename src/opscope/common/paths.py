"""Tell the user's source files from libraries, by path alone: a trace may come from anywhere."""

from __future__ import annotations

import os
import re
from enum import IntEnum
from functools import cache

OPSCOPE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
CAPTURE_FOLDER = f"{OPSCOPE_FOLDER}capture{os.sep}"


class Owner(IntEnum):
    """Whose code a file is. The lower, the more useful as a place to look."""

    USER = 0
    LIBRARY = 1
    RUNTIME = 2  # torch, Python itself, generated code and opscope


_INSTALLED = re.compile(r"(?:^|/)(?:site|dist)-packages/(.*)")
_RUNTIME_PACKAGE = re.compile(r"(?:torch|torch_npu|opscope|functorch)/")
_RUNTIME = re.compile(
    r"/lib(?:64)?/python\d\.\d+t?/|/Python\d+/Lib/|/envs/[^/]+/[Ll]ib/"
    r"|^(?:torch|torch_npu)/|/torch/(?:_\w+|nn|autograd|optim|utils|cuda|distributed|amp)[/.]"
    r"|/opscope/(?:(?:api|capture|check|common|integrations|log)/|_\w+(?:/\w+)?\.py$)"
    r"|/[a-z2-7]{2}/c[a-z2-7]{51}\.py$"  # Inductor's, wherever its cache lies
    r"|/torchinductor_|^<(?:frozen |eval_with_key|built-in)"
    r"|^__init__$"  # the frame that Python puts under a constructor, from 3.13 on
    r"|\.(?:cpp|cc|c|h|hpp|cu|so[.\d]*)$|^\?*$"
)
# Code that libraries write to a cache or a temporary folder, and then import.
_GENERATED_FILE = re.compile(
    r"/\.cache/pyg/|/torch_geometric\.[\w.]+\.py$|_(?:propagate|edge_updater)_\w{8}\.py$"
    r"|/transformers_modules/|/diffusers_modules/|/unsloth_compiled_cache/"
    r"|/_remote_module_\w+\.py$"
)
_TYPED_IN = re.compile(r"<(?:stdin|console|input|cell|ipython-input|python-input|command|doctest)")


def is_generated(path: str) -> bool:
    """Code from `exec`, such as a dataclass's `__init__`. So is the program of `python -c`."""
    return path.startswith("<") and not _TYPED_IN.match(path)


def file_name(path: str) -> str:
    """Without its folders, whichever system it is from."""
    return path.replace("\\", "/").rpartition("/")[2]


def installed_name(path: str) -> str | None:
    """The path within site-packages, for a file of an installed library."""
    installed = _INSTALLED.search(path.replace("\\", "/"))
    return installed[1] if installed else None


@cache
def owner(path: str) -> Owner:
    if name := installed_name(path):
        return Owner.RUNTIME if _RUNTIME_PACKAGE.match(name) else Owner.LIBRARY
    path = path.replace("\\", "/")
    if _RUNTIME.search(path):
        return Owner.RUNTIME
    return Owner.LIBRARY if _GENERATED_FILE.search(path) else Owner.USER
