"""What the webhook and `morrow status` say about rejections, inconclusive days and staleness, and how often."""

import json
from datetime import date, timedelta

import pytest
import yaml
from helpers import wait_until
from morrow.events.dates import get_today
from morrow.flows.notifications import send_due_notices
from morrow.flows.orchestration.runner import run_workspace
from morrow.flows.settings import load_settings
from morrow.flows.status_output import build_status_json, print_status
from morrow.flows.storage.git import commit_files
from morrow.workspace.errors import MorrowError
from morrow.workspace.lock import acquire_lock
from morrow.workspace.paths import Workspace
from morrow.workspace.registry import Registry
from registry_records import add_version, append_decision, build_version, init_registry


class NotificationHarness:
    """A workspace with only a registry, whose webhook is `webhook`. Ages are in days before the real date."""

    def __init__(self, root, webhook):
        self.workspace, self.webhook, self.today = init_registry(Workspace(root)), webhook, get_today("UTC")
        self.registry = Registry(self.workspace)
        self.write_params()

    def write_params(self, url_suffix="", **sections):
        params = {"approval": {"webhook": self.webhook.url + url_suffix}, **sections}
        self.workspace.params_path.write_text(yaml.safe_dump(params))

    def add_version(self, age_days, verdict="passed", is_approved=False):
        version = len(self.registry.list_version_numbers()) + 1
        add_version(self.workspace, build_version(version, self.today - timedelta(age_days), verdict))
        if is_approved:
            append_decision(self.workspace, "approve", version)

    def collect_messages(self):
        self.webhook.messages.clear()
        send_due_notices(self.workspace, load_settings(self.workspace))
        return list(self.webhook.messages)

    def backdate_notifications(self, day_count):
        path = self.workspace.state_directory / "notified.json"
        sent_dates = json.loads(path.read_text())
        path.write_text(
            json.dumps({key: str(date.fromisoformat(day) - timedelta(day_count)) for key, day in sent_dates.items()})
        )


@pytest.fixture
def harness(tmp_path_factory, webhook):
    return NotificationHarness(tmp_path_factory.mktemp("workspace"), webhook)


def test_rejection_and_month_old_champion_notify_once_without_private_values(harness):
    harness.add_version(30, is_approved=True)
    harness.add_version(1, "rejected")
    (message,) = harness.collect_messages()
    assert "rejected version 2" in message and "Checks: slices." in message and "0.71 (champion 0.83)" in message
    assert "The champion is stale: version 1" in message and "30 days old" in message
    assert not any(text in message for text in ("features", "Ystad", "ann@example.org", harness.webhook.url))
    assert harness.collect_messages() == []

    harness.backdate_notifications(6)
    assert harness.collect_messages() == []
    harness.backdate_notifications(1)
    (reminder,) = harness.collect_messages()
    assert "The champion is stale" in reminder and "rejected" not in reminder


def test_inconclusive_days_notify_once_for_each_sequence(harness):
    harness.add_version(10, is_approved=True)
    harness.write_params(schedule={"max_feature_age_days": None})
    notified_ages = []
    for age_days in range(9, 0, -1):
        harness.add_version(age_days, "passed" if age_days == 4 else "inconclusive", is_approved=age_days == 4)
        for message in harness.collect_messages():
            assert "inconclusive for 3 days in a row" in message and "Checks: slices." in message
            notified_ages.append(age_days)
    assert notified_ages == [7, 1]


def test_catch_up_posts_one_message(harness):
    harness.add_version(32, is_approved=True)
    for age_days in range(31, 0, -1):
        harness.add_version(age_days, "passed" if age_days % 2 else "rejected")
    (message,) = harness.collect_messages()
    assert (message.count("The gate rejected"), message.count("morrow approve")) == (3, 1)
    assert "Earlier rejections: 12." in message and "morrow approve 32" in message
    assert harness.collect_messages() == []


def test_notice_is_resent_after_webhook_failure(harness):
    harness.add_version(1, "rejected")
    harness.write_params("/gone")
    undelivered_messages = harness.collect_messages()
    harness.write_params()
    assert harness.collect_messages() == undelivered_messages != []


def test_failure_is_sent_although_registry_is_unreadable(harness):
    harness.add_version(1, is_approved=True)
    commit_files(harness.workspace, "Damage the ledger", {"decisions.jsonl": "{"})
    send_due_notices(harness.workspace, load_settings(harness.workspace), "the run failed")
    assert [message.endswith("): the run failed") for message in harness.webhook.messages] == [True]


def test_failing_runs_report_stale_features_once(harness):
    harness.add_version(23, is_approved=True)
    harness.write_params(events={"path": "missing"})
    for _ in range(2):
        with pytest.raises(MorrowError):
            run_workspace(harness.workspace)
    assert ["The features are stale" in message for message in harness.webhook.messages] == [True, False]


@pytest.mark.slow
def test_scheduler_reports_stale_features_without_any_run(harness):
    from morrow.flows.orchestration.scheduled_flow import send_notices_periodically

    harness.add_version(23, is_approved=True)
    with send_notices_periodically(harness.workspace, 0.02):
        wait_until(lambda: harness.webhook.messages, timeout=60)
    with acquire_lock(harness.workspace, "run", "a test"):
        (message,) = harness.webhook.messages
    assert f"The features are stale: as of {harness.today - timedelta(22)}, 22 days ago." in message


def test_status_reports_stale_features_after_22_days_in_one_line(harness, capsys):
    harness.add_version(23, is_approved=True)
    print_status(harness.workspace)
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "stale" in line)
    assert "The features are stale" in line and "22 days ago" in line and "The champion is stale" in line
    conditions = build_status_json(harness.workspace)["conditions"]
    assert [condition["name"] for condition in conditions] == ["stale_champion", "stale_features"]


def test_status_uses_published_date_although_later_versions_exist(harness):
    harness.add_version(1, is_approved=True)
    assert build_status_json(harness.workspace)["conditions"] == []
    harness.workspace.published_date_path.write_text(str(harness.today - timedelta(5)))
    assert [condition["name"] for condition in build_status_json(harness.workspace)["conditions"]] == ["stale_features"]


@pytest.mark.parametrize("timezone", ["Pacific/Kiritimati", "Etc/GMT+12"])
def test_age_is_counted_in_events_timezone(harness, timezone):
    harness.add_version(23)
    harness.write_params(events={"timezone": timezone})
    (condition,) = build_status_json(harness.workspace)["conditions"]
    assert f"{22 + (get_today(timezone) - harness.today).days} days ago" in condition["message"]


def test_status_works_with_invalid_settings(harness, capsys):
    harness.add_version(1, "rejected")
    harness.write_params(schedule={"max_feature_age_days": -1})
    print_status(harness.workspace)
    output = capsys.readouterr()
    assert "The gate rejected version 1" in output.out and "schedule.max_feature_age_days" in output.err


@pytest.mark.slow
def test_real_rejection_with_old_champion_notifies_once_and_shows_in_status(one_day_runner, webhook):
    one_day_runner.write_source_files(22)
    one_day_runner.set_param("approval.webhook", webhook.url)
    one_day_runner.set_param("gate.min_auc", 0.99)
    for _ in range(2):
        one_day_runner.run_morrow("run", exit_code=4)
    (message,) = webhook.messages
    status = one_day_runner.get_status()
    auc = status["versions"][-1]["metrics"]["conversion_auc"]
    for text in (message, one_day_runner.run_morrow("status")):
        assert "rejected version 2" in text and "Checks: min_auc." in text and f"conversion_auc {auc:.4g} (" in text
        assert "The champion is stale: version 1" in text
    assert [condition["name"] for condition in status["conditions"]] == ["rejected", "stale_champion", "stale_features"]
    assert Workspace(one_day_runner.root).published_date_path.read_text() == str(one_day_runner.get_date(22))
