"""Aggregate a holdout day's predictions into metrics with intervals. Every comparison is paired by user."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ...events.columns import Column
from ...features.vocabulary import Vocabulary
from ...workspace.errors import UsageError
from . import jackknife
from .jackknife import Estimate, Replicates
from .predictions import CHALLENGER, CHAMPION, METRIC_PREFIXES, SLICE_COLUMNS, HoldoutPredictions
from .results import BASELINES, CalibrationBin, DriftResult, EvaluationResult
from .within_request import RequestReplicates, compute_request_replicates, is_in_mixed_request

NamedReplicates = Iterator[tuple[str, Replicates]]

# A slice is evaluated if it has this many buyers. For each column, only the MAX_SLICES largest are evaluated.
MIN_SLICE_BUYERS, MAX_SLICES = 20, 100
CALIBRATION_BIN_COUNT = 10


def aggregate_metrics(predictions: HoldoutPredictions, drift: DriftResult | None = None) -> EvaluationResult:
    """Return the evaluation result for the holdout day's `predictions` and, if it was measured, its `drift`."""
    named_replicates = [
        *_iter_list_metrics(predictions.lists),
        *_iter_exposure_metrics(predictions.exposure, predictions.group_count),
    ]
    rows, absent = predictions.conversion, dict(predictions.absent)
    for name, table in predictions.objectives.items():
        named_replicates += _iter_objective_metrics(name, table)
        if not _has_enough_users(table):
            absent[name] = (
                f"Too few orders have a label: it takes {jackknife.MIN_USERS} buyers, with each outcome for AUC."
            )
    if predictions.replay is not None:
        named_replicates += _iter_replay_metrics(predictions.replay)
    if _count_users_with_mixed_request(rows) >= jackknife.MIN_USERS:
        named_replicates += _iter_request_metrics(rows)
    else:
        absent["request_auc"] = absent["request_ndcg"] = (
            f"Fewer than {jackknife.MIN_USERS} users have a request with both an ordered item and another."
        )
    slices, bins = {}, {}
    if rows.height:
        named_replicates += [*_iter_ranking_metrics(rows), *_iter_probability_metrics(rows)]
        slices = dict(_iter_slice_differences(rows)) if CHAMPION in rows.columns else {}
        bins = {
            role: _compute_calibration_bins(rows, role) for role in METRIC_PREFIXES if f"{role}_placed" in rows.columns
        }
    if not slices:
        absent["slices"] = f"No slice by tenure, city or device has {MIN_SLICE_BUYERS} buyers."
    counts = {"rows": rows.height, "orders": rows["label"].sum(), "users": rows[Column.USER_ID].n_unique()}
    return EvaluationResult(
        day=predictions.day,
        champion_day=predictions.champion_day,
        rows=predictions.rows,
        basis=predictions.basis,
        simulated=predictions.simulated,
        exposure_of=predictions.exposure_of,
        figures={name: float(count) for name, count in (counts | predictions.counts).items()},
        estimates=_compute_estimates(named_replicates),
        slices=slices,
        absent=absent,
        unsound=predictions.unsound,
        calibration=bins,
        off_policy=predictions.off_policy,
        drift_since=drift.reference_day if drift else None,
        drift=drift.features if drift else [],
        samples=predictions.samples,
    )


def _compute_estimates(named_replicates: list[tuple[str, Replicates]]) -> dict[str, Estimate]:
    """Return the estimates sorted by name. Only a plug-in objective, such as `popular`, can duplicate a name."""
    for name, count in Counter(name for name, _ in named_replicates).items():
        if count > 1:
            raise UsageError(f"A plug-in objective's metric, {name}, has the name of another. Rename the objective.")
    return {name: Estimate.from_replicates(replicates) for name, replicates in sorted(dict(named_replicates).items())}


def encode_users(table: pl.DataFrame) -> tuple[NDArray[np.int64], int]:
    """Return each row's index into the sorted distinct `user_id`s of `table`, and their count."""
    user_ids = table[Column.USER_ID].unique().sort()
    return Vocabulary(user_ids).encode(table[Column.USER_ID]).astype(np.int64), len(user_ids)


def _iter_paired_replicates(name: str, by_role: dict[str, Replicates]) -> NamedReplicates:
    for role, replicates in by_role.items():
        yield METRIC_PREFIXES[role] + name, replicates
    if len(by_role) == len(METRIC_PREFIXES):
        yield f"{name}_gain", by_role[CHALLENGER] - by_role[CHAMPION]


def _compute_by_role(
    table: pl.DataFrame, statistic: Callable[[NDArray], Replicates], suffix: str = ""
) -> dict[str, Replicates]:
    return {
        role: statistic(table[role + suffix].to_numpy()) for role in METRIC_PREFIXES if role + suffix in table.columns
    }


def _get_score_column(rows: pl.DataFrame, role: str) -> str:
    """Return the column of the scores of `role`: those at the logged positions, if position affects them."""
    name = f"{role}_placed"
    return name if name in rows.columns and not rows[name].equals(rows[role]) else role


def _get_comparison_columns(rows: pl.DataFrame) -> list[str]:
    """Return the challenger's and the champion's score columns, with positions only if both use them.

    The labels were observed at the logged positions. Without positions, a model is rewarded for the position bias that
    it failed to remove, and two equally good models can differ by half of `gate.conversion_margin`.
    """
    columns = [_get_score_column(rows, role) for role in METRIC_PREFIXES]
    return list(METRIC_PREFIXES) if METRIC_PREFIXES.keys() & columns else columns


def _iter_ranking_metrics(rows: pl.DataFrame) -> NamedReplicates:
    user, user_count = encode_users(rows)
    label = rows["label"].to_numpy()

    @cache
    def compute_auc(column: str, mask_column: str | None = None) -> Replicates:
        mask = rows[mask_column].to_numpy() if mask_column else slice(None)
        return jackknife.compute_auc_replicates(rows[column].to_numpy()[mask], label[mask], user[mask], user_count)

    for baseline in BASELINES:
        yield f"{baseline}_auc", compute_auc(baseline)
    for role in (role for role in METRIC_PREFIXES if role in rows.columns):
        # A version's AUC must not depend on the other version, so the other's candidates are excluded.
        mask_columns = () if rows[f"{role}_own"].all() else (f"{role}_own",)
        yield f"{METRIC_PREFIXES[role]}conversion_auc", compute_auc(_get_score_column(rows, role), *mask_columns)
        yield f"{METRIC_PREFIXES[role]}conversion_auc_without_position", compute_auc(role, *mask_columns)
        for baseline in BASELINES:
            yield f"{METRIC_PREFIXES[role]}conversion_auc_over_{baseline}", compute_auc(role) - compute_auc(baseline)
    if CHAMPION in rows.columns:
        yield "conversion_auc_gain", np.subtract(*map(compute_auc, _get_comparison_columns(rows)))
        yield "conversion_auc_without_position_gain", compute_auc(CHALLENGER) - compute_auc(CHAMPION)


def _count_users_with_mixed_request(rows: pl.DataFrame) -> int:
    is_mixed = is_in_mixed_request(rows["label"].to_numpy(), _encode_requests(rows))
    return rows[Column.USER_ID].filter(is_mixed).n_unique()


def _encode_requests(rows: pl.DataFrame) -> NDArray[np.int64]:
    """Return each row's request index. A request is a user's session, or all their rows that have no session."""
    user, _ = encode_users(rows)
    session = rows["session_index"].to_numpy().astype(np.int64)
    return np.unique(user * (session.max(initial=0) + 1) + session, return_inverse=True)[1]


def _iter_request_metrics(rows: pl.DataFrame) -> NamedReplicates:
    """Yield AUC and NDCG within requests. The scores are without positions, so that their order is the served one.

    The difference from the champion is at the logged positions, or the version that chose them would always lead.
    """
    user, user_count = encode_users(rows)
    label, request = rows["label"].to_numpy(), _encode_requests(rows)

    @cache
    def compute_replicates(role: str, mask_column: str | None = None) -> RequestReplicates:
        mask = rows[mask_column].to_numpy() if mask_column else slice(None)
        score = rows[role].to_numpy()
        return compute_request_replicates(score[mask], label[mask], request[mask], user[mask], user_count)

    for index, name in enumerate(RequestReplicates._fields):
        for role in (role for role in METRIC_PREFIXES if role in rows.columns):
            mask_columns = () if rows[f"{role}_own"].all() else (f"{role}_own",)
            yield f"{METRIC_PREFIXES[role]}request_{name}", compute_replicates(role, *mask_columns)[index]
        if CHAMPION in rows.columns:
            challenger, champion = map(compute_replicates, _get_comparison_columns(rows))
            yield f"request_{name}_gain", challenger[index] - champion[index]


def _iter_probability_metrics(rows: pl.DataFrame) -> NamedReplicates:
    user, user_count = encode_users(rows)
    label = rows["label"].to_numpy()
    log_ratios = {}
    for role in (role for role in METRIC_PREFIXES if f"{role}_placed" in rows.columns):
        is_retrieved = rows[f"{role}_own"].to_numpy()
        predicted, observed = (
            jackknife.compute_sum_replicates(rows[column].to_numpy() * is_retrieved, user, user_count)
            for column in (f"{role}_placed", "label")
        )
        ratio = jackknife.divide_replicates(predicted, observed)
        log_ratios[role] = np.log(ratio.clip(1e-12))
        yield f"{METRIC_PREFIXES[role]}calibration", ratio
    yield from _iter_paired_replicates("calibration_log_ratio", log_ratios)
    yield from _iter_paired_replicates(
        "log_loss",
        _compute_by_role(
            rows,
            lambda probability: jackknife.compute_log_loss_replicates(probability, label, user, user_count),
            "_placed",
        ),
    )


def _iter_slice_differences(rows: pl.DataFrame) -> Iterator[tuple[str, Estimate]]:
    for column in (column for column in SLICE_COLUMNS if column in rows.columns):
        buyer_counts = rows.filter("label").drop_nulls(column).group_by(column).agg(pl.col(Column.USER_ID).n_unique())
        largest = (
            buyer_counts.filter(pl.col(Column.USER_ID) >= MIN_SLICE_BUYERS)
            .sort(Column.USER_ID, column)
            .tail(MAX_SLICES)
        )
        slice_rows = rows.select(column, Column.USER_ID, "label", *METRIC_PREFIXES).join(largest, on=column, how="semi")
        for (value,), partition in sorted(slice_rows.partition_by(column, as_dict=True).items()):
            (user, user_count), label = encode_users(partition), partition["label"].to_numpy()
            if jackknife.can_estimate_auc(label, user):
                challenger, champion = (
                    jackknife.compute_auc_replicates(partition[role].to_numpy(), label, user, user_count)
                    for role in METRIC_PREFIXES
                )
                yield f"{column} {value}", Estimate.from_replicates(challenger - champion)


def _compute_calibration_bins(rows: pl.DataFrame, role: str) -> list[CalibrationBin]:
    """Return bins with equal sums of predictions. With equal row counts, most would hold probabilities near zero."""
    is_retrieved = rows[f"{role}_own"].to_numpy()
    predicted, label = (rows[column].to_numpy()[is_retrieved] for column in (f"{role}_placed", "label"))
    if not (len(predicted) and np.isfinite(predicted).all()):
        return []
    sorted_predictions = np.sort(predicted)
    edges = sorted_predictions[
        sorted_predictions.cumsum().searchsorted(
            sorted_predictions.sum() * np.arange(1, CALIBRATION_BIN_COUNT) / CALIBRATION_BIN_COUNT
        )
    ]
    sums = (np.bincount(edges.searchsorted(predicted), values) for values in (None, predicted, label))
    return [
        CalibrationBin(predicted=predicted_sum / row_count, observed=order_count / row_count, rows=row_count)
        for row_count, predicted_sum, order_count in zip(*sums, strict=True)
        if row_count
    ]


def _has_enough_users(table: pl.DataFrame) -> bool:
    user, user_count = encode_users(table)
    label = table["label"]
    return (
        jackknife.can_estimate_auc(label.to_numpy(), user)
        if label.dtype == pl.Boolean
        else user_count >= jackknife.MIN_USERS
    )


def _iter_objective_metrics(name: str, table: pl.DataFrame) -> NamedReplicates:
    user, user_count = encode_users(table)
    label = table["label"].to_numpy()
    if table["label"].dtype == pl.Boolean:
        return _iter_paired_replicates(
            name,
            _compute_by_role(table, lambda score: jackknife.compute_auc_replicates(score, label, user, user_count)),
        )
    return _iter_paired_replicates(
        name,
        _compute_by_role(
            table, lambda value: jackknife.compute_mean_replicates(np.abs(value - label), user, user_count)
        ),
    )


def _iter_list_metrics(lists: dict[str, pl.DataFrame]) -> NamedReplicates:
    if not lists:
        return
    user_count = lists[CHALLENGER].height

    def compute_mean(ranker: str, metric: str) -> Replicates:
        # A null (the list is too short for the metric) is excluded; a NaN propagates.
        values = lists[ranker][metric]
        return jackknife.compute_mean_replicates(
            values.drop_nulls().to_numpy(), values.is_not_null().arg_true().to_numpy(), user_count
        )

    roles = [role for role in METRIC_PREFIXES if role in lists]
    for metric in lists[CHALLENGER].drop(Column.USER_ID).columns:
        served_name, policy_name = (
            (metric, f"policy_{metric}") if metric == "map_at_50" else (f"served_{metric}", metric)
        )
        yield from _iter_paired_replicates(served_name, {role: compute_mean(role, metric) for role in roles})
        yield from _iter_paired_replicates(
            policy_name, {role: compute_mean(f"{role}_policy", metric) for role in roles}
        )
    for baseline in BASELINES:
        yield f"{baseline}_map_at_50", compute_mean(baseline, "map_at_50")
        yield f"map_at_50_over_{baseline}", compute_mean(CHALLENGER, "map_at_50") - compute_mean(baseline, "map_at_50")


def _iter_exposure_metrics(exposure: dict[str, pl.DataFrame], group_count: int) -> NamedReplicates:
    if not exposure:
        return
    combined = pl.concat(table.with_columns(role=pl.lit(role)) for role, table in exposure.items())
    user, user_count = encode_users(combined)
    group = combined["group"].rank("dense").to_numpy()
    masks = {role: (combined["role"] == role).to_numpy() for role in exposure}
    yield from _iter_paired_replicates(
        "exposure",
        {
            role: jackknife.compute_distinct_count_replicates(group[mask], user[mask], user_count) / group_count
            for role, mask in masks.items()
        },
    )


def _iter_replay_metrics(pages: pl.DataFrame) -> NamedReplicates:
    user, user_count = encode_users(pages)
    reward = pages["reward"].to_numpy()
    return _iter_paired_replicates(
        "replay_conversion",
        _compute_by_role(pages, lambda weight: jackknife.compute_mean_replicates(weight * reward, user, user_count)),
    )
