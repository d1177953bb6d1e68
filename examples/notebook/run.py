"""From a table of events to evaluated lists, with no workspace."""

from datetime import timedelta

import polars as pl
from morrow.evaluation import evaluate_lists
from morrow.evaluation.simulator.logs import simulate
from morrow.training import fit

events, items, *_ = simulate(days=28, users=800, items=100)
is_past = pl.col("timestamp").dt.date() <= events["timestamp"].dt.date().max() - timedelta(days=7)
recommender = fit(events.filter(is_past), items, {"objectives.retention_days": 7})

orders = events.filter(~is_past, "ordered")
users = orders.select("user_id", "city", "latitude", "longitude")
lists = recommender.recommend(users, k=10)
print(lists.select("user_id", "item_id", "rank", "score", "conversion").head(5))
print(evaluate_lists(lists, orders, k=10))
