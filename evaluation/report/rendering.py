"""Render the report's template."""

import json
import math
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

import polars as pl
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ...events.validation.report import ValidationReport
from ...ranking.scoring.feature_importance import compute_split_gains
from ...ranking.scoring.objectives import get_metric_name
from ...ranking.scoring.scalarization import RankingWeights
from ...workspace.records import Decision as HumanDecision
from ...workspace.records import VersionMetadata
from ...workspace.version_status import VERDICT_DESCRIPTIONS, get_version_status
from ..gate.results import GateResult
from ..metrics.jackknife import Estimate
from ..metrics.results import EvaluationResult, compute_bounds
from . import plots

PLOTTED_DAYS = 60
# The models in summary.json that predict conversion. Every other one is a side objective.
CONVERSION_MODELS = {"conversion", "visit_size"}


def render_report(
    metadata: VersionMetadata,
    version_directory: Path,
    versions: Sequence[VersionMetadata],
    decisions: list[HumanDecision],
    champion_version: int | None,
) -> str:
    """Return the HTML report on the version that `metadata` describes, whose files are in `version_directory`.

    The earlier ones among `versions` give the plot of AUC by day. The ledger's `decisions` and `champion_version` give
    the version's status.
    """
    evaluation = EvaluationResult.model_validate(metadata.reports["evidence"])
    recent = (version for version in versions if timedelta(0) < metadata.date - version.date < timedelta(PLOTTED_DAYS))
    days = [
        version.model_dump(exclude={"reports"})
        for version in {entry.date: entry for entry in (*recent, metadata)}.values()
    ]
    frontiers = pl.read_parquet(version_directory / "weights" / "frontiers.parquet", glob=False)
    # The stored summary names the objectives, so the report does not execute the version's plug-ins.
    summary = json.loads((version_directory / "objectives" / "summary.json").read_bytes())
    side_objectives = sorted(summary["fits"].keys() - CONVERSION_MODELS)
    metrics = [get_metric_name(name, summary["fits"][name]["link"]) for name in side_objectives]
    importance = _read_feature_importance(version_directory, ["conversion", *side_objectives])
    figures = {
        "auc": plots.render_data_uri(plots.plot_auc_by_day, days, evaluation.simulated),
        "calibration": evaluation.calibration and plots.render_data_uri(plots.plot_calibration, evaluation.calibration),
        "frontiers": len(frontiers) and plots.render_data_uri(plots.plot_frontiers, frontiers),
        "drift": evaluation.drift and plots.render_data_uri(plots.plot_drift, evaluation.drift),
        "importance": plots.render_data_uri(plots.plot_importance, importance),
    }
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters |= {
        "number": _format_number,
        "interval": _format_interval,
        "percent": _format_percent,
        "count": "{:,.0f}".format,
    }
    return environment.get_template("report.html").render(
        metadata=metadata,
        evaluation=evaluation,
        gate=GateResult.model_validate(metadata.reports["gate"]),
        validation=ValidationReport.model_validate(metadata.reports["checks"]),
        correction=metadata.reports["policy"]["correction"],
        weights=RankingWeights.load(version_directory / "weights"),
        disabled_objectives=summary["off"],
        figures=figures,
        decisions=[decision for decision in decisions if decision.version == metadata.version],
        version_status=get_version_status(metadata, decisions, champion_version, versions),
        champion_version=champion_version,
        verdict_description=VERDICT_DESCRIPTIONS[metadata.verdict],
        objective_metrics={_format_metric_label(metric): metric for metric in metrics},
    )


def _read_feature_importance(version_directory: Path, objectives: list[str]) -> pl.DataFrame:
    paths = (version_directory / "objectives" / f"{name}.txt" for name in objectives)
    return pl.concat(
        compute_split_gains(path.read_text(encoding="utf-8")).with_columns(objective=pl.lit(path.stem))
        for path in paths
    )


def _format_metric_label(metric: str) -> str:
    name, _, statistic = metric.rpartition("_")
    return f"{name.replace('_', '-').capitalize()} {'AUC' if statistic == 'auc' else 'error (MAE)'}"


def _format_number(value: float, sign: str = "", magnitude: float = 0) -> str:
    return f"{value:{sign},.{2 if max(abs(value), magnitude) >= 10 else 4}f}" if math.isfinite(value) else ""


def _format_interval(estimate: Estimate, name: str, sign: str = "") -> str:
    if not estimate.is_defined:
        return ""
    bounds = compute_bounds(name, estimate, 0.025)
    return " to ".join(_format_number(bound, sign, max(map(abs, bounds))) for bound in bounds)


def _format_percent(fraction: float, sign: str = "") -> str:
    return f"{fraction:{sign}.1%}"
