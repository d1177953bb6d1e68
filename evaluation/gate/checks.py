"""The gate's list of checks, built-in and plug-in, and their tolerances."""

import math
from collections.abc import Callable

from ...workspace.errors import UsageError
from ...workspace.plugin_loader import Plugins
from . import guardrails, required
from .context import CheckResult, GateCheck, GateContext
from .settings import GateSettings


class BuiltinCheck(GateCheck):
    """A check that calls `function`, and whose tolerance is the field `name` of `GateSettings`."""

    def __init__(self, name: str, function: Callable[[GateContext, float], CheckResult]) -> None:
        self.name, self._function = name, function
        self.tolerance = GateSettings.model_fields[name].default

    def run_check(self, context: GateContext, tolerance: float) -> CheckResult:
        """Return the result of `function` for `context` and `tolerance`."""
        return self._function(context, tolerance)


REQUIRED_CHECKS: tuple[GateCheck, ...] = (
    BuiltinCheck("conversion_margin", required.check_non_inferiority),
    BuiltinCheck("min_auc", required.check_min_auc),
    BuiltinCheck("min_map", required.check_min_map),
)
BUILTIN_CHECKS: tuple[GateCheck, ...] = (
    *REQUIRED_CHECKS,
    BuiltinCheck("baseline_auc", guardrails.check_baseline_auc),
    BuiltinCheck("baseline_lists", guardrails.check_baseline_lists),
    BuiltinCheck("served_auc", guardrails.check_served_auc),
    BuiltinCheck("request_auc", guardrails.check_request_auc),
    BuiltinCheck("calibration", guardrails.check_calibration),
    BuiltinCheck("log_loss", guardrails.check_log_loss),
    BuiltinCheck("retention", guardrails.check_retention),
    BuiltinCheck("service_quality", guardrails.check_service_quality),
    BuiltinCheck("basket_value", guardrails.check_basket_value),
    BuiltinCheck("list_accuracy", guardrails.check_list_accuracy),
    BuiltinCheck("trailing_auc", guardrails.check_trailing_auc),
    BuiltinCheck("serendipity", guardrails.check_serendipity),
    BuiltinCheck("diversity", guardrails.check_diversity),
    BuiltinCheck("exposure", guardrails.check_exposure),
    BuiltinCheck("slices", guardrails.check_slices),
    BuiltinCheck("replay", guardrails.check_replay),
    BuiltinCheck("package", guardrails.check_package),
)


def collect_checks(plugins: Plugins) -> dict[str, GateCheck]:
    """Return the built-in checks and then those of `plugins`, by name.

    Raise UsageError if a name is duplicated, or a default tolerance is not a non-negative number.
    """
    checks = plugins.extend(BUILTIN_CHECKS)
    for name, check in checks.items():
        if not (isinstance(check.tolerance, int | float) and 0 <= check.tolerance < math.inf):
            raise UsageError(f"The gate check {name!r} has tolerance={check.tolerance!r}. Use a number of at least 0.")
    return checks


def get_tolerance_setting(check: GateCheck, settings: GateSettings) -> tuple[str, float | None]:
    """Return the params.yaml key of the tolerance of `check`, and its value in `settings`: None if it is disabled."""
    if isinstance(check, BuiltinCheck):
        return f"gate.{check.name}", getattr(settings, check.name)
    return f"gate.checks.{check.name}", settings.checks.get(check.name, check.tolerance)


def validate_gate_settings(settings: GateSettings, plugins: Plugins) -> None:
    """Raise UsageError if `settings.checks` names a check that `plugins` lacks, or a check of `plugins` is invalid."""
    checks = collect_checks(plugins)
    plugin_names = [name for name, check in checks.items() if not isinstance(check, BuiltinCheck)]
    for name in settings.checks:
        if name not in checks:
            raise UsageError(
                f"gate.checks names {name!r}, which no plug-in defines. "
                f"The plug-in checks are: {', '.join(plugin_names) or 'none'}."
            )
        if name not in plugin_names:
            raise UsageError(f"gate.checks names {name!r}, which is a built-in check. Set gate.{name} instead.")
