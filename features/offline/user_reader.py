"""Reading per-user daily aggregates, which are stored by day, in partitions of users with a bounded row count."""

from functools import cached_property
from itertools import pairwise

import numpy as np
import polars as pl

from ...events.columns import Column
from ...workspace.file_tree import FileTree
from .files import scan_daily_aggregates

MAX_ROWS_PER_READ = 3_000_000  # About 200 MB as arrays, and three times that while they are read.
_DAY_BATCH_SIZE = 32


class UserAggregateReader:
    """Reads the per-user aggregates of `days` (ISO dates) from the offline store in `files`.

    Each day's file is sorted by user, so reading a range of ids skips the other row groups.
    """

    def __init__(self, files: FileTree, days: list[str]) -> None:
        self._files, self._days = files, sorted(days)

    @cached_property
    def fits_in_memory(self) -> bool:
        """Whether the rows of all users fit in a single read."""
        return (
            scan_daily_aggregates(self._files, "users", self._days).select(pl.len()).collect().item()
            <= MAX_ROWS_PER_READ
        )

    @cached_property
    def user_row_counts(self) -> pl.DataFrame:
        """Each non-null `user_id`, sorted, with its `first` day and its number of `rows`."""
        row_counts = pl.DataFrame(schema={Column.USER_ID: pl.String, "first": pl.Date, "rows": pl.UInt32})
        for start in range(0, len(self._days), _DAY_BATCH_SIZE):
            batch = scan_daily_aggregates(self._files, "users", self._days[start : start + _DAY_BATCH_SIZE]).drop_nulls(
                Column.USER_ID
            )
            batch_counts = batch.group_by(Column.USER_ID).agg(first=pl.col(Column.DAY).min(), rows=pl.len()).collect()
            row_counts = (
                pl.concat([row_counts, batch_counts])
                .group_by(Column.USER_ID)
                .agg(pl.col("first").min(), pl.col("rows").sum())
            )
        return row_counts.sort(Column.USER_ID)

    def get_row_counts(self, users: pl.Series) -> np.ndarray:
        """Return the row count of each id in `users`, or 0 for an unknown id."""
        row_counts = users.to_frame(Column.USER_ID).join(
            self.user_row_counts, on=Column.USER_ID, how="left", maintain_order="left"
        )
        return row_counts["rows"].fill_null(0).cast(pl.Int64).to_numpy()

    def partition_users(self, users: pl.Series) -> list[pl.Series]:
        """Split the sorted ids `users` into one or more partitions of about MAX_ROWS_PER_READ rows at most."""
        if self.fits_in_memory:
            return [users]
        row_counts = self.get_row_counts(users)
        boundaries = [
            0,
            *(np.flatnonzero(np.diff((np.cumsum(row_counts) - row_counts) // MAX_ROWS_PER_READ)) + 1).tolist(),
            len(users),
        ]
        return [users[start:stop] for start, stop in pairwise(boundaries)]

    def scan_aggregates(self, users: pl.Series | None = None) -> pl.LazyFrame:
        """Scan the aggregates of the ids `users`, or of all non-null ids if it is None, in day order."""
        table, user = scan_daily_aggregates(self._files, "users", self._days), pl.col(Column.USER_ID)
        if users is None:
            return table.filter(user.is_not_null())
        min_id, max_id = (pl.lit(bound, pl.String) for bound in (users.min(), users.max()))
        return table.filter(user.is_between(min_id, max_id), user.is_in(users.implode()))
