"""pyproject.toml excludes the releases that lack what the server uses."""

import tomllib
from importlib.metadata import version

import pytest
from morrow.flows.stages.run_inputs import PACKAGE_DIRECTORY
from packaging.requirements import Requirement


@pytest.mark.parametrize(
    ("name", "unsupported_version"),
    [
        pytest.param("starlette", "1.5.1", id="starlette.middleware.body_limit"),
        pytest.param("fastapi", "0.141.1", id="FastAPI(telemetry=)"),
        pytest.param("pydantic", "2.13.5", id="fail_fast on a dict"),
        pytest.param("uvicorn", "0.58.0", id="untested internals of HttpToolsProtocol"),
    ],
)
def test_floor_excludes_unsupported_release(name, unsupported_version):
    dependencies = tomllib.loads((PACKAGE_DIRECTORY / "pyproject.toml").read_text())["project"]["dependencies"]
    (specifier,) = (requirement.specifier for requirement in map(Requirement, dependencies) if requirement.name == name)
    assert unsupported_version not in specifier and version(name) in specifier
