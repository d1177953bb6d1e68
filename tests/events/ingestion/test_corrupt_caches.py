"""Corruption of the files under `.morrow` that ingest uses as caches."""

import shutil

import polars as pl
import pytest
from morrow.events.ingestion.completeness import list_complete_days
from morrow.events.parsing import event_files
from morrow.events.sources.discovery import compute_source_hashes


def zero_block(path):
    content = path.read_bytes()
    start, end = len(content) // 3, 2 * len(content) // 3
    path.write_bytes(content[:start] + bytes(end - start) + content[end:])


# All but the first write in place, so they also change every hard link to the file.
CORRUPTIONS = {
    "deleted": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "zeroed": zero_block,
}
# The parse results are corrupted separately, because parsing every file again would replace the fragments.
PATTERN_GROUPS = [
    ["parsed/files/*", "parsed/tables/files/*", "parsed/merged/files/*"],
    ["source-hashes.json", "parsed/partitions.json", "parsed/ids/*", "parsed/**/slices/*"],
]


def write_sources(harness):
    """Write three days, each of which redelivers an event id of the previous day, and an items table in two files."""
    for day_number in (1, 2, 3):
        rows = harness.make_orders(day_number).with_columns(event_id=pl.int_range(100) + 99 * day_number)
        harness.write_file(f"log/{harness.get_day(day_number)}.csv", rows)
    for name in "ab":
        harness.write_file(f"items/{name}.csv", f"item_id,category\n{name},fruit\n")
    harness.options = {"path": "source/log", "items": "source/items"}


def read_outputs(harness):
    source_hashes = compute_source_hashes(harness.workspace, harness.settings)
    return harness.read_files(), harness.read_files("data/delivered"), source_hashes


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_cache_does_not_change_log(harness, other_harness, corruption):
    write_sources(other_harness)
    other_harness.ingest_through(2)
    assert other_harness.ingest_through(3).height == 298
    write_sources(harness)
    for patterns in PATTERN_GROUPS:
        for name in ("data", ".morrow"):
            shutil.rmtree(harness.workspace.root / name, ignore_errors=True)
        harness.ingest_through(2)
        for pattern in patterns:
            paths = list(harness.workspace.state_directory.glob(pattern))
            assert paths, pattern
            for path in paths:
                CORRUPTIONS[corruption](path)
        harness.ingest_through(3)
        assert read_outputs(harness) == read_outputs(other_harness), patterns


def test_cache_drops_ingested_fragments_without_reparsing(harness, monkeypatch):
    harness.write_days([1, 2, 3])
    harness.ingest_through(2)
    monkeypatch.delattr(event_files, "open_table")
    for _ in range(2):
        assert len(list_complete_days(harness.workspace, harness.settings)) == 2
    assert len(list(harness.workspace.state_directory.glob("parsed/slices/*"))) == 1
