"""The `gate` stage: compute a verdict from an evaluation result."""

import math
from pathlib import Path

from ...workspace.errors import MorrowError
from ...workspace.plugin_loader import Plugins
from ...workspace.records import Verdict
from ..metrics.results import BASELINES, EvaluationResult
from .alerts import collect_alerts
from .champion import find_champion_defect
from .checks import REQUIRED_CHECKS, collect_checks, get_tolerance_setting
from .context import STATUS_SEVERITY_ORDER, CheckResult, GateCheck, GateContext
from .results import GateHistory, GateResult, NamedCheckResult
from .settings import GateSettings

HISTORY_METRICS = ("conversion_auc", "champion_conversion_auc")
NO_PLUGINS = Plugins()


def run_gate_checks(
    evaluation: EvaluationResult, history: GateHistory, settings: GateSettings, plugins: Plugins = NO_PLUGINS
) -> GateResult:
    """Run on `evaluation` each check that `settings` enables: the built-in ones, and then those of `plugins`.

    `history` holds the results of earlier days. A name in `settings.checks` that `plugins` lacks is ignored, since a
    version's snapshot may predate that check. Raise MorrowError if a check raises or returns an invalid result.
    """
    checks, alpha = collect_checks(plugins), 1 - settings.confidence
    adjusted_alpha = alpha / (len(checks) - len(REQUIRED_CHECKS))
    champion_defect = find_champion_defect(evaluation, adjusted_alpha)
    context = GateContext(evaluation, history, settings, BASELINES, alpha, adjusted_alpha, champion_defect)
    results = {name: _run_check(check, context) for name, check in checks.items()}

    statuses = {result.status for result in results.values()}
    verdict: Verdict = (
        "rejected" if "rejected" in statuses else "inconclusive" if "inconclusive" in statuses else "passed"
    )
    return GateResult(
        verdict=verdict,
        reasons=_select_reasons(verdict, results, evaluation),
        checks=[
            NamedCheckResult(name=name, status=status, reason=reason) for name, (status, reason) in results.items()
        ],
        alarms=collect_alerts(context),
        champion_date=evaluation.champion_day,
        basis=evaluation.basis,
        estimates={name: evaluation[name] for name in HISTORY_METRICS if evaluation[name].is_defined},
    )


def _run_check(check: GateCheck, context: GateContext) -> CheckResult:
    key, tolerance = get_tolerance_setting(check, context.settings)
    if tolerance is None:
        return CheckResult("skipped", f"{key} is null in params.yaml.")
    try:
        result = check.run_check(context, tolerance)
    except (Exception, SystemExit) as error:  # With sys.exit(0), the stage would succeed without a verdict.
        raise MorrowError(f"The gate check {check.name!r} raised {type(error).__name__}: {error}") from error
    if not (
        isinstance(result, CheckResult) and result.status in STATUS_SEVERITY_ORDER and isinstance(result.reason, str)
    ):
        raise MorrowError(
            f"The gate check {check.name!r} returned {result!r}. It must return CheckResult(status, reason), "
            f"where status is one of {', '.join(STATUS_SEVERITY_ORDER)} and reason is a string."
        )
    return result


def _select_reasons(verdict: Verdict, results: dict[str, CheckResult], evaluation: EvaluationResult) -> list[str]:
    if verdict == "passed":
        return [results[name].reason for name in ("conversion_margin", "min_auc")]
    # Lists that contain no ordered item explain the other results, so that reason is first under either verdict.
    has_low_map = results["min_map"].status != "passed" and math.isfinite(evaluation["map_at_50"].value)
    causes = [results["min_map"].reason] if has_low_map else []
    # If conversion AUC is undefined, the other checks' reasons are redundant.
    if verdict == "inconclusive" and not evaluation["conversion_auc"].is_defined:
        return [*causes, results["min_auc"].reason]
    return causes + [reason for status, reason in results.values() if status == verdict and reason not in causes]


def write_gate_result(
    challenger_directory: Path,
    evaluation_directory: Path,
    history_path: Path | None,
    settings: GateSettings,
    output_path: Path,
) -> GateResult:
    """Run the checks that `settings` enables, write the result to `output_path` and return it.

    The plug-in checks are those of the snapshot in the version `challenger_directory`. `evaluation_directory` holds
    evidence.json. `history_path` is a JSON `GateHistory`, or None if there is none.
    """
    history = GateHistory.model_validate_json(history_path.read_bytes()) if history_path else GateHistory()
    plugins = Plugins.load(challenger_directory / "objectives")
    result = run_gate_checks(EvaluationResult.load(evaluation_directory), history, settings, plugins)
    output_path.parent.mkdir(parents=True, exist_ok=True)
    output_path.write_text(result.model_dump_json(indent=1) + "\n", encoding="utf-8")
    return result
