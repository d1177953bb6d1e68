"""A feature may be missing only because the items table lost its column."""

import copy
from dataclasses import replace

import polars as pl
from morrow.features.assembly import GROUP_FEATURES, compute_base_features
from morrow.ranking import Recommender

ROWS = pl.DataFrame({"user_id": ["u0"], "item_id": ["i1"]})


def replace_catalog(store, catalog):
    store = copy.copy(store)
    store.global_snapshot = replace(store.global_snapshot, catalog=catalog)
    return store


def test_group_features_are_exactly_those_that_need_group_columns(orders_only_version):
    store = orders_only_version.load_recommender().store
    catalog = store.global_snapshot.catalog.with_columns(provider_id=pl.lit("p"))
    with_groups = compute_base_features(replace_catalog(store, catalog), ROWS)
    without_groups = compute_base_features(replace_catalog(store, catalog.drop("category", "provider_id")), ROWS)
    assert set(with_groups.columns) - set(without_groups.columns) == GROUP_FEATURES


def test_version_serves_after_items_table_loses_category(orders_only_version):
    recommender = orders_only_version.load_recommender()
    store = replace_catalog(recommender.store, recommender.store.global_snapshot.catalog.drop("category"))
    assert len(Recommender(recommender.version, store).recommend(["u0"], k=5)) == 5
