"""The conventional Feast schema: one wide feature view per key, with one column per feature."""

from collections.abc import Mapping
from datetime import datetime
from pathlib import Path

import polars as pl
from feast import Entity, FeatureStore, FeatureView, Field, FileSource, RepoConfig, ValueType
from feast.types import Float32, String

KEYS = {"user_id": "user", "item_id": "item", "source": "source"}


def create_wide_store(
    directory: Path, tables: Mapping[str, pl.DataFrame], timestamp: datetime, redis_address: str | None
) -> FeatureStore:
    """Create a Feast repository in `directory`, with an unmaterialized view for each of `tables` as of `timestamp`.

    Each table has a subset of KEYS, and its other columns are features. The online store is Redis at `redis_address`,
    or SQLite if that is None.
    """
    directory.mkdir()
    entities = {key: Entity(name=name, join_keys=[key], value_type=ValueType.STRING) for key, name in KEYS.items()}
    views = []
    for name, table in tables.items():
        table.with_columns(event_timestamp=timestamp).write_parquet(path := directory / f"{name}.parquet")
        views.append(
            FeatureView(
                name=name,
                entities=[entities[key] for key in table.columns if key in KEYS],
                schema=[Field(name=column, dtype=String if column in KEYS else Float32) for column in table.columns],
                source=FileSource(name=name, path=str(path), timestamp_field="event_timestamp"),
            )
        )
    online_store = (
        {"type": "redis", "connection_string": redis_address, "skip_dedup": True}
        if redis_address
        else {"type": "sqlite"}
    )
    config = RepoConfig(
        project="wide",
        provider="local",
        registry="registry.db",
        repo_path=directory,
        online_store=online_store,
        offline_store="duckdb",
        entity_key_serialization_version=3,
    )
    store = FeatureStore(str(directory), config)
    store.apply([*entities.values(), *views])
    return store


def list_feature_references(tables: Mapping[str, pl.DataFrame]) -> list[str]:
    """Return Feast's `view:feature` reference for each feature in `tables`."""
    return [f"{name}:{column}" for name, table in tables.items() for column in table.columns if column not in KEYS]
