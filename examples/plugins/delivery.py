"""A plug-in for a food-delivery log, with one component of each kind."""

import numpy as np
import polars as pl
from morrow.evaluation.gate.context import CheckResult, GateCheck
from morrow.features.groups.base import FeatureGroup
from morrow.features.matrix import build_feature_matrix
from morrow.ranking.reranking.carousels import Carousel
from morrow.ranking.retrieval.base import Proposals, Retriever
from morrow.ranking.scoring.objectives import Objective


class NextOrderRetriever(Retriever):
    """The items that users ordered next after an item of this user's last order day."""

    name = "next_order"
    max_candidates = 10

    def fit(self, events):
        orders = events.filter("ordered").drop_nulls("user_id").sort("timestamp", "item_id")
        pairs = orders.select("item_id", next_id=pl.col("item_id").shift(-1).over("user_id")).drop_nulls()
        return {"transitions": pairs.group_by("item_id", "next_id").len().sort("item_id", "next_id").collect()}

    def bind(self, day, state):
        table, items = state["transitions"], day.snapshot.items
        transitions = table.select("len", item=items.encode(table["item_id"]), next=items.encode(table["next_id"]))

        def propose_items(users, masks):
            orders = pl.DataFrame({"user": users.orders.user, "day": users.orders.day, "item": users.orders.item})
            latest = orders.filter(pl.col("day") == pl.col("day").max().over("user"))
            counts = latest.join(transitions, on="item").group_by("user", "next").agg(pl.col("len").sum())
            user, item, count = (column.to_numpy() for column in counts.sort("user", "next"))
            return Proposals.from_pairs(user, item, len(users), score=count)

        return propose_items


class DeliveryTimeFeatures(FeatureGroup):
    """Each item's median delivery time, which is known even when a request has no estimate."""

    name = "delivery_time"

    def fit(self, events):
        medians = events.group_by("item_id").agg(pl.col("delivery_minutes").median())
        return {"medians": medians.sort("item_id").collect()}

    def bind(self, day, state):
        # The catalog has one row per item index, and a last one for an unknown item.
        items = day.catalog.table.select("item_id").join(state["medians"], "item_id", "left", maintain_order="left")
        minutes = items["delivery_minutes"].to_numpy()

        def compute_features(users, candidates):
            yield build_feature_matrix({"item_median_minutes": minutes[candidates.item]}, len(candidates.item))

        return compute_features


class RevenueObjective(Objective):
    """The marketplace's revenue from an order: a commission and the service fee."""

    name = "revenue"
    link = "log"
    requirement = "`value` and `service_fee` columns"

    def build_label(self):
        return 0.15 * pl.col("value") + pl.col("service_fee")


class UntriedCarousel(Carousel):
    """The best items that the user has never ordered."""

    name = "untried"

    def select_rows(self, row, context):
        yield row.name, np.logical_not(context.ordered_before)


class CoverageCheck(GateCheck):
    """Reject if the share of providers that appear in any list is significantly below `tolerance`."""

    name = "coverage"
    tolerance = 0.5

    def run_check(self, context, tolerance):
        exposure = context.evaluation["exposure"]
        if not exposure.is_defined:
            return CheckResult("inconclusive", "Coverage could not be measured.")
        status = "rejected" if exposure.get_upper_bound(context.adjusted_alpha) < tolerance else "passed"
        return CheckResult(
            status, f"The lists cover {exposure.value:.0%} of providers; the minimum is {tolerance:.0%}."
        )


COMPONENTS = [NextOrderRetriever(), DeliveryTimeFeatures(), RevenueObjective(), UntriedCarousel(), CoverageCheck()]
