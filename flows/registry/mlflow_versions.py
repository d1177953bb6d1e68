"""Morrow's versions in MLflow. They are found by their commit tag, since MLflow's own numbers can differ."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ...workspace.errors import MissingArtifactError, RegistryUnavailableError, UsageError
from ...workspace.records import VersionMetadata
from ...workspace.registry import Registry
from .mlflow_registry import COMMIT_TAG, MlflowRegistry
from .packages import ensure_package

if TYPE_CHECKING:
    from mlflow.entities import RunInfo

VERSION_TAG = "morrow.version"


class SharedRegistryError(UsageError):
    """The model in a shared MLflow belongs to another workspace, or to a copy of this one that is ahead of it."""


def find_model_versions(mlflow_registry: MlflowRegistry) -> dict[str, str]:
    """Return the lowest MLflow version number of each commit in `mlflow_registry`. Create its model if needed.

    Raise SharedRegistryError if a shared model has Morrow versions, and none of them is this workspace's.
    """
    client, name = mlflow_registry.client, mlflow_registry.model_name
    if not client.search_registered_models(f"name = '{name}'"):
        client.create_registered_model(name, description="Move the `champion` alias to approve a passed version.")
    numbers: dict[str, str] = {}
    page_token = None
    while True:
        page = client.search_model_versions(
            f"name = '{name}'", max_results=1000, order_by=["version_number DESC"], page_token=page_token
        )
        numbers |= {entry.tags[COMMIT_TAG]: str(entry.version) for entry in page if COMMIT_TAG in entry.tags}
        if not (page_token := page.token):
            break
    own_commits = Registry(mlflow_registry.workspace).list_version_commits().values()
    if mlflow_registry.is_shared and numbers and numbers.keys().isdisjoint(own_commits):
        raise SharedRegistryError(
            f"The model {name!r} in MLflow has the versions of another workspace, and is left unchanged. Give this "
            "workspace its own name in registry.model."
        )
    return numbers


def register_model_version(mlflow_registry: MlflowRegistry, metadata: VersionMetadata) -> str:
    """Add the version `metadata` to `mlflow_registry` with its metrics, and return MLflow's number for it.

    Repeating this after a crash still results in one run.
    """
    from mlflow.entities import Metric, Param

    client, workspace = mlflow_registry.client, mlflow_registry.workspace
    tags = {
        "date": str(metadata.date),
        "verdict": metadata.verdict,
        COMMIT_TAG: metadata.commit,
        VERSION_TAG: str(metadata.version),
    }
    run = _get_or_create_run(mlflow_registry, metadata, tags)
    parameters = {
        "parent": metadata.parent,
        "rival": metadata.rival,
        **metadata.provenance.model_dump(exclude={"libraries"}),
    }
    client.log_batch(
        run.run_id,
        metrics=[Metric(name, value, run.start_time, 0) for name, value in metadata.metrics.items()],
        params=[Param(name, str(value)) for name, value in parameters.items()],
    )
    source = Registry(workspace).get_package_directory(metadata.version).as_uri()
    if mlflow_registry.is_shared:
        source = f"{run.artifact_uri}/model"
        with suppress(MissingArtifactError):
            _upload_package(mlflow_registry, run.run_id, ensure_package(workspace, metadata.version))
    client.set_terminated(run.run_id)
    description = "\n".join(metadata.reasons)
    model_version = client.create_model_version(
        mlflow_registry.model_name, source, run.run_id, tags, description=description
    )
    return str(model_version.version)


def _upload_package(mlflow_registry: MlflowRegistry, run_id: str, package_directory: Path) -> None:
    from mlflow.exceptions import MlflowException

    try:
        mlflow_registry.client.log_artifacts(run_id, str(package_directory), "model")
    except (MlflowException, OSError) as error:
        # The server has just responded, so its artifact store is the likely cause. The message may contain a password.
        raise RegistryUnavailableError(
            f"MLflow could not store the model's files ({type(error).__name__}). Check its artifact store, such as S3."
        ) from None


def _get_or_create_run(
    mlflow_registry: MlflowRegistry, metadata: VersionMetadata, tags: dict[str, str | None]
) -> RunInfo:
    client, name = mlflow_registry.client, mlflow_registry.model_name
    if experiment := client.get_experiment_by_name(name):
        experiment_id = experiment.experiment_id
        if experiment.lifecycle_stage == "deleted":  # It keeps its name, and accepts no runs.
            client.restore_experiment(experiment_id)
    else:
        local_uri = (mlflow_registry.workspace.state_directory / "artifacts").as_uri()
        experiment_id = client.create_experiment(name, None if mlflow_registry.uri.startswith("http") else local_uri)
    runs = client.search_runs([experiment_id], f"tags.`{COMMIT_TAG}` = '{metadata.commit}'")
    return (runs[0] if runs else client.create_run(experiment_id, tags=tags, run_name=f"v{metadata.version}")).info
