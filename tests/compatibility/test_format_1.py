"""A workspace that Morrow 0.2.0 created on Python 3.11 gives the answers that create_fixture.py recorded from it."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import httpx
import polars as pl
import pytest
import yaml
from morrow.flows.params import flatten_settings
from morrow.flows.registry.migrations import migrate_workspace
from morrow.flows.registry.opening import open_workspace
from morrow.flows.settings import Settings, load_settings
from morrow.flows.stages.run_inputs import PACKAGE_DIRECTORY
from morrow.ranking import Recommender
from morrow.ranking.version import Version
from morrow.workspace import formats
from morrow.workspace.errors import MorrowError
from morrow.workspace.paths import Workspace
from morrow.workspace.registry import Registry
from morrow.workspace.version_files import verify_version_directory
from polars.testing import assert_frame_equal
from registry_records import build_decision

FIXTURE = Path(__file__).with_name("format-1")
MORROW = Path(sys.executable).with_name("morrow")
FORGOTTEN_USER = "kundé-007"


@pytest.fixture
def root(tmp_path):
    with tarfile.open(FIXTURE / "workspace.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "workspace"


def run_command(root, *command, exit_code=0):
    environment = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull, "OMP_NUM_THREADS": "1"}
    result = subprocess.run(list(map(str, command)), cwd=root, env=environment, capture_output=True, text=True)
    assert result.returncode == exit_code, result.stdout + result.stderr
    return result


def run_morrow(root, *arguments, **options):
    return run_command(root, MORROW, *arguments, **options)


def run_git(root, *arguments):
    return run_command(root, "git", *arguments).stdout.strip()


def assert_matches_fixture(actual, name):
    assert_frame_equal(actual, pl.read_parquet(FIXTURE / f"{name}.parquet"), rel_tol=1e-5, abs_tol=1e-8)


def assert_serves_version(root, version, *flags):
    output = root.parent / "lists.parquet"
    run_morrow(root, "recommend", "--users", FIXTURE / "users.csv", "--k", 10, "--output", output, *flags)
    assert_matches_fixture(pl.read_parquet(output), f"lists-{version}")


def test_read_commands_match_and_do_not_migrate(root):
    head = run_git(root, "rev-parse", "HEAD")
    status = json.loads(run_morrow(root, "status", "--json").stdout)
    assert [condition["name"] for condition in status.pop("conditions")] == ["stale_champion", "stale_features"]
    assert status.pop("pending_erasure") is False
    assert status == json.loads((FIXTURE / "status.json").read_bytes())
    expected_audit = json.loads((FIXTURE / "audit.json").read_bytes())
    audit = json.loads(run_morrow(root, "audit", 2, "--json").stdout)
    assert {key: audit[key] for key in expected_audit} == expected_audit
    assert "Größere Warenkörbe" in run_morrow(root, "audit").stdout
    run_morrow(root, "report", 2)
    assert "It is the champion" in (root / "reports" / "version-2.html").read_text(encoding="utf-8")
    assert_serves_version(root, 2)
    run_morrow(root, "features", "--rows", FIXTURE / "rows.csv", "--output", root.parent / "features.parquet")
    assert_matches_fixture(pl.read_parquet(root.parent / "features.parquet"), "features")
    assert "morrow==0.2.0 and dvc==" in run_morrow(root, "reproduce", 2, exit_code=2).stderr
    assert (run_git(root, "rev-parse", "HEAD"), run_git(root, "status", "--porcelain")) == (head, "")


def test_python_interface_matches(root):
    recommender = Recommender.open(root)
    rows = pl.read_parquet(FIXTURE / "scores.parquet").select("user_id", "item_id")
    assert_matches_fixture(rows.hstack(recommender.predict(rows)), "scores")
    assert_matches_fixture(recommender.page("kundé-000"), "page")


def test_stored_mlflow_package_matches(root):
    import mlflow

    users = pl.read_csv(FIXTURE / "users.csv")
    model = mlflow.pyfunc.load_model(str(root / ".morrow" / "versions" / "2"), suppress_warnings=True)
    expected = Recommender.open(root).recommend(users)
    assert_frame_equal(pl.from_pandas(model.predict(users.to_pandas())), expected)


def test_server_matches(root):
    expected = pl.read_parquet(FIXTURE / "lists-2.parquet").filter(user_id="kundé-001")
    with subprocess.Popen([MORROW, "serve", "--port", "0"], cwd=root, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next(match[0] for line in server.stdout if (match := re.search(r"http://127\.0\.0\.1:\d+", line)))
            response = httpx.post(f"{url}/v1/recommend", json={"user_id": "kundé-001", "k": 10}, timeout=120).json()
        finally:
            server.terminate()
    assert [item["item_id"] for item in response["items"]] == expected["item_id"].to_list()


def test_rollback_serves_version_1(root):
    run_morrow(root, "rollback")
    assert_serves_version(root, 1)


def test_next_run_migrates_and_keeps_history(root):
    old_partitions = json.loads((root / "metrics" / "partitions.json").read_bytes())
    head = run_git(root, "rev-parse", "HEAD")
    assert "Migrated the workspace from format 1" in run_morrow(root, "run", "--date", "2024-03-23").stderr

    migration, _ = run_git(root, "rev-list", "--reverse", f"{head}..").split()
    migrated_files = set(run_git(root, "show", "--name-only", "--format=", migration).split())
    assert (
        {"morrow.json"} <= migrated_files <= {"morrow.json", "params.yaml", "dvc.yaml", "stage.sh", "plugins/.gitkeep"}
    )
    audit = json.loads(run_morrow(root, "audit", 3, "--json").stdout)
    assert (audit["verdict"], audit["parent"], audit["rival"]) == ("passed", 2, 2)
    assert audit["python"] == sys.version.split()[0]
    assert audit["partitions"] == old_partitions | {"2024-03-23": audit["partitions"]["2024-03-23"]}
    users = pl.read_parquet(root / "data" / "totals" / "users" / "*.parquet")["user_id"]
    assert "kundé-008" in users
    assert FORGOTTEN_USER not in users
    assert any(FORGOTTEN_USER in path.read_text("cp1252") for path in (root / "source" / "orders").iterdir())


def test_unknown_stored_feature_raises(root):
    store, directory = Recommender.open(root).store, verify_version_directory(Workspace(root), 2)
    text = (model_path := directory / "objectives" / "conversion.txt").read_text(encoding="utf-8")
    model_path.unlink()
    model_path.write_text(text.replace("user_item_faded_14d", "user_item_decayed_14d"), encoding="utf-8")
    with pytest.raises(MorrowError, match="does not build: user_item_decayed_14d"):
        Recommender(Version.load(directory), store).recommend(["kundé-001"])
    assert_matches_fixture(Recommender.open(root).page("kundé-000"), "page")
    assert model_path.read_text(encoding="utf-8") == text


@pytest.mark.parametrize("is_committed", [True, False])
def test_decision_that_is_not_on_branch_is_kept(root, is_committed):
    """0.2.0 committed a decision on whatever was checked out, after it had taken effect."""
    with (root / ".morrow" / "decisions.jsonl").open("a", encoding="utf-8") as ledger:
        ledger.write(build_decision("rollback", 2).model_dump_json() + "\n")
    if is_committed:
        run_git(root, "checkout", "--detach")
        shutil.copy(root / ".morrow" / "decisions.jsonl", root)
        run_git(root, "-c", "user.name=a", "-c", "user.email=a", "commit", "--all", "--message=Rollback version 2")
    assert Registry(open_workspace(root)).get_champion() == 1


def test_every_format_1_key_is_current_or_retired():
    def iter_keys(values, prefix=""):
        for key, value in values.items():
            yield from iter_keys(value, f"{prefix}{key}.") if isinstance(value, dict) and value else [prefix + key]

    old_keys = set(iter_keys(yaml.safe_load(formats.get_template_path(1).read_bytes())))
    assert old_keys - flatten_settings(Settings()).keys() == formats.RETIRED_KEYS


def test_interrupted_migration_is_repeated_with_the_same_result(root, capsys):
    workspace = Workspace(root)
    migrate_workspace(workspace)
    expected = capsys.readouterr().err, run_git(root, "rev-parse", "HEAD^{tree}")
    run_git(root, "reset", "HEAD~")
    migrate_workspace(workspace)
    assert (capsys.readouterr().err, run_git(root, "rev-parse", "HEAD^{tree}")) == expected


def test_migration_keeps_user_values_and_comments(root, tmp_path, monkeypatch, capsys):
    # An older format in which `seed` defaulted to 5 and `gate.obsolete` existed.
    def apply_old_defaults(text):
        return text.replace("\nseed: 0\n", "\nseed: 5\n").replace("\ngate:\n", "\ngate:\n  obsolete: 1\n")

    template_path = tmp_path / "template.yaml"
    template_path.write_text(apply_old_defaults(formats.get_template_path(1).read_text(encoding="utf-8")), "utf-8")
    for module in ("morrow.workspace.formats", "morrow.flows.registry.migrations"):
        monkeypatch.setattr(f"{module}.get_template_path", lambda _: template_path)
        monkeypatch.setattr(f"{module}.RETIRED_KEYS", formats.RETIRED_KEYS | {"gate.obsolete"})
    workspace = Workspace(root)
    text = apply_old_defaults(workspace.params_path.read_text(encoding="utf-8")).replace("obsolete: 1", "obsolete: 2")
    workspace.params_path.write_text(text.replace("  trees: 30\n", "  trees: 31  # Tuned in March\n"), encoding="utf-8")
    (root / "stage.sh").write_text("exit 1\n")
    settings_before = load_settings(workspace)

    migrate_workspace(workspace)
    migrate_workspace(workspace)

    assert load_settings(workspace) == settings_before
    assert (settings_before.seed, settings_before.objectives.trees) == (0, 31)
    assert settings_before.events.columns["user_id"] == "Kunde"
    text = workspace.params_path.read_text(encoding="utf-8")
    assert "  # Tuned in March\n  trees: 31\n" in text
    assert "obsolete" not in text
    assert (root / "dvc.yaml").read_bytes() == (PACKAGE_DIRECTORY / "dvc.yaml").read_bytes()
    output = capsys.readouterr().err
    assert output.count("Migrated") == 1
    assert {path.stat().st_nlink for path in (root / ".morrow" / "versions").rglob("*.txt")} == {1}
    for change in ("seed: 5 -> 0, the new default", "gate.obsolete: retired (it was 2)", "stage.sh: rewritten"):
        assert change in output
    assert run_git(root, "status", "--porcelain") == ""
