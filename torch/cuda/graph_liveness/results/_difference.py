"""Says where a replay's tensor differs from the reference's, and by how much."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from .._text import format_list
from ._memory import Span
from ._subject import is_inexact, Subject, Window


_MOST_RUNS = 4
_MOST_VALUES = 3

HINTS = {
    "only-replay-wrote": (
        "The graph writes where the eager path does not. If that is a spare row for "
        "padding, or scratch, pass it as ignore= and run again: a real fault may come "
        "later. If it is live, point each lane of padding at a spare row before every "
        "replay, or reset what idle lanes advance."
    ),
    "only-reference-wrote": (
        "The graph lacks a write of the eager path. The capture may have taken another "
        "branch, a kernel may have been launched on another stream, or the step does "
        "this on the host. Put that work into the graph, or do it beside each replay. "
        "If the graph does write there, it wrote the old values: see check_against()."
    ),
    "values": (
        "Run this again with TORCH_CUDA_GRAPH_LIVENESS=step, which names the first op "
        "that differs. A kernel that was launched on another stream is missing from "
        "the graph: assert_graph_safe() tests for that. check_against(step) finds a "
        "frozen number or address. Otherwise the graph holds other code than the "
        "reference, or reads padding or a copy that is stale."
    ),
    "rebound": (
        "The eager path assigns a new tensor here, and a replay runs no Python. Write "
        "into one lasting tensor, as in self.h.copy_(f(self.h)), and capture that. If "
        "the step does, call check_against(step) to find what else has changed."
    ),
    "gradient": (
        "A capture that finds no .grad overwrites it at each replay. If gradients must "
        "add up, give the weights zeroed ones before the capture, and if not, call "
        "zero_grad() in the reference. Otherwise call check_against(step) to find what "
        "has changed."
    ),
    "shape": (
        "If the batch is padded, pass only its real rows, as in out[:n]. Otherwise the "
        "shape was frozen at the capture, so capture a graph for each shape."
    ),
    "unsteady": (
        "Replays from one state disagree with each other. Look for a buffer that is "
        "cleared outside the graph, lanes that write to one place, or streams that do "
        "not wait for each other. If that is meant, pass ignore=, or rtol= and atol=."
    ),
}


def format_layout(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _format_number(value: complex, dtype: torch.dtype) -> str:
    return f"{value:.7g}" if is_inexact(dtype) else f"{value.real:.0f}"


class _Indices:
    """Those of one dimension, as a few runs or else as the range that holds them."""

    def __init__(self) -> None:
        self.runs: list[tuple[int, int]] = []
        self.is_complete = True

    def add(self, indices: torch.Tensor) -> None:
        found = indices.unique()
        breaks = (found.diff() > 1).nonzero()[:, 0]
        if len(breaks) >= _MOST_RUNS:
            breaks, self.is_complete = breaks[:0], False
        firsts = torch.cat([found[:1], found[breaks + 1]]).tolist()
        lasts = torch.cat([found[breaks], found[-1:]]).tolist()
        runs: list[tuple[int, int]] = []
        for first, last in sorted([*self.runs, *zip(firsts, lasts)]):
            if runs and first <= runs[-1][1] + 1:
                runs[-1] = runs[-1][0], max(runs[-1][1], last)
            else:
                runs.append((first, last))
        self.is_complete &= len(runs) <= _MOST_RUNS
        self.runs = runs if self.is_complete else [(runs[0][0], runs[-1][1])]

    def is_all(self, size: int) -> bool:
        return self.runs == [(0, size - 1)]

    def as_words(self, noun: str) -> str:
        parts = [str(a) if a == b else f"{a} to {b}" for a, b in self.runs]
        plural = "s" * (self.runs[0][0] != self.runs[-1][1])
        return f"{noun}{plural} {', '.join(parts)}"

    def as_slice(self) -> str:
        parts = [str(a) if a == b else f"{a}:{b + 1}" for a, b in self.runs]
        return parts[0] if len(parts) == 1 else f"({', '.join(parts)})"


class Place:
    """Where some elements of one tensor lie."""

    def __init__(self, shape: torch.Size) -> None:
        self._shape, self.count = shape, 0
        self._dims = [_Indices() for _ in shape]

    def add(self, indices: Sequence[torch.Tensor], count: int) -> None:
        """It takes one tensor for each dimension."""
        self.count += count
        for dim, its in zip(self._dims, indices if count else ()):
            dim.add(its)

    def describe(self, name: str) -> str:
        shape, dims = self._shape, self._dims
        if self.count == shape.numel():
            return f"all of {name}" if self.count > 1 else name
        is_all = [dim.is_all(size) for dim, size in zip(dims, shape)]
        some = "" if all(it.is_complete for it in dims) else "parts of "
        if all(is_all):
            return f"{'most' if 2 * self.count > shape.numel() else 'parts'} of {name}"
        if all(is_all[1:]):
            noun = "row" if len(shape) > 1 else "element"
            return f"{some}{dims[0].as_words(noun)} of {name}"
        slices = (":" if whole else dim.as_slice() for dim, whole in zip(dims, is_all))
        return f"{some}[{', '.join(slices)}] of {name}"


class Difference:
    """Of the last replay. `is_over` marks the elements to count."""

    def __init__(
        self, subject: Subject, is_over: Callable[[Window], torch.Tensor]
    ) -> None:
        self._subject = subject
        self._places = [Place(subject.tensor.shape) for _ in range(3)]
        # The differing element with the lowest address.
        self.first = subject.span._replace(size=0)
        # Each is the distance, the position, the replay's value and the reference's.
        self._largest: list[tuple[float, int, complex, complex]] = []
        for it in subject.windows():
            over = is_over(it)
            only_replay = over & ~it.reference_wrote & subject.is_state
            only_reference = over & it.reference_wrote & ~it.replay_wrote
            parts = only_replay, only_reference, over & ~only_replay & ~only_reference
            for place, marked in zip(self._places, parts):
                positions = marked.nonzero()[:, 0] + it.start
                place.add(subject.indices(positions), len(positions))
            self._note_largest(it, at := over.nonzero()[:, 0])
            if len(at) and not self.first.size:
                index = [*map(int, subject.indices(at[0] + it.start))]
                self.first = Span.of(subject.tensor[tuple(index)])

    def _note_largest(self, window: Window, at: torch.Tensor) -> None:
        actual, expected = window.actual[at], window.expected[at]
        distance = (actual - expected).abs().nan_to_num(torch.inf, torch.inf)
        top = distance.argsort(descending=True, stable=True)[:_MOST_VALUES]
        columns = distance, at + window.start, actual, expected
        self._largest += zip(*(it[top].tolist() for it in columns))
        self._largest = sorted(self._largest, key=lambda it: -it[0])[:_MOST_VALUES]

    def cause(self) -> str:
        only_replay, only_reference, both = (it.count for it in self._places)
        if not self._subject.is_state:
            return "rebound" if self._subject.path is None else "values"
        if only_replay > both + only_reference:
            return "only-replay-wrote"
        return "values" if both or only_replay else "only-reference-wrote"

    def problem(self, name: str) -> str:
        """It completes the name. The report puts each sentence on its own line."""
        tensor, count = self._subject.tensor, sum(it.count for it in self._places)
        sentences = [
            f"({format_layout(tensor)}) differs in {count} of {tensor.numel()} "
            f"element(s), by up to {self._largest[0][0]:.4g}"
        ]
        wordings = (
            "The replay changed {}, and the reference did not",
            "The reference changed {}, and the replay did not"
            if self._subject.is_state
            else "The replay did not change {}",
            "The two left different values in {}",
        )
        for place, wording in zip(self._places, wordings):
            if place.count:
                sentences.append(wording.format(place.describe(name)))
        positions = torch.tensor([it[1] for it in self._largest], device="cpu")
        indices = zip(*(it.tolist() for it in self._subject.indices(positions)))
        places = format_list([str(list(it)) for it in indices])
        actual, expected = (
            ", ".join(_format_number(it[side], tensor.dtype) for it in self._largest)
            for side in (2, 3)
        )
        where = f"At {places} the" if places else "The"
        sentences.append(f"{where} replay left {actual} and the reference {expected}")
        return ". ".join(sentences)
