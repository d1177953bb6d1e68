"""Each kind of file under `.morrow/` is damaged in turn. tests/serving/test_event_log.py covers the server's log."""

import json
import re
import shutil
from pathlib import Path

import pytest
from morrow.flows.operations.audit import build_version_audit
from morrow.flows.registry.opening import open_workspace
from morrow.flows.status_output import build_status_json
from morrow.ranking import Recommender
from morrow.workspace.databases import is_database_intact
from morrow.workspace.digests import find_changed_files
from morrow.workspace.errors import MorrowError
from morrow.workspace.registry import Registry

pytestmark = pytest.mark.slow

USERS = [f"u{user:03}" for user in range(200)]
MLFLOW_SCRIPT = """
import json, mlflow, pandas
mlflow.set_tracking_uri("sqlite:///.morrow/mlflow.db")
lists = mlflow.pyfunc.load_model("models:/morrow@champion").predict(pandas.DataFrame({"user_id": ["u000"]}))
print(json.dumps(lists["item_id"].tolist()[:5]))
"""


def damage_file(path, damage):
    """Damage `path` in place, so that any hard link to it is damaged too."""
    content = path.read_bytes()
    start, block_size = len(content) // 2, min(4096, len(content) - len(content) // 2)
    path.chmod(0o644)
    match damage:
        case "deleted":
            path.unlink()
        case "emptied":
            path.write_bytes(b"")
        case "truncated":
            path.write_bytes(content[:start])
        case "zeroed":
            path.write_bytes(content[:start] + bytes(block_size) + content[start + block_size :])


def list_files_by_kind(state_directory):
    """Return one file of each kind: each named file outside the champion's arrays and the content-addressed caches."""
    files = {}
    for path in sorted(filter(Path.is_file, state_directory.rglob("*"))):
        name = re.sub(r"[0-9a-f]{16,}|\d{4}-\d\d-\d\d", "*", path.relative_to(state_directory).as_posix())
        kind = (path.parent.name, path.suffix) if "/artifacts/" in name or name.startswith("logs/") else name
        files.setdefault(kind, path)
    return list(files.values())


def read_answers(root):
    workspace = open_workspace(root)
    lists = Recommender.open(root).recommend(USERS, 5)
    return lists.to_dicts(), build_status_json(workspace)["champion"], build_version_audit(workspace, 1)


@pytest.mark.parametrize("damage", ["deleted", "emptied", "truncated", "zeroed"])
def test_damage_gives_same_lists_or_clear_error_and_restore_repairs_it(one_day_runner, damage, tmp_path):
    root, state_directory = one_day_runner.root, one_day_runner.root / ".morrow"
    expected = read_answers(root)
    paths = list_files_by_kind(state_directory)
    assert {"mlflow.db", "online.db", "registry.db", "prefect.db", "MLmodel"} < {path.name for path in paths}
    for path in paths:
        if path.exists():  # SQLite removes its journal files.
            shutil.copyfile(path, tmp_path / "original")
            damage_file(path, damage)
            try:
                assert read_answers(root) == expected, path
            except MorrowError as error:
                assert "feast" in path.parts and "morrow restore" in str(error), path
            shutil.move(tmp_path / "original", path)

    for path in filter(Path.exists, paths):
        damage_file(path, damage)
    one_day_runner.run_morrow("restore")
    assert read_answers(root) == expected
    assert not find_changed_files(Registry(open_workspace(root)).get_package_directory(1))
    assert is_database_intact(state_directory / "prefect" / "prefect.db")
    mlflow_items = json.loads(one_day_runner.run_python(MLFLOW_SCRIPT).splitlines()[-1])
    assert mlflow_items == [row["item_id"] for row in expected[0][:5]]
    if damage == "zeroed":
        assert "nothing was trained" in one_day_runner.run_morrow("run")
