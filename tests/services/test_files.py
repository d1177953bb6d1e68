"""Static checks of the team stack's files, which need no Docker engine."""

import json
import re
import subprocess
import tomllib

import pytest

from .stack import CHECKOUT, INFRA, PATH, find_program, run_compose_config


@pytest.fixture
def env_file(tmp_path):
    (workspace := tmp_path / "Ann's $shop #1").mkdir()
    (path := tmp_path / "env").write_bytes(subprocess.check_output([INFRA / "new-env", workspace]))
    return path


def test_long_running_services_have_health_checks_and_publish_only_on_loopback(env_file, tmp_path):
    services = json.loads(run_compose_config(env_file, "--format", "json").stdout)["services"]
    long_running = {name for name, service in services.items() if "restart" in service}
    assert (
        long_running
        == {name for name in services if "healthcheck" in services[name]}
        == {*services} - {"bucket", "morrow"}
    )
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}
    assert [services[name]["volumes"][0]["type"] for name in ("postgres", "redis", "s3")] == ["volume"] * 3
    assert services["worker"]["working_dir"].replace("$$", "$") == str(tmp_path / "Ann's $shop #1")


def test_passwords_are_required_and_unique_per_stack(env_file, tmp_path):
    lines = env_file.read_text().splitlines()
    secrets = dict(line.split("=") for line in lines if re.match(r"\w*(PASSWORD|TOKEN|KEY)=", line))
    assert len(set(secrets.values())) == len(secrets) == 10
    other_env_text = subprocess.check_output([INFRA / "new-env", tmp_path], text=True)
    for name, value in secrets.items():
        assert len(value) == 48 and value not in other_env_text
        env_file.write_text("\n".join(line.replace(value, "") for line in lines))
        result = run_compose_config(env_file)
        assert result.returncode and name in result.stderr


def test_only_docker_pool_file_mounts_docker_socket_in_worker(env_file):
    assert "docker.sock" not in run_compose_config(env_file).stdout
    env_file.write_text(env_file.read_text() + "DOCKER_GROUP=999\n")
    result = run_compose_config(env_file, "--format", "json", files=("compose.yaml", "compose.docker-pool.yaml"))
    services = json.loads(result.stdout)["services"]
    assert [name for name, service in services.items() if "docker.sock" in json.dumps(service)] == ["worker"]
    assert len(services["worker"]["volumes"]) == 3


def test_dockerfile_passes_linter(tmp_path):
    def lint_dockerfile(text):
        (tmp_path / "Dockerfile").write_text(text)
        offline_options = [
            "--skip-check-update",
            "--skip-version-check",
            "--disable-telemetry",
            "--cache-dir",
            tmp_path / "c",
        ]
        command = [
            find_program("trivy"),
            "config",
            *offline_options,
            "--quiet",
            "--format=json",
            tmp_path / "Dockerfile",
        ]
        (result,) = json.loads(subprocess.check_output(command))["Results"]
        return {finding["Title"] for finding in result.get("Misconfigurations", [])}

    text = (INFRA / "Dockerfile").read_text()
    # The image runs four different servers, so their health checks are in the Compose file.
    assert lint_dockerfile(text) == {"No HEALTHCHECK defined"}
    assert any("root" in title for title in lint_dockerfile(text.replace("USER 1000\n", "")))


def test_build_context_contains_only_packages_and_required_files():
    rules = [line for line in (INFRA / "Dockerfile.dockerignore").read_text().splitlines() if line[0] != "#"]
    setuptools_config = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["tool"]["setuptools"]
    required_paths = {name.split(".")[1] for name in setuptools_config["packages"] if "." in name} | {
        *setuptools_config["package-data"]["morrow"]
    }
    assert rules[0] == "*"
    assert {rule[1:] for rule in rules if rule[0] == "!"} == required_paths | {
        "constraints.txt",
        "pyproject.toml",
        "README.md",
    }


def test_ci_workflow_passes_linter():
    command = [find_program("actionlint"), CHECKOUT / ".github" / "workflows" / "ci.yml"]
    result = subprocess.run(command, env={"PATH": PATH}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
