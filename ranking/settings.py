"""The `ranking` section of params.yaml. Each version stores it, so a change is evaluated before it is served."""

from pydantic import Field, NonNegativeFloat

from ..workspace.sections import SettingsSection


class CandidateSettings(SettingsSection):
    """The number of candidates from each retrieval source."""

    own: int = Field(200, ge=0, le=5000, description="Candidates from the user's own orders.")
    policy: int = Field(100, ge=0, le=5000, description="Candidates from the policy that the user never ordered.")
    similar: int = Field(60, ge=0, le=5000, description="Candidates that buyers of the user's items also order.")
    popular: int = Field(60, ge=0, le=5000, description="Candidates from recent popularity.")
    new: int = Field(10, ge=0, le=5000, description="Candidates from the items that appeared in the last 14 days.")


class CarouselSettings(SettingsSection):
    """A carousel. The kind `category` makes one row for each of the user's top categories, or for the one named."""

    name: str = Field(min_length=1, max_length=200, description="The row's name, logged as its source.")
    kind: str = Field(description="The name of a built-in or plug-in carousel, which selects its items.")
    category: str | None = Field(None, description="The category of a `category` row.")


DEFAULT_CAROUSELS = (
    CarouselSettings(name="order_again", kind="order_again"),
    CarouselSettings(name="popular", kind="popular"),
    CarouselSettings(name="new", kind="new"),
    CarouselSettings(name="category", kind="category"),
)


class RankingSettings(SettingsSection):
    """Scalarization, sampling, carousel and retrieval settings."""

    conversion_budget: float = Field(
        0.01, ge=0, lt=1, description="Share of conversion to give up for the other objectives; 0 gives up none."
    )
    priorities: dict[str, NonNegativeFloat] = Field(
        {}, description="Each objective's share of the budget, such as {basket_value: 2, retention: 1}; empty: equal."
    )
    weights: dict[str, NonNegativeFloat] | None = Field(
        None, description="Fixed weights, used instead of solving for the budget."
    )
    conversion_floor: float = Field(
        0.0, ge=0, le=1, description="Drop items whose conversion is under this share of the user's best item's."
    )
    greedy: int = Field(45, ge=0, description="The best K' items lead each list; the rest are sampled.")
    rows: tuple[CarouselSettings, ...] = Field(
        DEFAULT_CAROUSELS, max_length=50, description="The carousels that a page may show."
    )
    candidates: CandidateSettings = CandidateSettings()
