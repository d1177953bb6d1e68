"""Whether logging Morrow's own lists as impressions costs accuracy, on real orders with default settings.

    python benchmarks/feedback.py [--retail ONLINE_RETAIL_TAR_GZ] [--no-grocery] [--cuts MM-DD ...]

For each cutoff, a version is trained 29 days earlier. On each day until the cutoff it gives every buyer a list of 50,
with that day's features, just before their first order. The orders are unchanged. The next version is then trained
three times: with no impressions, with those of one visit in five, and with all. Each is scored by next-week mAP@50.
"""

import argparse
from datetime import date, datetime, time, timedelta
from pathlib import Path

import numpy as np
import polars as pl
from accuracy import load_grocery_catalog, score_recommender
from baselines import next_week
from morrow.events.from_frames import build_event_log
from morrow.features.offline.stage import build_offline_store
from morrow.ranking import Recommender
from morrow.training import fit
from morrow.training.settings import ModelSettings

CUTOFFS = ("11-01", "11-15", "12-01")
SERVED_DAYS = 29
LOGGED_SHARES = (0.2, 1.0)


def serve_lists(split: next_week.TemporalSplit, catalog: pl.DataFrame | None, settings: dict) -> pl.DataFrame:
    """Return the impressions of the last SERVED_DAYS days of `split`, from a version with `catalog` and `settings`.

    `draw` is one uniform random number per visit.
    """
    start, defaults = split.cutoff - timedelta(SERVED_DAYS), ModelSettings()
    version = fit(split.history.filter(pl.col("timestamp") < start), catalog, settings).version
    log = build_event_log(split.history, catalog, defaults.events, defaults.checks)
    store = build_offline_store(log, split.cutoff.date(), defaults.features)
    visits = (
        split.history.filter(pl.col("timestamp") >= start)
        .group_by("user_id", day=pl.col("timestamp").dt.date())
        .agg(pl.col("timestamp").min())
        .sort("day", "user_id")
    )
    visits = visits.with_columns(draw=np.random.default_rng(0).random(len(visits)))
    return pl.concat(
        Recommender(version, store.get_view_as_of(day))
        .recommend(day_visits["user_id"])
        .join(day_visits, on="user_id")
        .select(
            "user_id",
            "item_id",
            "timestamp",
            "propensity",
            "draw",
            event=pl.lit("impression"),
            session_id=pl.format("{}-{}", "user_id", "day"),
            source=pl.lit("single"),
            row=pl.col("rank") - 1,
            slot=0,
        )
        for (day,), day_visits in visits.partition_by("day", as_dict=True).items()
    )


def score_next_version(
    split: next_week.TemporalSplit, impressions: pl.DataFrame, catalog: pl.DataFrame | None, settings: dict
) -> dict[str, float]:
    """Return mAP@50 on `split` for "all" and "new", after training with `impressions`, `catalog` and `settings`."""
    events = pl.concat([split.history.with_columns(event=pl.lit("order")), impressions], how="diagonal_relaxed")
    return score_recommender(fit(events if len(impressions) else split.history, catalog, settings), split)


def measure_feedback(
    dataset_name: str, orders: pl.DataFrame, catalog: pl.DataFrame | None, retention_days: int, cutoffs: list[str]
) -> None:
    """Print mAP@50 on `orders` with and without logged lists, for each of `cutoffs` (MM-DD), under `dataset_name`.

    `catalog` is the items table, and `retention_days` the retention horizon.
    """
    year, settings, rows = orders["timestamp"].dt.year().mode()[0], {"objectives.retention_days": retention_days}, []
    for cutoff in cutoffs:
        split = next_week.split_orders(orders, datetime.combine(date.fromisoformat(f"{year}-{cutoff}"), time()))
        impressions = serve_lists(split, catalog, settings)
        for share in (0.0, *LOGGED_SHARES):
            logged = impressions.filter(pl.col("draw") < share).drop("draw")
            scores = score_next_version(split, logged, catalog, settings)
            rows.append({"share": share, **scores})
            print(
                f"{dataset_name:8}{split.cutoff:%Y-%m-%d}  {share:4.0%} logged ({len(logged):7,} impressions)  "
                f"all {scores['all']:.4f}  new {scores['new']:.4f}",
                flush=True,
            )
    means = {row["share"]: row for row in pl.DataFrame(rows).group_by("share").mean().to_dicts()}
    for share in LOGGED_SHARES:
        ratios = ", ".join(f"{kind} {means[share][kind] / means[0.0][kind]:.3f}" for kind in ("all", "new"))
        print(f"{dataset_name:8}mean of {len(cutoffs)} cutoffs with {share:.0%} logged, over none logged: {ratios}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--retail", type=Path, help="an archive of Online Retail's daily CSV files")
    parser.add_argument("--no-grocery", action="store_true")
    parser.add_argument("--cuts", nargs="+", default=list(CUTOFFS))
    arguments = parser.parse_args()
    if arguments.retail:
        next_week.RETAIL_ARCHIVE_PATH = arguments.retail
        measure_feedback("retail", next_week.load_retail_orders(), None, 28, arguments.cuts)
    if not arguments.no_grocery:
        measure_feedback("grocery", next_week.load_grocery_orders(), load_grocery_catalog(), 7, arguments.cuts)
