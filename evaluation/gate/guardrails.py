"""The built-in checks that reject only on a significant regression.

Each is inconclusive on a loss that is not significant, but is at least MAX_LOSS_FACTOR times its tolerance.
"""

import math
from statistics import fmean

from .context import (
    MIN_TRAILING_DAYS,
    RELAXATION_FACTOR,
    STATUS_SEVERITY_ORDER,
    CheckResult,
    GateContext,
    build_unmeasured_result,
    classify_difference,
    describe_excessive_loss,
    is_excessive_loss,
    merge_check_results,
    subtract_trailing_mean,
)

# The challenger is rejected only if its absolute log calibration ratio exceeds the champion's by more than this.
CALIBRATION_MARGIN = 0.05


def check_baseline_auc(context: GateContext, tolerance: float) -> CheckResult:
    """Reject if conversion AUC in `context` is significantly more than `tolerance` below a baseline's."""
    return merge_check_results(
        _compare_with_baseline(context, "conversion_auc", "Conversion AUC", baseline, tolerance)
        for baseline in context.baselines
    )


def check_baseline_lists(context: GateContext, tolerance: float) -> CheckResult:
    """Reject if mAP@50 in `context` is significantly below a baseline's by more than the fraction `tolerance`."""
    return merge_check_results(
        _compare_with_baseline(
            context, "map_at_50", "mAP@50", baseline, tolerance * context.evaluation[f"{baseline}_map_at_50"].value
        )
        for baseline in context.baselines
    )


def _compare_with_baseline(context: GateContext, name: str, label: str, baseline: str, tolerance: float) -> CheckResult:
    difference, baseline_label = context.evaluation[f"{name}_over_{baseline}"], baseline.replace("_", "-")
    if not difference.is_defined or math.isnan(tolerance):
        return build_unmeasured_result(f"{label} against the {baseline_label} baseline")
    summary = f"{label} differs by {difference.value:+.4f} from the {baseline_label} baseline's"
    status = classify_difference(difference, tolerance, context.adjusted_alpha / len(context.baselines))
    if status == "rejected":
        return CheckResult(status, f"{summary}: significantly below it.")
    if status == "inconclusive":
        return CheckResult(status, f"{summary}: {describe_excessive_loss(f'{tolerance:.4f}', difference.users)}.")
    return CheckResult("passed", f"{summary}.")


def check_served_auc(context: GateContext, tolerance: float) -> CheckResult:
    """Reject if AUC without positions in `context` is significantly more than `tolerance` below the champion's.

    Position explains so much variance that AUC with positions barely changes if a model no longer discriminates between
    items.
    """
    return context.compare_with_champion(
        "conversion_auc_without_position", "AUC without positions", tolerance, relative=False, relaxable=False
    )


def check_request_auc(context: GateContext, tolerance: float) -> CheckResult:
    """Reject if AUC within requests in `context` is significantly more than `tolerance` below the champion's."""
    return context.compare_with_champion(
        "request_auc", "AUC within requests", tolerance, relative=False, relaxable=False
    )


def check_calibration(context: GateContext, tolerance: float) -> CheckResult:
    """Reject if predicted and observed orders in `context` differ significantly by more than the fraction `tolerance`.

    A holiday shifts every model's ratio, so the challenger is rejected only if the champion is better calibrated. Since
    a small day's order count is noisy, it is also rejected for a large shift from the champion, away from that count.

    A broken champion is ignored. An obsolete one means that the data has changed, which also shifts the ratio of a
    challenger that was trained mostly on earlier days, so `tolerance` is multiplied by RELAXATION_FACTOR.
    """
    if skipped := context.get_skipped_result("calibration"):
        return skipped
    defect = context.champion_defect
    tolerance *= RELAXATION_FACTOR if defect and defect.kind == "obsolete" else 1
    log_ratio, log_tolerance = context.evaluation["calibration_log_ratio"], math.log1p(tolerance)
    estimates = [log_ratio]
    summary = f"It predicted {math.exp(log_ratio.value):.2f} times the real orders"
    is_worse = True
    champion_log_ratio = context.evaluation["champion_calibration_log_ratio"].value
    has_reference = math.isfinite(champion_log_ratio) and not (defect and defect.kind == "broken")
    if has_reference and not context.get_skipped_result("champion", "champion_calibration"):
        estimates += [] if defect else [context.evaluation["calibration_log_ratio_gain"]]
        summary += f" (the {'obsolete ' if defect else ''}champion: {math.exp(champion_log_ratio):.2f})"
        is_worse = not abs(log_ratio.value) <= abs(champion_log_ratio) + CALIBRATION_MARGIN
    if not all(estimate.is_defined for estimate in estimates):
        return build_unmeasured_result("Calibration")
    alpha = context.adjusted_alpha / 2
    if is_worse and any(
        estimate.get_lower_bound(alpha) > log_tolerance or estimate.get_upper_bound(alpha) < -log_tolerance
        for estimate in estimates
    ):
        return CheckResult("rejected", f"{summary}: significantly more than {tolerance:.0%} out.")
    if is_worse and any(is_excessive_loss(math.expm1(abs(estimate.value)), tolerance) for estimate in estimates):
        return CheckResult(
            "inconclusive", f"{summary}: {describe_excessive_loss(f'{tolerance:.0%}', log_ratio.users)}."
        )
    return CheckResult("passed", f"{summary}.")


def check_log_loss(context: GateContext, tolerance: float) -> CheckResult:
    """Reject if log loss in `context` significantly exceeds the champion's by more than the fraction `tolerance`."""
    return context.get_skipped_result("calibration", "champion_calibration") or context.compare_with_champion(
        "log_loss", "Log loss", tolerance, relative=True, sign=-1
    )


def check_retention(context: GateContext, tolerance: float) -> CheckResult:
    """Reject if retention AUC in `context` is significantly more than `tolerance` below the champion's."""
    return _check_objective(context, "retention_auc", "Retention AUC", tolerance, relative=False)


def check_service_quality(context: GateContext, tolerance: float) -> CheckResult:
    """Reject if service-quality AUC in `context` is significantly more than `tolerance` below the champion's."""
    return _check_objective(context, "service_quality_auc", "Service-quality AUC", tolerance, relative=False)


def check_basket_value(context: GateContext, tolerance: float) -> CheckResult:
    """Reject if basket-value MAE in `context` significantly exceeds the champion's by over the fraction `tolerance`."""
    return _check_objective(context, "basket_value_mae", "Basket-value error", tolerance, relative=True, sign=-1)


def _check_objective(
    context: GateContext, name: str, label: str, tolerance: float, *, relative: bool, sign: int = 1
) -> CheckResult:
    """Compare the metric `name` with the champion's. An enabled objective's must be defined, even with no champion."""
    if not context.evaluation[name].is_defined:
        return context.get_skipped_result(name) or build_unmeasured_result(label)
    return context.get_skipped_result(name) or context.compare_with_champion(
        name, label, tolerance, relative=relative, sign=sign
    )


def check_list_accuracy(context: GateContext, tolerance: float) -> CheckResult:
    """Reject if mAP@50 in `context` is significantly below the champion's by more than the fraction `tolerance`.

    A significant increase in serendipity adds `gate.serendipity_trade` to the tolerance: Chen et al. (2021) traded 10%
    of mAP for serendipity and improved their online metrics. The share of the orders that came from the server's lists
    is added too: users order what they are shown, so on those orders no other list can match the one that was served.
    """
    figures = context.evaluation.figures
    differences = [context.evaluation[f"{prefix}serendipity_topic_gain"] for prefix in ("", "served_")]
    has_serendipity_gain = any(difference.get_lower_bound(context.alpha) > 0 for difference in differences)
    allowances = {
        "a gain in serendipity": context.settings.serendipity_trade * has_serendipity_gain,
        "the orders from Morrow's own lists": figures.get("served_order_lines", 0) / figures.get("order_lines", 1),
    }
    total_tolerance = tolerance + sum(allowances.values())
    status, reason = context.compare_with_champion(
        "map_at_50", "mAP@50", total_tolerance, relative=True, relaxable=False
    )
    notes = (f" That includes {allowance:.0%} for {cause}." for cause, allowance in allowances.items() if allowance)
    return CheckResult(status, reason + "".join(notes))


def check_trailing_auc(context: GateContext, tolerance: float) -> CheckResult:
    """Reject if the AUC in `context` is significantly below its trailing mean by more than the fraction `tolerance`."""
    trailing_aucs = [
        entry["conversion_auc"].value
        for entry in context.get_comparable_days()
        if entry["conversion_auc"].is_defined and not entry.gate.has_ranking_failure
    ]
    if len(trailing_aucs) < MIN_TRAILING_DAYS:
        return CheckResult(
            "skipped", f"It needs {MIN_TRAILING_DAYS} comparable earlier days; there are {len(trailing_aucs)}."
        )
    auc, trailing_mean = context.evaluation["conversion_auc"], fmean(trailing_aucs)
    if not auc.is_defined:
        return build_unmeasured_result("Conversion AUC")
    summary = (
        f"Conversion AUC differs by {auc.value / trailing_mean - 1:+.1%} "
        f"from its {len(trailing_aucs)}-day mean of {trailing_mean:.4f}"
    )
    difference = subtract_trailing_mean(auc, trailing_aucs)
    status = classify_difference(difference, tolerance * trailing_mean, context.adjusted_alpha)
    if status == "passed":
        return CheckResult("passed", f"{summary}.")
    if context.evaluation["conversion_auc_gain"].get_lower_bound(context.alpha) > 0:
        return CheckResult("passed", f"{summary}, but the champion fell further.")
    if status == "inconclusive":
        return CheckResult(status, f"{summary}: {describe_excessive_loss(f'{tolerance:.0%}', auc.users)}.")
    return CheckResult(status, f"{summary}: a significant fall.")


def check_serendipity(context: GateContext, tolerance: float) -> CheckResult:
    """Reject if serendipity in `context` is significantly below the champion's by over the fraction `tolerance`."""
    return context.compare_with_champion("served_serendipity_topic", "Serendipity", tolerance, relative=True)


def check_diversity(context: GateContext, tolerance: float) -> CheckResult:
    """Reject if diversity in `context` is significantly below the champion's by more than the fraction `tolerance`."""
    return context.compare_with_champion("served_diversity_topic", "Diversity", tolerance, relative=True)


def check_exposure(context: GateContext, tolerance: float) -> CheckResult:
    """Reject if exposure in `context` is significantly below the champion's by more than the fraction `tolerance`."""
    return context.compare_with_champion(
        "exposure", f"The share of {context.evaluation.exposure_of} listed", tolerance, relative=True
    )


def check_slices(context: GateContext, tolerance: float) -> CheckResult:
    """Reject if any slice's conversion AUC in `context` is significantly more than `tolerance` below the champion's.

    The slices share one guardrail's significance level (Bonferroni), so the false positive rate does not grow with
    their number.
    """
    if skipped := context.get_skipped_result("champion", "slices"):
        return skipped
    differences = context.evaluation.slices
    if not differences or not all(difference.is_defined for difference in differences.values()):
        skipped = context.skip_undefined_champion("conversion_auc", "Conversion AUC")
        return skipped or build_unmeasured_result("AUC by slice")
    statuses = {
        name: classify_difference(difference, tolerance, context.adjusted_alpha / len(differences))
        for name, difference in differences.items()
    }
    status = max(statuses.values(), key=STATUS_SEVERITY_ORDER.index)
    regressed = [name for name in differences if statuses[name] == status]
    details = "; ".join(f"{name} ({differences[name].value:+.4f})" for name in regressed)
    if status == "rejected":
        return CheckResult(status, f"Conversion AUC is significantly below the champion's for {details}.")
    if status == "inconclusive":
        cause = describe_excessive_loss(f"{tolerance:g}", sum(differences[name].users for name in regressed))
        return CheckResult(status, f"Conversion AUC is below the champion's for {details}: {cause}.")
    lowest = min(differences, key=lambda name: differences[name].value)
    return CheckResult(
        "passed",
        f"No slice shows significant harm. "
        f"The lowest of {len(differences)} is {lowest} ({differences[lowest].value:+.4f}).",
    )


def check_replay(context: GateContext, tolerance: float) -> CheckResult:
    """Reject if replayed conversion in `context` is significantly below the champion's beyond the fraction `tolerance`.

    The result is inconclusive if the logged propensities are invalid.
    """
    if error := context.evaluation.unsound.get("replay_conversion"):
        return CheckResult("inconclusive", error)
    return context.get_skipped_result("replay_conversion") or context.compare_with_champion(
        "replay_conversion", "Replayed conversion", tolerance, relative=True, relaxable=False
    )


def check_package(context: GateContext, tolerance: float) -> CheckResult:
    """Reject if the packaged model in `context` fails to load, or its scores differ by more than `tolerance`."""
    if error := context.evaluation.unsound.get("package"):
        return CheckResult("rejected", error)
    difference = context.evaluation.figures.get("package_difference", math.nan)
    if math.isnan(difference):
        return build_unmeasured_result("The packaged model's agreement")
    if difference > tolerance:
        return CheckResult(
            "rejected", f"The packaged model's scores differ from the evaluated ones by {difference:.2g}."
        )
    return CheckResult("passed", "The packaged model loads and returns the scores that were evaluated.")
