"""The `evaluate` stage: load the versions, evaluate them, check the challenger's MLflow package and save the result."""

import json
import tempfile
import traceback
from datetime import date
from pathlib import Path

import numpy as np
import polars as pl

from ...events.columns import Column
from ...events.dates import from_day_number
from ...events.log import EventLog
from ...features.offline.store import OfflineStore
from ...ranking.packaging.export import export_mlflow_model, load_mlflow_model
from ...ranking.recommender import Recommender
from ...ranking.version import Version
from ..gate.settings import GateSettings
from ..metrics.predictions import CHAMPION
from ..metrics.results import FAILED_CHAMPION_FIGURE, EvaluationResult
from .evaluate import evaluate_version

PACKAGE_CHECK_USER_COUNT = 20


def write_evaluation(
    log: EventLog,
    aggregates_directory: Path,
    challenger_directory: Path,
    champion_directory: Path | None,
    day: date,
    settings: GateSettings,
    seed: int,
    output_directory: Path,
    metrics_path: Path,
) -> EvaluationResult:
    """Evaluate a version on the holdout `day`, write the result and return it.

    Args:
        log: The event log.
        aggregates_directory: The offline store's daily aggregates.
        challenger_directory: The files of the version to evaluate.
        champion_directory: The files of the champion, or None if there is none.
        day: The holdout day. UsageError is raised if either version was trained on it.
        settings: The limits on the sampled users and impressions.
        seed: The seed for sampling users and rows.
        output_directory: Receives evidence.json.
        metrics_path: Receives the flat metrics as JSON.
    """
    challenger = Version.load(challenger_directory)
    store = OfflineStore(log, aggregates_directory, day)
    users = store.users.head(PACKAGE_CHECK_USER_COUNT)
    champion, absent = _load_champion(champion_directory, store, users) if champion_directory else (None, {})
    evaluation = evaluate_version(log, store, challenger, champion, settings, seed)
    figures, errors = _check_package(challenger_directory, Recommender(challenger, store), users)
    evaluation = evaluation.model_copy(
        update={
            "figures": evaluation.figures | figures | ({FAILED_CHAMPION_FIGURE: 1.0} if absent else {}),
            "unsound": evaluation.unsound | errors,
            "absent": evaluation.absent | absent,
        }
    )

    evaluation.save(output_directory)
    metrics_path.parent.mkdir(parents=True, exist_ok=True)
    metrics_path.write_text(json.dumps(evaluation.get_metrics(), indent=1) + "\n", encoding="utf-8")
    return evaluation


def _load_champion(directory: Path, store: OfflineStore, users: pl.Series) -> tuple[Version | None, dict[str, str]]:
    """Return the version in `directory` or, if it cannot rank for `users`, None and an entry for `absent`.

    Such a champion cannot serve either, so it must not block its replacement.
    """
    try:
        champion = Version.load(directory)
        if champion.day <= from_day_number(store.global_snapshot.day):
            Recommender(champion, store).recommend(users)
    except OSError, MemoryError:  # A retry may succeed.
        raise
    except Exception as error:
        traceback.print_exc()
        return None, {CHAMPION: f"The champion raised {type(error).__name__}, so there was nothing to compare it with."}
    return champion, {}


def _check_package(
    challenger_directory: Path, recommender: Recommender, users: pl.Series
) -> tuple[dict[str, float], dict[str, str]]:
    """Package the challenger as the registry does, load it through MLflow, and compare its full lists for `users`.

    Return the entries for `EvaluationResult.figures` and for `EvaluationResult.unsound`.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        package_directory = Path(temporary_directory) / "model"
        try:
            export_mlflow_model(challenger_directory, package_directory)
            actual = Recommender(load_mlflow_model(package_directory), recommender.store).recommend(users)
        except Exception as error:  # Any failure to load the package is the check's result.
            return {}, {"package": f"The packaged model does not load: {type(error).__name__}: {error}"}
    expected, keys = recommender.recommend(users), (Column.USER_ID, Column.ITEM_ID, Column.RANK)
    if actual.columns != expected.columns or not actual.select(keys).equals(expected.select(keys)):
        return {}, {"package": "The packaged model's lists differ from those of the evaluated model."}
    differences = (actual.drop(keys) - expected.drop(keys)).to_numpy()
    return {"package_difference": float(np.abs(differences).max(initial=0))}, {}
