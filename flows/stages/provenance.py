"""The metadata of a finished run: its results and its inputs."""

import json
import platform
from importlib import metadata
from typing import Any

from ...workspace.cores import get_cpu_count
from ...workspace.filesystem import path_exists
from ...workspace.paths import Workspace
from ...workspace.records import Provenance, VersionMetadata
from ...workspace.sections import read_params
from ..settings import Settings
from .run_inputs import RunInputs, hash_json_value, hash_model_settings

_LIBRARIES = (
    "dvc",
    "feast",
    "great-expectations",
    "lightgbm",
    "mlflow",
    "numba",
    "numpy",
    "polars",
    "prefect",
    "scikit-learn",
    "scipy",
    "torch",
)
_REPORT_PATHS = {
    "checks": "metrics/checks.json",
    "gate": "metrics/gate.json",
    "evidence": "evidence/evidence.json",
    "policy": "models/policy/summary.json",
    "objectives": "models/objectives/summary.json",
    "weights": "models/weights/weights.json",
}


def get_log_hash(workspace: Workspace, dvc_lock: dict[str, Any]) -> str:
    """Return DVC's hash of the log directory of `workspace` from `dvc_lock`, the parsed content of a dvc.lock."""
    outputs = dvc_lock["stages"]["validate"]["outs"]
    return next(output["md5"] for output in outputs if workspace.root / output["path"] == workspace.log_directory)


def compute_input_digest(workspace: Workspace, settings: Settings, run_inputs: RunInputs) -> str:
    """Return a hash of what the stages after `validate` read: the log of `workspace`, `settings` and `run_inputs`."""
    log_digest = get_log_hash(workspace, read_params(workspace.root / "dvc.lock"))
    return hash_json_value(
        [
            log_digest,
            run_inputs.model_dump(),
            hash_model_settings(workspace, settings),
            settings.seed,
            settings.gate.model_dump(),
        ]
    )


def build_version_metadata(
    workspace: Workspace, run_inputs: RunInputs, version: int, input_digest: str = ""
) -> VersionMetadata:
    """Return the metadata of the number `version`, from the reports that its run wrote in `workspace`.

    `run_inputs` are those of the run, and `input_digest` is the result of `compute_input_digest`.
    """
    paths = {name: workspace.root / path for name, path in _REPORT_PATHS.items()}
    reports: dict[str, Any] = {name: json.loads(path.read_bytes()) for name, path in paths.items() if path_exists(path)}
    return VersionMetadata(
        version=version,
        verdict=reports["gate"]["verdict"],
        metrics=json.loads((workspace.metrics_directory / "metrics.json").read_bytes()),
        reports=reports,
        provenance=Provenance(
            identity=input_digest,
            code=run_inputs.code,
            release=get_release_string(),
            python=platform.python_version(),
            libraries=get_library_versions(),
            threads=get_cpu_count(),
        ),
        **run_inputs.model_dump(exclude={"code"}),
    )


def describe_environment(provenance: Provenance) -> str:
    """Return the interpreter and the pip requirements that `provenance` records."""
    requirements = " ".join(f"{name}=={version}" for name, version in provenance.libraries.items())
    python = f"Python {provenance.python}" if provenance.python else "a Python version that was not recorded"
    return f"{python}, {provenance.release} and {requirements}"


def get_library_versions() -> dict[str, str]:
    """Return the installed version of each library that a run depends on, by name."""
    return {name: metadata.version(name) for name in _LIBRARIES}


def get_release_string() -> str:
    """Return the installed release, with its commit if it was installed from git."""
    package = metadata.distribution("morrow")
    commit = json.loads(package.read_text("direct_url.json") or "{}").get("vcs_info", {}).get("commit_id")
    return f"morrow=={package.version}" + (f" (commit {commit})" if commit else "")
