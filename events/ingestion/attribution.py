"""Conversion of a day's events to interactions: deduplication, and attribution of views and orders to impressions."""

import polars as pl

from ..canonical_columns import EXTRA_PREFIX
from ..columns import Column
from ..schema import BASE_SCHEMA, INTERACTION_SCHEMA, list_non_null_columns

FROM_SERVER_COLUMN = "#served"
PAGE_LOCATION_COLUMNS = (Column.SESSION_ID, Column.SOURCE, Column.ROW, Column.SLOT)
# The columns that an order copies to its impression, overriding the impression's values.
ORDER_COLUMNS = (Column.ORDER_ID, Column.VALUE, Column.FULFILLED)


def drop_duplicate_events(events: pl.DataFrame) -> pl.DataFrame:
    """Deduplicate `events`, which are in ingestion order.

    Keep the last row of each `event_id`, and one of each set of identical rows without an `event_id`.
    """
    row_hash = pl.struct(pl.exclude(FROM_SERVER_COLUMN)).hash()
    if Column.EVENT_ID not in events.columns:
        return events.filter(row_hash.is_first_distinct())
    event_id = pl.col(Column.EVENT_ID)
    return events.filter(
        pl.when(event_id.is_null()).then(row_hash.is_first_distinct()).otherwise(event_id.is_last_distinct())
    )


def attribute_events(events: pl.DataFrame, timezone: str) -> pl.DataFrame:
    """Return one day's `events` as sorted interactions, with `hour` in `timezone`.

    At most one view and one order line are attributed to an impression. Any others remain separate rows.
    """
    user_key = pl.coalesce(
        Column.USER_ID, *([Column.SESSION_ID] if Column.SESSION_ID in events.columns else []), pl.lit("")
    )
    basket_id = pl.coalesce(Column.ORDER_ID, pl.format("{}@{}", user_key, pl.col(Column.TIMESTAMP).dt.epoch("us")))
    events = events.with_columns(order_id=pl.when(Column.ORDERED).then(basket_id))
    extra_columns = sorted(name for name in events.columns if name.startswith(EXTRA_PREFIX))
    events = _sort_events(
        events.select(*(name for name in INTERACTION_SCHEMA if name in events.columns), *extra_columns)
    )
    if events[Column.SHOWN].any() and not events[Column.SHOWN].all():
        events = _attribute_actions(_attribute_actions(events.with_row_index(), Column.VIEWED), Column.ORDERED).drop(
            "index"
        )
    events = events.with_columns(hour=pl.col(Column.TIMESTAMP).dt.convert_time_zone(timezone).dt.hour())
    return events.select(*BASE_SCHEMA, *(name for name in list_non_null_columns(events) if name not in BASE_SCHEMA))


def _sort_events(events: pl.DataFrame) -> pl.DataFrame:
    leading_columns = [
        name
        for name in (Column.TIMESTAMP, Column.USER_ID, Column.SESSION_ID, Column.ROW, Column.SLOT, Column.ITEM_ID)
        if name in events.columns
    ]
    return events.sort(
        *leading_columns, *(name for name in events.columns if name not in (*leading_columns, Column.DAY))
    )


def _attribute_actions(events: pl.DataFrame, flag: str) -> pl.DataFrame:
    """Attribute each action of the type `flag` to the latest earlier impression that matches all its non-null keys."""
    actions = events.filter(
        ~pl.col(Column.SHOWN) & pl.col(flag) & (pl.lit(flag == Column.ORDERED) | ~pl.col(Column.ORDERED))
    )
    key_columns = [name for name in (Column.USER_ID, *PAGE_LOCATION_COLUMNS) if name in events.columns]
    impressions = events.filter(Column.SHOWN).join(
        actions, on=[Column.USER_ID, Column.ITEM_ID], how="semi", nulls_equal=True, maintain_order="left"
    )
    key_columns = [name for name in key_columns if impressions[name].count()]
    matches = []
    flagged_actions = actions.with_columns(pl.col(name).is_not_null().alias(f"#{name}") for name in key_columns)
    for presence, group in (
        flagged_actions.partition_by([f"#{name}" for name in key_columns], as_dict=True).items() if key_columns else ()
    ):
        keys = [name for name, present in zip(key_columns, presence, strict=True) if present]
        if Column.USER_ID in keys or Column.SESSION_ID in keys:
            targets = impressions.select(Column.TIMESTAMP, Column.ITEM_ID, *keys, target="index", taken=flag)
            nearest = group.join_asof(targets, on=Column.TIMESTAMP, by=[Column.ITEM_ID, *keys], check_sortedness=False)
            matches.append(nearest.filter(~pl.col("taken")).select("index", "target"))
    if not matches:
        return events
    pairs = pl.concat(matches).sort("index").unique("target", keep="first", maintain_order=True)
    # Context columns are not copied: a value that only a view or an order has would leak the label.
    copied_columns = [name for name in (Column.VIEWED, Column.ORDERED, *ORDER_COLUMNS) if name in events.columns]
    additions = actions.join(pairs, on="index").select(*copied_columns, index="target")
    events = events.join(pairs, on="index", how="anti", maintain_order="left")
    events = events.join(additions, on="index", how="left", maintain_order="left")

    def merge_column(name: str) -> pl.Expr:
        original, added = pl.col(name), pl.col(f"{name}_right")
        if name in (Column.VIEWED, Column.ORDERED):
            return original | added.fill_null(False)
        return pl.coalesce(added, original).alias(name)

    return events.with_columns(map(merge_column, copied_columns)).drop(f"{name}_right" for name in copied_columns)
