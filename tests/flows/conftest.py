"""Workspaces in which real commands have run, and a webhook server."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from workspace_runner import WorkspaceRunner


def write_global_git_config(directory):
    """Write a user's git settings, each of which would break a workspace, and return the variables that select them."""
    (directory / "hooks").mkdir()
    for name in ("pre-commit", "commit-msg", "reference-transaction"):
        (directory / "hooks" / name).write_text("#!/bin/sh\nexit 1\n")
        (directory / "hooks" / name).chmod(0o755)
    (directory / "ignore").write_text("*.lock\n*.dvc\n")
    (directory / ".gitconfig").write_text(
        f"""
        [init]
        defaultObjectFormat = sha256
        defaultRefFormat = reftable
        [core]
        autocrlf = true
        splitIndex = true
        excludesFile = {directory}/ignore
        hooksPath = {directory}/hooks
        [clone]
        defaultRemoteName = upstream
        [user]
        name = Night Shift
        """
    )
    return {"HOME": str(directory), "GIT_CONFIG_GLOBAL": str(directory / ".gitconfig"), "GIT_DEFAULT_HASH": "sha256"}


@pytest.fixture(scope="session")
def one_day_template(tmp_path_factory):
    """A read-only workspace whose champion is version 1, of day 20. Its path and git settings are unusual."""
    runner = WorkspaceRunner(tmp_path_factory.mktemp("one") / "a shop?%20")
    env = write_global_git_config(tmp_path_factory.mktemp("home"))
    runner.write_source_files(*range(22))
    runner.init_workspace(env=env)
    runner.first_run_output = runner.run_morrow("run", env=env)
    runner.status_before_approval = runner.get_status()
    runner.run_morrow("approve", 1, "--reason", "The first one", env=env)
    return runner


@pytest.fixture(scope="session")
def three_day_template(one_day_template, tmp_path_factory):
    """A read-only workspace where one command backfilled versions 2 and 3, both evaluated against version 1."""
    runner = one_day_template.copy_to(tmp_path_factory.mktemp("three") / "a shop")
    runner.write_source_files(22, 23)
    runner.run_morrow("run")
    return runner


@pytest.fixture
def workspace_runner(three_day_template, tmp_path):
    """A writable copy of `three_day_template`."""
    return three_day_template.copy_to(tmp_path / "my shop")


@pytest.fixture
def one_day_runner(one_day_template, tmp_path):
    """A writable copy of `one_day_template`."""
    return one_day_template.copy_to(tmp_path / "my shop")


@pytest.fixture
def empty_runner(tmp_path):
    """A runner in an empty directory, before `morrow init`."""
    (tmp_path / "my shop").mkdir()
    return WorkspaceRunner(tmp_path / "my shop")


@pytest.fixture
def webhook():
    """A loopback HTTP server that records the `text` field of each request in `messages`."""
    messages = []

    class WebhookHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            messages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"])
            self.send_response(404 if "gone" in self.path else 200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), WebhookHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        server.url, server.messages = f"http://127.0.0.1:{server.server_port}/hook", messages
        yield server
        server.shutdown()
