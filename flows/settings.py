"""The schema of params.yaml: each package's section, and the sections of the flow itself."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

import yaml
from pydantic import Field, field_validator

from ..evaluation.experiments.settings import ExperimentSettings
from ..evaluation.gate.settings import GateSettings
from ..features.online.settings import StoreSettings
from ..serving.settings import ServingSettings
from ..training.settings import ModelSettings
from ..workspace.conditions import DEFAULT_LIMITS, ConditionLimits
from ..workspace.errors import UsageError
from ..workspace.filesystem import path_exists
from ..workspace.formats import parse_last_valid_settings, read_setting_values
from ..workspace.paths import Workspace
from ..workspace.sections import SettingsSection, apply_overrides, validate_settings
from ..workspace.settings import RegistrySettings
from .credentials import reject_credentials_in_settings


class ApprovalSettings(SettingsSection):
    """The `approval` section of params.yaml."""

    mode: Literal["manual", "auto"] = Field(
        "manual", description="manual: a person approves each champion. auto: a version that passes is approved."
    )
    webhook: str | None = Field(
        None,
        description="A Slack-compatible URL, notified of versions to approve, rejections, invalid data, failures, "
        "decay and staleness. Write $NAME, and keep the URL in that environment variable, out of git.",
    )
    max_inconclusive_days: int | None = Field(
        DEFAULT_LIMITS.max_inconclusive_days,
        ge=0,
        description="More consecutive inconclusive days than this are reported; null never reports them.",
    )
    max_champion_age_days: int | None = Field(
        DEFAULT_LIMITS.max_champion_age_days,
        ge=1,
        description="A champion whose day is more days ago than this is reported as stale; null never reports it.",
    )
    reminder_days: int = Field(7, ge=1, description="Days between notifications of a condition that lasts.")


class DockerSettings(SettingsSection):
    """The `schedule.docker` section of params.yaml."""

    image: str = Field("morrow:local", min_length=1, description="The image of a run's container. It is never pulled.")
    network: str | None = Field(None, description="A Docker network to join, such as the stack's `morrow`.")
    volumes: list[str] = Field([], description="What to mount beside the workspace, each as /HOST:/CONTAINER[:ro].")


class ScheduleSettings(SettingsSection):
    """The `schedule` section of params.yaml."""

    cron: str = Field("0 3 * * *", description="When `morrow schedule` runs the flow, in events.timezone.")
    wait_hours: float = Field(6, ge=0, le=23, description="How long a scheduled run waits for yesterday's data.")
    poll_minutes: float = Field(5, gt=0, le=600, description="How often it looks for that data meanwhile.")
    catch_up_days: int = Field(
        31, ge=1, le=366, description="Most missed days that get a run each; older ones are only ingested."
    )
    max_feature_age_days: int | None = Field(
        DEFAULT_LIMITS.max_feature_age_days,
        ge=1,
        description="Features whose as-of date is more days ago than this are reported as stale, and /health says "
        "degraded; null never reports them.",
    )
    server: str | None = Field(
        None, description="A Prefect API to use, such as http://prefect:4200/api. Empty: one inside the workspace."
    )
    pool: Literal["process", "docker"] | None = Field(
        None, description="Send runs through a Prefect work pool of this type, with `morrow schedule` as its worker."
    )
    docker: DockerSettings = Field(DockerSettings(), description="The containers of a Docker pool.")

    @field_validator("cron")
    @classmethod
    def _validate_cron(cls, cron: str) -> str:
        if len(cron.split()) != 5:
            raise ValueError("give minute, hour, day, month and weekday, such as '0 3 * * *'")
        return cron


class ArchiveSettings(SettingsSection):
    """The `archive` section of params.yaml."""

    remote: str | None = Field(
        None,
        description="A DVC remote of this workspace's own, such as s3://bucket/morrow or a directory. "
        "Each run and decision is pushed there, with its commit.",
    )
    s3_endpoint: str | None = Field(None, description="The address of its S3 storage. Default: events.s3_endpoint.")


class ClusterSettings(SettingsSection):
    """The `cluster` section of params.yaml."""

    scheduler: str | None = Field(
        None,
        description="A Dask scheduler, such as tcp://dask:8786, for ingest, features and batch scoring. "
        "Empty: this machine's cores.",
    )
    tree_workers: int | None = Field(
        None,
        ge=1,
        description="How many of its workers fit the trees. With 2 or more, LightGBM listens on every interface "
        "of each, without authentication. Empty or 1: this machine fits them.",
    )
    wait_seconds: float = Field(60, gt=0, le=3600, description="How long to wait for the scheduler or for a worker.")


class Settings(ModelSettings):
    """All sections of params.yaml."""

    gate: GateSettings = Field(GateSettings(), description="What a version must show; null switches a guardrail off.")
    approval: ApprovalSettings = Field(ApprovalSettings(), description="Who makes a champion, and who is notified.")
    schedule: ScheduleSettings = Field(ScheduleSettings(), description="The nightly run.")
    store: StoreSettings = Field(StoreSettings(), description="The online feature store.")
    registry: RegistrySettings = Field(RegistrySettings(), description="MLflow.")
    archive: ArchiveSettings = Field(ArchiveSettings(), description="A remote copy of the history.")
    cluster: ClusterSettings = Field(ClusterSettings(), description="Other machines to work on.")
    serving: ServingSettings = Field(ServingSettings(), description="The HTTP server.")
    experiment: ExperimentSettings = Field(ExperimentSettings(), description="Live experiments.")

    def get_condition_limits(self) -> ConditionLimits:
        """Return the limits of the `approval` and `schedule` sections beyond which a condition is reported."""
        return ConditionLimits(
            max_inconclusive_days=self.approval.max_inconclusive_days,
            max_champion_age_days=self.approval.max_champion_age_days,
            max_feature_age_days=self.schedule.max_feature_age_days,
            timezone=self.events.timezone,
        )


def load_settings(workspace: Workspace) -> Settings:
    """Read and validate the params.yaml of `workspace`. Raise UsageError if it is invalid or contains a credential."""
    return _parse_settings(workspace, read_setting_values(workspace))


def load_last_valid_settings(workspace: Workspace) -> Settings:
    """Return the settings of `workspace`, or its committed ones if params.yaml is unusable."""
    return parse_last_valid_settings(workspace, partial(_parse_settings, workspace))


def _parse_settings(workspace: Workspace, values: dict[str, Any]) -> Settings:
    settings = validate_settings(Settings, values, "params.yaml")
    if path_exists(workspace.marker):  # A temporary workspace has an old commit's settings, which are immutable.
        reject_credentials_in_settings(values)
    return settings


def compose_settings(overrides: Mapping[str, Any], base: Settings | None = None) -> Settings:
    """Return the settings `base`, or the defaults, with `overrides` applied by dotted name.

    >>> compose_settings({"approval.mode": "auto"}).approval.mode
    'auto'
    """
    values = apply_overrides(base or Settings(), overrides)
    reject_credentials_in_settings(values)
    return validate_settings(Settings, values, "The settings")


def parse_assignments(assignments: list[str]) -> dict[str, Any]:
    """Parse the KEY=VALUE strings in `assignments`. A value is YAML, or else plain text such as `%d/%m/%Y`."""
    return {key: _parse_value(text) for key, text in split_assignments(assignments, "--set KEY=VALUE").items()}


def split_assignments(assignments: list[str], expected_format: str) -> dict[str, str]:
    """Split each of `assignments` at its first `=`. Raise UsageError that shows `expected_format` if one has none."""
    for assignment in assignments:
        if "=" not in assignment:
            raise UsageError(f"{assignment!r} has no '='. Write it as {expected_format}.")
    return dict(assignment.split("=", 1) for assignment in assignments)


def _parse_value(text: str) -> Any:
    try:
        return yaml.safe_load(text) if text.strip() else text
    except yaml.YAMLError:
        return text
