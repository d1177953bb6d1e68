"""Morrow installed in a new virtual environment, without its checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
CHECKOUT = Path(__file__).parents[2]


def run_command(*command, cwd=None):
    result = subprocess.run([str(argument) for argument in command], cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_installed_package_runs_from_log_to_recommendations(tmp_path, empty_runner, kind):
    source_directory, venv_directory = tmp_path / "source", tmp_path / "environment"
    for name in run_command("git", "ls-files", cwd=CHECKOUT).splitlines():
        (source_directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(CHECKOUT / name, source_directory / name)
    offline_options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
    if kind == "wheel":
        run_command(sys.executable, "-m", "pip", "wheel", *offline_options, "--wheel-dir", tmp_path, source_directory)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        run_command("git", "init", source_directory)
        run_command("git", "add", ".", cwd=source_directory)
        run_command(
            "git", "-c", "user.name=a", "-c", "user.email=a", "commit", "--message", "Release", cwd=source_directory
        )
        requirement = f"git+{source_directory.as_uri()}"

    # Sharing site-packages saves gigabytes. A plain .pth path does not load the editable install's import hook.
    venv.create(venv_directory, symlinks=True)
    (site_packages,) = venv_directory.glob("lib/python*/site-packages")
    (site_packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    run_command(
        venv_directory / "bin" / "python",
        "-m",
        "pip",
        "install",
        *offline_options,
        "--ignore-installed",
        requirement,
        cwd=tmp_path,
    )
    shutil.rmtree(source_directory)

    empty_runner.bin_directory = venv_directory / "bin"
    (empty_runner.root / "flows").mkdir()
    (empty_runner.root / "flows" / "__init__.py").write_text("raise SystemExit('the user has a package of this name')")
    assert str(site_packages) in empty_runner.run_process(
        venv_directory / "bin" / "python", "-c", "import morrow.flows as f; print(f.__file__)"
    )
    empty_runner.write_source_files(*range(22))
    empty_runner.init_workspace()
    empty_runner.run_morrow("run")
    empty_runner.run_morrow("approve", 1)
    assert len(empty_runner.get_recommendations()) == 15
    assert ("(commit " in empty_runner.get_audit(1)["release"]) == (kind == "git")
    empty_runner.run_morrow("report")
