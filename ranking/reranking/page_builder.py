"""From one user's candidates and their features to a page in reading order."""

from collections.abc import Mapping

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ...events.columns import Column
from ...features.context_encoder import SINGLE_SOURCE
from ...features.groups.base import Indices
from ...features.matrix import FeatureMatrix
from ..day import RankingDay
from ..engine import CandidateBatch, QueryEngine
from ..query import Query
from ..scoring.scalarization import Predictions, RankingWeights, scalarize_predictions
from ..version import Version
from .carousels import BUILTIN_CAROUSELS, CarouselContext, build_carousels
from .layout import SINGLE, lay_out_page
from .rules import is_above_floor
from .sampling import select_random_k

type CarouselItems = dict[str, tuple[Indices, pl.Series | None]]


def build_ranked_page(
    version: Version,
    engine: QueryEngine[RankingDay],
    batch: CandidateBatch,
    matrix: FeatureMatrix,
    context: pl.DataFrame,
    row_queries: Mapping[str, Query] | None,
    length: int,
) -> pl.DataFrame:
    """Return the page of at most `length` rows that `version` makes for the one request in `context`.

    `batch` and `matrix` are its single items, from `engine`. `row_queries` gives the candidates of each of the caller's
    carousels. Without them, the version's carousels are filled from `batch`.
    """
    predictions, item_ids = version.models.predict(matrix), [engine.get_item_ids(batch)]
    if row_queries is None:
        carousels = _fill_carousels(version, engine.day, batch, predictions)
    else:
        selections = {name: engine.select_candidates(query, batch.users) for name, query in row_queries.items()}
        carousels = {name: (candidates.item, ids) for name, (candidates, ids) in selections.items()}
    sizes = [len(item) for item, _ in carousels.values()]
    group = np.repeat(np.arange(SINGLE, len(carousels)), [len(item_ids[0]), *sizes])
    if sum(sizes):
        # An item is predicted again for each carousel that offers it, since the source is a feature.
        item = np.concatenate([item for item, _ in carousels.values()])
        context = context[[0] * len(carousels)].hstack([pl.Series(Column.SOURCE, list(carousels))])
        candidates = engine.day.build_candidates(np.zeros_like(item), item, context, group[len(item_ids[0]) :])
        in_carousels = version.models.predict(engine.build_features(batch.users, candidates))
        predictions = {name: np.append(values, in_carousels[name]) for name, values in predictions.items()}
        item_ids += [engine.day.snapshot.items.decode(item) if ids is None else ids for item, ids in carousels.values()]

    ids = pl.concat(item_ids)
    kept = np.flatnonzero(is_above_floor(predictions["conversion"], group * 0, version.settings.conversion_floor))
    kept_predictions = {name: values[kept] for name, values in predictions.items()}
    layout = lay_out_page(group[kept], ids.rank("dense").to_numpy()[kept], kept_predictions, version.weights, length)
    index = kept[layout.candidate_index]
    source = pl.Series([SINGLE_SOURCE, *carousels])[group[index] - SINGLE]
    positions = {Column.ROW: layout.row, Column.SLOT: layout.slot, Column.SOURCE: source, Column.ITEM_ID: ids[index]}
    scores = _select_scores(predictions, version.weights, index)
    return pl.DataFrame(positions | scores | {Column.PROPENSITY: np.ones(len(index))})


def build_random_page(
    version: Version,
    engine: QueryEngine[RankingDay],
    batch: CandidateBatch,
    matrix: FeatureMatrix,
    length: int,
    seed: int,
) -> pl.DataFrame:
    """Return `length` single items of `batch` in uniformly random order under `seed`.

    `engine` yielded `batch` with the features `matrix`, and `version` gives the predictions.
    """
    index, rank, propensity = select_random_k(batch.candidates.user, length, seed)
    source = pl.Series([SINGLE_SOURCE] * len(index), dtype=pl.String)
    positions = {
        Column.ROW: rank - 1,
        Column.SLOT: rank * 0,
        Column.SOURCE: source,
        Column.ITEM_ID: engine.get_item_ids(batch, index),
    }
    sampling = {Column.PROPENSITY: propensity, Column.CANDIDATES: np.full(len(index), len(batch.candidates.item))}
    return pl.DataFrame(positions | _select_scores(version.models.predict(matrix), version.weights, index) | sampling)


def _fill_carousels(
    version: Version, day: RankingDay, batch: CandidateBatch, predictions: Predictions
) -> CarouselItems:
    best_first = np.argsort(-scalarize_predictions(predictions, version.weights), kind="stable")
    is_ordered_before = batch.users.is_ordered_before(batch.candidates)
    context = CarouselContext(day, batch.candidates.item[best_first], is_ordered_before[best_first])
    carousels = build_carousels(version.settings.rows, version.plugins.extend(BUILTIN_CAROUSELS), context)
    return {name: (item[item < len(day.snapshot.items)], None) for name, item in carousels.items()}


def _select_scores(predictions: Predictions, weights: RankingWeights, index: NDArray) -> dict[str, NDArray]:
    scores = {Column.SCORE: scalarize_predictions(predictions, weights), **predictions}
    return {name: values[index] for name, values in scores.items()}
