"""The Prefect work pool that scheduled runs go through, and its worker."""

import os
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ...features.online.settings import PASSWORD_VARIABLE
from ...workspace.errors import UsageError
from ...workspace.paths import Workspace
from ..credentials import VARIABLE_PATTERN, iter_string_settings
from ..settings import Settings

if TYPE_CHECKING:
    from prefect.workers.base import BaseWorker

# The workspace is not a parameter, so that whoever starts a run cannot point the flow at another directory.
WORKSPACE_VARIABLE = "MORROW_WORKSPACE"
# Prefixes of the worker's environment variables that a run's container receives. Prefect forwards its own settings.
_FORWARDED_PREFIXES = (
    "AWS_",
    "MLFLOW_TRACKING_",
    "MORROW_EVENTS_",
    "OMP_",
    "PG",
    "DO_NOT_TRACK",
    PASSWORD_VARIABLE,
    WORKSPACE_VARIABLE,
)


def deploy_to_work_pool(
    deployment: Any, workspace: Workspace, settings: Settings, concurrency_limit: int
) -> BaseWorker[Any, Any, Any]:
    """Apply `deployment` to the work pool of `workspace`, and return an unstarted worker for the pool.

    `settings` gives the pool's name and type. The worker executes at most `concurrency_limit` runs at a time.
    """
    from prefect import get_client
    from prefect.client.schemas.actions import WorkPoolCreate
    from prefect.exceptions import ObjectAlreadyExists

    worker_class, deployment.job_variables = (
        _configure_docker_worker(workspace, settings)
        if settings.schedule.pool == "docker"
        else _configure_process_worker()
    )
    name, template = f"{settings.registry.model}-{worker_class.type}", worker_class.get_default_base_job_template()
    # Prefect fills in the placeholders among a deployment's variables only if it merges them into a dict here.
    template["job_configuration"]["env"] = {}
    with get_client(sync_client=True) as client, suppress(ObjectAlreadyExists):
        client.create_work_pool(WorkPoolCreate(name=name, type=worker_class.type, base_job_template=template))
    deployment.apply(work_pool_name=name)
    return worker_class(name, limit=concurrency_limit, prefetch_seconds=0)


def _configure_process_worker() -> tuple[Any, dict[str, Any]]:
    from prefect.workers.process import ProcessWorker

    return ProcessWorker, {}


def _configure_docker_worker(workspace: Workspace, settings: Settings) -> tuple[Any, dict[str, Any]]:
    try:
        from prefect_docker.worker import DockerWorker
    except ImportError:
        raise UsageError("schedule.pool: docker needs Prefect's Docker worker: pip install prefect-docker") from None
    docker = settings.schedule.docker
    referenced_variables = {
        "".join(key)
        for _, text in iter_string_settings(settings.model_dump(mode="json"))
        for key in VARIABLE_PATTERN.findall(text)
    }
    return DockerWorker, {
        "image": docker.image,
        # Prefect's default would first copy the working directory, as if the flow's code were there.
        "command": "python -P -m prefect.engine",
        # A registry's image of the same name would get access to the workspace and the passwords.
        "image_pull_policy": "Never",
        "networks": [docker.network] if docker.network else [],
        "volumes": [f"{workspace.root}:{workspace.root}", *docker.volumes],
        # Prefect's server stores these placeholders, and the worker fills them in as it starts a container.
        "env": {
            key: f"{{{{ ${key} }}}}"
            for key in os.environ
            if key.startswith(_FORWARDED_PREFIXES) or key in referenced_variables
        },
        "auto_remove": True,
        "container_create_kwargs": {"user": f"{os.getuid()}:{os.getgid()}", "init": True},
    }
