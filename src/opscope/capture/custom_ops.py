"""Keep Python custom operators in sight of the native engine.

From torch 2.14, `torch.library.custom_op` takes a shortcut past the dispatcher's callbacks. It is
switched off for as long as anything observes operators.
"""

from __future__ import annotations

import weakref
from typing import Any

from torch._ops import OpOverload

from opscope.capture.faults import contained

_SWITCH = "_enable_pyobj_dispatch"
_set_shortcut: Any = getattr(OpOverload, _SWITCH, None)
_observers: set[str] = set()
_denied: weakref.WeakSet[OpOverload[Any, Any]] = weakref.WeakSet()


@contained
def observe(observer: str, on: bool) -> None:
    if not _set_shortcut:
        return
    before = bool(_observers)
    (_observers.add if on else _observers.discard)(observer)
    if _observers and not before:
        from torch._library.custom_ops import OPDEFS

        setattr(OpOverload, _SWITCH, _deny)
        for definition in list(OPDEFS.values()):
            if definition._opoverload._is_pyobj_dispatcher_enabled():
                _deny(definition._opoverload)
    elif before and not _observers:
        setattr(OpOverload, _SWITCH, _set_shortcut)
        while _denied:
            _set_shortcut(_denied.pop(), True)


def _deny(operator: Any, enabled: bool = True) -> None:
    _set_shortcut(operator, False)
    (_denied.add if enabled else _denied.discard)(operator)
