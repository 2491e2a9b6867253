"""`fit` on a device, against torch's own allocator."""

import pytest


@pytest.mark.parametrize("settings", ["", "expandable_segments:True"])
def test_reserved_memory_and_the_largest_size_are_the_allocators(gpu, tmp_path, settings):
    facts = gpu.run("cuda_sizes.py", tmp_path, PYTORCH_CUDA_ALLOC_CONF=settings)
    *reserved, at_largest, beyond = facts["reserved"]
    key = "peak_reserved_expandable_bytes" if settings else "peak_reserved_bytes"
    predicted = {row["size"]: row[key] for row in facts["answer"]["predictions"]}
    assert [predicted[size] for size in (300, 5000, 20000)] == pytest.approx(reserved, rel=0.02)
    assert at_largest and not beyond
