"""The report of a trained version, rendered in Chromium."""

import json
import shutil
from datetime import UTC, date, datetime, timedelta

import polars as pl
import pytest
from morrow.evaluation.report import plots
from morrow.evaluation.report.plots import plot_auc_by_day, save_auc_by_day
from morrow.evaluation.report.rendering import render_report
from morrow.evaluation.simulator.logs import simulate
from morrow.events.from_frames import write_log
from morrow.events.validation.report import DataCheckResult, ValidationReport
from morrow.flows.operations.backtest import replay_days
from morrow.flows.settings import compose_settings
from morrow.workspace.paths import Workspace
from morrow.workspace.plugin_loader import Plugins
from morrow.workspace.records import Decision
from PIL import Image
from playwright.sync_api import sync_playwright

XSS_PAYLOAD = "<script>document.title='run'</script><img src=x onerror=alert(1)>"
ITEM_NAMES = [XSS_PAYLOAD, "=1+1", "{{ 7 * 7 }}"]
SECTIONS = ["checks", "auc", "calibration", "drift", "frontiers", "exploration", "importance", "data", "samples"]


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    simulation, workspace = simulate(38, users=500, items=12), Workspace(tmp_path_factory.mktemp("report"))
    items = simulation.items.with_columns(name=pl.Series(ITEM_NAMES * 20).head(len(simulation.items)))
    # Markup also appears in a slice name, and in a feature name in a figure.
    events = simulation.events.with_columns(
        pl.col("delivery_fee").alias("extra_$\\x$<script>"), device=pl.lit(XSS_PAYLOAD)
    )
    log = write_log(events, items, workspace.log_directory)
    settings = compose_settings({"objectives.retention_days": 5, "objectives.trees": 20, "objectives.training_days": 7})
    records = list(replay_days(workspace, settings, log.get_days()[-2:]))
    for record in records:
        checks = [DataCheckResult(name="volume", passed=False, message=f"Odd: {XSS_PAYLOAD}")]
        empty_fields = {"left_out": {}, "emptied": {}, "oddities": [], "off": {}, "outlived": 0}
        report = ValidationReport(
            day=record.date, rows=9, rows_of_day=3, days=38, checks=checks, accepted=XSS_PAYLOAD, **empty_fields
        )
        record.reports["checks"] = report.model_dump(mode="json")
    return records, workspace.state_directory / "replayed" / "2"


@pytest.fixture(scope="module")
def open_report(tmp_path_factory):
    """Yield a function that opens HTML and returns the page and its subresource requests, console output and errors."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])

        def open_page(html):
            path, page, browser_events = tmp_path_factory.mktemp("page") / "report.html", browser.new_page(), []
            path.write_text(html, encoding="utf-8")
            page.on("request", lambda request: request.url == path.as_uri() or browser_events.append(request.url))
            for event in ("console", "pageerror"):
                page.on(event, lambda message: browser_events.append(str(message)))
            page.goto(path.as_uri())
            return page, browser_events

        yield open_page
        browser.close()


def test_report_is_complete_self_contained_and_escapes_text(versions, open_report):
    records, version_directory = versions
    approval = Decision(action="approve", who=XSS_PAYLOAD, when=datetime.now(UTC), reason=XSS_PAYLOAD, version=2)
    page, browser_events = open_report(
        render_report(records[1], version_directory, records, [approval], champion_version=2)
    )

    assert browser_events == []
    assert page.title() == f"Morrow version 2: {records[1].verdict}"
    assert records[1].reasons[0] in page.inner_text("header")
    assert "It is the champion" in page.inner_text("header")
    assert page.eval_on_selector_all("section", "all => all.map(each => each.id)") == SECTIONS
    assert page.eval_on_selector_all("img", "all => all.map(each => each.naturalWidth > 100)") == [True] * 5
    assert page.locator("script, [onerror]").count() == 0
    assert all(name in page.inner_text("#samples") for name in ITEM_NAMES)
    assert all(XSS_PAYLOAD in page.text_content(selector) for selector in ("header", "#data"))
    for name in ("conversion_auc", "request_auc", "request_ndcg"):
        assert f"{records[1].metrics[name]:.4f}" in page.inner_text("#auc")
    assert page.locator("h2 .mark").count() == len(SECTIONS)

    page.click("#checks summary")
    assert "The packaged model loads" in page.inner_text("#checks")
    page.set_viewport_size({"width": 420, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 420


def test_report_renders_inconclusive_version(versions, open_report):
    records, version_directory = versions
    minimal_evaluation = {"day": str(records[1].date), "figures": {"rows": 0, "users": 0, "orders": 0}}
    check = {"name": "min_auc", "status": "inconclusive", "reason": "No order."}
    gate = records[1].reports["gate"] | {"verdict": "inconclusive", "reasons": ["No order."], "checks": [check]}
    reports = records[1].reports | {"evidence": minimal_evaluation, "gate": gate}
    record = records[1].model_copy(update={"verdict": "inconclusive", "metrics": {}, "reports": reports})
    page, browser_events = open_report(render_report(record, version_directory, [record], [], champion_version=None))
    assert browser_events == []
    assert page.inner_text("h1") == "Version 2 is inconclusive"
    assert "--override" in page.inner_text("header")
    assert "the next day's run tries again" in page.inner_text("header")
    assert "No order." in page.inner_text("#checks")
    assert "imulated" not in page.inner_text("body")


def test_report_does_not_suggest_approving_former_champion(versions, open_report):
    records, version_directory = versions
    approvals = [Decision(action="approve", who="a", when=datetime.now(UTC), reason="", version=n) for n in (2, 1)]
    header = open_report(render_report(records[1], version_directory, records, approvals, champion_version=1))[
        0
    ].inner_text("header")
    assert "The champion is version 1." in header
    assert "morrow approve" not in header


def test_report_shows_plugin_objective_without_executing_plugin(versions, tmp_path, monkeypatch):
    records, version_directory = versions
    directory = shutil.copytree(version_directory, tmp_path / "version") / "objectives"
    summary = json.loads((directory / "summary.json").read_text())
    summary["fits"]["gross_margin"] = summary["fits"]["basket_value"]
    (directory / "summary.json").write_text(json.dumps(summary))
    shutil.copy(directory / "basket_value.txt", directory / "gross_margin.txt")
    Plugins({"margin.py": "raise RuntimeError"}).save(directory)
    record = records[1].model_copy(deep=True)
    record.reports["evidence"]["estimates"]["gross_margin_mae"] = {"value": 1.2345}
    plotted_gains, plot_importance = [], plots.plot_importance
    monkeypatch.setattr(plots, "plot_importance", lambda gains: plotted_gains.append(gains) or plot_importance(gains))

    html = render_report(record, directory.parent, [record], [], champion_version=None)
    assert 'Gross-margin error (MAE)</td><td class="n">1.2345' in html
    assert "gross_margin" in plotted_gains[0]["objective"]


def test_auc_plot_shows_verdicts_and_one_percent_band(tmp_path):
    days = [
        {"date": date(2024, 1, 1) + timedelta(n), "verdict": verdict, "metrics": {"conversion_auc": auc}}
        for n, (verdict, auc) in enumerate([("passed", 0.81), ("rejected", 0.77), ("passed", 0.82)])
    ]
    (axes,) = plot_auc_by_day(days[::-1]).axes
    lines = {line.get_label(): list(line.get_ydata()) for line in axes.lines}
    assert lines == {"challenger": [0.81, 0.77, 0.82], "passed": [0.81, 0.82], "rejected": [0.77]}
    (band,) = axes.patches
    assert (band.get_y(), band.get_height()) == pytest.approx((0.792, 0.016))
    save_auc_by_day(days, tmp_path / "auc.png")
    assert Image.open(tmp_path / "auc.png").size == (1100, 352)
