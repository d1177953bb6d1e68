"""Random sequences of operations on the ledger, some concurrent and some killed, against a reference model."""

import itertools
import multiprocessing
import random
import signal
from dataclasses import dataclass, replace
from datetime import date, timedelta

import pytest
from ledger_operations import FILES_MISSING, REFUSED, run_operation
from morrow.evaluation.experiments.assignment import find_started_experiment
from morrow.flows.operations.pruning import prune_versions
from morrow.flows.registry.decisions import record_decision
from morrow.flows.registry.mlflow_registry import MlflowRegistry
from morrow.flows.registry.mlflow_sync import sync_mlflow
from morrow.flows.registry.opening import open_workspace
from morrow.flows.registry.publication import pick_up_alias_request
from morrow.flows.settings import load_settings
from morrow.flows.storage import commits, dvc_repository
from morrow.ranking.scoring.scalarization import RankingWeights
from morrow.ranking.version import Version
from morrow.serving.model_manager import ModelManager
from morrow.workspace.files import write_text_atomically
from morrow.workspace.registry import Registry
from morrow.workspace.version_files import verify_version_directory
from registry_records import build_gate_result

pytestmark = pytest.mark.slow

STEP_COUNT = 30
# The verdict of each version, and the champion that it was evaluated against.
VERSIONS = {
    1: ("passed", None),
    2: ("passed", 1),
    3: ("passed", 1),
    4: ("rejected", 2),
    5: ("passed", 2),
    6: ("inconclusive", 5),
    7: ("passed", 3),
}
OPERATION_WEIGHTS = {
    "approve": 5,
    "override": 4,
    "reject": 2,
    "rollback": 4,
    "judge": 2,
    "alias": 4,
    "start": 2,
    "stop": 2,
    "prune": 2,
}


@dataclass(frozen=True)
class ReferenceState:
    """`ledger` has each decision's action, version and override flag. `arm` is the version that an experiment pins."""

    ledger: tuple = (("approve", 1, False),)
    stack: tuple = (1,)
    judgments: tuple = ()
    arm: int | None = None

    def apply_operation(self, name, version, argument):
        """Return the state after the operation, or None if it is refused."""
        champion, (verdict, rival) = self.stack[-1], VERSIONS[version]
        is_approvable = verdict == "passed" and ("reject", version, False) not in self.ledger
        judgments = [(other, result) for judged, other, result in self.judgments if judged == version]
        is_eligible = is_approvable and (not judgments or judgments[-1][1] == "passed")
        match name:
            case "approve" | "override" | "alias":
                if version == champion:
                    return self
                is_compared = dict([(rival, verdict), *judgments]).get(champion) == "passed"
                if {"approve": is_approvable and is_compared, "override": True, "alias": is_eligible}[name]:
                    return self.add_decision("approve", version, name == "override", stack=(*self.stack, version))
            case "reject" if version not in (champion, self.arm):
                return self.add_decision("reject", version, stack=tuple(v for v in self.stack if v != version))
            case "rollback" if len(self.stack) > 1 and champion != self.arm:
                return self.add_decision("rollback", champion, stack=self.stack[:-1])
            case "judge":
                return self.add_decision("judge", version, judgments=(*self.judgments, (version, *argument)))
            case "start" if self.arm is None and (is_eligible or version in self.stack):
                return replace(self, arm=version)
            case "stop" if self.arm:
                return replace(self, arm=None)
            case "prune":
                return self
        return None

    def add_decision(self, action, version, override=False, **changes):
        return replace(self, ledger=(*self.ledger, (action, version, override)), **changes)


def list_possible_states(state, operations, exit_codes, may_lack_files):
    """Return the states that some serial order of `operations` gives, with results that agree with `exit_codes`."""
    final_states = []
    for order in itertools.permutations(zip(operations, exit_codes, strict=True)):
        states = [state]
        for operation, exit_code in order:
            outcomes = [(before, before.apply_operation(*operation)) for before in states]
            applied, refused = [after for _, after in outcomes if after], [s for s, after in outcomes if not after]
            if exit_code == -signal.SIGKILL:
                states = states + applied
            elif operation[0] == "alias":
                # A refusal is reported in MLflow. A concurrent decision or alias move supersedes the request.
                states = applied + (states if may_lack_files or len(operations) > 1 else refused)
            else:
                states = {0: applied, REFUSED: refused, FILES_MISSING: states * may_lack_files}[exit_code]
        final_states += states
    return final_states


@pytest.fixture(scope="module")
def template(three_day_template, tmp_path_factory):
    """A workspace with VERSIONS. Those after the third are copies of it with their own weights, committed to DVC."""
    runner = three_day_template.copy_to(tmp_path_factory.mktemp("ledger") / "shop")
    workspace = open_workspace(runner.root)
    original = Registry(workspace).get_version(3)
    for version, (verdict, rival) in list(VERSIONS.items())[3:]:
        weights = RankingWeights(lambdas={"basket_value": version})
        write_text_atomically(workspace.models_directory / "weights" / "weights.json", weights.model_dump_json())
        with dvc_repository.open_dvc_repository(workspace) as repo:
            repo.commit("weights", force=True)
        changes = {
            "version": version,
            "date": original.date + timedelta(version),
            "verdict": verdict,
            "rival": rival,
            "reports": original.reports | {"gate": build_gate_result(verdict)},
        }
        commits.commit_version(workspace, original.model_copy(update=changes), [])
    sync_mlflow(workspace)
    return runner


def draw_operation(rng, state, experiment_name):
    (name,) = rng.choices(list(OPERATION_WEIGHTS), OPERATION_WEIGHTS.values())
    arguments = {
        "judge": (state.stack[-1], rng.choice(["passed", "passed", "rejected"])),
        "start": experiment_name,
        "prune": rng.choice([None, 0, 1]),
    }
    return name, rng.choice(list(VERSIONS)), arguments.get(name)


def test_prune_frees_former_champions_and_their_listings_of_the_log(template, tmp_path):
    """Each version has a listing of the whole log, so growth is linear only if their number is bounded."""
    workspace = open_workspace((runner := template.copy_to(tmp_path / "shop")).root)
    for version in VERSIONS:
        record_decision(workspace, "approve", "a test", "Every version", version=version, override=True)

    def count_log_listings():
        return sum(b'"days/' in path.read_bytes() for path in workspace.dvc_cache_directory.rglob("*.dir"))

    initial_count = count_log_listings()
    assert prune_versions(workspace, date.max)[0] == []
    output = runner.run_morrow("prune", "--before", "2030-01-01", "--keep-champions", 1)
    assert "Pruned versions: 1, 2, 3, 4, 5." in output
    assert count_log_listings() * 3 == initial_count > 0
    assert record_decision(workspace, "rollback", "a test", "") == 6


@pytest.mark.parametrize("seed", [0, 1])
def test_served_version_follows_reference_model(template, tmp_path, seed):
    workspace, rng = open_workspace(template.copy_to(tmp_path / "shop").root), random.Random(seed)
    registry, settings, state = Registry(workspace), load_settings(workspace), ReferenceState()
    expected_weights = {v: Version.load(verify_version_directory(workspace, v)).weights for v in VERSIONS}
    model_manager = ModelManager(workspace, settings.store, settings.experiment)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["ledger_operations", "dvc.repo", "mlflow.store.tracking.sqlalchemy_store", "morrow.ranking.packaging.export"]
    )
    has_pruned, all_exit_codes = False, set()
    for step in range(STEP_COUNT):
        operations = [draw_operation(rng, state, f"e{step}-{index}") for index in range(rng.choice([1, 1, 2, 3]))]
        kill_points = [rng.randint(1, 60) if rng.random() < 0.35 else None for _ in operations]
        processes = [
            context.Process(target=run_operation, args=(workspace, *arguments))
            for arguments in zip(operations, kill_points, strict=True)
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        pick_up_alias_request(workspace)
        exit_codes = [process.exitcode for process in processes]
        has_pruned |= any(name == "prune" for name, *_ in operations)
        all_exit_codes.update(exit_codes)

        experiment = find_started_experiment(workspace)
        ledger = tuple((d.action, d.version, d.override) for d in registry.read_decisions())
        judgments = tuple((d.version, d.rival, d.gate["verdict"]) for d in registry.read_decisions() if d.gate)
        matches = [
            candidate
            for candidate in list_possible_states(state, operations, exit_codes, has_pruned)
            if (candidate.ledger, candidate.judgments, candidate.arm)
            == (ledger, judgments, experiment and experiment.arms[1].version)
        ]
        assert matches, (step, state, operations, exit_codes, ledger)
        state = matches[0]

        champion = state.stack[-1]
        assert VERSIONS[champion][0] == "passed" or ("approve", champion, True) in ledger
        model_manager.refresh_state()
        assert (model_manager.serving_state.champion, model_manager.problems) == (champion, {})
        for version in {champion, state.arm or champion}:
            assert Version.load(verify_version_directory(workspace, version)).weights == expected_weights[version]
            assert model_manager.serving_state.recommenders[version].version.weights == expected_weights[version]
        assert MlflowRegistry(workspace).read_alias_state().champion_commit == registry.get_version(champion).commit
    assert has_pruned and all_exit_codes >= {0, REFUSED, -signal.SIGKILL}
