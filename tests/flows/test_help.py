"""Every command's help, and every command line that the help or the manual shows."""

import re
import shlex
import subprocess
import sys

import pytest
import typer
import typer.main
from morrow.flows.cli.main import app
from morrow.flows.stages.run_inputs import PACKAGE_DIRECTORY
from typer.testing import CliRunner

ROOT_COMMAND = typer.main.get_command(app)


@pytest.fixture(autouse=True)
def _create_example_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("users.csv", "rows.csv"):
        (tmp_path / name).touch()


def iter_command_paths(command, path=()):
    yield path
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from iter_command_paths(subcommand, (*path, name))


def parse_command_line(line):
    """Return the subcommand names in `line`. Its options are parsed as in a real call, but no command is run."""
    arguments, command, context, path = shlex.split(line, comments=True)[1:], ROOT_COMMAND, None, ()
    while True:
        context = command.make_context(command.name, list(arguments), parent=context)
        if not hasattr(command, "commands"):
            return path
        name, *arguments = arguments[len(arguments) - len(context.args) - 1 :]
        command, path = command.commands[name], (*path, name)


@pytest.mark.parametrize("path", list(iter_command_paths(ROOT_COMMAND)), ids=" ".join)
def test_help_has_valid_example_and_no_truncated_text(path):
    text = CliRunner().invoke(app, [*path, "--help"], terminal_width=78).output
    # The blank line shows that the example was not wrapped, so it can be pasted.
    (example,) = re.findall(r"Example: .*?(morrow .*)\n\n", text)
    assert parse_command_line(example)[: len(path)] == path
    assert not re.findall(r".*\w\.\.\.$", text.partition("Commands:")[2], re.MULTILINE)


@pytest.mark.parametrize("line", ["morrow run --day 2024-01-01", "morrow prune --before soon", "morrow approve"])
def test_invalid_example_fails_to_parse(line):
    with pytest.raises(typer.TyperException):
        parse_command_line(line)


def test_manual_commands_parse():
    pages = "".join(
        page.read_text(encoding="utf-8")
        for page in [PACKAGE_DIRECTORY / "README.md", *PACKAGE_DIRECTORY.glob("docs/*.md")]
    )
    lines = re.findall(r"^morrow .*", "".join(re.findall(r"^```\w*\n(.*?)^```", pages, re.M | re.S)), re.M)
    assert len({parse_command_line(line) for line in lines}) > 15


def test_cli_imports_no_heavy_library():
    assert "typer" in (imported_modules := list_imported_modules("morrow.flows.cli.main"))
    assert not imported_modules & {"polars", "numpy", "pydantic", "mlflow", "prefect", "dvc"}


def test_settings_import_no_numerical_library():
    assert "pydantic" in (imported_modules := list_imported_modules("morrow.flows.settings"))
    assert not imported_modules & {"polars", "numpy", "scipy", "numba"}


def list_imported_modules(module):
    script = f"import sys, {module}; print(*sys.modules)"
    return set(subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split())
