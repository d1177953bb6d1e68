"""The process that DVC starts for a stage."""

from datetime import date
from types import SimpleNamespace

import pytest
from morrow.flows import stage_process
from morrow.flows.operations.create import create_workspace
from morrow.flows.settings import compose_settings
from morrow.flows.stages.entrypoints import STAGES
from morrow.flows.stages.run_inputs import RunInputs


@pytest.mark.parametrize(
    ("name", "old", "new", "exit_code"),
    [("plugins/mine.py", "1", "2", 1), ("params.yaml", "seed: 0", "seed: 1", 1), ("params.yaml", "# ", "#  ", 0)],
)
def test_stage_fails_if_edited_so_that_dvc_caches_nothing(tmp_path, monkeypatch, name, old, new, exit_code):
    create_workspace(tmp_path, compose_settings({"plugins": ["mine.py"]}))
    (tmp_path / "plugins" / "mine.py").write_text("LIMIT = 1\n")
    path = tmp_path / name
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(RunInputs, "load", lambda _: SimpleNamespace(date=date(2024, 1, 1)))
    monkeypatch.setitem(STAGES, "objectives", lambda *_: path.write_text(path.read_text().replace(old, new)))
    assert stage_process.main("objectives") == exit_code
