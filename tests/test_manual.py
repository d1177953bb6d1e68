"""The manual's links resolve, and the README's commands run."""

import doctest
import importlib
import json
import os
import re
import shutil
import subprocess
import sys
from datetime import date, datetime, time, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from markdown_it import MarkdownIt
from morrow.flows.stages.run_inputs import PACKAGE_DIRECTORY

README = PACKAGE_DIRECTORY / "README.md"
PAGES = sorted([*PACKAGE_DIRECTORY.glob("*.md"), *PACKAGE_DIRECTORY.glob("docs/*.md")])
BIN_DIRECTORY = Path(sys.executable).parent


def parse_tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def extract_code_blocks(page):
    return [(token.info, token.content) for token in parse_tokens(page) if token.type == "fence"]


def extract_links(page):
    inline = (child for token in parse_tokens(page) for child in token.children or [])
    return [target for child in inline if (target := child.attrs.get("href") or child.attrs.get("src"))]


def extract_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    tokens = parse_tokens(page)
    headings = (tokens[n + 1].content for n, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def iter_broken_links(page):
    for link in extract_links(page):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if "://" not in link and not (target.exists() and (not anchor or anchor in extract_anchors(target))):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    assert not list(iter_broken_links(page))


def test_broken_links_are_detected(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# One, two\n\n[a](#one-two) [b](a.md#three) ![c](c.png)\n\n|x|\n|-|\n|[d](d.md)|\n")
    assert list(iter_broken_links(page)) == ["a.md#three", "c.png", "d.md"]


def test_readme_links_to_every_page():
    assert {PACKAGE_DIRECTORY / link.partition("#")[0] for link in extract_links(README)} | {README} >= set(PAGES)


def test_doctests_pass():
    sources = (path for init_file in PACKAGE_DIRECTORY.glob("*/__init__.py") for path in init_file.parent.rglob("*.py"))
    paths = [path.relative_to(PACKAGE_DIRECTORY) for path in sources if ">>> " in path.read_text(encoding="utf-8")]
    names = [".".join(("morrow", *path.with_suffix("").parts)) for path in paths]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert results
    assert all(result.attempted and not result.failed for result in results)


def run_command(command, directory, **environment):
    result = subprocess.run(command, cwd=directory, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, f"{command}\n{result.stdout}\n{result.stderr}"
    return result.stdout


def write_export(directory):
    """Write orders up to 22 March 2024 with custom column names, mostly of each user's five preferred items."""
    rng = np.random.default_rng(0)
    (directory / "orders").mkdir()
    for day in (date(2024, 3, 1) + timedelta(n) for n in range(22)):
        user_indices = np.repeat(np.flatnonzero(rng.random(200) < 0.5), 3)
        item_indices = (7 * user_indices + rng.integers(np.where(rng.random(len(user_indices)) < 0.85, 5, 80))) % 80
        timestamps = [datetime.combine(day, time(9)) + timedelta(minutes=int(n)) for n in user_indices]
        columns = {
            "CustomerID": 17800 + user_indices,
            "StockCode": item_indices,
            "InvoiceDate": timestamps,
            "Amount": 2 + item_indices / 10,
        }
        pl.DataFrame(columns).write_csv(directory / "orders" / f"{day}.csv")
    (directory / "users.csv").write_text("user_id\n17850\n17851\n")


@pytest.mark.slow
def test_readme_commands_run_verbatim(tmp_path):
    # Simulate an installed checkout. tests/flows/test_install.py covers installation.
    for name in ("Makefile", "pyproject.toml", "constraints.txt", ".python-version"):
        shutil.copy2(PACKAGE_DIRECTORY / name, tmp_path)
    (tmp_path / ".venv").mkdir()
    (tmp_path / ".venv" / "bin").symlink_to(BIN_DIRECTORY)
    (tmp_path / ".venv" / "installed").touch()
    write_export(tmp_path)
    # `make test` gets a stub suite, or it would run this one recursively.
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests" / "test_it.py").write_text("def test_it():\n    open('tested', 'w').close()\n")

    outputs = {}
    for language, text in extract_code_blocks(README):
        if language == "python":
            outputs["python"] = run_command([sys.executable, "-c", text], tmp_path)
            continue
        for line in text.splitlines():
            name = line.replace(" -C shop", "").split()[1]
            outputs[name] = run_command(
                ["bash", "-c", line], tmp_path, PATH=f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}"
            )

    demo_status = json.loads(run_command([BIN_DIRECTORY / "morrow", "-C", "demo", "status", "--json"], tmp_path))
    assert [version["date"] for version in demo_status["versions"]] == ["2017-10-29", "2017-10-30", "2017-10-31"]
    assert f"Version {demo_status['champion']}'s list for household" in outputs["demo"]
    assert (tmp_path / "tested").exists()
    assert "To serve it: morrow -C shop approve 1" in outputs["run"]
    top_items = pl.read_csv(tmp_path / "lists.csv").filter(user_id=17850).head(5)["item_id"]
    assert len(set(top_items) & {(7 * 50 + n) % 80 for n in range(5)}) >= 4
    assert "17850" in outputs["python"]
    assert "Version 1 has been the champion" in outputs["status"]
    assert "It is the champion" in (tmp_path / "shop" / "reports" / "version-1.html").read_text(encoding="utf-8")
    assert "Version 1 (2024-03-21): passed, the champion" in outputs["audit"]
    assert "Version 1 reproduces" in outputs["reproduce"]
