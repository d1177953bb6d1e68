"""The `experiment` section of params.yaml."""

from pydantic import Field

from ...workspace.sections import SettingsSection


class ExperimentSettings(SettingsSection):
    """The settings of experiment analysis and of automatic rollback."""

    alpha: float = Field(
        0.05, gt=0, lt=0.5, description="False positive rate for one metric, however often the result is inspected."
    )
    skip_days: int = Field(3, ge=0, le=60, description="First days of an experiment that are left out as novelty.")
    before_days: int = Field(28, ge=1, le=120, description="Days before an experiment that the A/A check covers.")
    auto_rollback: bool = Field(
        False, description="Keep some users on the last champion, and roll back a new one that clearly converts worse."
    )
    holdback: float = Field(0.1, gt=0, le=0.5, description="Share of users kept on the last champion for that test.")
    holdback_days: int = Field(7, ge=1, le=60, description="Days after its approval that a champion is tested for.")
