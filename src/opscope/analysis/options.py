"""The thresholds of the analyses, and the findings to leave out."""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta, Struct


class Suppression(Struct, frozen=True, forbid_unknown_fields=True):
    kind: str = "*"
    location: str = "*"  # FILE or FILE:LINE, where FILE is a glob for the end of the path
    reason: str = ""


class Options(Struct, kw_only=True, frozen=True, forbid_unknown_fields=True):
    """Each is a key of `[tool.opscope]` and a flag. docs/configuration.md describes them."""

    min_saving: Annotated[float, Meta(ge=0, le=1)] = 0.02
    idle_ops: Annotated[int, Meta(ge=1)] = 3000
    leak_min_steps: Annotated[int, Meta(ge=2)] = 4
    leak_min_bytes: Annotated[int, Meta(ge=0)] = 1024
    leak_marks: Annotated[tuple[str, ...], Meta(max_length=3)] = ()
    pinned_view_ratio: Annotated[float, Meta(gt=1)] = 4.0
    pinned_view_min_bytes: Annotated[int, Meta(ge=0)] = 2**20
    fragmentation_min_share: Annotated[float, Meta(ge=0, le=1)] = 0.2
    suppress: tuple[Suppression, ...] = ()
