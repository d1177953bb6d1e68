"""The examples run, and the manual's pages on the library and on plug-ins quote them or run."""

import os
import re
import runpy
import shutil
import subprocess
import sys

import httpx
import polars as pl
import pytest
import yaml
from markdown_it import MarkdownIt
from morrow.evaluation.contracts.data import fit_default_recommender
from morrow.evaluation.gate.checks import validate_gate_settings
from morrow.flows.settings import compose_settings
from morrow.flows.stages.run_inputs import PACKAGE_DIRECTORY
from morrow.ranking.components import validate_components
from morrow.workspace.plugin_loader import Plugins
from polars.testing import assert_frame_equal
from workspace_runner import WorkspaceRunner

EXAMPLES_DIRECTORY = PACKAGE_DIRECTORY / "examples"


def run_example(name, directory):
    """Return the output of the example `name`, which must leave no file in its working or temporary `directory`."""
    command, environment = [sys.executable, EXAMPLES_DIRECTORY / name / "run.py"], {"TMPDIR": str(directory)}
    result = subprocess.run(command, cwd=directory, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert not [path for path in directory.rglob("*") if path.is_file()]
    return result.stdout


def extract_numbers(pattern, output):
    """Return the numbers that stand in `output` at each # of the regular expression `pattern`."""
    match = re.search(pattern.replace("#", r"(\d+(?:\.\d+)?)"), output)
    assert match, output
    return [float(number) for number in match.groups()]


def extract_code_blocks(page_name, language):
    tokens = MarkdownIt().parse((PACKAGE_DIRECTORY / "docs" / page_name).read_text(encoding="utf-8"))
    return [token.content for token in tokens if token.type == "fence" and token.info == language]


def test_notebook_example(tmp_path):
    output = run_example("notebook", tmp_path)
    assert "sim-00" in output
    # A random list of 10 of the 100 items has a recall of 0.1.
    recall, low, high = extract_numbers(r"recall_at_10\D+#\D+#\D+#", output)
    assert 0.4 < low < recall < high
    assert len((EXAMPLES_DIRECTORY / "notebook" / "run.py").read_text(encoding="utf-8").splitlines()) < 20


@pytest.mark.slow
def test_plugins_example(tmp_path):
    output = run_example("plugins", tmp_path)
    candidate_count, builtin_count = extract_numbers("up to # candidates; built-in ones give at most #", output)
    assert builtin_count < candidate_count <= builtin_count + 10
    min_minutes, max_minutes = extract_numbers("item_median_minutes, from # to #", output)
    assert 10 < min_minutes < max_minutes < 60
    assert 3 < extract_numbers("revenue of an order is #", output)[0] < 12
    assert extract_numbers("try_these is on # of", output)[0] > 0
    assert re.search(r"coverage passed\. .* the minimum is 60%", output)
    assert "After the edit, the champion's lists are unchanged: True" in output
    assert "Versions: [1, 2]. Champion: 1." in output
    assert extract_numbers("Version 1 retrieves up to #", output) == [candidate_count]
    assert extract_numbers("Version 2 retrieves up to #", output)[0] <= builtin_count + 2 < candidate_count
    assert "Version 2's lists differ: True" in output
    assert "After the run, the champion's lists are unchanged: True" in output


@pytest.mark.slow
def test_version_works_after_its_plugin_file_is_broken(tmp_path):
    runner = WorkspaceRunner(
        runpy.run_path(str(EXAMPLES_DIRECTORY / "plugins" / "run.py"))["create_workspace"](tmp_path)
    )
    runner.run_morrow("run")
    runner.run_morrow("approve", 1)
    expected = runner.get_recommendations(users=["u1"])

    (runner.root / "plugins" / "delivery.py").write_text("def broken(:\n")
    assert "delivery.py cannot be loaded: SyntaxError" in runner.run_morrow("run", exit_code=2)
    assert "Version 1 reproduces" in runner.run_morrow("reproduce", 1)
    runner.run_morrow("report", 1)
    report = (runner.root / "reports" / "version-1.html").read_text(encoding="utf-8")
    assert "The lists cover" in report
    assert "revenue" in report.lower()
    assert_frame_equal(runner.get_recommendations(users=["u1"]), expected, check_exact=True)

    with runner.start_morrow("serve", "--port", 0, stderr=subprocess.DEVNULL) as server:
        try:
            address = re.findall(r"http://127\.0\.0\.1:\d+", server.stdout.readline())[0]
            with httpx.Client(base_url=address, timeout=120, trust_env=False) as client:
                request = {"user_id": "u1", "log": False}
                items = client.post("/v1/recommend", json=request | {"k": 5}).raise_for_status().json()["items"]
                page = client.post("/v1/page", json=request).raise_for_status()
        finally:
            server.kill()
    assert_frame_equal(pl.DataFrame(items).select("item_id", "revenue"), expected.select("item_id", "revenue"))
    assert "try_these" in page.text


@pytest.mark.parametrize(
    ("page_name", "example_path"), [("extending.md", "plugins/delivery.py"), ("library.md", "notebook/run.py")]
)
def test_code_blocks_quote_the_example_or_run(page_name, example_path, tmp_path, monkeypatch):
    shutil.copytree(EXAMPLES_DIRECTORY / "plugins", tmp_path / "plugins")
    monkeypatch.chdir(tmp_path)
    source = (EXAMPLES_DIRECTORY / example_path).read_text(encoding="utf-8")
    (unquoted_block,) = (block for block in extract_code_blocks(page_name, "python") if block not in source)
    exec(unquoted_block, {"recommender": fit_default_recommender()})


def test_documented_plugin_settings_are_valid():
    (block,) = extract_code_blocks("extending.md", "yaml")
    settings = compose_settings(yaml.safe_load(block))
    plugins = Plugins.from_files(EXAMPLES_DIRECTORY / "plugins", settings.plugins)
    validate_components(settings.ranking, plugins)
    validate_gate_settings(settings.gate, plugins)
