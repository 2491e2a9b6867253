"""Check PyTorch's own OpInfo samples, CPU float32, forward and backward. Prints the findings.

usage: opinfo_sweep.py [EVERY [ENGINE]]   EVERY=1 takes each operator, and 20 each twentieth
"""

import contextlib
import json
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

import opscope

RULES = [
    "undeclared_write",
    "undeclared_alias",
    "overlap",
    "out_of_bounds",
    "saved_tensor_modified",
]


def run(info, sample):
    result = info.op(sample.input, *sample.args, **sample.kwargs)
    leaves = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
    if graded := [leaf for leaf in leaves if leaf.requires_grad and leaf.layout == torch.strided]:
        torch.autograd.backward(graded, [torch.ones_like(leaf) for leaf in graded])
    with torch.no_grad():
        if info.supports_out and isinstance(result, torch.Tensor) and "out" not in sample.kwargs:
            with contextlib.suppress(RuntimeError, TypeError):
                info.op(sample.input, *sample.args, **sample.kwargs, out=torch.zeros_like(result))
        if info.inplace_variant and not sample.broadcasts_input:
            info.inplace_variant(sample.input.clone(), *sample.args, **sample.kwargs)


def main(every=1, engine="native"):
    warnings.simplefilter("ignore")
    infos = [info for info in op_db if torch.float32 in info.supported_dtypes("cpu")][:: int(every)]
    ran = raised = 0
    with tempfile.TemporaryDirectory() as folder:
        recording = Path(folder, "run")
        with opscope.record(recording, check=RULES, engine=engine):
            for info in infos:
                graded = torch.float32 in info.supported_backward_dtypes("cpu")
                graded &= info.supports_autograd
                for sample in info.sample_inputs("cpu", torch.float32, requires_grad=graded):
                    ran += 1
                    try:
                        run(info, sample)
                    except (RuntimeError, TypeError, AttributeError, AssertionError):
                        raised += 1  # not every sample suits backward or the in-place variant
            canary = torch.ones(3, 3)  # shows that the checker was still at work at the end
            canary[:, 1:].add_(canary[:, :-1])
        report = opscope.load(recording).report()
    *findings, canary = [f"{f.kind}: {f.message}" for f in report.findings if f.kind in RULES]
    assert canary.startswith("overlap: aten::add_")
    summary = {"operators": len(infos), "samples": ran, "raised": raised, "findings": findings}
    print(json.dumps({**summary, "caveats": report.caveats}, indent=1))
    return 1 if findings else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
