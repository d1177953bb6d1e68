"""Runs real commands in a workspace, on a small synthetic log with a planted pattern."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import yaml

BIN_DIRECTORY = Path(sys.executable).parent
FIRST_DAY = date(2024, 3, 1)
SMALL_SETTINGS = {
    "objectives.retention_days": 3,
    "objectives.training_days": 7,
    "objectives.trees": 30,
    "policy.dimensions": 16,
    "features.dimensions": 8,
    "gate.conversion_margin": 0.05,
    # These users return at random, so the difference in retention AUC is noise of about 0.07.
    "gate.retention": 0.1,
}


def generate_orders(day, seed=0):
    """Return the orders of `day`. User u mostly orders five preferred items: 7u, 7u + 1, ... modulo 80."""
    rng = np.random.default_rng([seed, day.toordinal()])
    user_indices = np.repeat(np.flatnonzero(rng.random(200) < 0.5), 3)
    item_indices = np.where(
        rng.random(len(user_indices)) < 0.85,
        7 * user_indices + rng.integers(5, size=len(user_indices)),
        rng.integers(80, size=len(user_indices)),
    )
    return pl.DataFrame(
        {
            "customer": [f"u{u:03}" for u in user_indices],
            "sku": [f"i{i % 80:02}" for i in item_indices],
            "when": [datetime.combine(day, time(9)) + timedelta(minutes=int(u)) for u in user_indices],
            "value": (2 + item_indices % 80 / 10).round(2),
        }
    ).unique(maintain_order=True)


@dataclass
class WorkspaceRunner:
    """Runs commands in the workspace at `root`, using the `morrow` executable in `bin_directory`.

    The source files are in the workspace's `source` directory, so that a copy is self-contained.
    A `day_index` counts days from `FIRST_DAY`.
    """

    root: Path
    bin_directory: Path = BIN_DIRECTORY

    @staticmethod
    def get_date(day_index):
        return FIRST_DAY + timedelta(day_index)

    def get_source_path(self, day_index):
        return self.root / "source" / f"{self.get_date(day_index)}.csv"

    def write_source_files(self, *day_indices, seed=0):
        for day_index in day_indices:
            self.get_source_path(day_index).parent.mkdir(parents=True, exist_ok=True)
            generate_orders(self.get_date(day_index), seed).write_csv(self.get_source_path(day_index))

    def init_workspace(self, **options):
        flags = [f"--set={key}={value}" for key, value in SMALL_SETTINGS.items()]
        result = self.run_morrow(
            "init", self.root, "--events", "source", "--column", "timestamp=when", *flags, **options
        )
        self.set_param("events.path", "source")
        return result

    def start_process(self, *command, env=None, **options):
        # Commands must work for a service account: no git identity, no shell and no activated virtual environment.
        isolation = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_SYSTEM": os.devnull, "PATH": os.defpath}
        isolation["SHELL"] = "/usr/sbin/nologin"
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "POLARS_MAX_THREADS": "1", **isolation, **(env or {})}
        environment.pop("PREFECT_API_URL", None)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(
            [str(argument) for argument in command], cwd=self.root, env=environment, **pipes | options
        )

    def run_process(self, *command, exit_code=0, **options):
        process = self.start_process(*command, **options)
        output = process.communicate(timeout=900)[0]
        assert process.returncode == exit_code, f"Exit code {process.returncode}, expected {exit_code}:\n{output}"
        return output

    def start_morrow(self, *arguments, **options):
        return self.start_process(self.bin_directory / "morrow", *arguments, **options)

    def run_morrow(self, *arguments, **options):
        return self.run_process(self.bin_directory / "morrow", *arguments, **options)

    def run_day(self, day_index, *arguments, **options):
        return self.run_morrow("run", "--date", self.get_date(day_index), *arguments, **options)

    def run_dvc(self, *arguments, **options):
        return self.run_process(BIN_DIRECTORY / "dvc", *arguments, env={"SHELL": "/bin/sh"}, **options)

    def run_git(self, *arguments):
        return self.run_process("git", *arguments).strip()

    def run_python(self, script, *arguments, **options):
        return self.run_process(sys.executable, "-c", script, *arguments, **options)

    def get_status(self):
        return json.loads(self.run_morrow("status", "--json", stderr=subprocess.DEVNULL))

    def get_audit(self, *versions):
        return json.loads(self.run_morrow("audit", *versions, "--json", stderr=subprocess.DEVNULL))

    def get_recommendations(self, *arguments, users=("u001", "u002", "u003"), **options):
        users_path, output_path = self.root.parent / "users.csv", self.root.parent / "lists.parquet"
        pl.DataFrame({"user_id": users}).write_csv(users_path)
        self.run_morrow("recommend", "--users", users_path, "--output", output_path, "--k", 5, *arguments, **options)
        return pl.read_parquet(output_path)

    def set_param(self, name, value):
        params = yaml.safe_load((self.root / "params.yaml").read_text())
        section, key = name.split(".")
        params[section][key] = value
        (self.root / "params.yaml").write_text(yaml.safe_dump(params))

    def read_files(self, *directories):
        paths = (path for directory in directories for path in (self.root / directory).rglob("*") if path.is_file())
        return {str(path.relative_to(self.root)): path.read_bytes() for path in paths}

    def copy_to(self, root):
        return WorkspaceRunner(shutil.copytree(self.root, root, symlinks=True))
