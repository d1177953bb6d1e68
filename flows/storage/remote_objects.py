"""DVC's objects in the archive."""

import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...workspace.filesystem import path_exists
from ...workspace.paths import Workspace
from ...workspace.version_files import get_object_name, has_object_content
from .git import get_login_name
from .remote_config import (
    REMOTE_NAME,
    RemoteUnavailableError,
    get_remote_options,
    translate_remote_errors,
)

if TYPE_CHECKING:
    from dvc.repo import Repo
    from dvc_data.hashfile.hash_info import HashInfo


def fetch_latest_objects(workspace: Workspace, options: dict[str, Any]) -> None:
    """Fetch the objects of the checked-out commit of `workspace` from the remote with `options`."""
    from dvc.repo import Repo

    os.environ["LOGNAME"] = get_login_name()  # DVC requires it, and a new clone has not been opened yet.
    logging.getLogger("dvc").setLevel(logging.CRITICAL)
    config = {"core": {"site_cache_dir": str(workspace.state_directory / "dvc")}, "remote": {REMOTE_NAME: options}}
    with Repo(str(workspace.root), config=config) as repo:
        objects = [
            hash_info
            for hash_infos in repo.used_objs(remote=REMOTE_NAME, force=True).values()
            for hash_info in hash_infos
        ]
        if repo.cloud.pull(objects, remote=REMOTE_NAME).failed:
            raise OSError("some files could not be read")


def fetch_remote_only_objects(repo: Repo) -> dict[str, Path]:
    """Fetch the objects that the remote has and the cache of `repo` lacks, and return their paths by object id.

    Such objects exist after a prune and in a clone.
    """
    from dvc_data.hashfile.hash_info import HashInfo

    object_ids = set(repo.cloud.get_remote_odb(REMOTE_NAME).all()) - set(repo.cache.local.all())
    if repo.cloud.pull([HashInfo("md5", object_id) for object_id in object_ids], remote=REMOTE_NAME).failed:
        raise RemoteUnavailableError("Some of the archive's files could not be read. Nothing was changed; try again.")
    return {object_id: Path(repo.cache.local.oid_to_path(object_id)) for object_id in object_ids}


def fetch_from_previous_remote(repo: Repo, previous_url: str) -> None:
    """Fetch into the cache of `repo` what only the earlier archive at `previous_url` has."""
    try:
        fetch_remote_only_objects(repo)
    except Exception as error:
        raise RemoteUnavailableError(
            f"The earlier archive, {previous_url}, cannot be read ({type(error).__name__}). After a clone or a prune "
            f"only it has some versions' files. Restore access to it, or remove it: dvc remote remove {REMOTE_NAME}"
        ) from error


def read_remote_object(workspace: Workspace, object_id: str) -> bytes | None:
    """Return the DVC object `object_id` from the archive of `workspace`, or else from DVC's default remote.

    Return None if there is no remote, or it lacks the object.
    """
    if not (options := get_remote_options(workspace) or _get_default_remote_options(workspace)):
        return None
    from dvc.fs import get_cloud_fs

    with translate_remote_errors(options["url"]), suppress(FileNotFoundError):
        filesystem_class, config, path = get_cloud_fs({}, **options)
        filesystem = filesystem_class(**config)
        return filesystem.read_bytes(filesystem.join(path, *get_object_name(object_id).split("/")))
    return None


def repair_remote_objects(repo: Repo, objects: list[HashInfo]) -> None:
    """Upload each of `objects` that the remote of `repo` lacks, or has with the wrong size.

    DVC's own push assumes that a remote with a directory's listing has all of its files.
    """
    remote_store, cache = repo.cloud.get_remote_odb(REMOTE_NAME), repo.cache.local
    remote_store.fs.fs.invalidate_cache()
    object_ids = {str(hash_info.value) for hash_info in objects}
    remote_ids = list(object_ids.intersection(remote_store.all()))
    entries = remote_store.fs.info([remote_store.oid_to_path(object_id) for object_id in remote_ids])
    sizes = {object_id: entry["size"] for object_id, entry in zip(remote_ids, entries, strict=True)}
    for object_id in object_ids:
        path = Path(cache.oid_to_path(object_id))
        if (
            path_exists(path)
            and sizes.get(object_id) != path.stat().st_size
            and has_object_content(object_id, path.read_bytes())
        ):
            remote_store.fs.put_file(str(path), remote_store.oid_to_path(object_id))


def _get_default_remote_options(workspace: Workspace) -> dict[str, Any] | None:
    from dvc.config import Config

    config = Config(str(workspace.root / ".dvc"))
    return config["remote"].get(config["core"].get("remote"))
