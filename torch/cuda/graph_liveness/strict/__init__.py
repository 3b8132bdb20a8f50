"""The layer that guards the modules and optimizers of a strict graph."""

from collections.abc import Callable

from .. import _layers, _tracker
from . import _kinds


__all__: list[str] = []


def _follow(tracker: _tracker.Tracker) -> Callable[[_tracker.Tracker], None] | None:
    if "strict" not in tracker.mode:
        return None
    from ._capture import begin  # It needs torch.nn.

    return begin(tracker)


_tracker.followers.append(_follow)
_layers.mode_words.add("strict")
for _it in vars(_kinds).values():
    if isinstance(_it, _kinds.Diagnosis):
        _layers.events_by_kind[_it.kind] = "Change"
