"""Decompression of a source to a local file within the size limits, as bytes or as UTF-8 with LF line endings."""

import codecs
import io
import itertools
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import charset_normalizer
from fsspec.compression import compr

from .. import limits
from ..errors import UnreadableFileError
from ..sources.discovery import Source
from .server_log import iter_intact_lines

# At most the maximum line length, so that an overlong line always crosses a block boundary.
READ_BLOCK_BYTES = limits.MAX_LINE_CHARACTERS
ENCODING_SAMPLE_BYTES = 32 * READ_BLOCK_BYTES
MAX_SAMPLE_LINES, MIN_SAMPLE_LINES = 200, 10  # non-ASCII lines to sample; the second applies once binary data begins
CONTROL_BYTE_PATTERN = re.compile(rb"[\0-\x08\x0e-\x1f]")
# Isolated symbols, such as the euro sign, quotes and dashes. charset-normalizer rejects text that has many.
CP1252_SYMBOL_PATTERN = re.compile(
    rb"(?<![\x80-\xff])[\x80\x84\x85\x91-\x97\x99\xa0\xa7\xab\xae\xb0\xbb]+(?![\x80-\xff])"
)
BINARY_LINE_PATTERN = re.compile(r"(?m)^(?:[^\n\0\x02-\x08\x0e-\x1a]*+[\0\x02-\x08\x0e-\x1a]){3}.*")
INVALID_CHARACTER = "\uffff"  # replaces undecodable bytes. It is a Unicode noncharacter, reserved for internal use.
codecs.register_error("morrow-invalid", lambda error: (INVALID_CHARACTER, error.end))


class TextStatistics(NamedTuple):
    """Statistics of a decoded text file."""

    line_count: int
    has_quotes: bool
    has_invalid: bool


def check_decompressed_size(
    file_name: str, decompressed_bytes: int, stored_bytes: int, max_bytes: int = limits.MAX_FILE_BYTES
) -> None:
    """Raise UnreadableFileError for `file_name` if `decompressed_bytes` is too large.

    The limits are `max_bytes`, and MAX_COMPRESSION_RATIO times `stored_bytes`.
    """
    if decompressed_bytes > max_bytes:
        raise UnreadableFileError(
            f"{file_name} decompresses to more than the limit of {max_bytes >> 30} GB.", "Split the file."
        )
    if decompressed_bytes > max(limits.COMPRESSION_CHECK_MIN_BYTES, limits.MAX_COMPRESSION_RATIO * stored_bytes):
        raise UnreadableFileError(
            f"{file_name} decompresses to more than the limit of {limits.MAX_COMPRESSION_RATIO} times its size.",
            "If the file is valid, store it uncompressed.",
        )


def iter_decompressed_blocks(source: Source) -> Iterator[bytes]:
    """Yield the decompressed content of `source` in blocks.

    The size is checked against the bytes read so far, so that a decompression bomb is detected early.
    """
    if source.is_server_log:
        lines = (line for line, _ in iter_intact_lines(Path(source.path)))
        yield from map(b"".join, itertools.batched(lines, 1000, strict=False))
        return
    with source.filesystem.open(source.path, "rb") as stored_file:
        if source.compression == "zip":
            archive = zipfile.ZipFile(stored_file)
            members = [name for name in archive.namelist() if not re.search("(^|/)[._]|/$", name)]
            if len(members) != 1:
                raise UnreadableFileError(
                    f"{source.name} contains {len(members)} files, not one.", "Extract the archive."
                )
            stream = archive.open(members[0])
        else:
            stream = compr[source.compression](stored_file, mode="r")
        decompressed_bytes = 0
        while block := stream.read(READ_BLOCK_BYTES):
            check_decompressed_size(
                source.name, decompressed_bytes := decompressed_bytes + len(block), stored_file.tell()
            )
            yield block


def copy_bytes(source: Source, target: Path) -> None:
    """Write the decompressed content of `source` to the path `target`."""
    with target.open("wb") as output:
        output.writelines(iter_decompressed_blocks(source))


def copy_text(source: Source, encoding: str | None, target: Path) -> TextStatistics:
    """Decode `source` from `encoding` (None: detect it), and write it to the path `target` as UTF-8."""
    line_count, has_quotes, has_invalid, partial_line = 0, False, False, ""
    with target.open("w", encoding="utf-8", newline="\n") as output:
        for block in _iter_decoded_blocks(source, encoding or _detect_encoding(source)):
            if len(partial_line) + len(block.partition("\n")[0]) > limits.MAX_LINE_CHARACTERS:
                raise UnreadableFileError(
                    f"{source.name}: line {line_count + 1:,} is longer than the limit of "
                    f"{limits.MAX_LINE_CHARACTERS:,} characters.",
                    "Correct that line. If the file is one JSON array, write one object on each line.",
                )
            complete_lines, newline, partial_line = (partial_line + block).rpartition("\n")
            if INVALID_CHARACTER in complete_lines or "\0" in complete_lines:
                complete_lines = _mask_binary_quotes(complete_lines)
            output.write((complete_lines if line_count else complete_lines.removeprefix("\ufeff")) + newline)
            line_count += block.count("\n")
            has_quotes, has_invalid = has_quotes or '"' in block, has_invalid or INVALID_CHARACTER in block
        if partial_line:
            output.write(_mask_binary_quotes(partial_line).removeprefix("\ufeff") + "\n")
            line_count += 1
    return TextStatistics(line_count, has_quotes, has_invalid)


def _mask_binary_quotes(lines: str) -> str:
    """Replace the quotes in lines of binary data, so that they cannot open a field that spans the following rows."""
    return BINARY_LINE_PATTERN.sub(lambda line: line[0].replace('"', INVALID_CHARACTER), lines)


def make_decoding_error(source: Source) -> UnreadableFileError:
    """Return the error for a `source` that cannot be decoded."""
    return UnreadableFileError(
        f"{source.name} is not text in UTF-8, UTF-16 or Windows-1252.",
        "Save it as UTF-8, or set events.encoding in params.yaml.",
    )


def _iter_decoded_blocks(source: Source, encoding: str) -> Iterator[str]:
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)("morrow-invalid"), translate=True)
    try:
        yield from map(decoder.decode, iter_decompressed_blocks(source))
        yield decoder.decode(b"", final=True)
    except UnicodeError as error:
        raise make_decoding_error(source) from error


def _detect_encoding(source: Source) -> str:
    """Detect the encoding from the first non-ASCII lines, so that later malformed data cannot affect earlier rows."""
    blocks = itertools.islice(iter_decompressed_blocks(source), ENCODING_SAMPLE_BYTES // READ_BLOCK_BYTES)
    first_block = next(blocks, b"")
    if first_block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if first_block[1:2] == b"\0":
        return "utf-16-le"
    sample: list[bytes] = []
    is_utf8: list[bool] = []
    non_ascii_blocks = (block for block in itertools.chain([first_block], blocks) if not block.isascii())
    for line in itertools.chain.from_iterable(map(bytes.splitlines, non_ascii_blocks)):
        is_binary = CONTROL_BYTE_PATTERN.search(line)
        if len(is_utf8) >= (MIN_SAMPLE_LINES if is_binary else MAX_SAMPLE_LINES):
            break
        if not is_binary:
            sample.append(line)
            is_utf8 += [] if line.isascii() else [line.decode(errors="ignore").encode() == line]
    if not is_utf8 or is_utf8[0] or 2 * sum(is_utf8) >= len(is_utf8):
        return "utf-8"
    letters = CP1252_SYMBOL_PATTERN.sub(b" ", b"\n".join(sample))
    is_cp1252 = charset_normalizer.from_bytes(letters, cp_isolation=["cp1252"], preemptive_behaviour=False)
    return "cp1252" if is_cp1252 else "utf-8"  # rows that are invalid UTF-8 then become row errors
