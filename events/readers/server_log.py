"""The files of the server's event log: JSON Lines, plain or gzipped, in which corruption loses only the affected lines.

A gzipped file is a series of small members of whole lines. Standard tools read it as one stream, and this reader
resynchronizes at the member that follows a corrupt one.
"""

import gzip
import logging
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson

logger = logging.getLogger(__name__)

MEMBER_BYTES = 16_384  # before compression
_MEMBER_HEADER = b"\x1f\x8b\x08\x00\x00\x00\x00\x00"  # DEFLATE, no flags, no modification time
_INPUT_BLOCK_BYTES = 8_192
_ZEROED_RUN = bytes(16)
_CORRUPT_LINE = b"\0\n"


def iter_gzip_members(lines: Iterable[bytes]) -> Iterator[bytes]:
    """Yield `lines` compressed as gzip members of about MEMBER_BYTES each. There is at least one member."""
    buffer = bytearray()
    for line in lines:
        if len(buffer) >= MEMBER_BYTES:
            yield gzip.compress(buffer, 1, mtime=0)
            buffer.clear()
        buffer += line
    yield gzip.compress(buffer, 1, mtime=0)


def iter_intact_lines(path: Path) -> Iterator[tuple[bytes, dict[str, Any]]]:
    """Yield each line of the file `path` that is a whole JSON object, with its newline, and the parsed object."""
    is_corrupt = False
    with path.open("rb") as file:
        for line in _iter_gzip_lines(file.read()) if path.suffix == ".gz" else file:
            if (record := _parse_object(line)) is not None:
                yield line if line.endswith(b"\n") else line + b"\n", record
            elif b"\0" in line:  # A zeroed block may start or end at a line boundary.
                is_corrupt = True
                for part in (line.partition(b"\0")[0], line.rpartition(b"\0")[2].removesuffix(b"\n")):
                    if (record := _parse_object(part)) is not None:
                        yield part + b"\n", record
            else:  # A line without a newline may still be being written.
                is_corrupt |= line.endswith(b"\n")
    if is_corrupt:
        logger.warning("%s has corrupt lines, which are skipped.", path)


def _parse_object(line: bytes) -> dict[str, Any] | None:
    try:
        return record if isinstance(record := orjson.loads(line), dict) else None
    except orjson.JSONDecodeError:
        return None


def _iter_gzip_lines(content: bytes) -> Iterator[bytes]:
    """Yield the lines of the gzip members in `content`, and _CORRUPT_LINE for each corrupt member."""
    view, start = memoryview(content), 0
    while 0 <= start < len(content):
        if member_size := _verify_member(view[start:]):
            yield from _iter_member_lines(view[start : start + member_size])
            start += member_size
            continue
        # DEFLATE decodes zeros as plausible text, so only the input before them is used.
        next_start = content.find(_MEMBER_HEADER, start + 1)
        prefix = memoryview(
            content[start : next_start if next_start > 0 else None].partition(_ZEROED_RUN)[0].rstrip(b"\0")
        )
        if _verify_member(prefix) == 0:
            yield from _iter_member_lines(prefix)
        yield _CORRUPT_LINE
        start = next_start


def _verify_member(view: memoryview) -> int | None:
    """Return the size of the gzip member at the start of `view`, 0 if it is truncated, or None if it is invalid."""
    decompressor = zlib.decompressobj(wbits=31)
    with suppress(zlib.error):
        for offset in range(0, len(view), _INPUT_BLOCK_BYTES):
            decompressor.decompress(block := view[offset : offset + _INPUT_BLOCK_BYTES])
            if decompressor.eof:
                return offset + len(block) - len(decompressor.unused_data)
        return 0
    return None


def _iter_member_lines(member: memoryview) -> Iterator[bytes]:
    """Yield the complete lines of `member`, incrementally: 0.2.0 wrote each file as one member."""
    decompressor, partial_line = zlib.decompressobj(wbits=31), b""
    for offset in range(0, len(member), _INPUT_BLOCK_BYTES):
        text = partial_line + decompressor.decompress(member[offset : offset + _INPUT_BLOCK_BYTES])
        *lines, partial_line = text.split(b"\n")
        yield from (line + b"\n" for line in lines)
