"""The simulator's logging policy: heuristic scores, carousels at fixed rows, and a share of random pages."""

import numpy as np
import polars as pl

from ...events.columns import Column
from ...workspace.kernels import compile_kernel
from .market import CUISINES, Market

ROW_COUNT = 8
SLOT_COUNT = 7
SOURCES = ("single", "order_again", "popular", "new", "mixed", *(f"category:{cuisine}" for cuisine in CUISINES))
SINGLE, ORDER_AGAIN, POPULAR, NEW, MIXED, CATEGORY = range(6)
# The kind of each row, from the top. An empty carousel is replaced by a single item.
ROW_KINDS = (SINGLE, ORDER_AGAIN, SINGLE, POPULAR, SINGLE, CATEGORY, SINGLE, NEW)


def generate_logging_pages(market: Market, visits: pl.DataFrame, random_share: float | None = None) -> pl.DataFrame:
    """Return the logging policy's page for each of `visits` in `market`.

    The columns are `session`, `item`, `source`, `row`, `slot`, `random`, `candidates` and `propensity`. `random_share`
    overrides the market's fraction of randomly ranked pages.
    """
    users, items, rng = market.users, market.items, market.create_rng("house")
    user = visits["user"].to_numpy()
    is_random = rng.random(len(user)) < (market.settings.random_share if random_share is None else random_share)
    known_taste = users.taste[user] * users.has_tried[user]
    impressions, candidate_counts = _fill_pages(
        (user, users.city[user], users.coordinates[user], known_taste, is_random),
        (
            items.city,
            items.coordinates,
            items.radius,
            items.cuisine,
            items.reputation,
            items.open_day > market.day_index - 14,
        ),
        np.flatnonzero(market.is_open),
        market.has_ordered,
        rng,
    )
    session, item, source, row, slot = impressions.T
    return pl.DataFrame(
        {
            "session": session,
            "item": item,
            Column.SOURCE: pl.Series(SOURCES, dtype=pl.Enum(SOURCES)).gather(source),
            Column.ROW: row.astype(np.int16),
            Column.SLOT: slot.astype(np.int16),
            Column.RANDOM: is_random[session],
            Column.CANDIDATES: candidate_counts[session],
        }
    ).with_columns(propensity=pl.when(Column.RANDOM).then(1 / pl.col(Column.CANDIDATES)))


@compile_kernel()
def _fill_pages(
    visits: tuple, items: tuple, open_items: np.ndarray, has_ordered: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    user, user_city, user_coordinates, taste, is_random = visits
    item_city, item_coordinates, radius, cuisine, reputation, is_new = items
    impressions = np.empty((len(user) * ROW_COUNT * SLOT_COUNT, 5), np.int32)
    candidate_counts = np.zeros(len(user), np.int32)
    candidate_items, score = np.empty(len(open_items), np.int64), np.empty(len(open_items))
    impression_count = 0
    for session in range(len(user)):
        candidate_count = 0
        for item in open_items:
            if item_city[item] != user_city[session]:
                continue
            distance = np.sqrt(
                (item_coordinates[item, 0] - user_coordinates[session, 0]) ** 2
                + (item_coordinates[item, 1] - user_coordinates[session, 1]) ** 2
            )
            if distance <= radius[item]:
                candidate_items[candidate_count], score[candidate_count] = item, 2 * rng.random()
                if not is_random[session]:
                    score[candidate_count] += reputation[item] + 0.4 * taste[session, cuisine[item]] - 0.05 * distance
                    score[candidate_count] += 0.5 * has_ordered[user[session], item]
                candidate_count += 1
        candidate_counts[session] = candidate_count
        ranked = candidate_items[np.argsort(-score[:candidate_count])]
        for row in range(ROW_COUNT):
            kind = MIXED if is_random[session] and ROW_KINDS[row] != SINGLE else ROW_KINDS[row]
            slot, target_cuisine = 0, -1
            for attempted_kind in (kind, SINGLE):
                for index in range(candidate_count):
                    item = ranked[index]
                    if item < 0:
                        continue
                    if attempted_kind == CATEGORY and target_cuisine < 0:
                        target_cuisine = cuisine[item]
                    if (
                        (attempted_kind == ORDER_AGAIN and not has_ordered[user[session], item])
                        or (attempted_kind == POPULAR and reputation[item] < 0.5)
                        or (attempted_kind == NEW and not is_new[item])
                        or (attempted_kind == CATEGORY and cuisine[item] != target_cuisine)
                    ):
                        continue
                    impressions[impression_count] = session, item, attempted_kind + max(target_cuisine, 0), row, slot
                    ranked[index] = -1
                    impression_count += 1
                    slot += 1
                    if slot == (1 if attempted_kind == SINGLE else SLOT_COUNT):
                        break
                if slot:
                    break
    return impressions[:impression_count], candidate_counts
