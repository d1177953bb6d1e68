"""Response bodies, and the records that the event log stores for each request."""

import hashlib
import uuid
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import groupby
from operator import itemgetter
from typing import Any

import polars as pl

from ..events.canonical_columns import make_extra_name
from ..events.columns import Column
from ..events.dates import from_day_number
from ..features.context_encoder import SINGLE_SOURCE
from ..workspace.errors import UsageError
from .model_manager import Route
from .schemas import MAX_LOGGED_CHARACTERS, Event, PageRequest, RankRequest, RecommendRequest, RequestContext

JsonObject = dict[str, Any]


@dataclass(frozen=True)
class RankingResult:
    """A response body and the impressions to log for it."""

    body: JsonObject
    impressions: list[JsonObject]


def get_context_columns(context: RequestContext, extra_columns: Collection[str]) -> JsonObject:
    """Return `context` keyed by log column name. Raise UsageError if it has an extra key not in `extra_columns`."""
    extra_values = {make_extra_name(name): value for name, value in context.extra.items()}
    if unknown_columns := extra_values.keys() - map(make_extra_name, extra_columns):
        raise UsageError(f"context.extra has {', '.join(sorted(unknown_columns))}, which events.extra does not list.")
    return context.model_dump(exclude={"extra"}, exclude_none=True) | extra_values


def is_in_random_share(session_id: str, random_share: float) -> bool:
    """Return whether `session_id` hashes into the fraction `random_share` of sessions that are ranked at random."""
    return int.from_bytes(hashlib.sha256(session_id.encode()).digest()[:8]) < random_share * 2**64


def rank_request(
    request: RankRequest, context: JsonObject, route: Route, random_share: float, *, degraded: bool
) -> RankingResult:
    """Rank items for `request` with the model in `route` and the columns in `context`.

    `random_share` is the fraction of sessions that are ranked at random. `degraded` marks a response computed without
    the online store, which is never randomized.
    """
    request_id, recommender = uuid.uuid4(), route.recommender
    is_random = not degraded and is_in_random_share(request.session_id or request_id.hex, random_share)
    user = pl.DataFrame(
        [pl.Series(name, [value]) for name, value in ({Column.USER_ID: request.user_id or ""} | context).items()]
    )
    options: JsonObject = {
        "candidates": request.candidates,
        "exclude_items": request.exclude_items,
        "exclude_categories": request.exclude_categories,
        "exclude_ordered": request.exclude_ordered,
        "weights": route.weights,
        "random": request_id.int if is_random else None,
    }
    if isinstance(request, PageRequest):
        table = recommender.page(user, request.rows, request.length, **options)
    else:
        assert isinstance(request, RecommendRequest)
        table = recommender.recommend(user, request.k, **options)
    columns = {column.name: column.to_list() for column in table if column.name != Column.USER_ID}
    if request.explain:
        ranked_items = table.select(Column.ITEM_ID, "^source$").join(user, how="cross", maintain_order="left")
        columns["explanation"] = recommender.explain_predictions(ranked_items, request.explain)
    candidate_counts = columns.pop(Column.CANDIDATES, [None] * len(table))
    items = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    if request.log:
        _check_logged_size([request.user_id, *context.values()], len(items))

    metadata = {Column.VERSION: route.version, Column.RANDOM: is_random, Column.ARM: route.arm}
    common_fields = {
        Column.EVENT: "impression",
        Column.TIMESTAMP: request.timestamp or datetime.now(UTC),
        Column.USER_ID: request.user_id,
    }
    common_fields |= {
        Column.SESSION_ID: request_id.hex,
        **metadata,
        **{name: value for name, value in context.items() if name != Column.HOUR},
    }
    impressions = [
        {
            Column.EVENT_ID: f"{common_fields[Column.SESSION_ID]}-{index}",
            **common_fields,
            Column.ITEM_ID: item[Column.ITEM_ID],
            Column.SOURCE: item.get(Column.SOURCE, SINGLE_SOURCE),
            Column.ROW: item.get(Column.ROW, index),
            Column.SLOT: item.get(Column.SLOT, 0),
            Column.PROPENSITY: item[Column.PROPENSITY],
            Column.CANDIDATES: candidate_count,
        }
        for index, (item, candidate_count) in enumerate(zip(items, candidate_counts, strict=True))
    ]
    body: JsonObject = {
        "request_id": request_id.hex,
        **metadata,
        "as_of": from_day_number(recommender.store.global_snapshot.day),
        "degraded": degraded,
    }
    body |= {"rows": list(_group_by_row(items))} if isinstance(request, PageRequest) else {"items": items}
    return RankingResult(body, impressions)


def _check_logged_size(repeated_values: list[object], item_count: int) -> None:
    """Raise UsageError if the strings in `repeated_values`, logged `item_count` times, exceed the limit."""
    length = sum(len(value) for value in repeated_values if isinstance(value, str))
    if length * item_count > MAX_LOGGED_CHARACTERS:
        raise UsageError(
            f"user_id and context have {length:,} characters and are logged with each of {item_count:,} items, which "
            f"exceeds {MAX_LOGGED_CHARACTERS:,} characters. Request fewer items."
        )


def _group_by_row(items: list[JsonObject]) -> Iterator[JsonObject]:
    for (row, source), row_items in groupby(items, itemgetter(Column.ROW, Column.SOURCE)):
        slots = [
            {name: value for name, value in item.items() if name not in (Column.ROW, Column.SOURCE)}
            for item in row_items
        ]
        yield {Column.ROW: row, Column.SOURCE: source, "items": slots}


def build_event_records(events: list[Event]) -> list[JsonObject]:
    """Return one log record for each distinct event id in `events`.

    An event without an id gets a hash of its fields, so a duplicate gets the same id.
    """
    records = {}
    for event in events:
        identity = event.model_dump_json(
            include={Column.EVENT, Column.USER_ID, Column.ITEM_ID, Column.TIMESTAMP, Column.ORDER_ID, Column.VALUE}
        )
        event_id = event.event_id or hashlib.sha256(identity.encode()).hexdigest()[:32]
        fields = event.model_dump(exclude={"request_id"})
        records[event_id] = fields | {Column.EVENT_ID: event_id, Column.SESSION_ID: event.request_id}
    return list(records.values())
