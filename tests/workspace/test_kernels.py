"""Compilation of kernels with and without a writable cache directory."""

import runpy
from pathlib import Path

import numba
import pytest
from morrow.workspace import kernels

KERNEL_SOURCE = """
from morrow.workspace.kernels import compile_kernel

@compile_kernel()
def increment(value):
    return value + 1
"""


@pytest.mark.parametrize("is_writable", [True, False])
def test_kernel_runs_and_is_cached_if_possible(tmp_path, monkeypatch, is_writable):
    (tmp_path / "kernel.py").write_text(KERNEL_SOURCE)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    # Permissions do not restrict root, but no user can create a directory where there is a file.
    for name in () if is_writable else ("home", "__pycache__"):
        (tmp_path / name).touch()
    assert runpy.run_path(tmp_path / "kernel.py")["increment"](1) == 2
    assert any(tmp_path.rglob("*.nbi")) == is_writable


def test_no_other_module_imports_numba():
    root = Path(kernels.__file__).parents[1]
    packages = ("events", "features", "ranking", "training", "evaluation", "serving", "flows")
    paths = [path for package in packages for path in (root / package).rglob("*.py")]
    assert [path for path in paths if b"from numba" in (code := path.read_bytes()) or b"import numba" in code] == []
