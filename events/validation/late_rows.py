"""Checks on the rows that arrive for a day, or change in it, after it was published."""

from dataclasses import dataclass
from datetime import date

import polars as pl

from ..canonical_columns import FLAG_COLUMNS
from ..columns import Column
from ..ingestion.manifest import IngestionManifest, ManifestEntry, QuarantineRecord
from ..ingestion.partitions import compute_entry_statistics
from ..ingestion.rewrites import read_fragments
from ..ingestion.statistics import DayStatistics, compute_day_statistics, find_top_item
from ..parsing.fragments import FragmentStore
from ..schema import INTERACTION_SCHEMA
from ..settings import CheckSettings
from .checks import MIN_SAMPLE_SIZE, Bound, StatisticsByDay, iter_top_item_bounds, iter_value_bounds, list_failed_bounds

_ROW_KEY = (Column.USER_ID, Column.ITEM_ID, Column.TIMESTAMP, *FLAG_COLUMNS, Column.VALUE)
# A published day that already fails a check may move this much further from the bound.
_MAX_WORSENING_FACTOR = 1.25


@dataclass(frozen=True)
class DayUpdate:
    """The change of `day` from the `published` entries to those in `manifest`, whose rows are in `fragment_store`.

    `history` and `settings` give the bounds.
    """

    day: date
    published: list[ManifestEntry]
    manifest: IngestionManifest
    history: StatisticsByDay
    settings: CheckSettings
    fragment_store: FragmentStore

    def count_changed_rows(self, entries: list[ManifestEntry]) -> tuple[int, int]:
        """Return the numbers of rows that the staged day adds to and removes from `entries`. A changed row is both."""
        old_rows, new_rows = self._read_rows(entries), self._read_rows(self.manifest.days[self.day])
        return _subtract_rows(new_rows, old_rows).height, _subtract_rows(old_rows, new_rows).height

    def compute_statistics(self, entries: list[ManifestEntry]) -> DayStatistics:
        """Return the statistics of the day with only `entries`."""
        return compute_entry_statistics(self.manifest, self.day, entries, self.fragment_store)

    def check_rows(self) -> QuarantineRecord | None:
        """Return None if the staged day passes, and otherwise the record of the fragments to publish instead.

        Those are the published fragments, with the changes of each file that passes without the failing ones.
        """
        staged, entries = self.manifest.days[self.day], self.published
        if not self._check_change(entries, staged):
            return None
        files = dict.fromkeys(entry.file for entry in staged)
        for file in files:
            candidate = [
                entry for name in files for entry in (staged if name == file else entries) if entry.file == name
            ] + [entry for entry in entries if entry.file not in files]
            if candidate != entries and not self._check_change(entries, candidate):
                entries = candidate
        if not (messages := self._check_change(entries, staged)):
            # The files fail only together.
            entries, messages = self.published, self._check_change(self.published, staged)
        return QuarantineRecord(
            reason=" ".join(messages), published=entries, rows=max(self.count_changed_rows(entries))
        )

    def _check_change(self, old: list[ManifestEntry], new: list[ManifestEntry]) -> list[str]:
        """Return the messages of the checks that fail if the entries `new` replace `old`."""
        old_rows, old_statistics = self._read_rows(old), self.compute_statistics(old)
        added_rows = _subtract_rows(self._read_rows(new), old_rows)
        return self._check_added_rows(added_rows, old_rows, old_statistics) or self._check_whole_day(
            old_statistics, self.compute_statistics(new)
        )

    def _read_rows(self, entries: list[ManifestEntry]) -> pl.DataFrame:
        empty = pl.DataFrame(schema={name: INTERACTION_SCHEMA[name] for name in _ROW_KEY})
        return pl.concat([empty, read_fragments(entries, self.fragment_store)], how="diagonal_relaxed").select(_ROW_KEY)

    def _check_added_rows(
        self, added_rows: pl.DataFrame, old_rows: pl.DataFrame, old_statistics: DayStatistics
    ) -> list[str]:
        """Return the messages of the checks that `added_rows` fail by themselves, which a large day would dilute."""
        statistics = compute_day_statistics(added_rows)
        # Late rows are few, so one item may dominate them by chance unless they also double its orders of the day.
        earlier_count = old_rows.filter(Column.ORDERED, pl.col(Column.ITEM_ID) == find_top_item(added_rows)[0]).height
        min_orders = max(MIN_SAMPLE_SIZE, earlier_count)
        bounds = list(iter_top_item_bounds(self.day, statistics, self.history, self.settings, min_orders))
        old_median, shift = old_statistics.median_value, self.settings.max_value_shift
        bounds += [
            bound
            for bound in iter_value_bounds(self.day, statistics, self.history, self.settings)
            if not (old_median and old_median / shift <= bound.observed <= old_median * shift)
        ]
        return [
            f"They have {bound.message_template.format(bound.observed)}." for bound in bounds if not bound.is_satisfied
        ]

    def _check_whole_day(self, old_statistics: DayStatistics, statistics: DayStatistics) -> list[str]:
        """Return the messages of the checks that the day fails with `statistics`, but not with `old_statistics`."""
        if not statistics.rows:
            return [f"With them, {self.day} has no events."]
        old_failures, new_failures = (
            list_failed_bounds(self.day, {**self.history, self.day: day_statistics}, self.settings)
            for day_statistics in (old_statistics, statistics)
        )
        return [
            f"With them, {bound.format_message(self.day)}"
            for bound in new_failures
            if not any(_is_no_worse(bound, old) for old in old_failures if old.name == bound.name)
        ]


def _subtract_rows(rows: pl.DataFrame, other: pl.DataFrame) -> pl.DataFrame:
    return rows.join(other, on=_ROW_KEY, how="anti", nulls_equal=True, maintain_order="left")


def _is_no_worse(new: Bound, old: Bound) -> bool:
    if new.high is not None and new.observed > new.high:
        return new.observed <= old.observed * _MAX_WORSENING_FACTOR
    return new.observed >= old.observed / _MAX_WORSENING_FACTOR
