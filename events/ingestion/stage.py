"""The ingest stage: convert the source files to a staged log, which has no effect until it is validated."""

import shutil
import tempfile
from datetime import date
from pathlib import Path

from pydantic import BaseModel

from ...workspace.errors import UsageError
from ...workspace.executor import THREAD_EXECUTOR, Executor
from ...workspace.files import link_file, remove_temporary_files, write_text_atomically
from ...workspace.filesystem import find_paths, path_exists
from ...workspace.paths import Workspace
from ..canonical_columns import make_extra_name
from ..dates import get_today
from ..errors import UNCHANGED_MESSAGE
from ..parsing.dimension_files import get_dimension_cache_directories, parse_dimension_tables
from ..parsing.event_files import hash_parsing_settings, parse_sources, raise_file_errors
from ..parsing.fragments import FragmentStore, ParsedFile, get_fragment_path, get_parse_cache_directory
from ..parsing.typed_table import format_column_names
from ..schema import MANIFEST_FILE
from ..settings import EventSettings
from ..sources.discovery import SERVER_LOG_PREFIX, is_source_directory_missing, list_source_warnings
from .completeness import find_failed_days, list_event_days, raise_no_events_error
from .dimension_history import publish_table, update_table_history
from .manifest import IngestionManifest, merge_fragments, read_ingestion_manifest
from .partitions import build_partitions, write_log_manifest
from .placeholder_users import describe_placeholder_id
from .rewrites import HistoryRewrite, dump_parsing_settings, find_history_rewrite

SUMMARY_FILENAME = "notes.json"


class IngestionSummary(BaseModel):
    """Information about the source files that validation needs, other than their rows."""

    skipped: bool = False  # later days have events, and there is no file for this day
    unread: list[str] = []  # errors of unreadable files that appear to belong to later days
    left_out: dict[str, int] = {}  # counts of rows dropped from the items table and the custom tables, by reason
    outlived: int = 0  # the number of days with rows that are no longer in any source file
    warnings: list[str] = []
    settings_digest: str = ""  # hash of the settings that the files were parsed with
    rewrite: HistoryRewrite | None = None  # how a change to those settings alters the published days
    mirror: bool = False  # rows that leave the source files are meant to leave the log


def ingest_sources(
    workspace: Workspace, day: date, settings: EventSettings, executor: Executor = THREAD_EXECUTOR
) -> None:
    """Stage the log of `workspace` up to `day`, from the files that `settings` names. Tasks run on `executor`.

    Unchanged files and days are hard-linked, so the cost is proportional to the new data.
    """
    workspace = Workspace(workspace.root.absolute())
    files = parse_sources(workspace, settings, executor)
    if not path_exists(workspace.ingested_directory) and path_exists(workspace.log_directory / MANIFEST_FILE):
        raise UsageError(f"{workspace.ingested_directory} is missing. Restore it with `dvc checkout` or `dvc pull`.")
    previous = read_ingestion_manifest(workspace.ingested_directory)
    if not files and not previous.days:
        raise_no_events_error(files, settings)
    if day not in previous.days and is_source_directory_missing(workspace, settings):
        raise UsageError(
            f"The directory of events.path does not exist ({settings.path}), and the history does not have {day}.\n"
            f"{UNCHANGED_MESSAGE} Restore the directory, or correct events.path in params.yaml."
        )
    raise_file_errors(files, day)
    check_column_mapping(files, settings, previous)
    shutil.rmtree(workspace.staging_directory, ignore_errors=True)
    fragment_store = FragmentStore(
        (
            workspace.staging_directory / "delivered",
            workspace.ingested_directory,
            get_parse_cache_directory(workspace),
            *get_dimension_cache_directories(workspace),
        )
    )
    manifest = merge_fragments(previous, files, day, settings, fragment_store)
    manifest.tables = {}
    if max(previous.days, default=day) <= day or not previous.parsing:  # later days keep their earlier parsing
        manifest.parsing = dump_parsing_settings(settings)
    dropped_counts: dict[str, int] = {}
    for name, parsed_table in parse_dimension_tables(workspace, day, settings, executor).items():
        if parsed_table is None and name not in previous.tables:
            raise UsageError(f"There is no file for the {name} table. Correct its path in params.yaml.")
        dropped_counts |= parsed_table.excluded_counts if parsed_table else {}
        if parsed_table and parsed_table.days:
            manifest.tables[name] = update_table_history(
                name, previous.tables.get(name), parsed_table, day, fragment_store
            )
        elif name in previous.tables:
            manifest.tables[name] = previous.tables[name]
    fragment_store.copy_from_cache(manifest.get_digests(), get_parse_cache_directory(workspace))
    write_staged_log(manifest, day, fragment_store, workspace, executor)
    has_later_events = any(
        d > day
        for d in list_event_days(files, {d: p.rows for d, p in previous.profiles.items()}, get_today(settings.timezone))
    )
    source_fragments = {(name, fragment.digest) for name, file in files.items() for fragment in file.days.values()}
    summary = IngestionSummary(
        skipped=has_later_events and find_failed_days(files).isdisjoint([day, None]),
        unread=[f"{file.fault.cause} {file.fault.advice}" for file in files.values() if file.fault][:3],
        left_out=dropped_counts,
        warnings=[
            *list_source_warnings(workspace, settings),
            *(describe_placeholder_id(i) for i in manifest.anonymous_user_ids if i not in settings.anonymous_user_ids),
        ],
        settings_digest=hash_parsing_settings(settings),
        rewrite=find_history_rewrite(
            previous,
            manifest,
            files,
            day,
            settings,
            workspace=workspace,
            fragment_store=fragment_store,
            executor=executor,
        ),
        mirror=settings.mirror,
        outlived=sum(
            any((p.file, p.digest) not in source_fragments for p in entries)
            for d, entries in manifest.days.items()
            if d <= day
        ),
    )
    write_text_atomically(workspace.staging_directory / SUMMARY_FILENAME, summary.model_dump_json())


def hash_day_inputs(
    workspace: Workspace, day: date, settings: EventSettings, executor: Executor = THREAD_EXECUTOR
) -> str:
    """Return a hash of `settings` and of the rows that ingest would now stage for `day` in `workspace`.

    The source files are parsed on `executor`.
    """
    files, previous = (
        parse_sources(workspace, settings, executor),
        read_ingestion_manifest(workspace.ingested_directory),
    )
    with tempfile.TemporaryDirectory(prefix="morrow-", dir=workspace.state_directory) as directory:
        fragment_store = FragmentStore(
            (Path(directory), workspace.ingested_directory, get_parse_cache_directory(workspace))
        )
        manifest = merge_fragments(previous, files, day, settings, fragment_store)
    return manifest.hash_day_inputs(day, hash_parsing_settings(settings))


def check_column_mapping(files: dict[str, ParsedFile], settings: EventSettings, previous: IngestionManifest) -> None:
    """Raise UsageError if `events.columns` or `events.extra` in `settings` names a column that does not exist.

    A column exists if it is in one of `files`, or in a day of the manifest `previous`.
    """
    source_files = [file for name, file in files.items() if file.header and not name.startswith(SERVER_LOG_PREFIX)]
    present_columns = {canonical_column for file in source_files for canonical_column in file.roles}.union(
        *(p.exported for p in previous.profiles.values())
    )
    for canonical_column, column in (
        settings.columns | {make_extra_name(column): column for column in settings.extra}
    ).items():
        if source_files and column and canonical_column not in present_columns:
            raise UsageError(
                f"No file has the column {format_column_names([column])}, which is given for {canonical_column}. "
                f"The columns are {format_column_names(source_files[-1].header)}.\n{UNCHANGED_MESSAGE} "
                "Correct events.columns or events.extra in params.yaml."
            )


def write_staged_log(
    manifest: IngestionManifest,
    day: date,
    fragment_store: FragmentStore,
    workspace: Workspace,
    executor: Executor = THREAD_EXECUTOR,
) -> None:
    """Write the `log` and `delivered` directories, up to `day`, into the staging directory of `workspace`.

    The log has every fragment in `manifest`, including the quarantined ones, which validation checks again. They are
    read from `fragment_store`. Tasks run on `executor`.
    """
    manifest.last_day = day
    _write_log(
        manifest,
        fragment_store,
        executor,
        omit_quarantined=False,
        log_directory=workspace.log_directory,
        output_directory=workspace.staging_directory,
        cache_directory=get_parse_cache_directory(workspace),
    )


def _write_log(
    manifest: IngestionManifest,
    fragment_store: FragmentStore,
    executor: Executor,
    *,
    omit_quarantined: bool,
    log_directory: Path,
    output_directory: Path,
    cache_directory: Path,
) -> None:
    """Write `log` and `delivered` into `output_directory`. Unchanged partitions are linked from `log_directory`."""
    day, entries_by_day = manifest.last_day, manifest.get_published_entries() if omit_quarantined else manifest.days
    statistics_by_day = build_partitions(
        manifest.model_copy(update={"days": entries_by_day}),
        day,
        fragment_store,
        log_directory=log_directory,
        output_directory=output_directory / "log",
        cache_directory=cache_directory,
        executor=executor,
    )
    remove_temporary_files(output_directory)
    tables = {
        name: publish_table(name, table, day, fragment_store, output_directory / "log")
        for name, table in sorted(manifest.tables.items())
    }
    quarantined_days = [d for d in manifest.days if d <= day and d not in entries_by_day]
    write_log_manifest(statistics_by_day, tables, manifest.timezone, quarantined_days, output_directory / "log")
    manifest.profiles = statistics_by_day | {
        d: p for d, p in manifest.profiles.items() if d > day and d in manifest.days
    }
    for fragment_digest in manifest.get_digests():
        link_file(
            fragment_store.find_path(fragment_digest),
            get_fragment_path(output_directory / "delivered", fragment_digest),
        )
    write_text_atomically(
        output_directory / "delivered" / MANIFEST_FILE, manifest.model_dump_json(exclude_defaults=True)
    )


def publish_staged_log(workspace: Workspace, manifest: IngestionManifest | None = None) -> None:
    """Replace the ingested fragments and the log of `workspace` with the staged ones, without the quarantined rows.

    `manifest` is the staged manifest with updated quarantine records. By default they are as staged.
    """
    workspace = Workspace(workspace.root.absolute())
    staged_fragments = workspace.staging_directory / "delivered"
    with tempfile.TemporaryDirectory(prefix="morrow-", dir=workspace.state_directory) as name:
        # Quarantined rows may have superseded or matched rows of other days, so those are rebuilt as well.
        _write_log(
            manifest or read_ingestion_manifest(staged_fragments),
            FragmentStore((staged_fragments, workspace.ingested_directory)),
            THREAD_EXECUTOR,
            omit_quarantined=True,
            log_directory=workspace.staging_directory / "log",
            output_directory=Path(name),
            cache_directory=get_parse_cache_directory(workspace),
        )
        sync_directory(Path(name, "delivered"), workspace.ingested_directory)
        sync_directory(Path(name, "log"), workspace.log_directory)


def sync_directory(source: Path, target: Path) -> None:
    """Make the directory `target` equal to `source`.

    The manifest is replaced after the files that it lists, and before any file is removed.
    """
    source_inodes, target_inodes = _read_inodes(source), _read_inodes(target)
    for name in sorted(source_inodes, key=lambda name: name == MANIFEST_FILE):
        if source_inodes[name] != target_inodes.get(name):
            link_file(source / name, target / name)
    for name in target_inodes.keys() - source_inodes.keys():
        (target / name).unlink()


def _read_inodes(directory: Path) -> dict[str, tuple[int, int]]:
    """Return the device and inode number of each file under `directory`, keyed by relative path."""
    files = (path for path in find_paths(directory, "**") if not path.info.is_dir())
    return {str(file)[len(f"{directory}/") :]: ((stat := file.stat()).st_dev, stat.st_ino) for file in files}
