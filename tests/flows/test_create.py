"""Directories that cannot become a workspace or an environment."""

import subprocess
from pathlib import Path

import pytest
from morrow.flows.operations.create import create_workspace
from morrow.flows.settings import Settings
from morrow.workspace.errors import UsageError


def test_file_is_not_a_workspace_directory(tmp_path):
    (tmp_path / "orders.csv").touch()
    with pytest.raises(UsageError, match="is a file"):
        create_workspace(tmp_path / "orders.csv", Settings())


def test_installer_refuses_a_directory_with_other_files(tmp_path):
    (tmp_path / ".gitignore").write_text("mine\n")
    installer = Path(__file__).parents[2] / "infra" / "install"
    result = subprocess.run([installer, tmp_path], capture_output=True, text=True)
    assert (result.returncode, "not a virtual environment" in result.stderr) == (2, True)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(".gitignore", "mine\n")]
