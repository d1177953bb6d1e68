"""The content of webhook notifications, and the redaction of URLs."""

from datetime import date

import pytest
from morrow.flows.console import redact_credentials
from morrow.flows.orchestration import runner
from morrow.workspace.errors import DataValidationError
from morrow.workspace.paths import Workspace
from registry_records import init_registry


def test_webhook_reports_failure_without_error_message(tmp_path, webhook, monkeypatch):
    def raise_validation_error(*_):
        raise DataValidationError("Line 1 is 'ann@example.org'.")

    monkeypatch.setattr(runner, "_run_days", raise_validation_error)
    workspace = init_registry(Workspace(tmp_path))
    workspace.params_path.write_text(f"approval: {{webhook: '{webhook.url}'}}")
    with pytest.raises(DataValidationError):
        runner.run_workspace(workspace, date(2024, 3, 2))
    (message,) = webhook.messages
    assert message.endswith("): data validation failed (2024-03-02). `morrow status` in the workspace says why.")
    assert "ann@example.org" in workspace.last_error_path.read_text()


def test_urls_are_displayed_without_user_and_password():
    text = "at https://me:p@ss@prefect:4200/api (for 'http://token@prefect/x') by a@b"
    assert redact_credentials(text) == "at https://prefect:4200/api (for 'http://prefect/x') by a@b"
