"""Recommender behaviour common to versions trained on orders only and on impressions."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from morrow.features.offline.store import OfflineStore
from morrow.ranking import Recommender
from morrow.ranking.reranking import sampling
from morrow.ranking.scoring.scalarization import RankingWeights
from morrow.workspace.errors import UsageError
from polars.testing import assert_frame_equal


@pytest.fixture(scope="module", params=["orders_only_version", "impressions_version"])
def trained_version(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def recommender(trained_version):
    return trained_version.load_recommender()


@pytest.fixture(scope="module")
def history(trained_version):
    return (
        trained_version.log.read(None, trained_version.day)
        .filter(pl.col("day") < trained_version.day, "ordered")
        .drop_nulls("user_id")
    )


@pytest.fixture(scope="module")
def users(history):
    return history["user_id"].unique().sort().to_list()


def override_settings(recommender, **overrides):
    version = replace(recommender.version, settings=recommender.version.settings.model_copy(update=overrides))
    return Recommender(version, recommender.store)


def test_lists_are_sorted_by_score_and_invariant_to_batching_and_reload(trained_version, recommender, users):
    batch = recommender.recommend([*users, users[0]], 10)
    assert batch["user_id"].unique(maintain_order=True).to_list() == users
    assert batch["rank"].to_list() == list(range(1, 11)) * len(users)
    assert batch.select(pl.col("score").diff().over("user_id").max()).item() <= 0
    assert not batch.select("user_id", "item_id").is_duplicated().any()
    assert_frame_equal(trained_version.load_recommender().recommend(users[-1:], 10), batch.tail(10), check_exact=True)
    rows = batch.sample(30, shuffle=True, seed=0)
    assert_frame_equal(recommender.predict(rows), rows.select(recommender.version.objectives), check_exact=True)


def test_predictions_for_unknown_ids_and_categories_are_invariant_to_batching(recommender, users):
    known_item = recommender.store.global_snapshot.items.ids[0]
    rows = pl.DataFrame(
        {"user_id": [users[0], "?", users[1]], "item_id": [known_item, known_item, "?"], "city": ["Atlantis"] * 3}
    )
    batch_predictions = recommender.predict(rows)
    assert np.isfinite(batch_predictions.to_numpy()).all()
    assert_frame_equal(batch_predictions, pl.concat(recommender.predict(rows[n]) for n in range(3)), check_exact=True)


def test_unknown_user_gets_popular_items(recommender, history):
    restricted_recommender = override_settings(
        recommender, candidates=recommender.version.settings.candidates.model_copy(update={"popular": 5})
    )
    counts = history["item_id"].value_counts()
    recommendations = restricted_recommender.recommend(["nobody"], 5).join(counts, on="item_id")
    assert len(recommendations) == 5
    assert recommendations["count"].mean() > counts["count"].quantile(0.7)


def test_recommend_handles_no_users_and_too_few_candidates(recommender, users):
    columns, items = (
        recommender.recommend(users[:1], 1).columns,
        recommender.store.global_snapshot.items.ids[:2].to_list(),
    )
    for empty in (recommender.recommend([]), recommender.recommend(users[:1], candidates=[])):
        assert (empty.columns, len(empty)) == (columns, 0)
    assert recommender.page(users[0], candidates=[]).is_empty()
    short_list = recommender.recommend(users[:1], 50, candidates=[*items, "brand new"])
    assert sorted(short_list["item_id"]) == sorted([*items, "brand new"])
    with pytest.raises(UsageError, match="k must be"):
        recommender.recommend(users, 0)


@pytest.mark.parametrize("ranker", ["full", "policy"])
def test_excluded_items_are_not_recommended(recommender, users, history, ranker):
    unordered_items = recommender.recommend(users, 5, ranker=ranker, exclude_ordered=True)
    assert len(unordered_items) == 5 * len(users)
    assert unordered_items.join(history, on=["user_id", "item_id"]).is_empty()
    catalog, default_items = (
        recommender.store.global_snapshot.catalog,
        recommender.recommend(users[:1], 5, ranker=ranker)["item_id"],
    )
    category = catalog.filter(item_id=default_items[1])["category"][0]
    filtered = recommender.recommend(
        users[:1], 5, ranker=ranker, exclude_items=[default_items[0]], exclude_categories=[category]
    )
    assert len(filtered) == 5
    assert default_items[0] not in filtered["item_id"]
    assert category not in filtered.join(catalog, on="item_id")["category"]


def test_weights_and_conversion_floor_change_lists(recommender, users):
    items = recommender.store.global_snapshot.items.ids.to_list()

    def recommend_top_items(k, **lambdas):
        return recommender.recommend(users, k, greedy=True, candidates=items, weights=RankingWeights(lambdas=lambdas))

    unweighted, weighted = recommend_top_items(len(items)), recommend_top_items(3, basket_value=1000)
    assert (unweighted["score"] == unweighted["conversion"]).all()
    rescored = unweighted.with_columns(score=pl.col("conversion") * (1 + 1000 * pl.col("basket_value")))
    expected = (
        rescored.sort("user_id", "score", descending=[False, True]).group_by("user_id", maintain_order=True).head(3)
    )
    assert weighted["score"].to_numpy() == pytest.approx(expected["score"].to_numpy(), rel=1e-5)
    assert weighted["item_id"].to_list() != unweighted.filter(pl.col("rank") <= 3)["item_id"].to_list()
    thresholded = override_settings(recommender, conversion_floor=0.5).recommend(users, 40)
    assert thresholded.select((pl.col("conversion") / pl.col("conversion").max().over("user_id")).min()).item() >= 0.5
    assert len(users) <= len(thresholded) < len(recommender.recommend(users, 40))


def test_page_mixes_carousels_and_single_items_without_duplicates(recommender, users):
    page = recommender.page(users[0])
    assert page["item_id"].is_unique().all()
    assert page["row"].unique().to_list() == list(range(page["row"].max() + 1))
    assert "single" in page["source"]
    assert page["slot"].max() > 0
    items = recommender.store.global_snapshot.items.ids[:4].to_list()
    custom_page = recommender.page(users[0], {"tonight": items}, candidates=[])
    assert (set(custom_page["source"]), sorted(custom_page["item_id"])) == ({"tonight"}, items)


def test_explanations_sum_to_log_odds_difference(recommender, users):
    rows = recommender.recommend(users[:1], 30)[[0, -1]]
    first_sum, last_sum = (
        sum(contribution["effect"] for contribution in row) for row in recommender.explain_predictions(rows, top=1000)
    )
    log_odds = np.log(rows["conversion"] / (1 - rows["conversion"]))
    assert first_sum - last_sum == pytest.approx(log_odds[0] - log_odds[1], abs=1e-4)


def test_unavailable_and_distant_items_are_not_recommended(orders_only_version, impressions_version):
    recommended = orders_only_version.load_recommender().recommend(["u5"], 60)["item_id"]
    assert "i58" in recommended
    assert "i59" not in recommended
    recommender, day = impressions_version.load_recommender(), impressions_version.day
    request = impressions_version.log.read(day, day).select("user_id", "latitude", "longitude").drop_nulls().head(1)
    assert len(recommender.recommend(request)) > 0
    assert recommender.recommend(request.with_columns(pl.col("latitude") - 20)).is_empty()


def test_versions_with_different_features_share_process_and_store(orders_only_version, impressions_version):
    orders_recommender, impressions_recommender = (
        orders_only_version.load_recommender(),
        impressions_version.load_recommender(),
    )
    expected = orders_recommender.recommend(["u1"], 5)
    store = OfflineStore(
        orders_only_version.log, orders_only_version.workspace.aggregates_directory, orders_only_version.day
    )
    predictions = Recommender(impressions_recommender.version, store).predict(expected)
    assert np.isfinite(predictions.to_numpy()).all()
    assert not np.allclose(predictions["conversion"], expected["conversion"])
    assert_frame_equal(orders_recommender.recommend(["u1"], 5), expected, check_exact=True)


def test_tail_is_sampled_from_policy_with_unbiased_propensities():
    pi, draw_count = np.array([0.05, 0.05, 0.5, 0.2, 0.1, 0.06, 0.04]), 4000
    user, score = np.repeat(np.arange(draw_count, dtype=np.int32), 7), np.tile(np.arange(7.0, 0, -1), draw_count)
    one_sampled = sampling.select_top_k(user, score, np.tile(np.log(pi), draw_count), 3, 2, range(draw_count))
    assert np.bincount(one_sampled.candidate_index % 7) / draw_count == pytest.approx([1, 1, *pi[2:] / 0.9], abs=0.02)
    three_sampled = sampling.select_top_k(user, score, np.tile(np.log(pi), draw_count), 5, 2, range(draw_count))
    assert np.bincount(three_sampled.candidate_index % 7, 1 / three_sampled.propensity) / draw_count == pytest.approx(
        [1] * 7, abs=0.1
    )
