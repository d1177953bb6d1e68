"""Corrupt files of the online store, as `Recommender` and the server see them."""

import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import date

import pytest
from morrow.features.online.materialization import materialize_generation
from morrow.features.online.settings import StoreSettings
from morrow.features.online.store import get_feast_directory
from morrow.ranking import Recommender
from morrow.workspace.errors import MorrowError

# Another process changes the file, since closing it in this one would release SQLite's POSIX locks.
CORRUPTION_SCRIPT = """
import pathlib, sys
for name in sys.argv[2:]:
    content = (path := pathlib.Path(name)).read_bytes()
    half = content[: len(content) // 2]
    zeroed = half + bytes(len(content[len(half) :][:4096])) + content[len(half) + 4096 :]
    path.unlink() if sys.argv[1] == "deleted" else path.write_bytes(
        {"emptied": b"", "truncated": half, "zeroed": zeroed}[sys.argv[1]]
    )
"""


def repair_store(workspace):
    return materialize_generation(workspace, date(2024, 1, 20), StoreSettings(), 0, repair=True)


def request_items(client, user_id):
    response = client.post("/v1/recommend", json={"user_id": user_id, "k": 5}).raise_for_status().json()
    return response["items"], response["degraded"]


@pytest.mark.parametrize("corruption", ["deleted", "emptied", "truncated", "zeroed"])
def test_corrupt_files_give_same_lists_or_error_until_repaired(serving_harness, client, corruption):
    workspace, user_ids = serving_harness.workspace, serving_harness.get_top_buyers()
    directory, running_manager = get_feast_directory(workspace), serving_harness.model_manager
    expected, expected_items = (
        Recommender.open(workspace.root).recommend(user_ids, 5),
        request_items(client, user_ids[-1]),
    )
    paths = [directory / name for name in ("online.db", "registry.db", "feature_store.yaml")]
    subprocess.run([sys.executable, "-c", CORRUPTION_SCRIPT, corruption, *paths], check=True)
    try:
        assert Recommender.open(workspace.root).recommend(user_ids, 5).equals(expected)
    except MorrowError as error:
        assert "`morrow restore`" in str(error)
    starting_client = serving_harness.create_client()
    if corruption != "zeroed":
        assert request_items(starting_client, user_ids[-1])[1]
        assert starting_client.get("/health").raise_for_status().json()["status"] == "degraded"

    repair_store(workspace)
    assert Recommender.open(workspace.root).recommend(user_ids, 5).equals(expected)
    assert all(b"morrow" in path.read_bytes()[-4096:] and bytes(64) not in path.read_bytes() for path in paths[1:])
    for server_client, manager in ((client, running_manager), (starting_client, serving_harness.model_manager)):
        manager.refresh_state()
        assert request_items(server_client, user_ids[-1]) == expected_items
        assert server_client.get("/health").json()["status"] == "ok"


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE morrow_packed_users SET value = zeroblob(length(value))",
        "UPDATE morrow_packed_users SET value = (SELECT min(value) FROM morrow_packed_users)",
        "DELETE FROM morrow_packed_users",
    ],
)
def test_corrupt_row_degrades_only_its_user(serving_harness, client, statement):
    (user_id, other_id, *_), workspace = serving_harness.get_top_buyers(), serving_harness.workspace
    expected = {key: request_items(client, key) for key in (user_id, other_id, "unknown")}
    key_suffix = len(user_id).to_bytes(4, "little") + user_id.encode()
    with closing(sqlite3.connect(get_feast_directory(workspace) / "online.db")) as connection, connection:
        cursor = connection.execute(f"{statement} WHERE substr(entity_key, ?) = ?", (-len(key_suffix), key_suffix))
        assert cursor.rowcount == 1

    assert request_items(client, user_id) == (expected["unknown"][0], True)
    serving_harness.model_manager.refresh_state()
    assert request_items(client, other_id) == expected[other_id]
    health = client.get("/health").json()
    assert (health["status"], health["store"]) == ("degraded", "up") and "morrow restore" in health["problems"][0]

    assert repair_store(workspace).rebuilt
    serving_harness.model_manager.refresh_state()
    assert client.get("/health").json()["status"] == "ok"
    assert request_items(client, user_id) == expected[user_id]
