"""The `registry` section of params.yaml."""

from pydantic import Field

from .sections import SettingsSection


class RegistrySettings(SettingsSection):
    """The MLflow server and the name of the registered model."""

    uri: str | None = Field(
        None,
        description="An MLflow server or database, such as http://mlflow:5000; $NAME reads the environment. "
        "Empty: SQLite in the workspace.",
    )
    model: str = Field("morrow", pattern=r"^[\w.-]{1,100}$", description="The model's name in MLflow.")
