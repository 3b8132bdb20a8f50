"""A gzip file that many processes append to, each with whole members of its own."""

from __future__ import annotations

import gzip
import io
from collections.abc import Iterator
from typing import BinaryIO, TYPE_CHECKING


if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

MAGIC = b"\x1f\x8b"
# Every member that `compress` makes begins so. A reader can thus find the next one
# after a member that was cut short, where gzip itself would give up.
_HEADER = MAGIC + b"\x08\x08\0\0\0\0\0\xfffindings.jsonl\0"


def compress(data: bytes) -> bytes:
    member = io.BytesIO()
    with gzip.GzipFile("findings.jsonl", "wb", 6, member, mtime=0) as file:
        file.write(data)
    return member.getvalue()


class _Part(io.RawIOBase):
    """Ends before the next header. `ahead` holds what was read and not yet given."""

    def __init__(self, file: BinaryIO, ahead: bytearray) -> None:
        self._file, self._ahead, self._is_at_start = file, ahead, True

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer) -> int:
        view, ahead = memoryview(buffer), self._ahead
        ahead += self._file.read(max(len(view) + len(_HEADER) - len(ahead), 0))
        header = ahead.find(_HEADER, self._is_at_start)
        count = min(len(view), len(ahead) if header < 0 else header)
        view[:count] = ahead[:count]
        del ahead[:count]
        self._is_at_start = False
        return count


def split(file: BinaryIO) -> Iterator[io.RawIOBase]:
    """Cuts a file before each of our members. A file with none is one part."""
    ahead, unread = bytearray(file.read(1)), bytearray(io.DEFAULT_BUFFER_SIZE)
    while ahead:
        part = _Part(file, ahead)
        yield part
        while part.readinto(unread):
            pass
