"""The checks that a challenger must pass. With too little data they are inconclusive."""

import math

from ..metrics.results import compute_bounds
from .context import CheckResult, GateContext, build_unmeasured_result

# If a smaller share of the day's ordered items has sold before, the log is the cause of a low mAP, not the version.
MIN_REORDERED_SHARE = 0.1


def check_min_auc(context: GateContext, min_auc: float) -> CheckResult:
    """Pass if the lower bound of conversion AUC in `context` is above `min_auc`.

    The AUC is without positions, which would raise the AUC of an otherwise uninformative model.
    """
    auc = context.evaluation["conversion_auc_without_position"]
    if not context.evaluation.figures.get("orders"):
        return CheckResult(
            "inconclusive", f"No order on {context.evaluation.day} can be used to evaluate the challenger."
        )
    if not auc.is_defined:
        return build_unmeasured_result("Conversion AUC")
    lower_bound, _ = compute_bounds("conversion_auc", auc, context.adjusted_alpha)
    qualifier = "" if auc == context.evaluation["conversion_auc"] else " without positions"
    summary = f"Conversion AUC{qualifier} is {auc.value:.4f} and its lower bound {lower_bound:.4f}"
    if lower_bound > min_auc:
        return CheckResult("passed", f"{summary}, above {min_auc:g}.")
    return CheckResult(
        "inconclusive" if auc.value > min_auc else "rejected", f"{summary}, which is not above {min_auc:g}."
    )


def check_min_map(context: GateContext, min_map: float) -> CheckResult:
    """Pass if mAP@50 in `context` is above `min_map`.

    AUC on logged impressions can be high although the version's own lists contain nothing that is ordered.
    """
    value, figures = context.evaluation["map_at_50"].value, context.evaluation.figures
    if math.isnan(value):
        return build_unmeasured_result("mAP@50")
    if value > min_map:
        return CheckResult("passed", f"mAP@50 is {value:.4f}, above {min_map:g}.")
    summary = f"mAP@50 is {value:.4f}, which is not above {min_map:g}"
    item_count, reordered_count = figures.get("ordered_items", 0), figures.get("reordered_items", 0)
    if reordered_count < MIN_REORDERED_SHARE * item_count:
        return CheckResult(
            "inconclusive",
            f"{summary}: of the {item_count:,.0f} items ordered on {context.evaluation.day}, {reordered_count:,.0f} "
            "had sold on an earlier day. Either the item ids have changed, or items sell only once; in that case, "
            "map item_id to what repeats, such as a product or a model.",
        )
    return CheckResult("inconclusive", f"{summary}: the served lists miss what their users ordered.")


def check_non_inferiority(context: GateContext, margin: float) -> CheckResult:
    """Pass if conversion AUC in `context` is non-inferior to the champion's, within `margin`, in AUC."""
    if skipped := context.get_skipped_result("champion"):
        return skipped
    difference = context.evaluation["conversion_auc_gain"]
    if not difference.is_defined:
        skipped = context.skip_undefined_champion("conversion_auc", "Conversion AUC")
        return skipped or build_unmeasured_result("The difference from the champion's conversion AUC")
    summary = f"Conversion AUC differs by {difference.value:+.4f} from the champion's on the same rows"
    lower_bound, upper_bound = compute_bounds("conversion_auc_gain", difference, context.alpha)
    if upper_bound < -margin:
        return CheckResult("rejected", f"{summary}, at best {upper_bound:+.4f}: beyond the margin of {margin:g}.")
    summary += f", at worst {lower_bound:+.4f}"
    if lower_bound > -margin:
        return CheckResult("passed", f"{summary}: within the margin of {margin:g}.")
    return CheckResult("inconclusive", f"{summary}: a loss of {margin:g} cannot be ruled out.")
