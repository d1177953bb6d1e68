"""One day's candidates and predictions, for building pages and lists and computing their true value."""

from collections.abc import Callable

import numpy as np
import polars as pl
from morrow.evaluation.simulator.behaviour import browse, place
from morrow.evaluation.simulator.market import Market
from morrow.ranking.recommender import MAX_K, Recommender
from morrow.ranking.reranking.carousels import BUILTIN_CAROUSELS, CarouselContext, build_carousels
from morrow.ranking.reranking.layout import SINGLE, PageLayout, lay_out_page
from morrow.ranking.reranking.rules import is_above_floor
from morrow.ranking.scoring.scalarization import Predictions, RankingWeights, scalarize_predictions

from .workspace import CONTEXT_COLUMNS, parse_indices

ROW_COUNT = 20


class DayCandidates:
    """The candidates that `recommender` retrieves for the visitors of `market`'s current day.

    `single_items` has each visitor's single-item candidates. `all_candidates` also has the carousels' candidates.
    """

    def __init__(self, market: Market, recommender: Recommender) -> None:
        self.market, self.visits = market, market.visits().unique("user_id", keep="first", maintain_order=True)
        self.objectives, requests = recommender.version.objectives, self.visits.select(*CONTEXT_COLUMNS, "session_id")
        ranked = recommender.recommend(requests.select(CONTEXT_COLUMNS), MAX_K, greedy=True)
        ranked = ranked.join(requests, on="user_id", maintain_order="left")
        self.single_items = ranked.with_columns(
            source=pl.lit("single"),
            group=SINGLE,
            item_index=recommender.store.global_snapshot.items.encode(ranked["item_id"]),
        )
        user, item = parse_indices(ranked)
        indexed = self.single_items.with_columns(has_ordered=market.has_ordered[user, item]).with_row_index()
        carousels_by_kind, carousel_entries = recommender.version.plugins.extend(BUILTIN_CAROUSELS), []
        for user_rows in indexed.partition_by("user_id"):
            item_index, index = user_rows["item_index"].to_numpy(), user_rows["index"].to_numpy()
            context = CarouselContext(recommender.engine.day, item_index, user_rows["has_ordered"].to_numpy())
            carousels = build_carousels(recommender.version.settings.rows, carousels_by_kind, context)
            for group, (source, items) in enumerate(carousels.items()):
                carousel_entries += [
                    (row_index, source, group) for row_index in index[np.isin(item_index, items)].tolist()
                ]
        row_index, source, group = pl.DataFrame(carousel_entries, ["index", "source", "group"], orient="row")
        carousel_items = self.single_items[row_index].with_columns(source, group)
        carousel_items = carousel_items.with_columns(
            recommender.predict(carousel_items.select(*CONTEXT_COLUMNS, "item_id", "source"))
        )
        self.all_candidates = pl.concat([self.single_items, carousel_items], how="vertical_relaxed").sort(
            "user_id", maintain_order=True
        )

    def get_predictions(self, table: pl.DataFrame) -> Predictions:
        """Return each objective's prediction column in `table`."""
        return {name: table[name].to_numpy() for name in self.objectives}

    def build_pages(self, weights: RankingWeights, layout: Callable[..., PageLayout] = lay_out_page) -> pl.DataFrame:
        """Return each visitor's page, laid out by the function `layout` under `weights`."""
        table, placements = self.all_candidates, []
        group = table["group"].to_numpy()
        item_index = table["item_index"].to_numpy()
        predictions = self.get_predictions(table)
        ends = table["user_id"].rle().struct["len"].cum_sum().to_list()
        for start, end in zip([0, *ends], ends, strict=False):
            user_predictions = {name: values[start:end] for name, values in predictions.items()}
            page = layout(group[start:end], item_index[start:end], user_predictions, weights, ROW_COUNT)
            placements.append((page.candidate_index + start, page.row, page.slot))
        candidate_index, row, slot = map(np.concatenate, zip(*placements, strict=True))
        return table[candidate_index].with_columns(row=row, slot=slot)

    def build_lists(self, score: np.ndarray | RankingWeights, conversion_floor: float = 0.0) -> pl.DataFrame:
        """Return pages of single items that satisfy `conversion_floor`, ranked by `score`: one per item, or weights."""
        if isinstance(score, RankingWeights):
            score = scalarize_predictions(self.get_predictions(self.single_items), score)
        is_kept = is_above_floor(
            self.single_items["conversion"].to_numpy(),
            self.single_items["user_id"].rle_id().to_numpy(),
            conversion_floor,
        )
        row = pl.col("score").rank("ordinal", descending=True).over("user_id").cast(pl.Int32) - 1
        ranked = self.single_items.with_columns(score=score).filter(is_kept).with_columns(row=row, slot=0)
        return ranked.filter(pl.col("row") < ROW_COUNT)

    def simulate_browsing(self, pages: pl.DataFrame) -> pl.DataFrame:
        """Return the simulator's outcomes and true probabilities for `pages`."""
        impressions = pages.select("session_id", "item_id", "row", "slot", "exploration")
        return browse(self.market, self.visits, place(self.market, self.visits, impressions))

    def compute_true_value(self, pages: pl.DataFrame) -> dict[str, float]:
        """Return the exact expected metrics of `pages`, per session or per order, including orders from search."""
        probability = pl.col("probability")
        return (
            self.simulate_browsing(pages)
            .select(
                conversion=probability.sum() / len(self.visits),
                bookings=probability.dot("basket_value") / len(self.visits),
                **{
                    name: probability.dot(name) / probability.sum()
                    for name in ("basket_value", "loyalty", "service_quality")
                },
                exploration=pl.col("reach").dot(pl.col("exploration").fill_null(0)) / len(self.visits),
                searches=pl.col("session").filter("searched").n_unique() / len(self.visits),
            )
            .row(0, named=True)
        )
