"""The `serving` section of params.yaml, read once at server startup."""

from pydantic import Field

from ..workspace.sections import SettingsSection

TOKEN_VARIABLE = "MORROW_TOKEN"


class ServingSettings(SettingsSection):
    """Randomization, logging and reloading in the server."""

    random_share: float = Field(0.0, ge=0, le=1, description="Share of sessions ranked at random; MOHR used 0.03.")
    log_pages: bool = Field(True, description="Log every response as impressions, for the next run to read.")
    refresh_seconds: float = Field(
        1.0, ge=0.01, le=3600, description="How often the server looks for a new champion, day or experiment."
    )
