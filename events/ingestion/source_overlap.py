"""Merging of the impressions and order lines that both the server and an export recorded."""

from datetime import timedelta

import polars as pl

from ..canonical_columns import EXTRA_PREFIX
from ..columns import Column
from ..schema import BASE_SCHEMA, INTERACTION_SCHEMA
from .attribution import FROM_SERVER_COLUMN, PAGE_LOCATION_COLUMNS

MAX_CLOCK_SKEW = timedelta(minutes=10)
_USER_ITEM_KEY = [Column.USER_ID, Column.ITEM_ID]


def merge_duplicate_impressions(events: pl.DataFrame) -> pl.DataFrame:
    """Merge each impression in one day's `events` that the server and an export both recorded into the export's row.

    That row keeps its placement, which the export's views and orders refer to. Its nulls are filled from the server's.
    """
    events = events.with_row_index()
    from_server, shown = pl.col(FROM_SERVER_COLUMN), pl.col(Column.SHOWN)
    pairs = _match_duplicate_impressions(events.filter(from_server & shown), events.filter(~from_server & shown))
    if pairs.is_empty():
        return events.drop("index")
    # A view or an order posted to the server names the server's placement, which the merged impression does not have.
    user_item = pl.struct(_USER_ITEM_KEY)
    merged_keys = events.join(pairs, on="index", how="semi").drop_nulls(Column.USER_ID).select(user_item).to_series()
    keeps_placement = shown | ~from_server | ~user_item.is_in(merged_keys.implode()).fill_null(False)
    events = events.with_columns(
        pl.when(keeps_placement).then(name) for name in PAGE_LOCATION_COLUMNS if name in events.columns
    )
    return _merge_pairs(events, pairs, server_columns=())


def merge_duplicate_orders(events: pl.DataFrame) -> pl.DataFrame:
    """Merge each order line in `events` that the server and an export both recorded into the export's row.

    That row takes the server's placement, which matches the server's impressions. Its nulls are filled likewise.
    """
    events = events.with_row_index()
    pairs = _match_duplicate_orders(events.filter(FROM_SERVER_COLUMN), events.filter(~pl.col(FROM_SERVER_COLUMN)))
    return _merge_pairs(events, pairs, server_columns=PAGE_LOCATION_COLUMNS)


def _match_duplicate_impressions(server_rows: pl.DataFrame, exported_rows: pl.DataFrame) -> pl.DataFrame:
    """Return one-to-one (`index`, `index_right`) pairs of impressions with equal user and item, and near timestamps."""
    server, exported = (
        rows.select("index", Column.TIMESTAMP, Column.ITEM_ID, pl.col(Column.USER_ID).fill_null("")).sort(
            Column.TIMESTAMP, "index"
        )
        for rows in (server_rows, exported_rows)
    )
    gap = (pl.col(Column.TIMESTAMP) - pl.col("timestamp_right")).abs()
    nearest_pairs = (
        server.join_asof(
            exported, on=Column.TIMESTAMP, by=_USER_ITEM_KEY, strategy="nearest", coalesce=False, check_sortedness=False
        )
        .filter(gap <= MAX_CLOCK_SKEW)
        .sort(gap, "index")
        .unique("index_right", keep="first")
        .select("index", "index_right")
    )
    # Coarse timestamps give several impressions the same nearest one. Those that remain are paired in order.
    server, exported = (
        rows.join(nearest_pairs, left_on="index", right_on=name, how="anti", maintain_order="left").with_columns(
            repeat=pl.int_range(pl.len()).over(_USER_ITEM_KEY)
        )
        for rows, name in ((server, "index"), (exported, "index_right"))
    )
    is_date_only = exported_rows.height > 1 and exported_rows[Column.TIMESTAMP].n_unique() == 1
    ordered_pairs = server.join(exported, on=[*_USER_ITEM_KEY, "repeat"]).filter((gap <= MAX_CLOCK_SKEW) | is_date_only)
    return pl.concat([nearest_pairs, ordered_pairs.select("index", "index_right")])


def _match_duplicate_orders(server_events: pl.DataFrame, exported_events: pl.DataFrame) -> pl.DataFrame:
    """Return the (`index`, `index_right`) pairs of order lines in both `server_events` and `exported_events`.

    Two lines match if they have the same item and order id. If either has no order id, they need the same user and
    item, and the same day or timestamps within MAX_CLOCK_SKEW. Matching is one-to-one, closest timestamps first.
    """
    order_lines = [
        rows.filter(Column.ORDERED).select(
            "index", Column.DAY, Column.TIMESTAMP, Column.USER_ID, Column.ITEM_ID, Column.ORDER_ID
        )
        for rows in (server_events, exported_events)
    ]
    gap = (pl.col(Column.TIMESTAMP) - pl.col("timestamp_right")).abs()
    is_near = (pl.col(Column.DAY) == pl.col("day_right")) | (gap <= MAX_CLOCK_SKEW)
    lacks_order_id = pl.col(Column.ORDER_ID).is_null() | pl.col("order_id_right").is_null()
    by_id = order_lines[0].join(order_lines[1], on=[Column.ORDER_ID, Column.ITEM_ID])
    by_user = order_lines[0].join(order_lines[1], on=[Column.USER_ID, Column.ITEM_ID]).filter(is_near & lacks_order_id)
    candidate_pairs = pl.concat(pairs.select("index", "index_right", gap=gap) for pairs in (by_id, by_user))
    matches: dict[int, int] = {}
    matched_exported = set()
    for server_index, exported_index, _ in candidate_pairs.sort("gap", "index", "index_right").rows():
        if server_index not in matches and exported_index not in matched_exported:
            matches[server_index] = exported_index
            matched_exported.add(exported_index)
    return pl.DataFrame(
        [list(matches), list(matches.values())], dict.fromkeys(["index", "index_right"], pl.UInt32), orient="col"
    )


def _merge_pairs(events: pl.DataFrame, pairs: pl.DataFrame, server_columns: tuple[str, ...]) -> pl.DataFrame:
    """Merge the row `index` of each of `pairs` into its row `index_right`, which wins except in `server_columns`."""
    merged_columns = [name for name in events.columns if name in INTERACTION_SCHEMA or name.startswith(EXTRA_PREFIX)]
    merged_columns = [name for name in merged_columns if name not in BASE_SCHEMA]
    duplicates = events.join(pairs, on="index").select(*merged_columns, index="index_right")
    events = events.join(pairs, on="index", how="anti", maintain_order="left")
    events = events.join(duplicates, on="index", how="left", maintain_order="left")
    merged = (
        pl.coalesce([name, f"{name}_right"][:: -1 if name in server_columns else 1]).alias(name)
        for name in merged_columns
    )
    return events.with_columns(merged).drop("index", *(f"{name}_right" for name in merged_columns))
