"""Request and response schemas with their limits. The OpenAPI document is generated from them."""

from datetime import UTC, date, datetime, timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AwareDatetime,
    BaseModel,
    ConfigDict,
    Field,
    StringConstraints,
    create_model,
    model_validator,
)

from ..events.columns import Column
from ..events.parsing.values import NULL_ID_STRINGS
from ..ranking.recommender import MAX_K
from ..ranking.scoring.objectives import SIDE_OBJECTIVES
from ..workspace.conditions import ConditionName

MAX_BODY_BYTES = 1 << 20
MAX_ITEMS = 5000
MAX_ROWS = 50
MAX_EXPLAINED_ITEMS = 100
MAX_EVENTS = 1000
MAX_NAME_LENGTH = 256
# The user id and the context are logged with every item, so the log could otherwise grow by a gigabyte per request.
MAX_LOGGED_CHARACTERS = 10_000_000
CLOCK_SKEW = timedelta(hours=1)


def _validate_timestamp(timestamp: datetime) -> datetime:
    if not datetime(1970, 1, 1, tzinfo=UTC) <= timestamp <= datetime.now(UTC) + CLOCK_SKEW:
        raise ValueError("timestamp is in the future, or before 1970")
    return timestamp.astimezone(UTC)


def _nullify_id(text: str) -> str | None:
    return None if not text or text in NULL_ID_STRINGS else text


def _require_id(text: str) -> str:
    if _nullify_id(text) is None:
        raise ValueError(f"an id is required, and {text!r} is a spelling of null")
    return text


# As in the log, ids and labels have no maximum length, and ids follow the rule of `ranking.ids`.
Id = Annotated[str, StringConstraints(strip_whitespace=True)]
OptionalId = Annotated[Id, AfterValidator(_nullify_id)] | None
RequiredId = Annotated[Id, AfterValidator(_require_id)]
Label = Annotated[str, Field(min_length=1)]
Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_LENGTH)]
# Without `fail_fast`, pydantic builds an error for every invalid element, at hundreds of times the size of the body.
IdList = Annotated[list[Id], Field(max_length=MAX_ITEMS, fail_fast=True)]
Amount = Annotated[float, Field(ge=0, le=1e12)]
EventTimestamp = Annotated[AwareDatetime, AfterValidator(_validate_timestamp)]


class RequestBody(BaseModel):
    """The base of request bodies. Unknown fields and non-finite numbers are rejected."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _truncate_unknown_fields(cls, data: Any) -> Any:
        """Return `data` with only its first unknown field, since a model has no `fail_fast`."""
        fields = cls.model_fields
        if not isinstance(data, dict) or len(data) <= len(fields):
            return data
        first_unknown = next(name for name in data if name not in fields)
        return {name: data[name] for name in (*fields, first_unknown) if name in data}


class RequestContext(RequestBody):
    """An omitted field takes the version's fixed default, never a value from the current time."""

    hour: int | None = Field(None, ge=0, le=23, description="The local hour.")
    city: Label | None = None
    device: Label | None = None
    language: Label | None = None
    latitude: float | None = Field(None, ge=-90, le=90, description="Items that do not deliver here are left out.")
    longitude: float | None = Field(None, ge=-180, le=180)
    delivery_fee: Amount | None = None
    busy_fee: Amount | None = None
    service_fee: Amount | None = None
    delivery_minutes: Amount | None = None
    extra: dict[Name, float | Label] = Field(
        {}, max_length=100, fail_fast=True, description="Columns that `events.extra` lists."
    )


class RankRequest(RequestBody):
    """The fields common to /v1/recommend and /v1/page."""

    user_id: OptionalId = Field(None, description="An unknown or absent user gets popular items.")
    context: RequestContext = RequestContext()
    candidates: IdList | None = Field(None, description="Rank these items instead of retrieving any.")
    exclude_items: IdList = []
    exclude_categories: IdList = []
    exclude_ordered: bool = Field(False, description="Leave out what the user has ordered before.")
    explain: int = Field(0, ge=0, le=20, description="How many of the features that moved each item most to give.")
    session_id: OptionalId = Field(None, description="Requests of one session are all ranked at random, or none is.")
    log: bool = Field(True, description="False for a response that no user will see, such as a probe's.")
    timestamp: EventTimestamp | None = Field(
        None, description="The time to log, if not now. It has no effect on ranking."
    )


class RecommendRequest(RankRequest):
    """A request for a ranked list of `k` items."""

    model_config = ConfigDict(json_schema_extra={"examples": [{Column.USER_ID: "1", "k": 10}]})

    k: int = Field(50, ge=1, le=MAX_K)

    @model_validator(mode="after")
    def _check_explain_limit(self) -> Self:
        if self.explain and self.k > MAX_EXPLAINED_ITEMS:
            raise ValueError(f"explain needs k of at most {MAX_EXPLAINED_ITEMS}")
        return self


class PageRequest(RankRequest):
    """A request for a page of at most `length` rows."""

    model_config = ConfigDict(json_schema_extra={"examples": [{Column.USER_ID: "1", "length": 10}]})

    length: int = Field(20, ge=1, le=MAX_ROWS, description="The most rows, a single item being a row of one.")
    rows: Annotated[dict[Name, IdList], Field(max_length=MAX_ROWS, fail_fast=True)] | None = Field(
        None, description="Your own carousels and their items, in place of `ranking.rows`."
    )

    @model_validator(mode="after")
    def _check_item_limit(self) -> Self:
        if sum(map(len, (self.rows or {}).values())) > MAX_ITEMS:
            raise ValueError(f"rows may contain at most {MAX_ITEMS:,} items in total")
        return self


class Event(RequestBody):
    """A view or an order line."""

    event: Literal["view", "order"]
    user_id: OptionalId = None
    item_id: RequiredId
    timestamp: EventTimestamp = Field(description="When it happened, with an offset. A repeated delivery must keep it.")
    event_id: OptionalId = Field(None, description="The last delivery of an id wins. Default: from the other fields.")
    request_id: OptionalId = Field(None, description="The response that showed the item.")
    order_id: OptionalId = Field(None, description="Shared by the lines of a basket, as in your export.")
    value: Amount | None = Field(None, description="The monetary value of an order line.")
    fulfilled: bool | None = Field(None, description="Whether an order came on time, with no complaint.")


class Events(RequestBody):
    """A batch of events to store."""

    events: list[Event] = Field(min_length=1, max_length=MAX_EVENTS, fail_fast=True)


class Receipt(BaseModel):
    """The response of /v1/events."""

    stored: int = Field(description="The distinct events of this request, which are now on disk.")


class Effect(BaseModel):
    """One feature's contribution to an item's predicted conversion."""

    feature: str
    value: float | None
    effect: float = Field(description="What it adds to the log-odds of conversion.")


_SideObjectives: Any = create_model("SideObjectives", **dict.fromkeys(SIDE_OBJECTIVES, (float | None, None)))  # type: ignore[call-overload]


class ScoredItem(_SideObjectives):
    """An item and its predictions. An objective that the version does not predict is omitted."""

    model_config = ConfigDict(extra="allow")  # Each plug-in objective is a further field.

    item_id: str
    score: float
    conversion: float
    propensity: float
    explanation: list[Effect] | None = None


class RankedItem(ScoredItem):
    """An item in a ranked list. An objective that the version does not predict is omitted."""

    rank: int = Field(description="From 1.")


class PlacedItem(ScoredItem):
    """An item in a row of a page. An objective that the version does not predict is omitted."""

    slot: int = Field(description="From 0.")


class Row(BaseModel):
    """A row of a page: a carousel or a single item."""

    row: int = Field(description="From 0.")
    source: str = Field(description="The carousel's name, or `single`.")
    items: list[PlacedItem]


class RankResponse(BaseModel):
    """The fields common to the responses of /v1/recommend and /v1/page."""

    version: int
    request_id: str
    as_of: date = Field(description="Features cover the days before this one.")
    degraded: bool = Field(description="The online store is down, so the items are popular ones and not personal.")
    random: bool = Field(description="The session is in the share that is ranked at random.")
    arm: str | None = Field(description="The experiment and arm that the user is in.")


class Recommendations(RankResponse):
    """The response of /v1/recommend."""

    items: list[RankedItem]


class Page(RankResponse):
    """The response of /v1/page."""

    rows: list[Row]


class HealthCondition(BaseModel):
    """A condition that needs attention. It has no metrics, because /health needs no token."""

    name: ConditionName
    message: str


class Health(BaseModel):
    """The response of /health."""

    status: Literal["ok", "degraded", "unavailable"]
    version: int | None
    as_of: date | None
    store: Literal["up", "down"]
    experiment: str | None
    problems: list[str]
    conditions: list[HealthCondition]
