def test_report_writes_html_and_changes_nothing_else(workspace_runner):
    latest_version = workspace_runner.get_status()["versions"][-1]
    assert "version-3.html" in workspace_runner.run_morrow("report")
    html = (workspace_runner.root / "reports" / "version-3.html").read_text(encoding="utf-8")
    assert f"<title>Morrow version 3: {latest_version['verdict']}</title>" in html
    assert f"{latest_version['metrics']['conversion_auc']:.4f}" in html
    assert workspace_runner.run_git("status", "--porcelain") == ""
    assert "There is no version 9" in workspace_runner.run_morrow("report", 9, exit_code=2)
