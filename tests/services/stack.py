"""Runs the Compose file's services as processes on loopback, with its commands, variables and health checks.

Only addresses and paths are changed. `_initialize_service` and `build_command` replace the images' entry points.
"""

import json
import os
import pwd
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
from dotenv import dotenv_values
from helpers import has_exited, wait_until

CHECKOUT = Path(__file__).parents[2]
INFRA = CHECKOUT / "infra"
PROGRAM_DIRECTORIES = [
    Path(sys.executable).parent,
    CHECKOUT / ".tools" / "bin",
    *Path("/usr/lib/postgresql").glob("*/bin"),
]
PATH = os.pathsep.join([*map(str, PROGRAM_DIRECTORIES), os.environ["PATH"]])
PORTS = ("5432", "6379", "8333", "9333", "8080", "8888", "4200", "5000", "8081", "8000")
POLL_INTERVAL = 0.3  # Seconds. Each poll of a service starts a process or sends a request.
# The only variables that the services inherit from the tests' environment.
BASE_ENVIRONMENT = {
    "PATH": PATH,
    "LANG": "C.UTF-8",
    "PYTHONUNBUFFERED": "1",
    "OMP_NUM_THREADS": "1",
    "POLARS_MAX_THREADS": "1",
}
# With different BLAS kernels, rounding would differ and the versions trained before the migration would not reproduce.
BASE_ENVIRONMENT |= {
    name: os.environ[name] for name in os.environ if name.startswith(("PYTHONPATH", "LD_", "OPENBLAS_"))
}


def find_program(name):
    path = shutil.which(name, path=PATH)
    assert path, f"{name} is not on PATH. docs/deployment.md lists what `make test-services` needs."
    return path


def run_compose_config(env_file, *arguments, files=("compose.yaml",)):
    options = [argument for name in files for argument in ("--file", INFRA / name)]
    command = [find_program("docker-compose"), *options, "--env-file", env_file, "config", *arguments]
    return subprocess.run(command, env={"PATH": PATH}, capture_output=True, text=True)


def _find_free_ports(count):
    """Return `count` free ports below the ephemeral range. Each port + 10,000, SeaweedFS's gRPC port, is free too."""
    ports = []
    for port in range(12000 + os.getpid() % 500 * 16, 22000):
        with suppress(OSError), ExitStack() as probes:
            for port_number in (port, port + 10000):
                probes.enter_context(socket.create_server(("127.0.0.1", port_number)))
            ports.append(str(port))
        if len(ports) == count:
            return ports
    raise AssertionError(f"Fewer than count={count} ports are free")


class Stack:
    def __init__(self, directory, workspace):
        self.directory, self.processes = directory, {}
        env_file = directory / "env"
        env_file.write_bytes(subprocess.check_output([INFRA / "new-env", workspace]))
        variables = dotenv_values(env_file)
        self.secrets = {name: value for name, value in variables.items() if re.search("PASSWORD|TOKEN|KEY", name)}
        self.services = json.loads(run_compose_config(env_file, "--format", "json").stdout)["services"]
        self.ports = dict(zip(PORTS, _find_free_ports(len(PORTS)), strict=True))

    def localize_text(self, text, service=None):
        """Return `text`, from the Compose file or the settings, with local addresses and `service`'s local paths."""
        hosts = "|".join(self.services)
        text = re.sub(
            rf"\b(?:{hosts}):(?=\d{{4}}\b)|0\.0\.0\.0", lambda match: "127.0.0.1" + ":" * (":" in match[0]), text
        )
        text = re.sub(rf"(?<![\w/.-])({'|'.join(PORTS)})\b", lambda port: self.ports[port[0]], text)
        for volume in self.services[service].get("volumes", []) if service else []:
            source = volume["source"] if volume["type"] == "bind" else str(self.directory / service / "data")
            text = text.replace(volume["target"], source)
        return text.replace("$$", "$")

    def get_environment(self, service):
        configured = self.services[service]["environment"]
        hosts = {name: "127.0.0.1" for name in configured if name.endswith("HOST")}
        localized = {name: self.localize_text(value, service) for name, value in configured.items()} | hosts
        return BASE_ENVIRONMENT | {"HOME": str(self.directory / service)} | localized

    def build_command(self, service):
        spec = self.services[service]
        arguments = [*(spec["entrypoint"] or ["weed"] * (service == "s3")), *spec["command"]]
        if service == "postgres":
            arguments += ["-D", str(self.directory / service / "data"), "-k", str(self.directory / service)]
        return [find_program(arguments[0]), *(self.localize_text(argument, service) for argument in arguments[1:])]

    def read_log(self, service):
        return (self.directory / f"{service}.log").read_text(errors="replace")

    def start_services(self, *services):
        """Start the stopped `services` concurrently, and wait until each is healthy or has exited with code 0."""
        services_to_start = [service for service in services if service not in self.processes]
        uninitialized = [service for service in services_to_start if not (self.directory / service).exists()]
        for service in services_to_start:
            if service in uninitialized:
                self._initialize_service(service)
            with (self.directory / f"{service}.log").open("ab") as log:
                options = {"stdout": log, "stderr": log, "start_new_session": True}
                self.processes[service] = subprocess.Popen(
                    self.build_command(service), **self._get_process_options(service), **options
                )
        for service in services_to_start:
            if "healthcheck" in self.services[service]:
                wait_until(lambda service=service: self._is_healthy(service), interval=POLL_INTERVAL)
            else:
                assert self.processes.pop(service).wait(600) == 0, self.read_log(service)
        if "postgres" in uninitialized:
            self.run_postgres_tool("psql", "--set=ON_ERROR_STOP=1", f"--file={INFRA / 'databases.sql'}")

    def kill_services(self, *services):
        """Send SIGKILL to the process trees of `services`, to simulate a crash."""
        for process in [self.processes.pop(service) for service in services]:
            process_tree = self.get_process_tree(process)
            for tree_process in process_tree:
                with suppress(psutil.NoSuchProcess):
                    tree_process.send_signal(signal.SIGKILL)
            process.wait()
            wait_until(lambda process_tree=process_tree: all(map(has_exited, process_tree)))

    def shut_down(self):
        if "postgres" in self.processes:  # After SIGKILL, Postgres would leak its shared memory.
            self.processes["postgres"].send_signal(signal.SIGQUIT)
            self.processes.pop("postgres").wait(60)
        self.kill_services(*self.processes)
        for port in self.ports.values():
            for port_number in (int(port), int(port) + 10000):
                for path in Path("/tmp").glob(f"seaweedfs-*-{port_number}.sock"):
                    path.unlink()

    @staticmethod
    def get_process_tree(process):
        with suppress(psutil.NoSuchProcess):
            return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        return []

    def run_postgres_tool(self, name, *arguments):
        login_variables = {"PGHOST": "127.0.0.1", "PGPORT": self.ports["5432"], "PGUSER": "postgres"}
        env = self.get_environment("postgres") | login_variables | {"PGPASSWORD": self.secrets["POSTGRES_PASSWORD"]}
        return subprocess.check_output([find_program(name), *arguments], env=env)

    def _get_process_options(self, service):
        cwd = self.services[service].get("working_dir") or self.directory / service
        # Postgres does not run as root.
        user = "nobody" if service == "postgres" and os.getuid() == 0 else None
        return {"env": self.get_environment(service), "cwd": cwd, "user": user}

    def _initialize_service(self, service):
        (self.directory / service / "data").mkdir(parents=True)
        if service == "postgres":
            options, service_directory = self._get_process_options(service), self.directory / service
            (service_directory / "password").write_text(options["env"]["POSTGRES_PASSWORD"])
            for path in (service_directory, service_directory / "data") if options["user"] else ():
                os.chown(path, pwd.getpwnam(options["user"]).pw_uid, -1)
            initdb_arguments = options["env"]["POSTGRES_INITDB_ARGS"].split()
            initdb = [
                find_program("initdb"),
                "--username=postgres",
                "--pwfile=password",
                "--no-sync",
                *initdb_arguments,
                "data",
            ]
            subprocess.run(initdb, check=True, stdout=subprocess.DEVNULL, **options)

    def _is_healthy(self, service):
        assert self.processes[service].poll() is None, self.read_log(service)
        _, name, *arguments = self.services[service]["healthcheck"]["test"]
        command = [find_program(name), *map(self.localize_text, arguments)]
        return subprocess.run(command, env=self.get_environment(service), capture_output=True).returncode == 0
