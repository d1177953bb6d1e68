import shlex
import threading

from morrow.flows import console
from morrow.workspace.paths import Workspace


def test_progress_is_logged_repeatedly_for_slow_steps_only(monkeypatch):
    lines, printed_twice = [], threading.Event()
    monkeypatch.setattr(
        console.error_console, "print", lambda line: lines.append(line) or (lines[1:] and printed_twice.set())
    )
    monkeypatch.setattr(console, "PROGRESS_DELAY_SECONDS", 600)
    with console.show_progress("Quick..."):
        pass
    assert lines == []

    monkeypatch.setattr(console, "PROGRESS_DELAY_SECONDS", 0)
    monkeypatch.setattr(console, "PROGRESS_INTERVAL_SECONDS", 0.01)
    with console.show_progress("Slow..."):
        assert printed_twice.wait(60)
    assert all(line.startswith("Slow... ") for line in lines)


def test_command_hint_includes_workspace_path_only_outside_workspace(tmp_path, monkeypatch):
    workspace = Workspace(tmp_path / "my shop")
    for directory in (workspace.log_directory, tmp_path / "elsewhere"):
        directory.mkdir(parents=True)
    expected_options = {
        workspace.log_directory: [],
        tmp_path: ["-C", "my shop"],
        tmp_path / "elsewhere": ["-C", str(workspace.root)],
    }
    for working_directory, options in expected_options.items():
        monkeypatch.chdir(working_directory)
        assert shlex.split(console.format_command(workspace, "approve 3")) == ["morrow", *options, "approve", "3"]
