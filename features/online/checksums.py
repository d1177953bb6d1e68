"""The checksum on each value of the online store. SQLite has none, and returns a zeroed overflow page as data."""

import zlib

from .errors import StoreCorruptError

_MAGIC = b"MORROW\x01\xff"  # Read as the store id that starts a user row of 0.2.0, this is negative, which no id is.
_HEADER_SIZE = len(_MAGIC) + 4
_ZSTD_MAGIC, _ZSTD_OFFSET = b"\x28\xb5\x2f\xfd", 16


def add_checksum(key: str, value: bytes) -> bytes:
    """Return `value` after a header with the CRC-32 of `key` and `value`.

    >>> strip_checksum("a", add_checksum("a", b"value"))
    b'value'
    """
    return _build_header(key, value) + value


def strip_checksum(key: str, stored: bytes) -> bytes:
    """Return the value in `stored`, which was read at `key`. Raise StoreCorruptError if its checksum differs."""
    if stored.startswith(_build_header(key, value := stored[_HEADER_SIZE:])):
        return value
    # 0.2.0 wrote Parquet, JSON and user rows without a checksum.
    if stored.startswith((b"PAR1", b'{"', b'["', b"[]")) or stored.startswith(_ZSTD_MAGIC, _ZSTD_OFFSET):
        return stored
    raise StoreCorruptError.from_cause("a value does not match its checksum")


def _build_header(key: str, value: bytes) -> bytes:
    return _MAGIC + zlib.crc32(value, zlib.crc32(key.encode())).to_bytes(4)
