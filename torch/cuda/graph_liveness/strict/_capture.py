"""Opens the log of a strict capture, and makes guards from it at the end."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from .._native import native
from .._tracker import Tracker
from .._weak import WeakTable
from ._guard import Guards
from ._module_log import ModuleLog
from ._optimizers import guard_optimizer


# The values of Event, in CallLog.h.
_CALL, _ASSIGN, _STEP = range(3)
_SETTERS = "__setattr__", "add_module", "register_buffer", "register_parameter", "train"
_followed: WeakTable[object, None] = WeakTable()


def begin(tracker: Tracker) -> Callable[[Tracker], None]:
    for event, names in (_CALL, ("__call__", "_call_impl")), (_ASSIGN, _SETTERS):
        for name in names:
            native().report_calls_of(getattr(torch.nn.Module, name), event)
    classes: list[Any] = [torch.optim.Optimizer]
    for cls in classes:
        classes += type.__subclasses__(cls)
        # An optimizer that the program never uses may have anything by that name.
        if callable(step := cls.step) and step not in _followed:
            native().report_calls_of(inspect.unwrap(step), _STEP)
            if inspect.isfunction(step):
                _followed[step] = None
    return functools.partial(_end, native().open_log(tracker.handler))


def _end(log: Any, tracker: Tracker) -> None:
    log.close()
    if log.ran_compiled_code:
        what = "changes to the modules that torch.compile has traced"
        tracker.checker.add_gap("compiled-code", what)
    seen = ModuleLog(log, tracker)
    guards = [*seen.guard_flags(), *seen.guard_tensors(), *seen.guard_children()]
    for step in log.steps.values():
        guards += guard_optimizer(log, tracker.checker.made, *step)
    log.set_guards(Guards(guards), [(it.owner, it.path, it.then) for it in guards])
