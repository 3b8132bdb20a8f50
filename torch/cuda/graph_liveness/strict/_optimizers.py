"""Guards on an optimizer that stepped in a strict capture."""

from collections.abc import Iterator
from typing import Any

from .._native import native
from . import _kinds as kinds
from ._guard import address_in, describe, Failure, Guard, parts_of


# They choose among ways to compute the same step.
_IMPLEMENTATION = {"capturable", "differentiable", "foreach", "fused"}


class _Setting(Guard):
    def failures(self, owner: Any, now: Any) -> Iterator[Failure]:
        address = address_in(self.then)
        what = kinds.REPLACED_STATE if address else kinds.HYPERPARAMETER
        yield self.changed(what if self.path[-1] else kinds.GROUPS, now, address)


class _State(Guard):
    is_excusable = False
    # By the name of each tensor, since nothing may refer to a parameter.
    addresses: dict[str, int]
    # What was wrong with the capture itself.
    faults: list[Failure]

    def failures(self, owner: Any, now: Any) -> Iterator[Failure]:
        yield from self.faults
        tensors = {name: it for name, _, _, it in _state_of(owner)}
        for name, old in self.addresses.items():
            new = tensors.get(name)
            if old not in (native().data_address(it) for _, it in parts_of(new)):
                text = "gone" if new is None else describe(native().freeze(new))
                problem = f"was the tensor at {old:#x} and is {text}"
                yield kinds.REPLACED_STATE, name, problem, old


def _state_of(optimizer: Any) -> Iterator[tuple[str, int, Any, Any]]:
    """Each entry's name, the id of its parameter, its key and its value."""
    states = {id(it): state for it, state in [*optimizer.state.items()]}
    for g, group in enumerate(optimizer.param_groups):
        for p, parameter in enumerate(group["params"]):
            name = f"{type(optimizer).__name__}.param_groups[{g}].params[{p}]"
            state = states.get(id(parameter))
            for key, value in [*state.items()] if isinstance(state, dict) else ():
                yield f"{name}.{key}", id(parameter), key, value


def _counted(name: str, old: Any, new: Any) -> list[Failure]:
    """A count that is missing before the first step stands for 0."""
    is_number = all(type(it) in (int, float) for it in (old or 0, new))
    if not is_number or not (new == 1 if old is None else abs(new - old) > 0):
        return []
    problem = f"became {describe(new)} in the captured step, and no replay changes it"
    return [(kinds.HOST_COUNTER, name, problem, 0)]


def guard_optimizer(
    log: Any, made: Any, owner: Any, had_gradients: Any, before: Any, after: Any
) -> Iterator[Guard]:
    """The last four are an entry of the log's `steps`."""
    if (optimizer := owner()) is None or not isinstance(before.get("state"), dict):
        return
    kind, faults = type(optimizer).__name__, []
    # Schedulers and programs keep notes of their own in a group.
    settings = getattr(optimizer, "defaults", {}).keys() - _IMPLEMENTATION
    groups = zip(optimizer.param_groups, before["param_groups"], after["param_groups"])
    counts: dict[int, bool] = {}
    for g, (group, old, new) in enumerate(groups):
        # A closure makes the gradients after the step has begun.
        if g not in had_gradients and all(it.grad is None for it in group["params"]):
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
    size = len(before["param_groups"])
    yield _Setting(optimizer, f"len({kind}.param_groups)", ("param_groups", None), size)
    for key in (key for key in after if type(after[key]) is int):
        faults += _counted(f"{kind}.{key}", before.get(key), after[key])
    for key, new in after["state"].items():
        faults += _counted(f"{kind}.state[{key!r}]", before["state"].get(key), new)
    addresses = {}
    for name, at, key, value in _state_of(optimizer):
        old, new = (it["state"].get(at, {}).get(key) for it in (before, after))
        parts = [it for _, it in parts_of(value)]
        if used := [it for it in parts if log.first_use(it)]:
            addresses[name] = native().data_address(used[0])
        elif old is None and any(map(made, parts)):
            problem = "was first created in the capture, so each replay resets it"
            faults.append((kinds.NEW_STATE, name, problem, 0))
        elif counts.get(at):
            faults += _counted(name, old, new)
    # No value equals NaN, so a guard with faults is always asked.
    then = float("nan") if faults else native().freeze(optimizer.state)
    state = _State(optimizer, "", ("state",), then)
    state.addresses, state.faults = addresses, faults
    yield state
