"""A version's files under `.morrow/`: verified before each use, and rebuilt from DVC's objects if they are damaged.

They are copies, never hard links, so damage to them leaves DVC's cache intact. The cache is read by its documented
layout, because serving must not import DVC: an object is named by its MD5, and a `.dir` object lists a directory.
"""

import hashlib
import json
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from .digests import compute_file_digests
from .errors import MissingArtifactError
from .files import sync_tree, write_atomically, write_bytes_atomically
from .git import read_file_at_revision
from .paths import Workspace
from .records import VersionMetadata
from .registry import Registry

logger = logging.getLogger(__name__)

type ObjectReader = Callable[[str], bytes | None]
"""Returns the content of a DVC object by its id, or None if there is no such object."""


def get_object_name(object_id: str) -> str:
    """Return the path of the DVC object `object_id`, relative to a cache or a remote."""
    return f"files/md5/{object_id[:2]}/{object_id[2:]}"


def has_object_content(object_id: str, content: bytes) -> bool:
    """Return whether `content` is that of the DVC object `object_id`."""
    return hashlib.md5(content).hexdigest() == object_id.removesuffix(".dir")


def verify_version_directory(
    workspace: Workspace, version: int, read_remote_object: ObjectReader | None = None
) -> Path:
    """Return the directory of the files of `version` in `workspace`, after rebuilding them if they fail verification.

    `read_remote_object` supplies what DVC's local cache lacks. Raise MissingArtifactError if that is not enough.
    """
    registry = Registry(workspace)
    metadata, directory = registry.get_version(version), registry.get_package_directory(version) / "artifacts/version"
    if _is_intact(workspace, metadata, directory):
        return directory
    present_ids = compute_file_digests(directory, "md5")
    with suppress(MissingArtifactError):
        object_ids = _list_version_objects(workspace, metadata, read_remote_object)
        contents = {
            name: _read_object(workspace, object_id, read_remote_object)
            for name, object_id in object_ids.items()
            if present_ids.get(name) != object_id
        }
        for name, content in contents.items():
            write_bytes_atomically(directory / name, content)
        for name in present_ids.keys() - object_ids.keys():
            (directory / name).unlink(missing_ok=True)
        sync_tree(directory)
        if _is_intact(workspace, metadata, directory):
            if present_ids:
                logger.warning("The files of version %s failed verification, and were rebuilt from DVC.", version)
            return directory
    remedy = (
        "Its remote does not have them either: they were pruned, or not pushed."
        if read_remote_object
        else f"`morrow restore {version}` fetches them from the archive."
    )
    raise MissingArtifactError(
        f"The files of version {version} are {'damaged' if present_ids else 'missing'}, and DVC's cache has no intact "
        f"copy. {remedy}"
    )


def _is_intact(workspace: Workspace, metadata: VersionMetadata, directory: Path) -> bool:
    if metadata.files is not None:
        return compute_file_digests(directory) == metadata.files
    # A version of format 1 lists no SHA-256, but its commit has DVC's hash of each directory.
    for name, object_id in _read_directory_ids(workspace, metadata).items():
        digests = compute_file_digests(directory / name, "md5")
        listing = json.dumps([{"md5": digest, "relpath": path} for path, digest in digests.items()])
        if not has_object_content(object_id, listing.encode()):
            return False
    return True


def _read_directory_ids(workspace: Workspace, metadata: VersionMetadata) -> dict[str, str]:
    """Return the DVC object id of each subdirectory of the version `metadata`, by name."""
    dvc_lock = yaml.load(read_file_at_revision(workspace, metadata.commit, "dvc.lock"), yaml.CSafeLoader)
    return get_model_outputs(workspace, dvc_lock)


def get_model_outputs(workspace: Workspace, dvc_lock: dict[str, Any]) -> dict[str, str]:
    """Return the object id of each model directory of `workspace` in the parsed `dvc_lock`, by name."""
    prefix = f"{workspace.models_directory.name}/"
    return {
        output["path"].removeprefix(prefix): output["md5"]
        for stage in dvc_lock["stages"].values()
        for output in stage.get("outs", [])
        if output["path"].startswith(prefix) and output["md5"].endswith(".dir")
    }


def _list_version_objects(
    workspace: Workspace, metadata: VersionMetadata, read_remote_object: ObjectReader | None
) -> dict[str, str]:
    """Return the DVC object id of each file of the version `metadata`, by relative name."""

    def read_listing(object_id: str) -> dict[str, str]:
        entries = json.loads(_read_object(workspace, object_id, read_remote_object))
        return {entry["relpath"]: entry["md5"] for entry in entries}

    try:
        return {
            f"{directory_name}/{name}": object_id
            for directory_name, directory_id in _read_directory_ids(workspace, metadata).items()
            for name, object_id in read_listing(directory_id).items()
        }
    except MissingArtifactError:
        # A plain `dvc push` sends the latest run alone, whose inputs include a copy of the champion at that time.
        later_versions = [other for other in Registry(workspace).list_versions() if other.rival == metadata.version]
        if not later_versions:
            raise
        inputs = yaml.safe_load(read_file_at_revision(workspace, later_versions[-1].commit, "inputs.dvc"))
        listing = read_listing(inputs["outs"][0]["md5"])
        return {name.removeprefix("rival/"): md5 for name, md5 in listing.items() if name.startswith("rival/")}


def _read_object(workspace: Workspace, object_id: str, read_remote_object: ObjectReader | None) -> bytes:
    """Return the verified content of `object_id`. One that came from the remote replaces the cache's."""
    path = workspace.dvc_cache_directory / get_object_name(object_id)
    with suppress(FileNotFoundError):
        if has_object_content(object_id, cached_content := path.read_bytes()):
            return cached_content
    content = read_remote_object(object_id) if read_remote_object else None
    if content is None or not has_object_content(object_id, content):
        raise MissingArtifactError(f"DVC has no intact object {object_id}.")
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)
        temporary_path.chmod(0o444)
    return content
