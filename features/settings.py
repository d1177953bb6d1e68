"""The `features` section of params.yaml."""

from pydantic import Field

from ..workspace.sections import SettingsSection


class FeatureSettings(SettingsSection):
    """The churn horizon and the embedding size."""

    churn_days: int = Field(28, ge=1, le=120, description="Days without any order after which a buyer has churned.")
    dimensions: int = Field(32, ge=1, le=256, description="Size of the matrix-factorisation embeddings.")
