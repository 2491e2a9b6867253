from opscope.analysis.options import Options
from opscope.analysis.summary import summarise
from opscope.formats.registry import read


def test_storages_are_followed_through_operators_and_marked_approximate(test_device, tmp_path):
    facts = test_device.run("other_device.py", tmp_path)
    assert facts["streams"] == [["toy:0", 0]] * 2  # as a hook saw them, with each engine
    for engine in ("native", "python"):
        trace = read(tmp_path / engine)
        device = summarise(trace, Options()).devices["toy:0"]
        assert device.approximate and device.peak_reserved_bytes is None
        assert device.peak_allocated_bytes == facts["peak"]
        assert device.final_allocated_bytes == 0
        assert (trace.blocks.device == trace.strings.find("toy:0")).sum() == facts["allocations"]
