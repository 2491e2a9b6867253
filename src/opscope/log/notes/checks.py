"""The checker's rules, and the notes in which it and watch log their evidence.

The rules are declared here, apart from their code in `check/rules/`, because a report is read
without torch.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, ClassVar

from opscope.log.notes import SiteRef


@dataclass(frozen=True)
class Kind:
    """A kind of finding."""

    remedy: str
    remedies: dict[str, str] = field(default_factory=dict)  # for the varieties that need their own
    by_line: bool = False  # a line is one cause, whichever operator met the data


# Each is applied by the module of its name. A fault can break several rules, and is reported in
# this order: the one that explains it first.
RULES = {
    "out_of_bounds": Kind(
        "Check the kernel's last tile, its element size and its index arithmetic.",
        {"view": "Make the kernel honour the view's size and strides, or pass it a copy."},
    ),
    "undeclared_write": Kind(
        "Work on a clone, or declare the write: `Tensor(a!)` or `mutates_args`."
    ),
    "overlap": Kind(
        "Clone the source first, or write the result to separate memory.",
        {
            "outputs": "Give each output memory of its own: check the offsets that cut them.",
            "expanded": "Give each element its own memory first, with `clone()` or `repeat()`.",
            "same": "Start from a `clone()`: `detach()` and `.data` share their memory.",
        },
    ),
    "undeclared_alias": Kind(
        "Return a clone, or declare the alias in the schema with `Tensor(a)`.",
        {"older": "Allocate the result in each call, or take the buffer as `out`."},
    ),
    "uninitialized_read": Kind(
        "Initialize the tensor before it is used, or allocate it with `zeros`.",
        {"partly": "Write every element, or read only the part that was written."},
        by_line=True,
    ),
    "saved_tensor_modified": Kind(
        "Change a copy, or change the tensor only after `backward()`.", by_line=True
    ),
    "nonfinite": Kind(
        "Keep the operator's inputs in its domain: clamp, mask or use a wider type.",
        {
            "backward": "Keep the input off the singular point beforehand, as in"
            " `sqrt(x + eps)`: masking the result does not protect the gradient.",
            "diverged": "Its inputs were already huge, so look earlier: if training diverged,"
            " lower the learning rate or clip the gradients.",
            "data": "Drop or impute such values before they are used. Multiplying by a mask"
            " leaves a NaN, and masking a result does not protect its gradient.",
            "checkpoint": "The weights were spoiled before they were loaded: use an earlier"
            " checkpoint.",
            "compiled": "Run with TORCH_COMPILE_DISABLE=1 to find the statement. If the NaN is"
            " then gone, the compiler's kernels made it.",
            "unchecked": "Run again with `opscope run --check` to find the line that made it.",
        },
        by_line=True,
    ),
    "dataset_modified": Kind(
        "Copy the sample before you change it, with `clone()` or `copy()`: indexing and"
        " `from_numpy` give views of the data set's own memory.",
        by_line=True,
    ),
}
WATCH = {
    "watch_changed": Kind(
        "If the change is not meant, look for a stray pointer or shared memory there.",
        {"declared": "If the change is not meant, give that operator a copy."},
    )
}


@dataclass
class Place:
    """Either a site, or a file and a line."""

    role: str
    site: SiteRef = 0
    inside: bool = False  # in backward, the site's running line and not its forward one
    serial: int = 0  # of the block that was allocated there
    file: str = ""
    line: int = 0


@dataclass
class Scope:
    """What the checker was asked to do."""

    KIND: ClassVar[str] = "check_scope"
    rules: list[str]
    ops: list[str]
    steps: str | None


@dataclass
class Fault:
    """One cause. A later note with the same `cause` replaces it."""

    KIND: ClassVar[str] = "check"
    cause: int  # a number within the process
    problem: str  # the kind, then maybe a dot and its variety
    severity: str
    op: str | None
    message: str
    places: list[Place]  # best first
    evidence: dict[str, Any]
    step: int
    batch: str = ""  # if it arrived from another process, the `batch` of that one's `Sent`


@dataclass
class Withdrawn:
    """The program went on to show that a cause was harmless. A later `Fault` brings it back."""

    KIND: ClassVar[str] = "check_withdrawn"
    cause: int


@dataclass
class Counts:
    """Written at the end, for the causes that recurred."""

    KIND: ClassVar[str] = "check_counts"
    counts: list[tuple[int, int]]  # a cause, and how often


@dataclass
class Sent:
    """A loader's worker sent a batch that is not finite. Only the receiver can tell the harm."""

    KIND: ClassVar[str] = "check_sent"
    batch: str  # the tensor's type and shape, and a hash of its contents
    problem: str
    op: str | None
    origin: str  # the first half of a message
    places: list[Place]
    evidence: dict[str, Any]


@dataclass
class NanRead:
    """With or without the checker: the program read a NaN as a number, at the note's site."""

    KIND: ClassVar[str] = "nan_read"
    step: int  # how many had ended, at the first of the NaNs that were read there in a row
    spoiled: str  # "weights" or "gradients", which hold NaN too; empty once that has passed
