"""Without the checker: note that the program reads NaNs from a model that holds them too.

A NaN alone proves nothing, as a gradient's norm under loss scaling or an undefined metric shows.
So the weights are looked at, but only after such a read, and ever less often.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from opscope.capture.fallback.blocks import plain_storage
from opscope.capture.live_objects import instances
from opscope.capture.session import Session
from opscope.capture.tensors import tensors_in
from opscope.log.notes.checks import NanRead

_MOST_TENSORS = 64  # only the smallest are searched, since a NaN in the loss reaches them all
_LONGEST_SCALING = 16  # NaN reads in a row. Loss scaling skips fewer steps to find its scale.


def attach(session: Session) -> None:
    if session.engine_name == "native":
        reads = _Reads(session)
        session.requests["number_read"] = reads.on_read
        session.on_stop.append(reads.finish)


@dataclass
class _Site:
    total: int = 0
    in_a_row: int = 0
    first_step: int = 0  # of those in a row
    noted: bool = False
    weight: tuple[StorageWeakRef, torch.dtype] | None = None  # one that holds NaN


class _Reads:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._sites: dict[int, _Site] = {}
        self._awaits_step: int | None = None

    def on_read(self) -> None:
        """See native/nan_reads.h."""
        native: Any = self._session.engine
        number, nan = native.last_number_read()
        if not self._sites:
            self._session.on_step.append(self._after_step)
        site = self._sites.setdefault(number, _Site())
        if not nan:
            site.in_a_row = 0
            self._withdraw(number)
            return
        site.first_step = site.first_step if site.in_a_row else self._session.step
        site.total, site.in_a_row = site.total + 1, site.in_a_row + 1
        if site.total.bit_count() == 1 or site.in_a_row in (_LONGEST_SCALING, 2 * _LONGEST_SCALING):
            self._awaits_step = number  # a loss may be read before its step spoils the weights
            self._look(number)

    def _after_step(self) -> None:
        number, self._awaits_step = self._awaits_step, None
        if number is not None and self._sites[number].in_a_row:
            self._look(number)

    def _look(self, number: int) -> None:
        if any(site.noted for site in self._sites.values()):
            return
        site = self._sites[number]
        with self._session.muted():
            weights, spoiled = _weights(), ""
            if (weight := _first_with_nan(weights)) is not None:
                spoiled = "weights"
                site.weight = StorageWeakRef(weight.untyped_storage()), weight.dtype
            elif site.in_a_row >= _LONGEST_SCALING:
                gradients = (each.grad for each in weights)
                spoiled = "" if _first_with_nan(gradients) is None else "gradients"
        if spoiled:
            site.noted = True
            self._session.write_note(NanRead(site.first_step, spoiled), number)

    def _withdraw(self, number: int) -> None:
        site = self._sites[number]
        if site.noted:
            site.noted, site.weight = False, None
            self._session.write_note(NanRead(site.first_step, ""), number)

    def finish(self) -> None:
        """The program may have gone back to a checkpoint, and never read at that line again."""
        for number, site in self._sites.items():
            storage = site.weight and torch.UntypedStorage._new_with_weak_ptr(site.weight[0].cdata)
            if site.weight and storage is not None and storage.nbytes():
                with self._session.muted():
                    values = torch.empty(0, dtype=site.weight[1], device=storage.device)
                    restored = not values.set_(storage).isnan().any()
                if restored:
                    self._withdraw(number)


def _weights() -> list[torch.Tensor]:
    """Those of the optimizers, or of a program that has none."""
    kinds = torch.optim.Optimizer, torch.nn.Parameter
    found = instances(kinds)
    groups = [group for item in found for group in vars(item).get("param_groups", ())]
    weights = [weight for group in groups for weight in group["params"]]
    return weights or [item for item in found if torch.is_tensor(item) and item.grad is not None]


def _first_with_nan(values: Iterable[Any]) -> torch.Tensor | None:
    tensors = [
        tensor
        for tensor in tensors_in(list(values))
        if (storage := plain_storage(tensor)) is not None
        and storage.nbytes()
        and not tensor.is_meta
    ]
    smallest = sorted(tensors, key=torch.Tensor.numel)[:_MOST_TENSORS]
    return next((tensor for tensor in smallest if tensor.detach().isnan().any()), None)
