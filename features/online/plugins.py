"""The Feast store plug-ins named in feature_store.yaml, through which any Feast client reads the base features.

Window features are derived on each read, by the function that builds the training set. Stored as ordinary wide views,
they would have to be rewritten every day for every key, since a count changes when a day leaves its window.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from datetime import UTC, datetime, time
from pathlib import Path
from typing import Any, NoReturn

import pandas as pd
import polars as pl
import pyarrow as pa
from feast import FeatureView, RepoConfig
from feast.infra.offline_stores import offline_store
from feast.infra.offline_stores.offline_utils import infer_event_timestamp_from_entity_df
from feast.infra.online_stores import online_store
from feast.protos.feast.types.EntityKey_pb2 import EntityKey
from feast.protos.feast.types.Value_pb2 import Value
from feast.repo_config import FeastConfigBaseModel

from ...events.columns import Column
from ...events.log import EventLog
from ...workspace.errors import UsageError
from ...workspace.paths import Workspace
from ..assembly import compute_base_features, compute_point_in_time_features
from ..offline.store import OfflineStore
from .key_value_store import BLOBS_VIEW, USERS_VIEW
from .settings import StoreSettings
from .store import OnlineSnapshot, OnlineStore, read_as_of_date

_VALUE_FIELDS = {pl.Float32: "float_val", pl.Float64: "double_val", pl.String: "string_val"}
_request_snapshot: ContextVar[OnlineSnapshot | None] = ContextVar("reading", default=None)


def _get_workspace(config: RepoConfig) -> Workspace:
    return Workspace((Path(config.repo_path or ".") / ".." / "..").resolve())


def _fill_missing_keys(keys: pl.DataFrame) -> pl.DataFrame:
    """Add any missing id column to `keys` as empty strings: a view's features depend only on its join keys."""
    return keys.with_columns(
        pl.lit("").alias(name) for name in (Column.USER_ID, Column.ITEM_ID) if name not in keys.columns
    )


def _raise_read_only(*args: Any, **kwargs: Any) -> NoReturn:
    raise UsageError("These features are read-only: only `morrow run` updates them, from the event log.")


class MorrowOnlineStoreConfig(FeastConfigBaseModel):
    """The `online_store` section of feature_store.yaml. `timeout` is in seconds."""

    type: str
    redis: str | None = None
    redis_tls: bool = False
    timeout: float = StoreSettings().timeout


class MorrowOnlineStore(online_store.OnlineStore):
    """A read-only Feast online store that derives the base features from the latest snapshot."""

    _store: OnlineStore | None = None

    def _get_snapshot(self, config: RepoConfig) -> OnlineSnapshot:
        if self._store is None:
            settings = StoreSettings(project=config.project, **config.online_store.model_dump(exclude={"type"}))
            self._store = OnlineStore(_get_workspace(config), settings)
        return _request_snapshot.get() or self._store.snapshot()

    def get_online_features(self, config: RepoConfig, *args: Any, **kwargs: Any) -> Any:
        """Call Feast's implementation with `config`, `args` and `kwargs`, reading every view from one snapshot."""
        token = _request_snapshot.set(self._get_snapshot(config))
        try:
            return super().get_online_features(config, *args, **kwargs)
        finally:
            _request_snapshot.reset(token)

    def online_read(
        self,
        config: RepoConfig,
        table: FeatureView,
        entity_keys: list[EntityKey],
        requested_features: list[str] | None = None,
    ) -> list[tuple[datetime | None, dict[str, Value] | None]]:
        """Return the as-of timestamp and feature values of each of `entity_keys`, from the store in `config`.

        `requested_features` defaults to all features of the view `table`.
        """
        if table.name in (USERS_VIEW.name, BLOBS_VIEW.name):
            raise UsageError(f"{table.name} has an internal encoding. Read the views whose names end in _features.")
        snapshot = self._get_snapshot(config)
        keys = [{k: v.string_val for k, v in zip(e.join_keys, e.entity_values, strict=True)} for e in entity_keys]
        rows = _fill_missing_keys(pl.DataFrame(keys, schema=dict.fromkeys(table.join_keys, pl.String)))
        features = compute_base_features(snapshot, rows).select(
            requested_features or [field.name for field in table.features]
        )
        fields = {name: _VALUE_FIELDS[type(dtype)] for name, dtype in features.schema.items()}
        as_of = datetime.combine(snapshot.manifest.as_of, time(), UTC)
        return [
            (as_of, {name: Value(**{fields[name]: value}) for name, value in row.items()})
            for row in features.iter_rows(named=True)
        ]

    def update(self, config: RepoConfig, tables_to_delete: Sequence[FeatureView], *args: Any, **kwargs: Any) -> None:
        """Raise UsageError if there are `tables_to_delete`. Derived views need no table, so `config` is unused.

        `feast apply` deletes each view that no Python file defines, and calls this before it commits the registry.
        """
        if tables_to_delete:
            _raise_read_only()

    online_write_batch = teardown = _raise_read_only


class MorrowOfflineStoreConfig(FeastConfigBaseModel):
    """The `offline_store` section of feature_store.yaml. `timezone` is the event log's."""

    type: str
    timezone: str


class _DataFrameRetrievalJob(offline_store.RetrievalJob):
    full_feature_names = False
    on_demand_feature_views: Sequence = ()  # type: ignore[assignment]
    metadata = None
    persist = _raise_read_only

    def __init__(self, table: pd.DataFrame, full_feature_names: bool) -> None:
        self._table, self.full_feature_names = table, full_feature_names

    def _to_df_internal(self, timeout: int | None = None) -> pd.DataFrame:
        return self._table

    def _to_arrow_internal(self, timeout: int | None = None) -> pa.Table:
        return pa.Table.from_pandas(self._table, preserve_index=False)


class MorrowOfflineStore(offline_store.OfflineStore):
    """A read-only Feast offline store that derives point-in-time base features from the daily aggregates."""

    @staticmethod
    def get_historical_features(
        config: RepoConfig,
        feature_views: list[FeatureView],
        feature_refs: list[str],
        entity_df: pd.DataFrame | str | None,
        registry: Any,
        project: str,
        full_feature_names: bool = False,
    ) -> offline_store.RetrievalJob:
        """Return `entity_df` with the features `feature_refs` of `feature_views`, as of the start of each row's day.

        Row order and duplicate rows are preserved. `config` locates the workspace, and `full_feature_names` prefixes
        each column with its view's name. `registry` and `project` are unused.
        """
        if not isinstance(entity_df, pd.DataFrame):
            raise UsageError("entity_df must be a pandas DataFrame.")
        workspace, table = _get_workspace(config), entity_df.reset_index(drop=True)
        timestamps = pd.to_datetime(table[infer_event_timestamp_from_entity_df(dict(table.dtypes))], utc=True)
        day = pl.Series(timestamps).dt.convert_time_zone(config.offline_store.timezone).dt.date()
        as_of = read_as_of_date(workspace.aggregates_directory)
        if day.has_nulls() or (day > as_of).any():
            raise UsageError(f"Every entity_df row needs a timestamp on or before {as_of}, the store's as-of date.")
        store, columns = OfflineStore(EventLog(workspace.log_directory), workspace.aggregates_directory, as_of), {}
        for view in feature_views:
            name = view.projection.name_to_use()
            keys = {key: table[view.projection.join_key_map.get(key, key)].astype("string") for key in view.join_keys}
            rows = _fill_missing_keys(pl.from_pandas(pd.DataFrame(keys))).with_columns(day=day)
            features = compute_point_in_time_features(store, rows)
            for feature in (ref.partition(":")[2] for ref in feature_refs if ref.startswith(f"{name}:")):
                column = features.get_column(feature, default=pl.repeat(None, len(rows), dtype=pl.Float32, eager=True))
                columns[f"{name}__{feature}" if full_feature_names else feature] = column.to_pandas()
        return _DataFrameRetrievalJob(pd.concat([table, pd.DataFrame(columns)], axis=1), full_feature_names)

    def validate_data_source(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing: the source is Morrow's directory of daily aggregates, which the run has validated."""

    pull_latest_from_table_or_query = pull_all_from_table_or_query = staticmethod(_raise_read_only)
