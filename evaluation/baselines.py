"""The baselines of MOHR's appendix: LinUCB (C.2) and three alternative page layouts (C.3).

The layouts have the parameters and the result of `ranking.page.lay_out_page`. The conversion-only baseline is
`lay_out_page` with no lambdas.
"""

from collections.abc import Iterable

import numpy as np

from ..ranking.reranking.layout import SINGLE, PageLayout, lay_out_page
from ..ranking.scoring.scalarization import Predictions, RankingWeights, scalarize_predictions

FIXED_ROWS = (1, 7, 13)  # The appendix's positions 2, 8 and 14.


class LinUCB:
    """A ridge regression for each item, plus an upper confidence bonus (Li et al. 2010, algorithm 1).

    `items` is the item count and `features` the feature count.
    """

    def __init__(self, items: int, features: int) -> None:
        self._covariance = np.tile(np.eye(features), (items, 1, 1))
        self._response = np.zeros((items, features))

    def update(self, item: np.ndarray, features: np.ndarray, reward: np.ndarray) -> None:
        """Add observations: an `item` index, a row of `features` and a `reward` for each."""
        for item_index in np.unique(item):
            is_item = item == item_index
            self._covariance[item_index] += features[is_item].T @ features[is_item]
            self._response[item_index] += reward[is_item] @ features[is_item]

    def score(self, item: np.ndarray, features: np.ndarray, alpha: float) -> np.ndarray:
        """Return the appendix's equation 11 for each `item` index and row of `features`. `alpha` scales the bonus."""
        scaled = np.einsum("nij,nj->ni", np.linalg.inv(self._covariance)[item], features)
        return (scaled * self._response[item]).sum(axis=1) + alpha * np.sqrt((scaled * features).sum(axis=1))


def by_first_item(
    group: np.ndarray, item: np.ndarray, predictions: Predictions, weights: RankingWeights, length: int = 20
) -> PageLayout:
    """Lay out a page by dimension reduction: a row's score is its first item's, as if no user scrolled.

    `group`, `item` and `predictions` have one element per candidate. `weights` combines the predictions into a score,
    and `length` is the maximum row count.
    """
    no_scrolling = (1.0,) + (0.0,) * (len(weights.scrolling) - 1)
    return lay_out_page(group, item, predictions, weights.model_copy(update={"scrolling": no_scrolling}), length)


def at_fixed_rows(
    group: np.ndarray, item: np.ndarray, predictions: Predictions, weights: RankingWeights, length: int = 20
) -> PageLayout:
    """Lay out a page by the heuristic: the first carousels, by group index, at FIXED_ROWS among single items.

    `group`, `item`, `predictions`, `weights` and `length` are as in `by_first_item`.
    """
    group_by_row = dict(zip(FIXED_ROWS, np.unique(group[group != SINGLE]).tolist(), strict=False))
    return _fill_rows(
        (group_by_row.get(row, SINGLE) for row in range(length)),
        group,
        item,
        scalarize_predictions(predictions, weights),
        weights,
    )


def by_separate_rankers(
    group: np.ndarray, item: np.ndarray, predictions: Predictions, weights: RankingWeights, length: int = 20
) -> PageLayout:
    """Lay out a page by disjoined systems: rank carousels by their items' mean score, and single items separately.

    The appendix leaves the carousel count to a third model that it does not describe. Here, the carousels whose mean
    exceeds the score of the last single item that would fit on the page come first.

    `group`, `item`, `predictions`, `weights` and `length` are as in `by_first_item`.
    """
    score = scalarize_predictions(predictions, weights)
    mean_scores = {
        group_index: np.sort(score[group == group_index])[-len(weights.scrolling) :].mean()
        for group_index in np.unique(group[group != SINGLE]).tolist()
    }
    single_scores = np.sort(score[group == SINGLE])[-length:]
    threshold = single_scores[0] if len(single_scores) else -np.inf
    carousels = sorted(
        (group_index for group_index, mean in mean_scores.items() if mean > threshold),
        key=lambda group_index: -mean_scores[group_index],
    )
    return _fill_rows([*carousels, *[SINGLE] * length][:length], group, item, score, weights)


def _fill_rows(
    row_groups: Iterable[int], group: np.ndarray, item: np.ndarray, score: np.ndarray, weights: RankingWeights
) -> PageLayout:
    """Fill each row of `row_groups` with its group's highest-scoring items that are not yet on the page."""
    remaining, row = np.lexsort((item, -score)), 0
    assignments: list[tuple[int, int, int]] = []
    for group_index in row_groups:
        selected = remaining[group[remaining] == group_index][: 1 if group_index == SINGLE else len(weights.scrolling)]
        assignments += [(candidate, row, slot) for slot, candidate in enumerate(selected.tolist())]
        remaining = remaining[(item[remaining, None] != item[selected]).all(axis=1)]
        row += len(selected) > 0
    candidates, rows, slots = np.array(assignments, np.int32).reshape(-1, 3).T
    return PageLayout(candidates, rows, slots, score[candidates], score[candidates[slots == 0]][rows])
