"""Zstandard sources, alone and inside a zip archive."""

import io
import zipfile
from compression import zstd

import pytest
from morrow.events.parsing.table_io import read_user_ids
from morrow.events.settings import EventSettings
from morrow.workspace.errors import MorrowError

USERS = [f"u{index}" for index in range(5000)]
CONTENT = "\n".join(["user_id", *USERS, ""]).encode()


def compress_zip(content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_ZSTANDARD) as archive:
        archive.writestr("users.csv", content)
    return buffer.getvalue()


@pytest.mark.parametrize(("name", "compress"), [("users.zip", compress_zip), ("users.csv.zst", zstd.compress)])
def test_intact_file_is_read_and_corrupt_file_is_rejected(tmp_path, name, compress):
    (path := tmp_path / name).write_bytes(content := compress(CONTENT))
    assert read_user_ids(path, EventSettings()).to_list() == USERS
    path.write_bytes(content.replace(b"\x28\xb5\x2f\xfd", bytes(4)))  # The frame's magic number.
    with pytest.raises(MorrowError, match=f"{name} is corrupt"):
        read_user_ids(path, EventSettings())
