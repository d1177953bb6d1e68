"""Fit and calibrate one objective's tree ensemble."""

import lightgbm as lgb
import numpy as np
import polars as pl
from numpy.typing import NDArray
from scipy.optimize import brentq, minimize
from scipy.special import expit

from ...ranking.scoring.models import VISIT_SIZE, ObjectiveFit
from ...ranking.scoring.objectives import Objective
from ...ranking.scoring.tree_ensemble import TreeEnsemble
from ...workspace.executor import THREAD_EXECUTOR, Executor
from ..datasets.window import TrainingWindow
from ..settings import ObjectiveSettings
from .distributed import boost_on_cluster
from .lightgbm_dataset import TrainingTable, TrainingTargets

_EARLY_STOPPING_ROUNDS = 20
_MIN_DISTRIBUTED_ROWS = 10_000  # With fewer rows, a local fit is faster than sending them to the cluster.
_POLICY_COEFFICIENT = 0.7
_CALIBRATION_ROWS = 100_000
_SLOPE_PRIOR = 5.0  # Equivalent to a few dozen orders, so that the slope stays near 1 on a small dataset.


def fit_trees(
    objective: Objective,
    table: TrainingTable,
    window: TrainingWindow,
    settings: ObjectiveSettings,
    visit_size_model: tuple[str, ObjectiveFit] | None = None,
    executor: Executor = THREAD_EXECUTOR,
) -> tuple[str, ObjectiveFit]:
    """Fit `objective` on `table`, and return the model's text and its calibration.

    Held-out rows determine early stopping and the calibration's slope. `window` is recorded as the training days,
    `settings` gives the hyperparameters, and a large table is trained on the cluster of `executor`, if it has one.

    `visit_size_model` is that model's text and calibration. With it, the conversion trees learn the odds given the true
    visit size, starting from the policy's score, and are then calibrated with the predicted visit size.
    """
    name, labels = objective.name, table.labels
    is_labeled, is_held_out = labels[name].is_not_null().to_numpy(), labels["held_out"].to_numpy()
    label = labels[name].cast(pl.Float64).fill_null(0).to_numpy()
    sampling_rate, visit_size = (
        labels[column].fill_null(1).to_numpy() if name == "conversion" else np.ones(len(label))
        for column in ("rate", "size")
    )
    fit = ObjectiveFit(
        link=objective.link,
        policy=_POLICY_COEFFICIENT if visit_size_model else 0,
        rows=is_labeled.sum(),
        trees=0,
        **window._asdict(),
    )
    policy_score = np.concatenate([fit.compute_init_score(batch.matrix) for batch in table.batches])
    # A negative sampled at rate r represents 1/r rows. An init score of -ln r makes the trees learn the true odds.
    inverse_rate = np.where(label > 0, 1, 1 / sampling_rate)
    is_usable = is_labeled & (visit_size >= 1)
    base_intercept = _fit_intercept(
        fit, policy_score[is_usable], visit_size[is_usable], inverse_rate[is_usable], label[is_usable].sum()
    )
    init_score = base_intercept + policy_score + np.log(visit_size / sampling_rate)
    # Lists are evaluated per user, so one large basket must not outweigh many small ones.
    weight = (visit_size + 3) ** -0.5
    weight /= weight[is_usable].mean()

    train, valid = is_usable & ~is_held_out, is_usable & is_held_out
    if not all(rows.any() and np.ptp(label[rows]) for rows in (train, valid)):
        train = valid = is_usable
    params = table.params | {
        "objective": "binary" if objective.link == "logit" else "tweedie",
        "learning_rate": settings.learning_rate,
        "max_depth": settings.depth,
        "num_leaves": settings.leaves,
        "min_data_in_leaf": int(np.clip(train.sum() // 100, 5, 200)),
        "lambda_l2": float(np.clip(np.count_nonzero(label[train]) / 250, 2, 200)),
        "feature_fraction": 0.4,
        "extra_trees": bool(visit_size_model),
        "feature_contri": [
            float(VISIT_SIZE not in labels.columns or objective.is_feature_used(feature))
            for feature in table.batches[0].matrix.names
        ],
        "num_iterations": max(round(settings.trees * objective.tree_fraction), 1),
        "early_stopping_round": _EARLY_STOPPING_ROUNDS,
    }
    targets, worker_addresses = (
        TrainingTargets(label, init_score, weight),
        executor.get_worker_addresses() if train.sum() >= _MIN_DISTRIBUTED_ROWS else [],
    )
    if len(worker_addresses) > 1:
        booster, fit.workers = (
            boost_on_cluster(executor, worker_addresses, params, table, targets, train, valid),
            len(worker_addresses),
        )
    else:
        booster = lgb.train(
            params, table.create_subset(train, targets), valid_sets=[table.create_subset(valid, targets)]
        )
    # The parameters at the end of the text include the thread count, which must not change a version's bytes.
    model_text = booster.model_to_string().partition("\nparameters:")[0]
    ensemble, fit.trees = TreeEnsemble(model_text), booster.best_iteration

    def predict_rows(rows: NDArray[np.bool_]) -> tuple[NDArray, NDArray]:
        predicted_size = (
            visit_size_model[1].predict(table.predict_raw_scores(TreeEnsemble(visit_size_model[0]), rows))
            if visit_size_model
            else np.ones(rows.sum())
        )
        return table.predict_raw_scores(ensemble, rows) + policy_score[rows], predicted_size

    if objective.link == "logit":
        valid = is_labeled if valid is is_usable else is_labeled & is_held_out
        raw_score, predicted_size = predict_rows(valid)
        fit.slope = _fit_slope(raw_score, label[valid], base_intercept + np.log(predicted_size / sampling_rate[valid]))
    # The intercept uses all rows: the held-out rows are too few to estimate it within a few per cent.
    stride = max(is_labeled.sum() // _CALIBRATION_ROWS, 1)
    sample = is_labeled & ((label > 0) | (np.arange(len(label)) % stride == 0))
    row_weights = np.where(label > 0, 1, inverse_rate * stride)[sample]
    fit.intercept = _fit_intercept(fit, *predict_rows(sample), row_weights, label[is_labeled].sum())
    return model_text, fit


def _fit_intercept(
    fit: ObjectiveFit, raw_score: NDArray, visit_size: NDArray, row_weights: NDArray, total: float
) -> float:
    """Return the intercept at which the predictions, weighted by `row_weights`, sum to `total`."""

    def compute_residual(intercept: float) -> float:
        return (
            row_weights * fit.model_copy(update={"intercept": intercept}).predict(raw_score, visit_size)
        ).sum() - total

    return round(brentq(compute_residual, -60, 60, xtol=1e-7), 6) if compute_residual(60) > 0 else 0.0


def _fit_slope(raw_score: NDArray, label: NDArray, offset: NDArray) -> float:
    """Return the slope of Platt scaling, regularised towards 1."""

    def compute_loss(parameters: NDArray) -> tuple[float, NDArray]:
        logit, deviation = parameters[0] * raw_score + parameters[1] + offset, parameters[0] - 1
        error = expit(logit) - label
        gradient = np.array([(error * raw_score).sum() + 2 * _SLOPE_PRIOR * deviation, error.sum()])
        return (np.logaddexp(0, logit) - label * logit).sum() + _SLOPE_PRIOR * deviation**2, gradient

    return round(float(minimize(compute_loss, [1.0, 0.0], jac=True, bounds=[(0.2, 2), (None, None)]).x[0]), 6)
