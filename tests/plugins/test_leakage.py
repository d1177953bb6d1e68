"""A plug-in's fit sees no day that is ranked with it, and its features see no label."""

from datetime import timedelta

import pytest

LABEL_COLUMNS = {
    *("shown", "viewed", "ordered", "order_id", "value", "fulfilled", "extra_margin"),
    *("conversion", "basket_value", "retention", "service_quality", "margin", "held_out", "rate"),
}


@pytest.fixture(params=["orders_only_fit", "impressions_fit"])
def recorded_fit(request):
    return request.getfixturevalue(request.param)


def test_lagged_fit_ends_before_training_window(recorded_fit):
    window = recorded_fit.recommender.version.models.summary.fits["conversion"]
    actual = {(day, last_fitted_day) for day, last_fitted_day, _ in recorded_fit.training_calls}
    assert actual == {(window.first + timedelta(index), window.first - timedelta(1)) for index in range(3)}


def test_served_fit_ends_before_holdout_day(recorded_fit):
    holdout_day = recorded_fit.recommender.version.day
    recorded_fit.recommender.recommend("unknown")
    day, last_fitted_day, _ = recorded_fit.calls[-1]
    assert (day, last_fitted_day) == (holdout_day + timedelta(1), holdout_day - timedelta(1))


def test_feature_group_sees_no_label(recorded_fit):
    recommender, version = recorded_fit.recommender, recorded_fit.recommender.version
    recommender.predict(recommender.store.log.read(version.day, version.day))
    columns = {name for *_, names in recorded_fit.calls for name in names}
    assert not columns & LABEL_COLUMNS
    assert ("hour" in columns) == version.impressions
    assert "margin" in version.objectives


def test_retention_model_reads_no_plugin_feature(recorded_fit):
    ensembles = recorded_fit.recommender.version.models.ensembles
    assert "item_parity" in ensembles["conversion"].feature_names
    assert "item_parity" not in ensembles["retention"].feature_names
