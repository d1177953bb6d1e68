"""The `gate` section of params.yaml. Each check has a key, and null disables a guardrail."""

from pydantic import Field, NonNegativeFloat

from ...workspace.sections import SettingsSection

# The days of gate history that are read for trailing AUC and decay.
HISTORY_DAYS = 21


class GateSettings(SettingsSection):
    """The thresholds of the gate's checks and alerts, and the sample sizes of the evaluation."""

    confidence: float = Field(0.95, ge=0.6, le=0.9999, description="One-sided confidence of each check.")
    conversion_margin: float = Field(
        0.01, gt=0, le=0.5, description="Conversion AUC must be shown to be no further than this below the champion's."
    )
    min_auc: float = Field(0.5, ge=0.5, lt=1, description="The lower bound of conversion AUC must be above this.")
    min_map: float = Field(0.0005, ge=0, lt=1, description="mAP@50 of the served lists must be above this.")
    baseline_auc: float | None = Field(
        0.01, ge=0, le=1, description="Conversion AUC may be this far below the popular and own-history baselines'."
    )
    baseline_lists: float | None = Field(
        0.15, ge=0, le=1, description="Share by which mAP@50 may be below the same baselines'."
    )
    served_auc: float | None = Field(
        0.015, ge=0, le=1, description="Conversion AUC without positions may be this far below the champion's."
    )
    request_auc: float | None = Field(
        0.02, ge=0, le=1, description="AUC within requests may be this far below the champion's."
    )
    calibration: float | None = Field(
        0.25, ge=0, le=100, description="Share by which predicted orders may exceed real ones, or the reverse."
    )
    log_loss: float | None = Field(0.02, ge=0, le=100, description="Share by which log loss may exceed the champion's.")
    retention: float | None = Field(0.02, ge=0, le=1, description="Retention AUC may be this far below the champion's.")
    service_quality: float | None = Field(
        0.02, ge=0, le=1, description="Service-quality AUC may be this far below the champion's."
    )
    basket_value: float | None = Field(
        0.05, ge=0, le=100, description="Share by which the basket-value error may exceed the champion's."
    )
    list_accuracy: float | None = Field(
        0.05, ge=0, le=1, description="Share by which mAP@50 may be below the champion's."
    )
    trailing_auc: float | None = Field(
        0.01, ge=0, le=1, description="Share by which conversion AUC may be below its mean of the last 21 days."
    )
    serendipity: float | None = Field(
        0.2, ge=0, le=1, description="Share by which the lists' serendipity may be below the champion's."
    )
    diversity: float | None = Field(
        0.1, ge=0, le=1, description="Share by which the lists' diversity may be below the champion's."
    )
    exposure: float | None = Field(
        0.2, ge=0, le=1, description="Share by which the providers (or items) listed may be fewer than the champion's."
    )
    slices: float | None = Field(
        0.02, ge=0, le=1, description="AUC for new users, a city or a device may be this far below the champion's."
    )
    replay: float | None = Field(
        0.05, ge=0, le=1, description="Share by which replayed conversion may be below the champion's."
    )
    package: float | None = Field(
        1e-6, ge=0, le=1, description="Largest difference between the packaged model's scores and the evaluated ones."
    )
    serendipity_trade: float = Field(
        0.10, ge=0, le=1, description="Further share of mAP@50 that a significant gain in serendipity may cost."
    )
    decay: float | None = Field(
        0.02, ge=0, le=1, description="AUC that the live champion may lose before it raises an alert."
    )
    max_users: int = Field(
        2000, ge=10, description="Maximum buyers whose candidates and lists are evaluated; a sample."
    )
    max_impressions: int = Field(
        500_000, ge=1000, description="Maximum impressions evaluated; whole users are sampled."
    )
    checks: dict[str, NonNegativeFloat | None] = Field(
        {}, description="Tolerances of plug-in checks by name; null disables one. Others use their own default."
    )
