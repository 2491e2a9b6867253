"""Files from real hardware, against totals that were worked out without opscope."""

import json

from support import SHARED, needs_shared

from opscope.analysis.options import Options
from opscope.analysis.summary import summarise
from opscope.formats.registry import read


@needs_shared
def test_real_files_give_their_known_totals():
    entries = json.loads((SHARED / "corpus/manifest.json").read_text())
    assert entries
    for entry in entries:
        result = summarise(read(SHARED / "corpus" / entry["path"]), Options())
        expected = entry["expect"] | entry.get("not_asserted", {}).get("without_nccl", {})
        peaks = {name: device.peak_allocated_bytes for name, device in result.devices.items()}
        if entry["format"] == "torch-snapshot":  # it does not always say whose devices they are
            peaks = {f"{v}:{name[-1]}": peaks[name] for name in peaks for v in ("cuda", "npu")}
        assert expected.pop("peak_allocated_bytes", {}).items() <= peaks.items(), entry["path"]
        assert {key: getattr(result.counts, key) for key in expected} == expected, entry["path"]
        assert not any(finding.kind == "fragmentation" for finding in result.findings)
