"""Detection of a change of the parsing settings that alters the rows of published days."""

import tempfile
from collections.abc import Iterable, Mapping
from datetime import date
from pathlib import Path
from typing import Any

import polars as pl
from pydantic import BaseModel

from ...workspace.executor import Executor
from ...workspace.paths import Workspace
from ..columns import Column
from ..parsing.event_files import PARSING_SETTINGS, hash_parsing_settings, parse_sources
from ..parsing.fragments import Fragment, FragmentStore, ParsedFile
from ..schema import list_non_null_columns
from ..settings import EventSettings
from .manifest import IngestionManifest


class HistoryRewrite(BaseModel):
    """The names of the changed `settings`, and the number of published days whose rows they alter."""

    settings: list[str]
    day_count: int


def dump_parsing_settings(settings: EventSettings) -> dict[str, Any]:
    """Return the fields of `settings` that affect parsing, as JSON values."""
    return settings.model_dump(mode="json", include=PARSING_SETTINGS)


def find_history_rewrite(
    previous: IngestionManifest,
    staged: IngestionManifest,
    files: Mapping[str, ParsedFile],
    day: date,
    settings: EventSettings,
    *,
    workspace: Workspace,
    fragment_store: FragmentStore,
    executor: Executor,
) -> HistoryRewrite | None:
    """Return how `settings` alter the days up to `day` that `previous` published, or None if they alter none.

    `staged` is the manifest of `files`, parsed with `settings`. Added columns alter nothing. To exclude the effect of
    late rows and corrections, the files of `workspace` are also parsed with the previous settings, on `executor`.
    """
    if previous.parsing:
        is_unchanged = previous.parsing == dump_parsing_settings(settings)
    else:
        is_unchanged = not previous.days or hash_parsing_settings(settings) in {
            entry.reading for entry in previous.days[max(previous.days)]
        }
    if is_unchanged:
        return None
    is_repartitioned = previous.timezone != settings.timezone
    changed_days = [
        d
        for d, statistics in previous.profiles.items()
        if d <= day
        and statistics.digest
        and (d not in staged.profiles or staged.profiles[d].digest != statistics.digest)
        and (is_repartitioned or not _has_same_rows(previous.days[d], staged.days.get(d, []), fragment_store))
    ]
    if changed_days and previous.parsing and not is_repartitioned:
        with tempfile.TemporaryDirectory(prefix="morrow-", dir=workspace.state_directory) as directory:
            cache_directory = Path(directory, "parsed")
            old_files = parse_sources(
                workspace, settings.model_copy(update=previous.parsing), executor, cache_directory
            )
            both_stores = FragmentStore((cache_directory, *fragment_store.directories))
            # A file that only the new settings can read has no earlier meaning, unless it was ingested before.
            names = [
                name for name in files if name in old_files and (not old_files[name].fault or name in previous.files)
            ]
            changed_days = [
                d
                for d in changed_days
                if not all(_has_same_day(old_files[name], files[name], d, both_stores) for name in names)
            ]
    if not changed_days:
        return None
    return HistoryRewrite(settings=_list_changed_settings(previous, settings), day_count=len(changed_days))


def _has_same_day(old: ParsedFile, new: ParsedFile, day: date, fragment_store: FragmentStore) -> bool:
    old_fragments, new_fragments = ([file.days[day]] if day in file.days else [] for file in (old, new))
    return _has_same_rows(old_fragments, new_fragments, fragment_store)


def _has_same_rows(old: Iterable[Fragment], new: Iterable[Fragment], fragment_store: FragmentStore) -> bool:
    """Return whether the fragments `old` and `new` have the same distinct rows, in the columns that `old` populates."""
    old_rows, new_rows = read_fragments(old, fragment_store), read_fragments(new, fragment_store)
    if old_rows.is_empty() or new_rows.is_empty():
        return old_rows.height == new_rows.height
    columns = [name for name in list_non_null_columns(old_rows) if name != "copy"]
    if not set(columns) <= set(new_rows.columns):
        return False
    old_hashes, new_hashes = (
        rows.select(pl.col(columns).cast(pl.String)).hash_rows().unique().sort() for rows in (old_rows, new_rows)
    )
    return old_hashes.equals(new_hashes)


def read_fragments(fragments: Iterable[Fragment], fragment_store: FragmentStore) -> pl.DataFrame:
    """Return the concatenated rows of `fragments` from `fragment_store`. The result always has `item_id`."""
    frames = (fragment_store.read_fragment(fragment.digest) for fragment in fragments if fragment.digest)
    return pl.concat([pl.DataFrame(schema={Column.ITEM_ID: pl.String}), *frames], how="diagonal_relaxed")


def _list_changed_settings(previous: IngestionManifest, settings: EventSettings) -> list[str]:
    if not previous.parsing:
        return ["events.timezone" if previous.timezone != settings.timezone else "events.columns or another events key"]
    names = []
    for name, new in dump_parsing_settings(settings).items():
        if (old := previous.parsing.get(name, new)) != new and name == "columns":
            names += [f"events.columns.{key}" for key in sorted({*old, *new}) if old.get(key) != new.get(key)]
        elif old != new:
            names.append(f"events.{name}")
    return names
