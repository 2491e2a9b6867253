"""The checker's rules, one a module, each named after the kind of finding that it makes."""

from __future__ import annotations

from collections.abc import Callable

from opscope.capture.hooks.calls import Call, Operator, Screen
from opscope.check.tools import Tools

Stage = Callable[[Call], None]
Stages = tuple[Stage | None, Stage | None]

EXPORT = "resolve_neg"  # the last operator of `tolist()`, `numpy()` and printing


class Rule:
    follows_data = False  # it must see every operator, even those that it will not blame
    node_begins: Callable[[], None] | None = None  # before each node of a backward pass

    def __init__(self, tools: Tools) -> None:
        self.tools, self.contents, self.journal = tools, tools.contents, tools.journal

    def stages(self, operator: Operator) -> Stages:
        """What to run before this operator, and after it. It is asked once an operator."""
        raise NotImplementedError

    def screen(self, operator: Operator) -> Screen:
        """The tests after which an ATen operator needs neither of its stages.

        One that fails them gets only the second. A rule also calls `source.attend` for the
        storages that it follows.
        """
        return Screen.NOTHING

    def activate(self, on: bool) -> None:
        """Checking starts or stops, as it does between chosen steps."""

    def finish(self) -> None:
        """The recording is about to end."""


def cause_of(kind: str, call: Call, *more: object) -> tuple[object, ...]:
    """A custom operator's fault is one cause wherever it is called. Other faults are a line's."""
    return kind, call.operator.name, 0 if call.operator.custom else call.site, *more


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These move or pick elements, by name with any underscores at the ends removed.
_MOVES = names("""
    to_copy copy clone cat concat concatenate stack hstack vstack dstack column_stack chunk_cat
    foreach_copy index unsafe_index index_select gather take take_along_dim masked_select embedding
    where masked_fill masked_scatter index_put index_put_impl unsafe_index_put index_copy index_fill
    scatter put slice_scatter select_scatter diagonal_scatter as_strided_scatter fill_diagonal tril
    triu diag diag_embed flip fliplr flipud roll rot90 repeat tile repeat_interleave pad
    constant_pad_nd pad_sequence pack_padded_sequence pixel_shuffle pixel_unshuffle channel_shuffle
    pin_memory lazy_clone fill zero bernoulli uniform normal_functional complex
""")


def moves_elements(operator: Operator) -> bool:
    name = operator.short_name.strip("_")
    return operator.views or name in _MOVES or name.endswith("_copy")
