"""Tell the user's source files from libraries, by path alone: a trace may come from anywhere."""

from __future__ import annotations

import re
from enum import IntEnum
from functools import cache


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
    r"|/torchinductor_|^<(?:frozen |eval_with_key|built-in)"
    r"|\.(?:cpp|cc|c|h|hpp|cu|so[.\d]*)$|^\?*$"
)


def installed_name(path: str) -> str | None:
    """The path within site-packages, for a file of an installed library."""
    installed = _INSTALLED.search(path.replace("\\", "/"))
    return installed[1] if installed else None


@cache
def owner(path: str) -> Owner:
    if name := installed_name(path):
        return Owner.RUNTIME if _RUNTIME_PACKAGE.match(name) else Owner.LIBRARY
    return Owner.RUNTIME if _RUNTIME.search(path.replace("\\", "/")) else Owner.USER
