"""The consistency check, run before each commit, that the online store returns the offline store's values."""

import numpy as np
import polars as pl

from ...events.columns import Column
from ..assembly import compute_base_features
from ..capabilities import LogCapabilities
from ..offline.store import OfflineStore
from ..store import Store

_HISTORY_ROWS_PER_USER, _RANDOM_ROWS_PER_USER = 10, 3


def sample_rows(offline: OfflineStore, written_users: pl.Series, user_count: int, seed: int) -> pl.DataFrame:
    """Sample (user_id, item_id, source) rows for about `user_count` users, with the random `seed`.

    Half of the users come from `written_users` and half from all users of `offline`. Some rows come from the users'
    histories, and the others have a random item and source.
    """
    rng, snapshot = np.random.default_rng(seed), offline.global_snapshot
    sampled_indices = [
        rng.choice(len(ids), min(len(ids), -(-user_count // 2)), replace=False)
        for ids in (written_users, offline.users)
    ]
    ids = (
        pl.concat([written_users.gather(sampled_indices[0]), offline.users.gather(sampled_indices[1]), pl.Series([""])])
        .unique()
        .sort()
    )
    aggregates = offline.read_histories(ids.to_list()).daily_aggregates
    history_rows = rng.choice(
        len(aggregates.user), min(len(aggregates.user), _HISTORY_ROWS_PER_USER * len(ids)), replace=False
    )
    user = np.append(aggregates.user[history_rows], np.repeat(np.arange(len(ids)), _RANDOM_ROWS_PER_USER))
    item: np.ndarray = np.append(
        aggregates.item[history_rows], rng.integers(len(snapshot.items), size=len(user) - len(history_rows))
    )
    source: np.ndarray = np.append(
        aggregates.source[history_rows], rng.integers(len(snapshot.sources), size=len(user) - len(history_rows))
    )
    return pl.DataFrame(
        {
            Column.USER_ID: ids[user],
            Column.ITEM_ID: snapshot.items.decode(item),
            Column.SOURCE: snapshot.sources.decode(source),
        }
    )


def compare_stores(online: Store, offline: Store, rows: pl.DataFrame) -> tuple[pl.Schema, list[str]]:
    """Return the feature schema of `rows`, and the features not exactly equal in `online` and `offline`."""
    capabilities = LogCapabilities.from_snapshot(offline.global_snapshot)
    actual, expected = (compute_base_features(store, rows, capabilities) for store in (online, offline))
    return expected.schema, [c.name for c in expected if c.name not in actual.columns or not c.equals(actual[c.name])]
