"""The canonical columns (ROLE in the CLI), their types and their common aliases."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Literal

from .columns import Column

ColumnType = Literal["id", "text", "time", "number", "whole", "flag"]

REQUIRED_COLUMNS = (Column.USER_ID, Column.ITEM_ID, Column.TIMESTAMP)
FLAG_COLUMNS = (Column.SHOWN, Column.VIEWED, Column.ORDERED)
EVENT_COLUMN_TYPES: dict[str, ColumnType] = {
    Column.USER_ID: "id",
    Column.ITEM_ID: "id",
    Column.TIMESTAMP: "time",
    Column.EVENT: "text",
    Column.SHOWN: "flag",
    Column.VIEWED: "flag",
    Column.ORDERED: "flag",
    Column.EVENT_ID: "id",
    Column.ORDER_ID: "id",
    Column.VALUE: "number",
    Column.PRICE: "number",
    Column.QUANTITY: "number",
    Column.SESSION_ID: "id",
    Column.SOURCE: "text",
    Column.ROW: "whole",
    Column.SLOT: "whole",
    Column.RANDOM: "flag",
    Column.PROPENSITY: "number",
    Column.CANDIDATES: "whole",
    Column.FULFILLED: "flag",
    Column.CITY: "text",
    Column.DEVICE: "text",
    Column.LANGUAGE: "text",
    Column.LATITUDE: "number",
    Column.LONGITUDE: "number",
    Column.DELIVERY_FEE: "number",
    Column.BUSY_FEE: "number",
    Column.SERVICE_FEE: "number",
    Column.DELIVERY_MINUTES: "number",
    Column.VERSION: "whole",
    Column.ARM: "text",
}
# Morrow's server writes these. In an export these names usually mean something else, so they need a mapping.
SERVER_COLUMNS = (Column.VERSION, Column.ARM)
ITEM_COLUMN_TYPES: dict[str, ColumnType] = {
    Column.ITEM_ID: "id",
    Column.DATE: "time",
    Column.NAME: "text",
    Column.PROVIDER_ID: "id",
    Column.CATEGORY: "text",
    Column.LATITUDE: "number",
    Column.LONGITUDE: "number",
    Column.DELIVERY_RADIUS: "number",
    Column.AVAILABLE: "flag",
}
EXTRA_PREFIX = "extra_"

# In order of preference. Only `morrow init` and the small tables use these; a run reads the mapping that init saved.
COLUMN_ALIASES = {
    Column.USER_ID: "user customer_id household_id client_id buyer_id member_id visitor_id consumer_id "
    "shopper_id customer",
    Column.ITEM_ID: "item product_id sku stock_code article_id listing_id restaurant_id product_code product",
    Column.TIMESTAMP: "event_timestamp event_time transaction_timestamp invoice_date order_timestamp order_time"
    " ordered_at order_date datetime created_at occurred_at ts date time",
    Column.EVENT: "event_type event_name action",
    Column.VIEWED: "clicked click",
    Column.ORDERED: "purchased converted",
    Column.ORDER_ID: "basket_id invoice_no invoice_id invoice transaction_id order_number receipt_id",
    Column.VALUE: "sales_value line_total line_value revenue sales amount",
    Column.PRICE: "unit_price item_price",
    Column.QUANTITY: "qty units",
    Column.SESSION_ID: "session request_id page_id",
    Column.SOURCE: "carousel",
    Column.SLOT: "position",
    Column.RANDOM: "is_random",
    Column.PROPENSITY: "propensity_score",
    Column.DEVICE: "device_type",
    Column.LATITUDE: "lat",
    Column.LONGITUDE: "lon lng",
    Column.NAME: "item_name product_name title description",
    Column.PROVIDER_ID: "provider seller_id merchant_id vendor_id manufacturer_id supplier_id brand_id",
    Column.CATEGORY: "product_category item_category category_name category_id",
    Column.AVAILABLE: "is_available in_stock",
    Column.DATE: "as_of day timestamp",
}
EVENT_VALUES = {
    raw_value: event_type
    for event_type, raw_values in {
        "impression": "impression impressions shown show",
        "view": "view views viewed click clicked pageview viewitem",
        "order": "order orders ordered purchase purchased buy transaction",
        "return": "return returned refund refunded cancel cancelled canceled cancellation",
        "ignore": "cart addtocart removefromcart",
    }.items()
    for raw_value in raw_values.split()
}
# Capability -> (the canonical columns that it requires, the hint to print if they are missing).
CAPABILITIES = {
    "conversion on impressions": ((Column.SHOWN,), "event, or viewed and ordered"),
    "basket value": ((Column.VALUE,), "value, or price with quantity"),
    "service quality": ((Column.FULFILLED,), Column.FULFILLED),
    "position correction": ((Column.SLOT,), "slot, and row for pages"),
    "pages": ((Column.SOURCE,), "source, with session_id, row and slot"),
    "replay": ((Column.RANDOM,), Column.RANDOM),
    "off-policy estimates": ((Column.PROPENSITY,), Column.PROPENSITY),
}


@lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """Case-fold `name` and strip spaces and punctuation, so that `Customer ID` and `customer_id` compare equal."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name)).casefold()


def make_extra_name(column: str) -> str:
    """Return the canonical name of the extra `column`: snake case, with EXTRA_PREFIX."""
    return EXTRA_PREFIX + re.sub(r"[\W_]+", "_", column).strip("_").casefold().removeprefix(EXTRA_PREFIX)


def list_aliases(canonical_column: str) -> list[str]:
    """Return `canonical_column` and its aliases, in order of preference."""
    return [canonical_column, *COLUMN_ALIASES.get(canonical_column, "").split()]


CANONICAL_COLUMN_BY_ALIAS = {
    normalize_name(name): canonical_column
    for canonical_column in ITEM_COLUMN_TYPES | EVENT_COLUMN_TYPES
    for name in list_aliases(canonical_column)
}


def find_column(name: str, header: Iterable[str]) -> str | None:
    """Return the column of `header` that equals `name`, or else the first that differs only in case and punctuation."""
    matches = [column for column in header if normalize_name(column) == normalize_name(name)]
    return name if name in matches else next(iter(matches), None)


def infer_columns(
    canonical_columns: Iterable[str], header: list[str], explicit_columns: Mapping[str, str]
) -> dict[str, str]:
    """Return `explicit_columns`, extended with each of `canonical_columns` that has an alias in `header`.

    No column of `header` is mapped twice.
    """
    mapping = dict(explicit_columns)
    for canonical_column in canonical_columns:
        unmapped_columns = [
            column for column in header if normalize_name(column) not in map(normalize_name, mapping.values())
        ]
        if canonical_column not in mapping and (
            column := next(
                filter(None, (find_column(alias, unmapped_columns) for alias in list_aliases(canonical_column))), None
            )
        ):
            mapping[canonical_column] = column
    return mapping


def list_disabled_capabilities(columns: Iterable[str]) -> dict[str, str]:
    """Return the capabilities that a log with `columns` does not support, each with a hint naming what it requires."""
    present = set(columns)
    return {
        capability: hint
        for capability, (required_columns, hint) in CAPABILITIES.items()
        if not present.issuperset(required_columns)
    }
