"""Read in this process, as `opscope report` does: a new one for each file would be slow."""

from opscope.analysis.options import Options
from opscope.analysis.summary import summarise
from opscope.formats.registry import read


def summary(path):
    return summarise(read(path), Options())


def peaks(path):
    return {name: device.peak_allocated_bytes for name, device in summary(path).devices.items()}


def texts(trace, column):
    return [trace.strings[index] for index in column]


def contents(path):
    """Everything in the trace, with what its columns refer to spelled out."""
    trace = read(path)
    found = {"complete": trace.complete, "caveats": trace.caveats}
    for name, table in trace.tables().items():
        for key, values in table.columns().items():
            pool = table.__dataclass_fields__[key].metadata["refers"]
            spelled = pool in ("strings", "sites", "layouts")
            found[name, key] = (
                [getattr(trace, pool)[v] for v in values] if spelled else list(values)
            )
    return found
