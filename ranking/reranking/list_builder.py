"""From a batch of candidates and their features to a table of ranked lists."""

import numpy as np
import polars as pl

from ...events.columns import Column
from ...features.matrix import FeatureMatrix
from ..day import RankingDay
from ..engine import CandidateBatch, QueryEngine
from ..scoring.models import POLICY_FEATURE
from ..scoring.scalarization import scalarize_predictions
from ..version import Version
from .rules import is_above_floor
from .sampling import derive_user_seed, select_random_k, select_top_k


def build_lists(
    version: Version,
    engine: QueryEngine[RankingDay],
    batch: CandidateBatch,
    matrix: FeatureMatrix,
    k: int,
    *,
    by_policy: bool,
    greedy: bool,
    seed: int | None,
) -> pl.DataFrame:
    """Return up to `k` items for each user of `batch`, which `engine` yielded with the features `matrix`.

    `version` scores them, or with `by_policy` its policy alone. `greedy` samples no item. With a `seed`, the lists are
    uniformly random.
    """
    settings, user_ids = version.settings, batch.users.user_ids
    predictions = version.models.predict(matrix)
    log_pi = matrix.get_column(POLICY_FEATURE).astype(np.float64)
    score = np.exp(log_pi) if by_policy else scalarize_predictions(predictions, version.weights)
    floor = 0 if by_policy or seed is not None else settings.conversion_floor
    kept = np.flatnonzero(is_above_floor(predictions["conversion"], batch.candidates.user, floor))
    user = batch.candidates.user[kept]
    if seed is None:
        seeds = [derive_user_seed(version.seed, engine.day.snapshot.day, user_id) for user_id in user_ids]
        selection = select_top_k(
            user, score[kept], log_pi[kept], k, k if greedy or by_policy else settings.greedy, seeds
        )
    else:
        selection = select_random_k(user, k, seed)
    index, listed_user = kept[selection.candidate_index], user[selection.candidate_index]
    columns = {
        Column.USER_ID: user_ids[listed_user],
        Column.ITEM_ID: engine.get_item_ids(batch, index),
        Column.RANK: selection.rank,
    }
    columns |= {name: values[index] for name, values in ({Column.SCORE: score} | predictions).items()}
    counts = {} if seed is None else {Column.CANDIDATES: np.bincount(user)[listed_user]}
    return pl.DataFrame(columns | {Column.PROPENSITY: selection.propensity} | counts)
