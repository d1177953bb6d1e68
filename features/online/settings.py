"""The `store` section of params.yaml."""

from pydantic import Field

from ...workspace.sections import SettingsSection

PASSWORD_VARIABLE = "MORROW_REDIS_PASSWORD"


class StoreSettings(SettingsSection):
    """The online store's backend and the size of its consistency check."""

    redis: str | None = Field(
        None,
        pattern=r"^[\w.-]+:\d{1,5}$",
        description=f"Redis as HOST:PORT, with any password in ${PASSWORD_VARIABLE}; empty: SQLite in the workspace.",
    )
    redis_tls: bool = Field(False, description="Connect to Redis over TLS.")
    project: str = Field(
        "morrow",
        pattern=r"^[a-z][a-z0-9_]{0,62}$",
        description="The Feast project. Workspaces that share a Redis each need their own.",
    )
    timeout: float = Field(2.0, gt=0, le=600, description="Seconds to wait for Redis before it counts as down.")
    check_users: int = Field(100, ge=1, description="Users whose online features each run compares with offline ones.")
