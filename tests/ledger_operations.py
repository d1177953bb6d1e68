"""The operations of the model-based ledger test. Each runs in a process of its own, which may be killed."""

import os
import signal
import sys
from datetime import date

from morrow.flows.operations.pruning import prune_versions
from morrow.flows.registry.decisions import record_decision
from morrow.flows.registry.experiments import start_experiment, stop_experiment
from morrow.flows.registry.mlflow_registry import MlflowRegistry
from morrow.flows.registry.publication import pick_up_alias_request, publish_decisions
from morrow.workspace.errors import MissingArtifactError, MorrowError
from morrow.workspace.registry import Registry
from registry_records import build_gate_result

REFUSED, FILES_MISSING = 10, 11
# Audit events that precede a change to git, to MLflow's database or to a file.
_SIDE_EFFECT_EVENTS = {"subprocess.Popen", "sqlite3.connect", "os.rename", "os.remove"}


def run_operation(workspace, operation, kill_after):
    """Run `operation`, and exit with 0, REFUSED or FILES_MISSING. Die at side effect number `kill_after`, if given."""

    def count_side_effect(event, _arguments):
        nonlocal kill_after
        if event in _SIDE_EFFECT_EVENTS and (kill_after := kill_after - 1) == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    if kill_after:
        sys.addaudithook(count_side_effect)
    try:
        _apply_operation(workspace, *operation)
    except MorrowError as error:
        print(operation, error, flush=True)
        sys.exit(FILES_MISSING if isinstance(error, MissingArtifactError) else REFUSED)


def _apply_operation(workspace, name, version, argument):
    def decide(action, **details):
        with publish_decisions(workspace):
            record_decision(workspace, action, "a test", "A reason", **details)

    match name:
        case "approve" | "override":
            decide("approve", version=version, override=name == "override")
        case "reject":
            decide("reject", version=version)
        case "rollback":
            decide("rollback")
        case "judge":
            rival, verdict = argument
            decide("judge", version=version, rival=rival, gate=build_gate_result(verdict))
        case "alias":
            client = MlflowRegistry(workspace).client
            commit = Registry(workspace).list_version_commits()[version]
            (entry,) = client.search_model_versions(f"tag.`mlflow.source.git.commit` = '{commit}'")
            client.set_registered_model_alias("morrow", "champion", entry.version)
            pick_up_alias_request(workspace)
        case "start":
            start_experiment(workspace, argument, ["a", f"b:version={version}"])
        case "stop":
            stop_experiment(workspace)
        case "prune":
            prune_versions(workspace, date.max, argument)
