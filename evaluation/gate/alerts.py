"""Alerts about the deployed champion and the data. They do not change the verdict."""

from collections.abc import Iterator
from statistics import fmean

from ..metrics.results import FAILED_CHAMPION_FIGURE
from .context import MIN_TRAILING_DAYS, GateContext, is_significantly_worse, subtract_trailing_mean
from .results import Alert

MAX_LISTED_FEATURES = 3


def collect_alerts(context: GateContext) -> list[Alert]:
    """Return the decay and drift alerts for `context`."""
    alerts = []
    if context.settings.decay is not None and (reasons := list(_iter_decay_reasons(context, context.settings.decay))):
        alerts.append(Alert(name="decay", message=f"The champion is decaying: {'; '.join(reasons)}."))
    if drifted := [drift.feature for drift in context.evaluation.drift if drift.has_drifted]:
        since, names = context.evaluation.drift_since, ", ".join(drifted[:MAX_LISTED_FEATURES])
        alerts.append(
            Alert(name="drift", message=f"Features that shifted since {since}: {len(drifted)}, led by {names}.")
        )
    return alerts


def _iter_decay_reasons(context: GateContext, tolerance: float) -> Iterator[str]:
    evaluation = context.evaluation
    if FAILED_CHAMPION_FIGURE in evaluation.figures:
        yield "it raises an error instead of ranking, whose traceback is in .morrow/logs/evaluate.log"
    if defect := context.champion_defect:
        yield f"it is {defect.kind}, as {defect.reason}"
    auc, difference = evaluation["champion_conversion_auc"], evaluation["conversion_auc_gain"]
    trailing_aucs = [
        entry["champion_conversion_auc"].value
        for entry in context.get_comparable_days()
        if entry["champion_conversion_auc"].is_defined
    ]
    if len(trailing_aucs) >= MIN_TRAILING_DAYS and is_significantly_worse(
        subtract_trailing_mean(auc, trailing_aucs), tolerance, context.adjusted_alpha
    ):
        yield f"its conversion AUC fell to {auc.value:.4f} from a mean of {fmean(trailing_aucs):.4f}"
    if difference.get_lower_bound(context.adjusted_alpha) > tolerance:
        yield f"a model trained today beats its conversion AUC by {difference.value:.4f}"
    for baseline in context.baselines:
        if is_significantly_worse(
            baseline_difference := evaluation[f"champion_conversion_auc_over_{baseline}"],
            tolerance,
            context.adjusted_alpha,
        ):
            yield (
                f"its conversion AUC is {-baseline_difference.value:.4f} "
                f"below the {baseline.replace('_', '-')} baseline's"
            )
