"""`morrow forget` erases a user from every file, and the workspace remains usable."""

import json

import polars as pl
import pytest

ERASED_USER = "u007"


def find_files_with_user(*directories):
    matches = []
    for file in (file for directory in directories for file in directory.rglob("*") if file.is_file()):
        content = file.read_bytes()
        if content.startswith(b"PAR1"):
            content = "\n".join(pl.read_parquet(content).select(pl.col(pl.String)).write_csv().split()).encode()
        elif not content.startswith(b"SQLite") and b"\0" in content[:2000]:
            continue  # Compressed or numeric content can contain the id's four bytes by coincidence.
        if ERASED_USER.encode() in content and "source" not in file.parts:
            matches.append(file)
    return matches


@pytest.mark.slow
def test_forget_erases_user_from_stores_history_and_later_runs(one_day_runner, tmp_path):
    runner, remote = one_day_runner, tmp_path / "remote"
    runner.set_param("archive.remote", str(remote))
    runner.run_day(21)
    (served_directory := runner.root / ".morrow" / "served").mkdir(exist_ok=True)
    view_event = f'{{"event":"view","user_id":"{ERASED_USER}","item_id":"i01","timestamp":"2024-03-22T10:00:00Z"}}\n'
    (served_directory / "2024-03-22T10-events-1.jsonl").write_text(view_event)
    before = runner.get_recommendations(users=(ERASED_USER, "unknown", "u001"))
    assert (
        find_files_with_user(runner.root / "data")
        and find_files_with_user(runner.root / ".dvc")
        and find_files_with_user(remote)
    )

    runner.run_dvc("gc", "--workspace", "--force")  # As after a prune, only the remote has version 1's data.
    (tmp_path / "requests.csv").write_text(f"user_id\n{ERASED_USER}\n")
    assert "no longer reproduce: 1, 2" in runner.run_morrow("forget", "--users", tmp_path / "requests.csv")
    assert find_files_with_user(runner.root, remote) == []
    assert {"policy", "objectives"} <= set(json.loads(runner.run_dvc("status", "--json")))
    assert ERASED_USER not in runner.run_git("log", "--patch", "--all")
    assert "no longer reproduces" in runner.run_morrow("audit", 1)
    assert "no longer reproduces" in runner.run_morrow("reproduce", 1, exit_code=2)
    after = runner.get_recommendations(users=(ERASED_USER, "unknown", "u001"))
    assert after["user_id"].equals(before["user_id"])
    unknown_user_items = after.filter(user_id="unknown")["item_id"].to_list()
    assert (
        after.filter(user_id=ERASED_USER)["item_id"].to_list()
        == unknown_user_items
        != before.filter(user_id=ERASED_USER)["item_id"].to_list()
    )

    # A new remote receives the remaining files of the old versions.
    runner.set_param("archive.remote", str(remote := tmp_path / "another remote"))
    runner.write_source_files(22)
    assert "with a user who was forgotten" in " ".join(runner.run_day(22).split())
    assert find_files_with_user(runner.root, remote) == []
    runner.run_morrow("reproduce", 3)
