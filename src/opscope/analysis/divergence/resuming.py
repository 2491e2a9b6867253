"""Find where in a whole run another one was resumed, by the weights that it loads."""

from __future__ import annotations

import numpy as np

from opscope.analysis.divergence.run import Run, steps_at
from opscope.log.codes import Role
from opscope.trace.table import Column


def loaded_hashes(run: Run) -> Column:
    """Of the tensors that come from outside in the first step."""
    is_loaded = run.is_entry & (run.step == run.step[:1]) & (run.elements > 1) & ~run.is_integer
    return np.unique(run.values.hash[is_loaded])


def step_that_reads(run: Run, hashes: Column) -> int:
    """The step that goes on from the last of those which training first gave, or else 0."""
    _, firsts = np.unique(run.values.hash, return_index=True)
    trained = firsts[run.values.role[firsts] == Role.UPDATE]
    trained = trained[np.isin(run.values.hash[trained], hashes)]
    if not len(trained):
        return 0
    last = int(trained.max())
    readers, _ = run.readers(last)
    # Saving or averaging may read it once more in the step that wrote it.
    steps = steps_at(run.trace, run.process, run.trace.ops.begin_ns[readers])
    return int(run.step[last]) + bool(not readers or (steps > run.step[last]).any())
