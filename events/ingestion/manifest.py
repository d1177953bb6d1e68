"""The manifest of the rows ingested from each source file, which is retained after the file is deleted.

Source files are rotated, overwritten under the same name and corrected in place. The rules here distinguish a
correction, which replaces rows, from a rotation, which must not lose any.
"""

from collections.abc import Iterator, Mapping
from datetime import date
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ...workspace.errors import UsageError
from ...workspace.filesystem import path_exists
from ..columns import Column
from ..errors import UNCHANGED_MESSAGE
from ..parsing.event_files import hash_parsing_settings
from ..parsing.fragments import Fragment, FragmentStore, ParsedFile
from ..schema import MANIFEST_FILE, compute_digest
from ..settings import EventSettings
from ..sources.discovery import SERVER_LOG_PREFIX, parse_date_from_path
from .placeholder_users import filter_placeholder_ids, find_placeholder_ids
from .statistics import DayStatistics


class ManifestEntry(Fragment):
    """One source file's fragment for one day."""

    file: str
    reading: str  # hash of the settings that it was parsed with

    @property
    def is_from_server(self) -> bool:
        return self.file.startswith(SERVER_LOG_PREFIX)


class QuarantineRecord(BaseModel):
    """A day whose ingested fragments failed validation."""

    reason: str
    published: list[ManifestEntry] = []  # the fragments that the log has instead; none if the whole day is quarantined
    rows: int = 0  # the number of late or changed rows that `published` lacks


class TableHistory(BaseModel):
    """The fragments of the items table or of a custom table, by the date from which they are valid."""

    key: str
    seen: date  # the day of the latest run that read it
    parts: dict[str, str] = {}  # start date, or "first" -> digest of the fragment
    snapshot: str | None = None  # digest of the undated fragment that `parts` already includes
    cells: dict[str, dict[str, tuple[int, int]]] = {}  # by fragment and extra column: (numeric, non-null) counts


class IngestionManifest(BaseModel):
    """The manifest of a directory of fragments."""

    timezone: str = ""
    files: list[str] = []  # in order of first ingestion
    days: dict[date, list[ManifestEntry]] = {}
    profiles: dict[date, DayStatistics] = {}
    tables: dict[str, TableHistory] = {}
    anonymous_user_ids: list[str] = []  # events.anonymous_user_ids, and the placeholders that a run has detected
    quarantine: dict[date, QuarantineRecord] = {}
    last_day: date = date.max  # the day up to which the log is built
    history_end: date | None = None  # the days before it are the initial history, which no run was responsible for
    parsing: dict[str, Any] = {}  # the settings that the source files were parsed with; empty in format 1

    def iter_entries(self) -> Iterator[ManifestEntry]:
        """Yield every event fragment's entry, including those that only a quarantine record retains."""
        return chain(*self.days.values(), *(record.published for record in self.quarantine.values()))

    def get_published_entries(self) -> dict[date, list[ManifestEntry]]:
        """Return the entries that the log is built from, by day."""
        days = self.days | {day: record.published for day, record in self.quarantine.items()}
        return {day: entries for day, entries in days.items() if entries}

    def hash_day_inputs(self, day: date, settings_digest: str) -> str:
        """Return the value of `checks.accepted_inputs` for `day`: `settings_digest`, then a hash of its fragments."""
        digests = sorted({entry.digest for entry in self.days.get(day, []) if entry.digest})
        return f"{settings_digest}-{compute_digest(''.join(digests))}"

    def get_digests(self) -> set[str]:
        """Return the digests of all event and table fragments."""
        event_digests = {entry.digest for entry in self.iter_entries() if entry.digest}
        return event_digests.union(*(table.parts.values() for table in self.tables.values()))


def read_ingestion_manifest(directory: Path) -> IngestionManifest:
    """Return the manifest in `directory`, or an empty manifest if there is none."""
    file = directory / MANIFEST_FILE
    return IngestionManifest.model_validate_json(file.read_bytes()) if path_exists(file) else IngestionManifest()


def merge_fragments(
    previous: IngestionManifest,
    files: Mapping[str, ParsedFile],
    day: date,
    settings: EventSettings,
    fragment_store: FragmentStore,
) -> IngestionManifest:
    """Return the manifest `previous` merged with the fragments of `files` up to `day`. Later days are unchanged.

    `settings` are those that `files` were parsed with. Rows are compared, and saved, through `fragment_store`.
    """
    settings_digest = hash_parsing_settings(settings)
    retained = {d: entries for d, entries in previous.days.items() if not settings.mirror or d > day}
    if previous.days and previous.timezone != settings.timezone:
        _check_repartitioning(previous, files, settings)
        retained = {}
    for d in retained.keys() & previous.quarantine.keys():
        if d <= day:
            published = previous.quarantine[d].published
            retained[d] = [
                entry
                for entry in retained[d]
                if entry in published or not _is_corrected(entry, d, files, fragment_store)
            ]
    seen = {(d, old.file, old.digest) for d, entries in previous.days.items() for old in entries}
    entries_by_day: dict[date, dict[str, list[ManifestEntry]]] = {}
    for d in sorted(retained):
        for entry in retained[d]:
            entries_by_day.setdefault(d, {}).setdefault(entry.file, []).append(entry)
    days_by_file: dict[str, list[date]] = {}
    for d, names in entries_by_day.items():
        for name in names:
            days_by_file.setdefault(name, []).append(d)
    deleted = {
        d: [n for n in names if n not in files and not n.startswith(SERVER_LOG_PREFIX)]
        for d, names in entries_by_day.items()
    }
    file_order = dict.fromkeys(previous.files)
    for name, file in files.items():
        if file.fault:
            continue
        first_day, last_day, is_dated = (
            min(file.days, default=day),
            max(file.days, default=day),
            parse_date_from_path(name),
        )
        for d in sorted(d for d in {*file.days, *days_by_file.get(name, [])} if d <= day):
            fragment, day_entries = file.days.get(d), entries_by_day.setdefault(d, {})
            file_entries = day_entries.get(name, [])
            if is_dated and (file.days or d == day):
                file_entries = []  # a dated file name is never reused, so this is a correction
            elif d >= first_day:
                file_entries = [entry for entry in file_entries if entry.reading == settings_digest]
            if (
                d == day
                and last_day <= day
                and file_entries
                and _has_only_deletions(file_entries[-1], fragment, fragment_store)
            ):
                file_entries = file_entries[:-1]  # the file has no later day, so this is a correction, not a rotation
            if fragment and fragment.digest and (d, name, fragment.digest) not in seen:
                earlier_days = [file_day for file_day in days_by_file.get(name, []) if file_day < d]
                is_rolling_window = bool(earlier_days) and earlier_days[-1] not in file.days
                file_entries = _retain_entries(
                    file_entries, fragment.digest, fragment_store, same_file=True, keep_start=is_rolling_window
                )
                for deleted_file in () if name.startswith(SERVER_LOG_PREFIX) else deleted.get(d, ()):
                    day_entries[deleted_file] = _retain_entries(
                        day_entries[deleted_file], fragment.digest, fragment_store, same_file=False, keep_start=True
                    )
            if fragment:
                file_entries = [entry for entry in file_entries if entry.digest not in (fragment.digest, None)]
                file_entries.append(ManifestEntry(**dict(fragment), file=name, reading=settings_digest))
                file_order.setdefault(name)
            day_entries[name] = file_entries
    file_ranks = {name: index for index, name in enumerate(file_order)}
    sorted_entries = {
        d: sorted(chain(*entries_by_day[d].values()), key=lambda entry: file_ranks[entry.file])
        for d in sorted(entries_by_day)
    }
    sorted_entries = {d: entries for d, entries in sorted_entries.items() if entries}
    used_files = {entry.file for entries in sorted_entries.values() for entry in entries}
    fragment_paths = {
        d: [fragment_store.find_path(entry.digest) for entry in entries if entry.digest]
        for d, entries in sorted_entries.items()
        if d <= day
    }
    anonymous_user_ids = {
        *settings.anonymous_user_ids,
        *filter_placeholder_ids(previous.anonymous_user_ids),
        *find_placeholder_ids(fragment_paths, include_history=not previous.days),
    }
    update = {
        "anonymous_user_ids": sorted(anonymous_user_ids),
        "timezone": settings.timezone,
        "files": [name for name in file_order if name in used_files],
        "days": sorted_entries,
        "quarantine": {d: record for d, record in previous.quarantine.items() if d in sorted_entries},
    }
    return previous.model_copy(update=update)


def _is_corrected(
    entry: ManifestEntry, day: date, files: Mapping[str, ParsedFile], fragment_store: FragmentStore
) -> bool:
    """Return whether `files` withdraw the quarantined `entry` of `day`, even if they repeat under half of its rows.

    They do if its file now has mostly a subset of its rows, or if its file is gone and another export has the day.
    A file that starts on `day` and has later days may be a rolling window or hold late rows, and withdraws nothing.
    """
    if entry.is_from_server or not entry.digest:
        return False
    file = files.get(entry.file)
    if file and (file.days or file.fault):
        deliveries = [file]
    else:
        deliveries = [other for name, other in files.items() if not name.startswith(SERVER_LOG_PREFIX)]
    for delivery in deliveries:
        if (fragment := delivery.days.get(day)) and fragment.digest and fragment.digest != entry.digest:
            old_rows, new_rows = map(fragment_store.read_fragment, (entry.digest, fragment.digest))
            repeated_count = new_rows.join(old_rows, on=[Column.ITEM_ID, Column.TIMESTAMP], how="semi").height
            is_partial = min(delivery.days) == day < max(delivery.days)
            if not is_partial and (delivery is not file or 2 * repeated_count >= new_rows.height):
                return True
    return False


def _has_only_deletions(old: ManifestEntry, new: Fragment | None, fragment_store: FragmentStore) -> bool:
    """Return whether every row of `new` is also in `old`. Added rows may be late events instead of a correction."""
    if not (new and new.digest and old.digest):
        return not new
    if new.digest == old.digest:
        return True
    key = [Column.USER_ID, Column.ITEM_ID, Column.TIMESTAMP]
    return (
        fragment_store.read_fragment(new.digest)
        .join(fragment_store.read_fragment(old.digest), on=key, how="anti", nulls_equal=True)
        .is_empty()
    )


def _retain_entries(
    entries: list[ManifestEntry], new_digest: str, fragment_store: FragmentStore, *, same_file: bool, keep_start: bool
) -> list[ManifestEntry]:
    """Return the `entries` of a day that the fragment `new_digest` does not replace.

    An entry is replaced if the new rows repeat at least half of its rows. If `keep_start` is true, its rows before the
    first new timestamp are retained, because a rolling export of the last N days starts partway through a day.
    """
    retained = []
    keys = (
        [[Column.USER_ID, Column.ITEM_ID], [Column.ITEM_ID, Column.TIMESTAMP]]
        if same_file
        else [[Column.USER_ID, Column.ITEM_ID, Column.TIMESTAMP]]
    )
    for entry in entries:
        if entry.digest in (None, new_digest):
            continue
        old_rows, new_rows = fragment_store.read_fragment(str(entry.digest)), fragment_store.read_fragment(new_digest)
        is_early = (old_rows[Column.TIMESTAMP] < new_rows[Column.TIMESTAMP].min()) & keep_start
        overlap = old_rows.filter(~is_early)
        repeated_count = max(overlap.join(new_rows, on=key, how="semi", nulls_equal=True).height for key in keys)
        if overlap.is_empty() or 2 * repeated_count < overlap.height:
            retained.append(entry)
        elif prefix_digest := fragment_store.save(old_rows.filter(is_early)):
            retained.append(entry.model_copy(update={"digest": prefix_digest, "rows": is_early.sum(), "problems": []}))
    return retained


def _check_repartitioning(
    previous: IngestionManifest, files: Mapping[str, ParsedFile], settings: EventSettings
) -> None:
    """Raise UsageError if a day's source file is missing: a time zone change repartitions from the source files."""
    for day, entries in previous.days.items():
        for entry in entries:
            file_days = files[entry.file].days if entry.file in files else {}
            if not settings.mirror and all(abs((file_day - day).days) > 1 for file_day in file_days):
                raise UsageError(
                    f"events.timezone was {previous.timezone}, and {entry.file} no longer contains {day}, so the days "
                    f"cannot be repartitioned.\n{UNCHANGED_MESSAGE} Restore the file or the setting, or set "
                    "events.mirror to drop that history."
                )
