"""Rebuilding an old version from its commit."""

import json
import os
import platform
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING

from ...events.columns import Column
from ...events.log import EventLog
from ...events.parsing.tombstones import load_unreproducible_versions
from ...workspace.errors import MorrowError, UsageError
from ...workspace.git import read_file_at_revision
from ...workspace.paths import Workspace
from ...workspace.plugin_loader import Plugins
from ...workspace.records import VersionMetadata
from ...workspace.registry import Registry
from ..settings import ClusterSettings, load_settings
from ..stages.entrypoints import replay_stages
from ..stages.executors import create_temporary_directory
from ..stages.provenance import describe_environment, get_library_versions, get_release_string
from ..stages.run_inputs import compute_code_hash
from ..storage import commits

if TYPE_CHECKING:
    import polars as pl

SAMPLE_USER_COUNT = 500
PREDICTION_TOLERANCE = 1e-6


@dataclass(frozen=True)
class ReproductionResult:
    """The numbers of users and recommendations that were compared, and the largest absolute prediction difference."""

    user_count: int
    row_count: int
    max_difference: float


def reproduce_version(workspace: Workspace, version: int, report_progress: Callable[[str], None]) -> ReproductionResult:
    """Retrain and re-evaluate `version` of `workspace` from its versioned log, and compare it with the original.

    `report_progress` is called with a message before each step. Raise MorrowError if the recommendations or the verdict
    differ.
    """
    metadata = Registry(workspace).get_version(version)
    provenance = metadata.provenance
    if reason := load_unreproducible_versions(workspace).get(version):
        raise UsageError(f"Version {version} no longer reproduces: {reason}")
    if provenance.code != compute_code_hash():
        remedy = (
            "Check out the source that made it"
            if provenance.release == get_release_string()
            else f"Install {provenance.release}"
        )
        raise UsageError(
            f"Version {version} was made by other code than this "
            f"(source hash {provenance.code}, not {compute_code_hash()}).\n"
            f"{remedy} in a new environment, and run this command from there.\n"
            f"It was made with {describe_environment(provenance)}."
        )
    cluster = _resolve_cluster_settings(workspace, metadata)
    # Sums of floats depend on how they are split between threads.
    os.environ["OMP_NUM_THREADS"] = str(provenance.threads)
    with create_temporary_directory(workspace, cluster) as directory:
        original, rebuilt = Workspace(Path(directory, "original")), Workspace(Path(directory, "rebuilt"))
        report_progress(f"Fetching the data of commit {metadata.commit}")
        paths_by_workspace = {
            rebuilt: (rebuilt.log_directory, rebuilt.inputs_directory),
            original: (original.aggregates_directory, original.models_directory),
        }
        for temporary_workspace, paths in paths_by_workspace.items():
            for path in paths:
                commits.fetch_version_directory(
                    workspace, version, path.relative_to(temporary_workspace.root).as_posix(), path
                )
        rebuilt.params_path.write_text(
            read_file_at_revision(workspace, metadata.commit, workspace.params_path.name), encoding="utf-8"
        )
        Plugins.load(original.models_directory / "objectives").write_files(rebuilt.plugins_directory)
        report_progress(f"Training and evaluating {metadata.date} again")
        replay_stages(
            rebuilt, load_settings(rebuilt).model_copy(update={"cluster": cluster}), metadata.date, "features", "gate"
        )
        expected, actual = (
            _recommend_for_sample(temporary_workspace, EventLog(rebuilt.log_directory), metadata.date)
            for temporary_workspace in (original, rebuilt)
        )
        verdict = json.loads((rebuilt.metrics_directory / "gate.json").read_bytes())["verdict"]

    keys = [Column.USER_ID, Column.ITEM_ID, Column.RANK]
    if not expected.select(keys).equals(actual.select(keys)):
        mismatch = "its lists differ"
    elif (
        max_difference := float(abs((expected.drop(keys) - actual.drop(keys)).fill_null(0).to_numpy()).max(initial=0))
    ) > PREDICTION_TOLERANCE:
        mismatch = f"its predictions differ by up to {max_difference:.3g}"
    elif verdict != metadata.verdict:
        mismatch = f"it is {verdict} now"
    else:
        return ReproductionResult(expected[Column.USER_ID].n_unique(), len(expected), max_difference)
    changed_versions = [
        f"{name}=={pinned}"
        for name, pinned in provenance.libraries.items()
        if get_library_versions().get(name) != pinned
    ]
    if provenance.python not in (None, platform.python_version()):
        changed_versions.insert(0, f"Python {provenance.python}")
    hint = (
        f"It was made with {', '.join(changed_versions)}."
        if changed_versions
        else "Another kind of processor may round differently."
    )
    raise MorrowError(f"Version {version} did not reproduce: {mismatch}. {hint}")


def _resolve_cluster_settings(workspace: Workspace, metadata: VersionMetadata) -> ClusterSettings:
    """Return cluster settings with the version's worker count. The trees depend on it, and nothing else does."""
    worker_count = max(fit["workers"] for fit in metadata.reports["objectives"]["fits"].values())
    if worker_count == 1:
        return ClusterSettings()
    cluster = load_settings(workspace).cluster
    if not cluster.scheduler or (cluster.tree_workers or 1) == 1:
        raise UsageError(
            f"The trees of version {metadata.version} were fitted by {worker_count} Dask workers. "
            f"Set cluster.scheduler to a cluster that has as many, and cluster.tree_workers to {worker_count}. "
            "LightGBM then listens on every interface of those workers."
        )
    return cluster.model_copy(update={"tree_workers": worker_count})


def _recommend_for_sample(workspace: Workspace, log: EventLog, day: date) -> pl.DataFrame:
    from ...features.offline.store import OfflineStore
    from ...ranking.recommender import Recommender
    from ...ranking.version import Version

    users = log.read(day, day, [Column.USER_ID])[Column.USER_ID].drop_nulls().unique().sort()
    sample = users.sample(min(SAMPLE_USER_COUNT, len(users)), seed=0)
    return Recommender(
        Version.load(workspace.models_directory), OfflineStore(log, workspace.aggregates_directory, day)
    ).recommend(sample)
