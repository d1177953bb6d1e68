from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from morrow.events.from_frames import write_log
from morrow.features.offline.store import OfflineStore
from morrow.ranking import Recommender
from morrow.ranking.query import Query
from morrow.ranking.scoring.models import compute_exploration_score
from morrow.ranking.version import Version
from morrow.training.datasets import sampling
from morrow.training.datasets.labels import compute_labels
from morrow.training.datasets.window import get_training_window
from morrow.training.objectives.beta_prior import fit_prior
from morrow.training.settings import ObjectiveSettings
from morrow.workspace.errors import DataValidationError
from sklearn.metrics import roc_auc_score


def test_exploration_matches_worked_example():
    impressions = np.array([0, 1000, 10_000])
    assert compute_exploration_score(0.02 * impressions, impressions, (2, 98)) == pytest.approx(
        [0.01393, 0.00422, 0.00139], abs=5e-6
    )


def test_beta_prior_is_recovered_from_samples():
    rng = np.random.default_rng(0)
    impressions = rng.integers(0, 5000, 3000)
    assert fit_prior(rng.binomial(impressions, rng.beta(2, 98, 3000)), impressions) == pytest.approx((2, 98), rel=0.1)


def test_retention_label_is_null_until_horizon_closes(tmp_path):
    order_lines = [("a", "x", 1, 3.0), ("a", "y", 1, 4.0), ("b", "x", 1, 5.0), ("a", "x", 4, 1.0), ("a", "x", 5, 1.0)]
    order_lines += [("b", "x", 5, 2.0)]
    rows = [(user, item, datetime(2024, 1, day), value) for user, item, day, value in order_lines]
    events = pl.DataFrame(rows, schema=["user_id", "item_id", "timestamp", "value"], orient="row")
    labels = compute_labels(
        write_log(events, None, tmp_path / "log"), date(2024, 1, 1), date(2024, 1, 5), date(2024, 1, 5), 3
    )
    assert labels["retention"].to_list() == [1, 1, 0, None, None, None]
    assert labels["basket_value"].to_list() == [7, 7, 5, 1, 1, 2]


def test_each_objective_learns_synthetic_pattern(orders_only_version):
    lists = orders_only_version.load_recommender().recommend([f"u{n}" for n in range(120)], 8)
    user, item = (pl.col(name).str.slice(1).cast(int) for name in ("user_id", "item_id"))
    assert lists.select((user % 6 == item // 10).mean()).item() > 0.95
    frequent, infrequent = (lists.filter(user % 2 == parity) for parity in (0, 1))
    assert (frequent["basket_value"].mean(), infrequent["basket_value"].mean()) == pytest.approx((100, 20), rel=0.2)
    assert frequent["retention"].mean() > 0.85 > 0.7 > infrequent["retention"].mean()


def test_probabilities_stay_calibrated_under_negative_sampling(train_version, synthetic_orders):
    recommender = train_version(synthetic_orders, overrides={"objectives.max_rows": 10_000}).load_recommender()
    assert recommender.version.models.summary.fits["conversion"].rows < 12_000
    rows = recommender.retrieve_candidates([f"u{n}" for n in range(120)])
    # A visit has two order lines, which have the same item with a probability of about 1/12.
    assert recommender.predict(rows)["conversion"].sum() / 120 == pytest.approx(1.92, rel=0.07)


def test_impressions_enable_all_objectives_and_predict_next_day(impressions_version):
    recommender, rows = (
        impressions_version.load_recommender(),
        impressions_version.log.read(impressions_version.day, date.max),
    )
    version, rows = recommender.version, rows.filter("shown")
    assert version.impressions
    assert version.objectives == ["conversion", "basket_value", "retention", "service_quality", "exploration"]
    position_aware = recommender.predict(rows, logged_positions=True)["conversion"]
    assert roc_auc_score(rows["ordered"], position_aware) > 0.8
    assert position_aware.sum() == pytest.approx(rows["ordered"].sum(), rel=0.25)
    assert roc_auc_score(rows["ordered"], position_aware) > roc_auc_score(
        rows["ordered"], recommender.predict(rows)[:, 0]
    )
    table_1_features = {
        "user_item_source_normalised_orders_120d",
        "item_churn_rate_30d",
        "user_item_cosine",
        "user_source_dot",
    }
    table_1_features |= {
        "distance",
        "item_delivery_radius",
        "delivery_fee",
        "row",
        "slot",
        "city",
        "weekday",
        "meal_period",
    }
    assert table_1_features <= set(recommender.build_feature_matrix(rows.head(1)).columns)


def test_low_impression_coverage_disables_impression_training_with_reason(train_version, synthetic_orders):
    recent = synthetic_orders.filter(pl.col("timestamp") > datetime(2024, 1, 27))
    impressions = recent.with_columns(pl.col("item_id").reverse(), event=pl.lit("impression"), value=None)
    events = pl.concat([synthetic_orders.with_columns(event=pl.lit("order")), impressions], how="diagonal_relaxed")
    summary = Version.load(train_version(events).workspace.models_directory).models.summary
    assert not summary.impressions
    assert "they led to 22 of 1,952, so all orders are used" in summary.off["conversion on impressions"]
    assert "`fulfilled`" in summary.off["service_quality"]


def test_training_features_do_not_leak_same_or_later_days(train_version, synthetic_orders, monkeypatch):
    """The same buyers order different items from `day` onward, which changes that day's labels but not its features."""
    matrices, iter_candidate_examples = [], sampling.iter_candidate_examples
    day = date(2024, 1, 22)

    def record_features(engine, store, orders, *args):
        if orders["day"][0] == day:
            query = Query(orders.select("user_id").unique().sort("user_id"))
            matrices.append(np.concatenate([matrix.values for _, matrix in engine.run(query, store)]))
        return iter_candidate_examples(engine, store, orders, *args)

    monkeypatch.setattr(sampling, "iter_candidate_examples", record_features)
    item = pl.col("item_id")
    changed_item = pl.when(pl.col("timestamp").dt.date() >= day).then(item.reverse() + pl.lit("b")).otherwise(item)
    for events in (synthetic_orders, synthetic_orders.with_columns(item_id=changed_item)):
        train_version(events, overrides={"objectives.trees": 2})
    np.testing.assert_array_equal(*matrices)


def test_version_is_unchanged_by_row_order_and_later_days(train_version, synthetic_orders):
    day = date(2024, 1, 25)
    is_later_day = pl.col("timestamp") >= datetime(2024, 1, 25)
    changed = synthetic_orders.with_columns(
        item_id=pl.when(is_later_day).then(pl.lit("a") + pl.col("item_id")).otherwise("item_id")
    )
    first, second = (
        {path.relative_to(model_directory): path.read_bytes() for path in model_directory.rglob("*") if path.is_file()}
        for events in (synthetic_orders, changed.sample(fraction=1, shuffle=True, seed=0))
        for model_directory in [
            train_version(events, overrides={"objectives.trees": 10}, day=day).workspace.models_directory
        ]
    )
    assert len(first) > 10
    assert first == second


def test_custom_table_becomes_feature(train_version, synthetic_orders):
    """Every buyer orders the item flagged in the previous day's table, which count features cannot predict."""
    rng, items = np.random.default_rng(0), [f"i{n}" for n in range(60)]
    promoted_items = {date(2024, 1, 1) + timedelta(n): items[rng.integers(60)] for n in range(31)}
    table = [
        (item, day - timedelta(1), float(item == promoted_item))
        for day, promoted_item in promoted_items.items()
        for item in items
    ]
    table = pl.DataFrame(table, schema=["item_id", "date", "on offer"], orient="row")
    promotion_orders = synthetic_orders.with_columns(
        item_id=pl.col("timestamp").dt.date().replace_strict(promoted_items)
    )
    trained_version = train_version(pl.concat([synthetic_orders, promotion_orders]), tables={"sale": table})
    store = OfflineStore(trained_version.log, trained_version.workspace.aggregates_directory, trained_version.day)
    lists = Recommender(Version.load(trained_version.workspace.models_directory), store).recommend(
        [f"u{n}" for n in range(120)], 1
    )
    assert (lists["item_id"] == promoted_items[trained_version.day]).mean() > 0.9


def test_uninformative_log_raises_validation_error(train_version, synthetic_orders):
    with pytest.raises(DataValidationError, match="too little to learn from"):
        train_version(synthetic_orders.with_columns(item_id=pl.lit("only")))


def test_context_recorded_only_for_orders_is_excluded_from_features(train_version, impressions_version):
    events = impressions_version.events.with_columns(delivery_fee=pl.when("ordered").then("delivery_fee"))
    trained_version = train_version(events, overrides={"objectives.trees": 2, "objectives.max_rows": 3000})
    summary = Version.load(trained_version.workspace.models_directory).models.summary
    assert "busy_fee" in summary.context.request
    assert "delivery_fee" not in summary.context.request
    assert "led to no order" in summary.off["delivery_fee"]


def test_category_column_can_be_added_during_training_window(train_version, synthetic_orders):
    items = pl.DataFrame({"item_id": [f"i{n}" for n in range(60)]})
    updated_items = items.with_columns(category=pl.col("item_id").str.head(2), since=date(2024, 1, 25))
    recommender = train_version(
        synthetic_orders, pl.concat([items, updated_items], how="diagonal"), {"objectives.trees": 2}
    ).load_recommender()
    assert "user_category_due" in recommender.build_feature_matrix(synthetic_orders.head(1)).columns


def test_outlier_order_date_does_not_shift_training_window(tmp_path, synthetic_orders):
    outlier = synthetic_orders.head(1).with_columns(pl.col("timestamp") - timedelta(200))
    log = write_log(pl.concat([outlier, synthetic_orders]), None, tmp_path / "log")
    assert get_training_window(log, date(2024, 1, 14), ObjectiveSettings()) == (date(2024, 1, 7), date(2024, 1, 13))
