"""Guards on an optimizer that stepped in a strict capture."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any


from . import _kinds as kinds
from ._guard import Failure, Guard, address_in, describe, native
from ._modules import parts_of

# They choose among ways to compute the same step.
_IMPLEMENTATION = {"capturable", "differentiable", "foreach", "fused"}
_Frozen = dict[Any, Any]


class _Setting(Guard):
    def failures(self, owner: Any, now: Any) -> Iterator[Failure]:
        if self.path[-1] is None:
            yield self.changed(kinds.GROUPS, now)
        elif address := address_in(self.then):
            yield self.changed(kinds.REPLACED_STATE, now, address)
        elif describe(now) != "nan" or describe(self.then) != "nan":
            yield self.changed(kinds.HYPERPARAMETER, now)


class _State(Guard):
    is_excusable = False
    # By the name of each tensor, since nothing may refer to a parameter.
    addresses: dict[str, int]

    def failures(self, owner: Any, now: Any) -> Iterator[Failure]:
        tensors = {name: it for name, _, _, it in _state_of(owner, owner.param_groups)}
        for name, old in self.addresses.items():
            new = tensors.get(name)
            if old not in (native().data_address(it) for _, it in parts_of(new)):
                text = "gone" if new is None else describe(native().freeze(new))
                problem = f"was the tensor at {old:#x} and is {text}"
                yield kinds.REPLACED_STATE, name, problem, old


class _FaultsOfCapture(Guard):
    """No value equals its `then`, so it is always asked."""

    is_excusable = False
    found: list[Failure]

    def failures(self, owner: Any, now: Any) -> Iterator[Failure]:
        yield from self.found


def _state_of(optimizer: Any, groups: list[Any]) -> Iterator[tuple[str, int, Any, Any]]:
    """Each entry's name, the id of its parameter, its key and its value."""
    states = {id(it): state for it, state in [*optimizer.state.items()]}
    for g, group in enumerate(groups):
        for p, parameter in enumerate(group["params"]):
            name = f"{type(optimizer).__name__}.param_groups[{g}].params[{p}]"
            if isinstance(state := states.get(id(parameter)), dict):
                yield from (
                    (f"{name}.{k}", id(parameter), k, state[k]) for k in [*state]
                )


def _counted(name: str, old: Any, new: Any) -> list[Failure]:
    """A count that is missing before the first step stands for 0."""
    is_number = all(type(it) in (int, float) for it in (old or 0, new))
    if not is_number or not (new == 1 if old is None else abs(new - old) > 0):
        return []
    problem = f"became {describe(new)} in the captured step, and no replay changes it"
    return [(kinds.HOST_COUNTER, name, problem, 0)]


def guard_optimizer(
    log: Any, owner: Any, had_gradients: list[bool], before: _Frozen, after: _Frozen
) -> Iterator[Guard]:
    if (optimizer := owner()) is None:
        return
    kind, faults = type(optimizer).__name__, []
    # Schedulers and programs keep notes of their own in a group.
    settings = getattr(optimizer, "defaults", {}).keys() - _IMPLEMENTATION
    groups = zip(optimizer.param_groups, before["param_groups"], after["param_groups"])
    counts: dict[int, bool] = {}
    for g, (group, old, new) in enumerate(groups):
        # A closure makes the gradients after the step has begun.
        if not had_gradients[g] and all(it.grad is None for it in group["params"]):
            continue
        if not any(log.first_use(it) for p in group["params"] for _, it in parts_of(p)):
            continue
        # Adagrad always counts, but uses the count only for this decay.
        counts |= dict.fromkeys(map(id, group["params"]), old.get("lr_decay") != 0)
        for key, value in new.items():
            name = f'{kind}.param_groups[{g}]["{key}"]'
            if counted := _counted(name, old.get(key), value):
                faults += counted
            elif key in settings and isinstance(key, str):
                yield _Setting(optimizer, name, ("param_groups", g, key), value)
    if not counts:
        return
    size = len(had_gradients)
    yield _Setting(optimizer, f"len({kind}.param_groups)", ("param_groups", None), size)
    for key in (key for key in after if type(after[key]) is int):
        faults += _counted(f"{kind}.{key}", before.get(key), after[key])
    state = _State(optimizer, "", ("state",), native().freeze(optimizer.state))
    state.addresses = {}
    for name, at, key, value in _state_of(optimizer, optimizer.param_groups):
        old, new = (it["state"].get(at, {}).get(key) for it in (before, after))
        parts = [it for _, it in parts_of(value)]
        if used := [it for it in parts if log.first_use(it)]:
            state.addresses[name] = native().data_address(used[0])
        elif old is None and any(map(log.made, parts)):
            problem = "was first created in the capture, so each replay resets it"
            faults.append((kinds.NEW_STATE, name, problem, 0))
        elif counts.get(at):
            faults += _counted(name, old, new)
    yield state
    if faults:
        guard = _FaultsOfCapture(optimizer, "", (), object())
        guard.found = faults
        yield guard
