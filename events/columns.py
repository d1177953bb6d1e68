"""The one spelling of each column name."""

from typing import Final


class Column:
    """The names of the columns of the log, the items table and ranked lists."""

    # The event log, as stored. docs/log-format.md gives the meanings.
    DAY: Final = "day"
    TIMESTAMP: Final = "timestamp"
    HOUR: Final = "hour"
    USER_ID: Final = "user_id"
    ITEM_ID: Final = "item_id"
    SHOWN: Final = "shown"
    VIEWED: Final = "viewed"
    ORDERED: Final = "ordered"
    ORDER_ID: Final = "order_id"
    VALUE: Final = "value"
    SESSION_ID: Final = "session_id"
    SOURCE: Final = "source"
    ROW: Final = "row"
    SLOT: Final = "slot"
    RANDOM: Final = "random"
    PROPENSITY: Final = "propensity"
    CANDIDATES: Final = "candidates"
    FULFILLED: Final = "fulfilled"
    CITY: Final = "city"
    DEVICE: Final = "device"
    LANGUAGE: Final = "language"
    LATITUDE: Final = "latitude"
    LONGITUDE: Final = "longitude"
    DELIVERY_FEE: Final = "delivery_fee"
    BUSY_FEE: Final = "busy_fee"
    SERVICE_FEE: Final = "service_fee"
    DELIVERY_MINUTES: Final = "delivery_minutes"
    VERSION: Final = "version"
    ARM: Final = "arm"

    # Read from source files, and not stored in the log.
    EVENT: Final = "event"
    EVENT_ID: Final = "event_id"
    PRICE: Final = "price"
    QUANTITY: Final = "quantity"
    DATE: Final = "date"

    # The items table. `since` is the first day on which a row holds.
    NAME: Final = "name"
    PROVIDER_ID: Final = "provider_id"
    CATEGORY: Final = "category"
    AVAILABLE: Final = "available"
    DELIVERY_RADIUS: Final = "delivery_radius"
    SINCE: Final = "since"

    # Ranked lists.
    RANK: Final = "rank"
    SCORE: Final = "score"
