"""Removal of old data and models that are no longer needed."""

from contextlib import ExitStack
from datetime import date

from ...workspace.files import remove_path
from ...workspace.filesystem import find_paths, is_file
from ...workspace.ledger import get_champion_stack
from ...workspace.lock import acquire_lock
from ...workspace.paths import Workspace
from ...workspace.registry import Registry
from ..registry.checkout import check_out_latest_data
from ..registry.experiments import list_served_versions
from ..storage import commits


def prune_versions(
    workspace: Workspace, cutoff_date: date, former_champion_count: int | None = None
) -> tuple[list[int], int]:
    """Delete the data and models of the versions of `workspace` that are dated before `cutoff_date`.

    The files of served versions and of the latest day are kept, as is all version metadata. So are those of the
    `former_champion_count` versions that successive rollbacks would restore or, if it is None, of every former
    champion. Return the pruned version numbers and the bytes freed.
    """
    registry = Registry(workspace)
    with acquire_lock(workspace, "run", "pruning"), ExitStack() as stack:
        check_out_latest_data(workspace)
        # Under this lock, no decision or experiment can start to serve a version that is being deleted.
        stack.enter_context(acquire_lock(workspace, "registry", "pruning"))
        versions, decisions = registry.list_versions(), registry.read_decisions()
        champions = (
            [decision.version for decision in decisions if decision.action == "approve"]
            if former_champion_count is None
            else get_champion_stack(decisions)[-1 - former_champion_count :]
        )
        cutoff_date = min(cutoff_date, max((metadata.date for metadata in versions), default=cutoff_date))
        recent_versions = (metadata.version for metadata in versions if metadata.date >= cutoff_date)
        retained_numbers = {*champions, *list_served_versions(workspace), *recent_versions}
        retained_versions = [metadata for metadata in versions if metadata.version in retained_numbers]
        pruned_versions = [metadata.version for metadata in versions if metadata.version not in retained_numbers]
        initial_size = _measure_disk_usage(workspace)
        # A rerun of a day that is kept starts from the same parent.
        for version in set(pruned_versions) - {metadata.parent for metadata in retained_versions}:
            remove_path(registry.get_package_directory(version))
        commits.prune_dvc_cache(workspace, retained_versions)
        return pruned_versions, initial_size - _measure_disk_usage(workspace)


def _measure_disk_usage(workspace: Workspace) -> int:
    directories = (workspace.dvc_cache_directory, workspace.state_directory / "versions")
    file_stats = (path.stat() for directory in directories for path in find_paths(directory, "**/*") if is_file(path))
    return sum({stat.st_ino: stat.st_size for stat in file_stats}.values())
