"""Version metadata and decisions for tests that need a registry's history but no pipeline runs."""

import json
import shutil
from datetime import UTC, datetime

from morrow.flows.storage.git import commit_files, init_repository
from morrow.workspace.digests import compute_file_digests
from morrow.workspace.formats import FORMAT
from morrow.workspace.git import run_git
from morrow.workspace.records import Decision, Provenance, VersionMetadata
from morrow.workspace.registry import Registry

PRIVATE_REASON = "Conversion AUC is significantly below the champion's for city=Ystad (-0.2000)."
METRICS = {
    "conversion_auc": 0.71,
    "champion_conversion_auc": 0.83,
    "basket_value_mae": 9765.6,
    "champion_basket_value_mae": 10.5,
    "users": 120.0,
}


def build_gate_result(verdict, checks=("slices",)):
    """Return the content of a gate.json in which each of `checks` has the status `verdict`."""
    statuses = {"package": "passed"} | dict.fromkeys(checks, verdict)
    return {
        "verdict": verdict,
        "reasons": [PRIVATE_REASON],
        "checks": [{"name": name, "status": status, "reason": PRIVATE_REASON} for name, status in statuses.items()],
        "alarms": [],
        "estimates": {"conversion_auc": {"value": 0.65}},
    }


def build_version(version, day, verdict="passed", checks=("slices",)):
    return VersionMetadata(
        version=version,
        date=day,
        verdict=verdict,
        metrics=METRICS,
        parent=None,
        rival=None,
        history=[],
        reports={"gate": build_gate_result(verdict, checks)},
        provenance=Provenance(identity="", code="", release="", libraries={}, threads=1),
    )


def build_decision(action, version, **details):
    fields = {"who": "ann@example.org", "when": datetime.now(UTC), "reason": ""} | details
    return Decision(action=action, version=version, **fields)


def init_registry(workspace, params_text="{}"):
    """Make the directory of `workspace` a git repository with `params_text` as its settings, and return `workspace`."""
    workspace.root.mkdir(parents=True, exist_ok=True)
    init_repository(workspace)
    files = {"params.yaml": params_text, "morrow.json": json.dumps({"format": FORMAT}), "dvc.lock": "stages: {}"}
    commit_files(workspace, "Make the workspace", files)
    return workspace


def add_version(workspace, metadata, model_directory=None):
    """Commit `metadata`. The version's files are a copy of `model_directory`, and DVC does not have them."""
    if model_directory:
        package_directory = Registry(workspace).get_package_directory(metadata.version)
        shutil.copytree(model_directory, package_directory / "artifacts" / "version", dirs_exist_ok=True)
        metadata = metadata.model_copy(update={"files": compute_file_digests(model_directory)})
    message = f"Version {metadata.version}: {metadata.date}, {metadata.verdict}"
    commit_files(workspace, message, {"version.json": metadata.model_dump_json()})


def replace_metadata(workspace, metadata):
    """Make git return `metadata` as the content of its version's commit, without rewriting the history."""
    commit = Registry(workspace).list_version_commits()[metadata.version]
    blob = run_git(workspace, "hash-object", "-w", "--stdin", stdin=metadata.model_dump_json()).strip()
    run_git(workspace, "replace", "--force", f"{commit}:version.json", blob)


def write_ledger(workspace, decisions):
    """Commit `decisions` as the whole ledger, without checking them."""
    text = "".join(f"{decision.model_dump_json()}\n" for decision in decisions)
    commit_files(workspace, "Write the ledger", {"decisions.jsonl": text})


def append_decision(workspace, action, version, **details):
    write_ledger(workspace, [*Registry(workspace).read_decisions(), build_decision(action, version, **details)])
