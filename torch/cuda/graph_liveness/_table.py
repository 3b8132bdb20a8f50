from __future__ import annotations

import os

from ._findings import CoverageGap, ExternalInput
from ._frames import own_frame
from ._graph_text import format_gaps
from ._text import format_size, format_tensor, is_view, printable, short_symbol


_HEADINGS = "name|state|size|tensor|device|address|first used by|at"


def _row(found: ExternalInput) -> tuple[str, ...]:
    use = found.uses[0]
    frame = own_frame(use.stacks.python)
    cells = (
        found.name,
        "alive" if found.alive else "DEAD",
        format_size(found.size),
        format_tensor(found) + " view" * is_view(found),
        found.device,
        f"{found.address:#x}",
        use.op or short_symbol(use.kernel),
        f"{os.path.basename(frame.file)}:{frame.line}" if frame else "",
    )
    return tuple(printable(cell) or "-" for cell in cells)


class ExternalInputs(list[ExternalInput]):
    r"""A list of :class:`ExternalInput` by first use, which prints as a table.

    Attributes:
        gaps (tuple of :class:`CoverageGap`): where the list may lack an input.
    """

    gaps: tuple[CoverageGap, ...] = ()

    def __repr__(self) -> str:
        rows = [_HEADINGS.split("|"), *map(_row, self)]
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        dead = sum(not found.alive for found in self)
        total = format_size(sum(found.size for found in self))
        lines.append(f"{len(self)} input(s), {total}, {dead} dead")
        return "\n".join(lines + format_gaps(self.gaps))
