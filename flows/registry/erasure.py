"""Erasure of users from the stores, the history and all later runs.

The first commit records the erasure as pending, by the users' salted hashes, and the last one clears that. Each step
between them is idempotent. DVC's objects are deleted last, so a resumed erasure can recover the ids from them.
"""

import json
from dataclasses import dataclass
from datetime import UTC, date, datetime
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl
import yaml

from ...events.erasure import contains_users, erase_from_history, erase_from_tables, find_erased_users
from ...events.log import EventLog
from ...events.parsing.tombstones import Tombstones, load_tombstones
from ...events.sources.paths import TOMBSTONES_FILE
from ...features.offline.stage import update_daily_aggregates
from ...features.online import materialization as online
from ...serving import event_log
from ...workspace.files import remove_path
from ...workspace.filesystem import find_paths, path_exists
from ...workspace.git import read_file_at_revision
from ...workspace.lock import acquire_lock
from ...workspace.paths import Workspace
from ...workspace.registry import Registry, read_version_metadata
from ..settings import Settings, load_settings
from ..stages.materialization import materialize_features
from ..stages.provenance import get_log_hash
from ..storage import dvc_repository, remote
from ..storage.git import commit_paths, get_current_actor, require_latest_checkout
from ..storage.remote_config import REMOTE_NAME
from ..storage.remote_objects import fetch_remote_only_objects
from .checkout import check_out_latest_data

if TYPE_CHECKING:
    from dvc.repo import Repo


@dataclass(frozen=True)
class ErasureResult:
    """The `row_count` of erased rows, and the `versions` that are no longer reproducible as a result."""

    row_count: int
    versions: list[int]


def forget_users(workspace: Workspace, user_ids: pl.Series) -> ErasureResult:
    """Erase `user_ids` from `workspace` and its remote, and exclude them from later runs.

    This also finishes an interrupted erasure.
    """
    with acquire_lock(workspace, "run", "forgetting users"):
        require_latest_checkout(workspace)
        settings, previous = load_settings(workspace), load_tombstones(workspace)
        remote.require_up_to_date(workspace)
        reason = f"{get_current_actor(workspace)} had users erased from its data on {datetime.now(UTC):%Y-%m-%d}."
        previous.start_erasure(user_ids, reason).save(workspace)
        return _run_erasure(workspace, settings, None if previous.pending else user_ids)


def resume_erasure(workspace: Workspace) -> ErasureResult:
    """Finish the erasure that the tombstones of `workspace` record as pending."""
    with acquire_lock(workspace, "run", "finishing an erasure"):
        return _run_erasure(workspace, load_settings(workspace), None)


def _run_erasure(workspace: Workspace, settings: Settings, user_ids: pl.Series | None) -> ErasureResult:
    """Erase the pending users, whose ids are recovered from the data if `user_ids` is None."""
    result, tombstones = ErasureResult(0, []), load_tombstones(workspace)
    if pending := tombstones.pending:
        commit_paths(workspace, f"Start erasing {len(pending.users):,} users", [TOMBSTONES_FILE])
        pending_users = Tombstones(salt=tombstones.salt, users=pending.users)
        event_log.erase_from_event_logs(workspace.server_log_directory, pending_users.contains_user)
        result = _erase_from_data(workspace, settings, pending_users, user_ids, pending.reason)
        load_tombstones(workspace).model_copy(update={"pending": None}).save(workspace)
    commit_paths(workspace, "Finish erasing the forgotten users", [TOMBSTONES_FILE])
    remote.push_commits(workspace)
    return result


def _erase_from_data(
    workspace: Workspace, settings: Settings, pending_users: Tombstones, user_ids: pl.Series | None, reason: str
) -> ErasureResult:
    """Erase the users from the history, both stores, DVC's cache and the remote."""
    check_out_latest_data(workspace)
    # With a cluster, a killed `reproduce` or `backtest` leaves its copy of the log here.
    for temporary_directory in find_paths(workspace.state_directory, "morrow-*"):
        remove_path(temporary_directory)
    revisions = Registry(workspace).list_version_commits()
    remote.push_workspace(workspace)
    with dvc_repository.open_dvc_repository(workspace) as repo:
        for partial_download in find_paths(Path(repo.cache.local.path), "**/*.tmp"):
            remove_path(partial_download)
        fetched_objects = fetch_remote_only_objects(repo) if settings.archive.remote else {}
        objects = {object_id: Path(repo.cache.local.oid_to_path(object_id)) for object_id in repo.cache.local.all()}
        if user_ids is None:
            user_ids = find_erased_users(objects.values(), pending_users)
        affected_objects = {object_id: file for object_id, file in objects.items() if contains_users(file, user_ids)}
        versions = [
            version
            for version, revision in revisions.items()
            if affected_objects.keys() & _list_log_objects(workspace, repo, revision)
        ]
    tombstones = load_tombstones(workspace)
    tombstones.model_copy(update={"versions": dict.fromkeys(versions, reason) | tombstones.versions}).save(workspace)

    day = read_version_metadata(workspace, ["HEAD"])[0].date if revisions else datetime.now(UTC).date()
    row_count = erase_from_history(workspace, user_ids, day)
    if revisions:
        _commit_erased_outputs(workspace, settings, user_ids, day)
        materialize_features(workspace, settings, day, repair=True)
        # The store may have a row of a user whose history was pruned, and whose id was therefore not recovered.
        stored_ids = filter(pending_users.contains_user, online.list_online_users(workspace, settings.store))
        online.erase_online_users(workspace, settings.store, [*user_ids, *stored_ids])
    if settings.archive.remote:
        remote.push_workspace(workspace)
        with dvc_repository.open_dvc_repository(workspace) as repo:
            remote_store = repo.cloud.get_remote_odb(REMOTE_NAME)
            for name in remote_store.oids_exist(list(affected_objects)):
                remote_store.delete(name)
            used_object_ids = {name.value for names in repo.used_objs(force=True).values() for name in names}
        _delete_objects({name: file for name, file in fetched_objects.items() if name not in used_object_ids})
    _delete_objects(affected_objects)
    return ErasureResult(row_count, versions)


def _commit_erased_outputs(workspace: Workspace, settings: Settings, user_ids: pl.Series, day: date) -> None:
    """Update the outputs that derive from the erased log up to `day`, and commit them."""
    update_daily_aggregates(EventLog(workspace.log_directory), workspace.aggregates_directory, day, settings.features)
    erase_from_tables(workspace.evaluation_directory, user_ids)
    with dvc_repository.open_dvc_repository(workspace) as repo:
        # The training stages stay out of date, so that a rerun of the day does not reuse their models.
        for stage in ("ingest", "validate", "features", "evaluate"):
            repo.commit(stage, force=True)
    commit_paths(workspace, "Erase the forgotten users from the data", ["dvc.lock", TOMBSTONES_FILE])


def _list_log_objects(workspace: Workspace, repo: Repo, revision: str) -> set[str]:
    """Return the ids of the DVC objects of the log at `revision`, or an empty set if it was pruned."""
    directory_hash = get_log_hash(workspace, yaml.safe_load(read_file_at_revision(workspace, revision, "dvc.lock")))
    listing_path = Path(repo.cache.local.oid_to_path(directory_hash))
    return {entry["md5"] for entry in json.loads(listing_path.read_bytes())} if path_exists(listing_path) else set()


def _delete_objects(objects: dict[str, Path]) -> None:
    for file in objects.values():
        file.unlink(missing_ok=True)
