"""Serialization of a user row: compressed daily aggregate records, each with the generations in which it is valid.

Rows are rewritten in place during materialization (MVCC). A reader of generation g selects the records with
`born <= g < dies`, so it sees neither a new day nor a correction until it opens the generation that has all of it.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ..aggregates import MEASURES
from .errors import StoreCorruptError

MAX_GENERATION = 2**31 - 1
RECORD_DTYPE = np.dtype(
    [
        *((name, "<i4") for name in ("born", "dies", "day", "item", "source")),
        ("row", "<i2"),
        ("slot", "<i2"),
        ("measures", "<f4", len(MEASURES)),
    ]
)
_HEADER = struct.Struct("<qii")
_ZSTD = pa.Codec("zstd", compression_level=1)


class UserRow(NamedTuple):
    """One user's records. `store_id` identifies the store that wrote them, which changes when it is recreated.

    Generations before `min_generation` can no longer be read.
    """

    store_id: int
    min_generation: int
    records: np.ndarray


def pack_user_row(row: UserRow) -> bytes:
    """Serialize `row` as a header followed by its zstd-compressed records."""
    return _HEADER.pack(row.store_id, row.min_generation, len(row.records)) + _ZSTD.compress(
        row.records.tobytes(), asbytes=True
    )


def unpack_user_row(packed: bytes) -> UserRow:
    """Deserialize the bytes `packed`, as written by `pack_user_row`. Raise StoreCorruptError if they are invalid."""
    try:
        store_id, min_generation, record_count = _HEADER.unpack_from(packed)
        decompressed = _ZSTD.decompress(
            memoryview(packed)[_HEADER.size :], record_count * RECORD_DTYPE.itemsize, asbytes=True
        )
    except (struct.error, pa.ArrowException, OSError, ValueError) as error:
        raise StoreCorruptError.from_cause("a user's row cannot be decoded") from error
    return UserRow(store_id, min_generation, np.frombuffer(decompressed, RECORD_DTYPE))


def concatenate_records(arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the record `arrays` concatenated in a new array, and each record's index into `arrays`."""
    # Much faster than np.concatenate, which copies structured arrays field by field.
    records = np.frombuffer(bytearray().join(array.data for array in arrays), RECORD_DTYPE)
    return records, np.repeat(np.arange(len(arrays), dtype=np.int32), [len(array) for array in arrays])
