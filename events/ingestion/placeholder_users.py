"""Detection of the placeholder user ids under which shops record their guests."""

from collections.abc import Collection, Mapping
from datetime import date, timedelta
from pathlib import Path

import polars as pl

from ..columns import Column
from ..dominant_users import BASKET_COLUMNS, MAX_BASKET_SHARE, WINDOW_DAYS, count_dominant_baskets
from ..schema import BASE_SCHEMA

_PLACEHOLDER_PATTERN = (
    r"(?i)^(0+(\.0+)?|[0-]+|-1(\.0+)?|\?|#?n/?a|nan|null|none|nil|\\N|unknown|undefined|\(?not set\)?"
    r"|guest([ _-]?user)?|anon(ymous)?([ _-]?user)?)$"
)


def filter_placeholder_ids(user_ids: Collection[str]) -> list[str]:
    """Return those of `user_ids` that are spelled like a placeholder, such as 0, NA, -1 or guest, sorted."""
    ids = pl.Series(sorted(user_ids), dtype=pl.String)
    return ids.filter(ids.str.contains(_PLACEHOLDER_PATTERN)).to_list()


def find_placeholder_ids(fragment_paths: Mapping[date, list[Path]], *, include_history: bool) -> list[str]:
    """Return the placeholder ids that are dominant in the last WINDOW_DAYS days of `fragment_paths`.

    With `include_history`, also return those that are dominant in all of its days together.
    """
    window_start = max(fragment_paths, default=date.max) - timedelta(WINDOW_DAYS - 1)
    schema = {name: BASE_SCHEMA[name] for name in BASKET_COLUMNS}
    user_ids: set[str] = set()
    for first_day in (window_start, date.min)[: 1 + include_history]:
        if paths := sorted({path for day, paths in fragment_paths.items() if day >= first_day for path in paths}):
            events = pl.scan_parquet(
                paths,
                schema=schema,
                missing_columns="insert",
                extra_columns="ignore",
                glob=False,
                hive_partitioning=False,
            )
            user_ids.update(count_dominant_baskets(events)[Column.USER_ID])
    return filter_placeholder_ids(user_ids)


def describe_placeholder_id(user_id: str) -> str:
    """Return the sentence that tells the user that the placeholder `user_id` is treated as anonymous."""
    return (
        f"The placeholder user id {user_id!r} has over {MAX_BASKET_SHARE:.0%} of the baskets, and counts as anonymous."
    )
