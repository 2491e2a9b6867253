"""Show what can be recorded on this machine, and why not the rest."""

from __future__ import annotations

import argparse
import platform
from importlib.util import find_spec
from typing import Any

import opscope


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the table as JSON")


def run(args: argparse.Namespace) -> int:
    from opscope.report.doctor import print_doctor
    from opscope.report.json import to_json

    result: dict[str, Any] = {
        "opscope": opscope.__version__,
        "python": platform.python_version(),
        "torch": None,
        "engine": None,
        "features": [],
    }
    if find_spec("torch"):
        import torch

        from opscope.capture import devices, engine

        loaded = engine.load()
        features = loaded.features + devices.features()
        result |= {"torch": str(torch.__version__), "engine": loaded.name, "features": features}
    if args.json:
        print(to_json(result))
    else:
        print_doctor(result)
    return 0
