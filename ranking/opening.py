"""Open a workspace's version and its online store."""

from pathlib import Path

from ..features.online.settings import StoreSettings
from ..features.online.store import OnlineStore
from ..features.store import Store
from ..workspace.errors import UsageError
from ..workspace.filesystem import path_exists
from ..workspace.formats import load_last_valid_section
from ..workspace.paths import Workspace
from ..workspace.registry import Registry
from ..workspace.version_files import verify_version_directory
from .version import Version


def open_version_and_store(root: Path, version: int | None) -> tuple[Version, Store]:
    """Return `version` (the champion if None) of the workspace at `root`, and its online store's current snapshot."""
    workspace = Workspace(root.resolve())
    if not path_exists(workspace.marker):
        raise UsageError(f"{root} is not a Morrow workspace. Create one with `morrow init`.")
    version_number = Registry(workspace).get_champion() if version is None else version
    if version_number is None:
        raise UsageError("There is no champion yet. See `morrow status`, then `morrow approve V`.")
    return Version.load(verify_version_directory(workspace, version_number)), online_store(workspace).snapshot()


def online_store(workspace: Workspace) -> OnlineStore:
    """Return the online store of `workspace`, configured by the `store` section of its params.yaml."""
    return OnlineStore(workspace, load_last_valid_section(workspace, "store", StoreSettings))
