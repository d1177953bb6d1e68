"""The Feast repository for external clients: feature_store.yaml, and a registry of the base features."""

import hashlib
from collections.abc import Collection
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl
import yaml
from feast import FeatureStore, FeatureView, Field, RepoConfig
from feast.types import Float32, Float64, String

from ...workspace.files import write_bytes_atomically
from ...workspace.filesystem import path_exists
from ..catalog import GROUP_COLUMNS
from .key_value_store import AGGREGATES_SOURCE, BLOBS_VIEW, ENTITIES, KEY_SERIALIZATION_VERSION, USERS_VIEW
from .settings import StoreSettings

# The entities that a feature depends on, by name prefix. The first match applies, and the default is the item.
_PREFIXES = {
    "user_item_source_": "user_item_source",
    "user_source_": "user_source",
    "item_source_": "item_source",
    "source_": "source",
    **{f"user_{entity_name}_": "user_item" for entity_name in ("item", *GROUP_COLUMNS)},
    "user_": "user",
}
_FEAST_TYPES = {pl.Float32: Float32, pl.Float64: Float64, pl.String: String}


def write_feast_repository(
    directory: Path, settings: StoreSettings, timezone: str, features: pl.Schema, user_columns: Collection[str]
) -> None:
    """Write the Feast repository to `directory`, unless it is up to date.

    `settings` and the log's `timezone` configure the stores. `features` is the schema of the base features, and
    `user_columns` names those from custom user tables. Paths are relative, so the workspace can be moved.
    """
    config = {
        "project": settings.project,
        "provider": "local",
        "registry": "registry.db",
        "entity_key_serialization_version": KEY_SERIALIZATION_VERSION,
        "online_store": {
            "type": f"{__package__}.plugins.MorrowOnlineStore",
            **settings.model_dump(include={"redis", "redis_tls", "timeout"}),
        },
        "offline_store": {"type": f"{__package__}.plugins.MorrowOfflineStore", "timezone": timezone},
    }

    def render_config(registry: Path) -> bytes:
        digest = hashlib.sha256(repr((features, list(user_columns))).encode() + registry.read_bytes()).hexdigest()[:16]
        return (
            f"# Written by each run of Morrow. Definitions: {digest}\n{yaml.safe_dump(config, sort_keys=False)}"
        ).encode()

    path, registry = directory / "feature_store.yaml", directory / "registry.db"
    if path_exists(path) and path_exists(registry) and path.read_bytes() == render_config(registry):
        return
    directory.mkdir(parents=True, exist_ok=True)
    # Feast writes its registry in place, so a reader could see a partial file.
    with TemporaryDirectory(dir=directory) as temporary_directory:
        temporary_path = Path(temporary_directory).resolve()
        store = FeatureStore(str(temporary_path), RepoConfig(**config, repo_path=temporary_path))
        store.apply(
            [
                *ENTITIES.values(),
                AGGREGATES_SOURCE,
                USERS_VIEW,
                BLOBS_VIEW,
                *_build_feature_views(features, user_columns),
            ]
        )
        (temporary_path / registry.name).replace(registry)
    write_bytes_atomically(path, render_config(registry))


def _build_feature_views(features: pl.Schema, user_columns: Collection[str]) -> list[FeatureView]:
    fields: dict[str, list[Field]] = {}
    for name, dtype in features.items():
        keys = (key for prefix, key in _PREFIXES.items() if name.startswith(prefix))
        key = "user" if name in user_columns else next(keys, "item")
        fields.setdefault(key, []).append(Field(name=name, dtype=_FEAST_TYPES[type(dtype)]))
    return [
        FeatureView(
            name=f"{key}_features",
            entities=(entities := [ENTITIES[entity_name] for entity_name in key.split("_")]),
            schema=[*(Field(name=entity.join_key, dtype=String) for entity in entities), *schema],
            source=AGGREGATES_SOURCE,
            description="Derived from daily totals when it is read.",
        )
        for key, schema in fields.items()
    ]
