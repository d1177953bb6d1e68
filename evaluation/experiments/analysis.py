"""The analysis of an experiment from the event log."""

from datetime import date, timedelta
from typing import Any, Literal

import numpy as np
import polars as pl
from pydantic import BaseModel

from ...events.columns import Column
from ...events.log import EventLog
from ...workspace.errors import UsageError
from ..simulator.settings import ITEM_PREFIX
from . import long_term, sequential, validity
from .assignment import Experiment
from .settings import ExperimentSettings
from .user_metrics import EXPERIMENT_METRICS, UserActivity, compute_metric_terms, read_activity


class TreatmentEffect(BaseModel):
    """One metric in both arms. `low` and `high` bound treatment minus control, in the metric's unit."""

    control: float | None = None
    treatment: float | None = None
    low: float | None = None
    high: float | None = None
    finding: Literal["higher", "lower", "no clear difference", "too little data"] = "too little data"

    def __str__(self) -> str:
        if self.control is None or self.treatment is None or self.low is None or self.high is None:
            return self.finding
        values = self.treatment - self.control, self.low, self.high
        texts = [f"{value / self.control:+.1%}" if self.control > 0 else f"{value:+.3g}" for value in values]
        return "{} ({} to {})".format(*texts)


class ArmComparison(BaseModel):
    """One arm against the control: the effect on each metric, and the pre-experiment A/A test."""

    effects: dict[str, TreatmentEffect]
    before: validity.AATestResult | None


class ExperimentAnalysis(BaseModel):
    """An experiment's results. `comparisons` holds each arm against the control; any of `problems` invalidates all."""

    experiment: Experiment
    simulated: bool
    first: date
    last: date
    alpha: float
    users: dict[str, int]
    sample_ratio_p_value: float
    comparisons: dict[str, ArmComparison]
    weeks: list[dict[str, Any]]
    transitions: dict[str, list[list[int]]]
    problems: list[str]
    notes: list[str]


def enrol_users(activity: UserActivity, experiment: Experiment, last_day: date) -> tuple[pl.DataFrame, bool]:
    """Return the users of `experiment` up to `last_day` (`user_id`, `entered`, `arm`), and whether the log names arms.

    A user enters on the first day in `activity` with a page logged under the experiment or, in a log without arms, with
    any event. All their later activity counts for the arm assigned by their hash (intention to treat), so that churn
    caused by an arm is measured.
    """
    labels = [experiment.format_arm_label(arm) for arm in experiment.arms]
    served_rows = activity.arms.filter(
        pl.col(Column.ARM).is_in(labels), pl.col(Column.DAY).is_between(experiment.start, last_day)
    )
    active_rows = (
        served_rows
        if len(served_rows)
        else activity.days.filter(pl.col(Column.DAY).is_between(experiment.start, last_day))
    )
    users = active_rows.group_by(Column.USER_ID).agg(entered=pl.col(Column.DAY).min()).sort(Column.USER_ID)
    arms = pl.Series([experiment.assign_arm(user).name for user in users[Column.USER_ID]], dtype=pl.String)
    return users.with_columns(arm=arms), len(served_rows) > 0


def count_users(users: pl.DataFrame, experiment: Experiment) -> tuple[dict[str, int], float]:
    """Return the number of `users` in each arm of `experiment`, and the p-value of the sample ratio test."""
    counts = {arm.name: int((users[Column.ARM] == arm.name).sum()) for arm in experiment.arms}
    return counts, validity.compute_sample_ratio_p_value(list(counts.values()), [arm.share for arm in experiment.arms])


def estimate_effect(terms: pl.DataFrame, treated: np.ndarray, alpha: float) -> TreatmentEffect:
    """Return the effect on one metric at the latest look. `terms`, `treated` and `alpha` are as in `compare_arms`."""
    look_count = min(terms.select(pl.col("look").max()).item() + 1, sequential.MAX_LOOKS)
    control, treatment, _, margin = (
        values[-1] for values in sequential.compare_arms(terms, treated, look_count, alpha)
    )
    if np.isnan(control):
        return TreatmentEffect()
    if np.isinf(margin):
        return TreatmentEffect(control=control, treatment=treatment)
    low, high = treatment - control - margin, treatment - control + margin
    finding: Any = "higher" if low > 0 else "lower" if high < 0 else "no clear difference"
    return TreatmentEffect(control=control, treatment=treatment, low=low, high=high, finding=finding)


def analyse_experiment(
    log: EventLog, experiment: Experiment, settings: ExperimentSettings, retention_days: int, topics: pl.DataFrame
) -> ExperimentAnalysis:
    """Analyse `experiment` from the events in `log`, with `settings` and a retention horizon of `retention_days`.

    `topics` has `item_id` and `topic`, and is the same for all arms.
    """
    start, last_log_day = experiment.start, log.get_days()[-1]
    if last_log_day < start:
        raise UsageError(
            f"{experiment.name} began on {start} and the log ends on {last_log_day}. `morrow run` adds days."
        )
    first_day = start + timedelta(settings.skip_days)
    last_day = min(experiment.end or last_log_day, last_log_day, first_day + timedelta(sequential.MAX_LOOKS - 1))
    # Retention horizons continue to end after the experiment has stopped.
    label_cutoff = min(last_day + timedelta(retention_days), last_log_day)
    activity = read_activity(
        log, start - timedelta(max(settings.before_days, long_term.LEVEL_WINDOW_DAYS)), label_cutoff
    )
    users, has_logged_arms = enrol_users(activity, experiment, last_day)
    counts, ratio_p_value = count_users(users, experiment)

    problems, notes, comparisons = [], [], {}
    if ratio_p_value < validity.VALIDITY_ALPHA:
        problems.append(f"The arms' numbers of users do not fit their shares (p = {ratio_p_value:.2g}).")
    control, *treatments = experiment.arms
    for arm in treatments:
        pair_users = users.filter(pl.col(Column.ARM).is_in([control.name, arm.name]))
        treated = (pair_users[Column.ARM] == arm.name).to_numpy()
        terms = compute_metric_terms(activity, pair_users, first_day, last_day, label_cutoff, retention_days)
        effects = {
            name: estimate_effect(table, treated, settings.alpha / len(treatments)) for name, table in terms.items()
        }
        aa_test = validity.run_aa_test(activity, pair_users, treated, start, settings.before_days, retention_days)
        comparisons[arm.name] = ArmComparison(effects=effects, before=aa_test)
        if (
            aa_test
            and min(aa_test.ks_p_value, min(aa_test.p_values.values()) * len(aa_test.p_values))
            <= validity.VALIDITY_ALPHA
        ):
            problems.append(f"{arm.name} and {control.name} already differed before the experiment.")

    if not has_logged_arms:
        notes.append("The log names no arm of this experiment, so all active users are split by the hash alone.")
    if last_day < first_day:
        notes.append(f"The first {settings.skip_days} days are left out as novelty, so results begin with {first_day}.")
    elif missing_metrics := [
        name
        for name in EXPERIMENT_METRICS
        if all(name not in comparison.effects for comparison in comparisons.values())
    ]:
        notes.append(
            f"The log cannot give {', '.join(missing_metrics)}: a column is missing, or no outcome has closed yet."
        )
    has_level_history = (last_day - start).days + 1 >= long_term.LEVEL_WINDOW_DAYS and (
        start - log.get_days()[0]
    ).days >= long_term.LEVEL_WINDOW_DAYS
    if not has_level_history:
        notes.append(
            f"Activity levels need {long_term.LEVEL_WINDOW_DAYS} days before the experiment and as many within it."
        )
    return ExperimentAnalysis(
        experiment=experiment,
        simulated=activity.items[Column.ITEM_ID].str.starts_with(ITEM_PREFIX).all() and len(activity.items) > 0,
        first=first_day,
        last=last_day,
        alpha=settings.alpha,
        users=counts,
        sample_ratio_p_value=ratio_p_value,
        comparisons=comparisons,
        weeks=long_term.compute_weekly_topics(activity, users, topics, start, last_day).to_dicts(),
        transitions={
            name: long_term.count_level_transitions(
                activity, users.filter(arm=name)[Column.USER_ID], start, last_day
            ).tolist()
            for name in (counts if has_level_history else ())
        },
        problems=problems,
        notes=notes,
    )


def detect_holdback_regression(log: EventLog, holdback: Experiment, day: date, alpha: float) -> str | None:
    """Return a message if, by the end of `day`, the second arm of `holdback` converts worse than its first, else None.

    The events come from `log`. `alpha` is the significance level over all daily looks.
    """
    if Column.ARM not in log.get_columns():
        return None
    # The holdback's dates are in UTC and the log's may not be. Widen the period; the logged arms identify its users.
    holdback = holdback.model_copy(update={"start": holdback.start - timedelta(1)})
    last_day = min(day, (holdback.end or day) + timedelta(1))
    activity = read_activity(log, holdback.start, last_day)
    users, has_logged_arms = enrol_users(activity, holdback, last_day)
    counts, ratio_p_value = count_users(users, holdback)
    if not has_logged_arms or ratio_p_value < validity.VALIDITY_ALPHA:
        return None
    terms = compute_metric_terms(activity, users, holdback.start, last_day, last_day, 1)
    if "conversion" not in terms:
        return None
    control, champion = holdback.arms
    result = estimate_effect(terms["conversion"], (users[Column.ARM] == champion.name).to_numpy(), alpha)
    if result.finding != "lower":
        return None
    return (
        f"By {last_day}, its {counts[champion.name]:,} users placed {result.treatment:.3f} orders a session, "
        f"against {result.control:.3f} for the {counts[control.name]:,} held back on version {control.version}: "
        f"{result}, with {1 - alpha:.0%} confidence over all daily looks."
    )
