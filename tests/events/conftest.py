"""A harness that writes source files to a workspace and runs only the ingest and validate stages."""

import random
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta

import polars as pl
import pytest
from morrow.events.ingestion.manifest import read_ingestion_manifest
from morrow.events.ingestion.stage import ingest_sources, publish_staged_log
from morrow.events.log import EventLog
from morrow.events.settings import CheckSettings, EventSettings
from morrow.events.validation.report import ValidationReport
from morrow.events.validation.stage import validate_day
from morrow.workspace.paths import Workspace


@dataclass
class IngestionHarness:
    workspace: Workspace
    options: dict = field(default_factory=dict)

    @staticmethod
    def get_day(day_number):
        """Return the date of `day_number`. Day 1 is Friday 1 March 2024."""
        return date(2024, 2, 29) + timedelta(day_number)

    @property
    def source_directory(self):
        return self.workspace.root / "source"

    @property
    def settings(self):
        return EventSettings(**{"path": "source"} | self.options)

    def make_orders(self, day_number, row_count=100):
        rng, start = random.Random(day_number), datetime.combine(self.get_day(day_number), time(1))
        return pl.DataFrame(
            {
                "user_id": [f"u{rng.randrange(300)}" for _ in range(row_count)],
                "item_id": [f"i{rng.randrange(50)}" for _ in range(row_count)],
                "timestamp": [start + timedelta(seconds=79_000 * i // row_count) for i in range(row_count)],
                "value": [rng.randrange(100, 900) / 100 for _ in range(row_count)],
            }
        )

    def write_file(self, name, content):
        path = self.source_directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        content = content.write_csv() if isinstance(content, pl.DataFrame) else content
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def write_days(self, day_numbers):
        for day_number in day_numbers:
            self.write_file(f"{self.get_day(day_number)}.csv", self.make_orders(day_number))

    def ingest_through(self, day_number=365):
        """Ingest and publish up to `day_number` without validation, and return the log's rows."""
        ingest_sources(self.workspace, self.get_day(day_number), self.settings)
        publish_staged_log(self.workspace)
        return self.log.read(None, self.get_day(day_number))

    def validate_day(self, day_number, **check_settings):
        ingest_sources(self.workspace, self.get_day(day_number), self.settings)
        report_path = self.workspace.root / "checks.json"
        validate_day(self.workspace, self.get_day(day_number), CheckSettings(**check_settings), report_path)
        return ValidationReport.model_validate_json(report_path.read_bytes())

    @property
    def log(self):
        return EventLog(self.workspace.log_directory)

    def read_row_errors(self):
        days = read_ingestion_manifest(self.workspace.ingested_directory).days.values()
        return [
            (error.code, error.rows, error.line) for entries in days for entry in entries for error in entry.problems
        ]

    def read_files(self, directory="data/log"):
        root = self.workspace.root / directory
        return {str(file.relative_to(root)): file.read_bytes() for file in root.rglob("*") if file.is_file()}


@pytest.fixture
def harness(tmp_path):
    return IngestionHarness(Workspace(tmp_path / "a shop [1]"))


@pytest.fixture
def other_harness(tmp_path):
    return IngestionHarness(Workspace(tmp_path / "other"))
