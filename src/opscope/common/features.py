"""Feature negotiation: providers say what they offer, and one rule decides what is usable."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

ANY = "all"


@dataclass(frozen=True)
class Feature:
    name: str
    version: str = "1"
    compatibility: str = "1"  # "1": a consumer of an older version can use it
    component: str = ANY
    component_version: str = ANY
    message: str = ""


def negotiate(
    provider: str,
    offered: Iterable[Feature],
    wanted: Mapping[str, str],
    component: str = "opscope",
    component_version: str = "1",
    missing: Mapping[str, str] | None = None,
) -> list[dict[str, Any]]:
    """One row for each wanted feature, given as name: version. `missing` says why one is absent."""
    ours = {
        feature.name: feature  # the last duplicate wins
        for feature in offered
        if feature.component in (ANY, component)
        and feature.component_version in (ANY, component_version)
    }
    rows = []
    for name, version in wanted.items():
        if name in ours:
            usable, reason = _decide(ours[name], version)
        else:
            usable, reason = False, (missing or {}).get(name, "not offered")
        record = asdict(ours.get(name, Feature(name, "", "", "", "")))
        rows.append({"provider": provider, **record, "usable": usable, "reason": reason})
    return rows


def own_features(
    provider: str, descriptions: Mapping[str, str], missing: Mapping[str, str]
) -> list[dict[str, Any]]:
    """The rows for a part of opscope itself, which offers all that is not `missing`."""
    offered = [
        Feature(name, component="opscope", message=message)
        for name, message in descriptions.items()
        if name not in missing
    ]
    return negotiate(provider, offered, dict.fromkeys(descriptions, "1"), missing=missing)


def _decide(feature: Feature, wanted: str) -> tuple[bool, str]:
    have, want = _number(feature.version), _number(wanted)
    if have is None or want is None:
        return False, f"version {feature.version!r} is not a number"
    if have == want:
        return True, "same version"
    if have < want:
        return False, f"version {feature.version} is older than the {wanted} needed"
    if feature.compatibility == "1":
        return True, f"version {feature.version} is newer, and backward compatible"
    return False, f"version {feature.version} is newer than {wanted}, and not backward compatible"


def _number(version: str) -> list[int] | None:
    if not re.fullmatch(r"[0-9]+(\.[0-9]+)*", version):
        return None
    parts = [int(part) for part in version.split(".")]
    while parts and not parts[-1]:
        parts.pop()
    return parts
