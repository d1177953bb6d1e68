"""Train, approve and serve with the plug-in delivery.py. Then edit it, and show that the champion does not change."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import polars as pl
from morrow.ranking import Recommender

MORROW = Path(sys.executable).with_name("morrow")
PLUGIN_PATH = Path(__file__).with_name("delivery.py")
# Few built-in candidates, so that the plug-in's retriever has items left to add in a small catalog.
CANDIDATE_COUNTS = {"own": 5, "policy": 5, "similar": 0, "new": 0, "popular": 5}
SETTINGS = {
    "plugins": "[delivery.py]",
    "ranking.rows": "[{name: try_these, kind: untried}]",
    "gate.checks": "{coverage: 0.6}",
    "objectives.training_days": 7,
    "objectives.retention_days": 3,
    "gate.retention": 0.1,  # Retention AUC is noisy with so few users.
    "objectives.trees": 40,
} | {f"ranking.candidates.{name}": count for name, count in CANDIDATE_COUNTS.items()}
USER_IDS = [f"u{index}" for index in range(50)]


def run_morrow(directory: Path, *arguments: str) -> str:
    """Run the command line with `arguments` in `directory`, and return its standard output."""
    print("$ morrow", *arguments, flush=True)
    result = subprocess.run([MORROW, *arguments], cwd=directory, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stdout + result.stderr)
    return result.stdout


def create_workspace(directory: Path) -> Path:
    """Simulate a log in `directory`, and return a new workspace for it that has the plug-in."""
    run_morrow(directory, "simulate", "market", "--days=16", "--users=1200", "--items=60")
    flags = [f"--set={key}={value}" for key, value in SETTINGS.items()]
    run_morrow(directory, "init", "shop", "--events=market/events", "--items=market/items.parquet", *flags)
    shutil.copy(PLUGIN_PATH, directory / "shop" / "plugins")
    pl.DataFrame({"user_id": USER_IDS}).write_csv(directory / "users.csv")
    return directory / "shop"


def fetch_lists(workspace: Path, *options: str) -> pl.DataFrame:
    """Return what `morrow recommend` writes in `workspace` with `options`."""
    run_morrow(workspace, "recommend", "--users=../users.csv", "--output=../lists.parquet", "--k=10", *options)
    return pl.read_parquet(workspace.parent / "lists.parquet")


def count_max_candidates(recommender: Recommender) -> int:
    """Return the largest number of candidates that `recommender` retrieves for one user."""
    return recommender.retrieve_candidates(USER_IDS).group_by("user_id").len()["len"].max()


def print_component_effects(workspace: Path, lists: pl.DataFrame) -> None:
    """Print the effect of each component on the champion of `workspace`, which made `lists`."""
    champion, builtin_count = Recommender.open(workspace), sum(CANDIDATE_COUNTS.values())
    print(f"Retriever: up to {count_max_candidates(champion)} candidates; built-in ones give at most {builtin_count}.")
    minutes = champion.build_feature_matrix(lists.select("user_id", "item_id"))["item_median_minutes"]
    print(f"Feature group: the trees read item_median_minutes, from {minutes.min():g} to {minutes.max():g}.")
    print(f"Objective: the mean predicted revenue of an order is {lists['revenue'].mean():.2f}.")
    page_count = sum("try_these" in champion.page(user_id)["source"] for user_id in USER_IDS)
    print(f"Carousel: try_these is on {page_count} of {len(USER_IDS)} pages.")
    checks = {
        check["name"]: check for check in json.loads((workspace / "metrics" / "gate.json").read_bytes())["checks"]
    }
    print(f"Gate check: coverage {checks['coverage']['status']}. {checks['coverage']['reason']}")


def run_example(directory: Path) -> None:
    """Run every step in the empty `directory`."""
    workspace = create_workspace(directory)
    run_morrow(workspace, "run")
    run_morrow(workspace, "approve", "1")
    lists = fetch_lists(workspace)
    print_component_effects(workspace, lists)

    plugin_path = workspace / "plugins" / PLUGIN_PATH.name
    plugin_path.write_text(plugin_path.read_text().replace("max_candidates = 10", "max_candidates = 2"))
    print(f"After the edit, the champion's lists are unchanged: {fetch_lists(workspace).equals(lists)}")

    run_morrow(workspace, "run")
    status = json.loads(run_morrow(workspace, "status", "--json"))
    print(f"Versions: {[version['version'] for version in status['versions']]}. Champion: {status['champion']}.")
    for version in (1, 2):
        print(f"Version {version} retrieves up to {count_max_candidates(Recommender.open(workspace, version))} items.")
    print(f"Version 2's lists differ: {not fetch_lists(workspace, '--version=2').equals(lists)}")
    print(f"After the run, the champion's lists are unchanged: {fetch_lists(workspace).equals(lists)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_example(Path(temporary_directory))
