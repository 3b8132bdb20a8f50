"""Gives a graph's inputs the names that modules and optimizers have for them."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TYPE_CHECKING, TypeAlias

import torch

from .. import _reporter
from .._findings import ExternalInput, is_memory
from .._native import native
from .._weak import WeakTable


if TYPE_CHECKING:
    from .._bindings import GraphChecker

Owner: TypeAlias = "torch.nn.Module | torch.optim.Optimizer"

_registered: WeakTable[Owner, None] = WeakTable()
# A graph with fewer inputs than one for so many names is a piece of that model.
_NAMES_PER_INPUT = 8


class _Table(NamedTuple):
    names: dict[int, str]
    # By the checker's clock.
    made: int
    # An optimizer's come from these other names, and the ids in each of its groups.
    basis: tuple[list[Mapping[int, str]], list[list[int]]] | None


_tables: WeakTable[Owner, _Table | None] = WeakTable()


def _check_owners(owners: Iterable[object]) -> None:
    for owner in owners:
        if not isinstance(owner, (torch.nn.Module, torch.optim.Optimizer)):
            raise TypeError(
                f"Only a Module or an Optimizer can name tensors, "
                f"but got {type(owner).__name__}."
            )


def name_tensors(*owners: Owner) -> None:
    r"""Name the inputs of all later captures after these modules and optimizers.

    They are not kept alive. A module that is called during a capture, or an optimizer
    that steps in it, names its tensors without this.
    """
    _check_owners(owners)
    for owner in owners:
        _registered[owner], _tables[owner] = None, None


def registered_owners() -> list[Owner]:
    return _registered.alive()


def plain_tensors(
    tensor: torch.Tensor, name: str
) -> Iterator[tuple[torch.Tensor, str]]:
    """A subclass such as DTensor keeps its memory in other tensors."""
    if not hasattr(tensor, "__tensor_flatten__"):
        yield tensor, name
        return
    values = {key: getattr(tensor, key) for key in tensor.__tensor_flatten__()[0]}
    parts = {key: it for key, it in values.items() if isinstance(it, torch.Tensor)}
    for key, part in parts.items():
        yield from plain_tensors(part, f"{name}.{key}" if len(parts) > 1 else name)


def _add_names(names: dict[int, str], tensors: Iterable[tuple[object, str]]) -> None:
    address_of = native().data_address
    for tensor, name in tensors:
        if address := address_of(tensor):
            names.setdefault(address, name)
        elif isinstance(tensor, torch.Tensor):
            for part, part_name in plain_tensors(tensor, name):
                names.setdefault(address_of(part), part_name)
    names.pop(0, None)


def _optimizer_tensors(
    optimizer: torch.optim.Optimizer, known: Mapping[int, str]
) -> Iterator[tuple[object, str]]:
    address_of = native().data_address
    for g, group in enumerate(optimizer.param_groups):
        yield group.get("lr"), f"param_groups[{g}].lr"
        given = group.get("param_names")
        for p, parameter in enumerate(group["params"]):
            address = address_of(parameter) or address_of(
                next(plain_tensors(parameter, ""), [None])[0]
            )
            name = known.get(address) or (
                given[p] if given else f"param_groups[{g}].params[{p}]"
            )
            yield parameter, name
            yield parameter.grad, f"{name}.grad"
            for key, state in optimizer.state.get(parameter, {}).items():
                yield state, f"{name}.{key}"


def _read_names(owner: Owner, others: list[Mapping[int, str]]) -> dict[int, str]:
    names: dict[int, str]
    if isinstance(owner, torch.nn.Module):
        names, wrappers = native().names_by_address(owner)
        _add_names(names, wrappers)
    else:
        names, known = {}, {k: v for it in others[::-1] for k, v in it.items()}
        _add_names(names, _optimizer_tensors(owner, known))
    return names


def _still_fits(table: _Table, owner: Owner, graph: GraphChecker) -> bool:
    count = native().count_inputs_born_after
    if count(graph, table.made):
        return False
    if not isinstance(owner, torch.nn.Module):
        return True
    is_piece = 2 * count(graph, 0) * _NAMES_PER_INPUT < len(table.names)
    return is_piece and bool(native().names_hold(graph, owner, table.names))


def _table_of(
    owner: Owner, others: list[Mapping[int, str]], graph: GraphChecker | None
) -> dict[int, str]:
    """Graphs of one model share a table, so a small piece need not read it all."""
    old, basis = _tables.get(owner), None
    if not isinstance(owner, torch.nn.Module):
        basis = others, [[*map(id, group["params"])] for group in owner.param_groups]
    if old and graph and basis == old.basis and _still_fits(old, owner, graph):
        return old.names
    made, names = native().now(), _read_names(owner, others)
    names = old.names if old and names == old.names else names
    _tables[owner] = _Table(names, made, basis)
    return names


def _names_by_address(
    owners: Iterable[Owner], known: Mapping[int, str], graph: GraphChecker | None = None
) -> Mapping[int, str]:
    tables: list[dict[int, str]] = []
    # An optimizer's names build on those of the modules.
    for owner in sorted(owners, key=lambda it: not isinstance(it, torch.nn.Module)):
        tables.append(_table_of(owner, [*tables, known], graph))
    return ChainMap(*tables)


def _look_up(found: ExternalInput, names: Mapping[int, str]) -> str:
    addresses = [use.address for use in found.uses] + [found.address]
    return next((names[address] for address in addresses if address in names), "")


class Names(_reporter.Names):
    """One graph's names. They are noted early, since a module forgets a dead tensor."""

    def __init__(self) -> None:
        self._at_capture: Mapping[int, str] = {}
        self._by_input: dict[int, str] = {}

    def note_capture(self, owners: list[Owner], graph: GraphChecker) -> None:
        self._at_capture = _names_by_address(owners, {}, graph)

    def learn(self, owners: Iterable[Any], inputs: dict[int, ExternalInput]) -> None:
        _check_owners(owners)
        names = _names_by_address(owners, self._at_capture)
        for key, found in inputs.items():
            # Whatever is at a dead input's address now is another tensor.
            if found.alive and (name := _look_up(found, names)):
                self._by_input[key] = name

    def apply(self, key: int, found: ExternalInput) -> ExternalInput:
        if not is_memory(found):
            return found
        name = self._by_input.get(key) or _look_up(found, self._at_capture)
        if found.name and not name:
            name = self._by_input[key] = found.name
        return found._replace(name=name)
