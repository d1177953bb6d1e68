"""The size and rules of a simulated market."""

from datetime import date

from pydantic import Field

from ...workspace.sections import SettingsSection

MAX_DAYS = 365
# The prefix of every restaurant's id, by which readers of the log mark their results as simulated.
ITEM_PREFIX = "sim-"


class MarketSettings(SettingsSection):
    """The parameters of a simulated market."""

    users: int = Field(2000, ge=1, le=200_000, description="Consumers on the first day.")
    items: int = Field(200, ge=10, le=2000, description="Restaurants on the first day.")
    seed: int = Field(0, ge=0, description="Decides the market and all that happens in it.")
    start: date = Field(date(2024, 1, 1), ge=date(2000, 1, 1), le=date(2100, 1, 1), description="The first day.")
    random_share: float = Field(0.03, ge=0, le=1, description="Share of sessions that are ranked at random.")
    trust: bool = Field(True, description="Whether consumers give up on a page that is mostly expensive restaurants.")
