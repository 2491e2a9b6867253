"""Results as JSON."""

from __future__ import annotations

import json

import msgspec


def to_json(result: object) -> str:
    # The standard encoder escapes all but ASCII, so a name cannot drive the terminal, and a path
    # that is not valid Unicode survives.
    return json.dumps(msgspec.to_builtins(result, enc_hook=str), indent=2)
