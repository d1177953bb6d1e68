"""Repartitioning daily aggregates from days to batches of users, with memory independent of the log's size."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from .serialization import RECORD_DTYPE

_SCHEMA = pa.schema({"user": pa.int32(), "record": pa.binary(RECORD_DTYPE.itemsize)})
_LZ4 = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)


def partition_by_user(
    chunks: Iterable[tuple[np.ndarray, np.ndarray]], bounds: np.ndarray, temporary_directory: Path
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Regroup `chunks` of (user indices, records): batch n has the users `bounds[n] <= user < bounds[n + 1]`.

    A user's records keep their order. They are spilled to an unlinked file in `temporary_directory`, so a killed
    process leaves no copy of them.
    """
    batch_count = len(bounds) - 1
    with tempfile.TemporaryFile(dir=temporary_directory) as file:
        with pa.ipc.new_file(file, _SCHEMA, options=_LZ4) as writer:
            for user, records in chunks:
                order = np.argsort(user, kind="stable")
                offsets = np.searchsorted(user[order], bounds)
                for n in range(batch_count):
                    batch_rows = order[offsets[n] : offsets[n + 1]]
                    buffers = [None, pa.py_buffer(records.take(batch_rows).view(np.uint8))]
                    writer.write(
                        pa.record_batch(
                            [user[batch_rows], pa.Array.from_buffers(_SCHEMA.types[1], len(batch_rows), buffers)],
                            _SCHEMA,
                        )
                    )
        reader = pa.ipc.open_file(file)
        for n in range(batch_count):
            record_batches = [reader.get_batch(i) for i in range(n, reader.num_record_batches, batch_count)]
            yield (
                np.concatenate(
                    [np.empty(0, np.int32), *(record_batch["user"].to_numpy() for record_batch in record_batches)]
                ),
                np.frombuffer(
                    b"".join(
                        record_batch["record"].buffers()[1] for record_batch in record_batches if len(record_batch)
                    ),
                    RECORD_DTYPE,
                ),
            )
