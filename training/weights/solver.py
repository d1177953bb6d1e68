"""The `weights` stage: solve for the weights of MOHR's score, given a conversion budget.

The paper's appendix maximises conversion subject to a lower bound on each other objective. That is a linear programme
over assignments of items to users and positions, and the weights are its dual variables. For fixed weights the optimal
assignment is a sort, so the dual is solved here by bisection on sorted lists, and the primal solution is never
materialised.
"""

from collections.abc import Callable, Mapping

import numpy as np
import polars as pl

from ...events.columns import Column
from ...ranking.reranking.rules import is_above_floor
from ...ranking.scoring.scalarization import PAPER_SCROLL_FACTORS, RankingWeights, compute_contribution
from ...ranking.settings import RankingSettings

LIST_LENGTH = 50
# An objective gets no weight if even its own best ranking improves it by less than this fraction.
MIN_GAIN = 0.001
# Each frontier's weights, as marginal rates: relative conversion lost per relative gain in the objective.
FRONTIER_RATES = (0.0, *np.geomspace(0.01, 100, 17).tolist())
FRONTIER_SCHEMA = pl.Schema(
    {"objective": pl.String, "weight": pl.Float64, "conversion": pl.Float64, "value": pl.Float64, "chosen": pl.Boolean}
)


class TuningLists:
    """The candidate lists in `tuning`, evaluated under any weights. Rank n of the first 50 has the discount 1/n.

    `tuning` has `request`, `item_id` and the predicted objectives. `floor` is `ranking.conversion_floor`.
    """

    def __init__(self, tuning: pl.DataFrame, floor: float = 0.0) -> None:
        tuning = tuning.sort("request", Column.ITEM_ID).with_columns(pl.col("request").rle_id())
        tuning = tuning.filter(is_above_floor(tuning["conversion"].to_numpy(), tuning["request"].to_numpy(), floor))
        self.objectives = [name for name in tuning.columns if name not in ("request", Column.ITEM_ID, "conversion")]
        predictions = {name: tuning[name].to_numpy().astype(np.float64) for name in ("conversion", *self.objectives)}
        self.mean_basket = 1.0
        if "basket_value" in predictions and (revenue := predictions["conversion"] @ predictions["basket_value"]) > 0:
            self.mean_basket = float(revenue / predictions["conversion"].sum())

        request = tuning["request"].to_numpy()
        index = np.arange(len(request)) - np.searchsorted(request, request)
        shape = (request.max(initial=0) + 1, index.max(initial=0) + 1)
        self._padding = np.full(shape, np.inf)
        self._padding[request, index] = 0
        self._terms = {name: np.zeros(shape) for name in predictions}
        for name, term in self._terms.items():
            term[request, index] = compute_contribution(name, predictions, self.mean_basket)
        self._rank_discounts = 1 / np.arange(1, min(shape[1], LIST_LENGTH) + 1)
        self.baseline_totals = self.compute_totals({})

    def compute_totals(self, lambdas: Mapping[str, float]) -> dict[str, float]:
        """Return each objective's discounted total when every list is sorted by the score under `lambdas`."""
        key = self._padding - self._terms["conversion"]
        for name, weight in lambdas.items():
            key -= weight * self._terms[name]
        top = np.argsort(key, axis=1)[:, :LIST_LENGTH]
        return {
            name: float(np.take_along_axis(term, top, axis=1).sum(axis=0) @ self._rank_discounts)
            for name, term in self._terms.items()
        }

    def compute_relative_totals(self, lambdas: Mapping[str, float]) -> dict[str, float]:
        """Return the totals under `lambdas`, divided by those of ranking by conversion alone."""
        totals = self.compute_totals(lambdas)
        return {
            name: totals[name] / baseline if baseline > 0 else 1.0 for name, baseline in self.baseline_totals.items()
        }

    def compute_conversion_cost(self, lambdas: Mapping[str, float]) -> float:
        """Return the fraction of conversion lost under `lambdas`."""
        return 1 - self.compute_relative_totals(lambdas)["conversion"]

    def compute_parity_weight(self, objective: str) -> float:
        """Return the weight at which 1% of `objective` scores the same as 1% of conversion."""
        return (
            self.baseline_totals["conversion"] / self.baseline_totals[objective]
            if self.baseline_totals[objective] > 0
            else 0.0
        )


def solve_weights(lists: TuningLists, budget: float, priorities: Mapping[str, float]) -> dict[str, float]:
    """Return weights that together lose at most the fraction `budget` of conversion on `lists`.

    Each objective's weight is first solved alone for its share of the budget, in proportion to `priorities` (equal if
    empty). The weights are then scaled together until the whole budget is used. An objective that barely conflicts with
    conversion cannot use its share at any weight, so a weight is capped at (1 + the budget in per cent) times the
    parity weight, and the remainder goes to the other objectives.
    """
    lambdas = dict.fromkeys(lists.objectives, 0.0)
    limits = {name: (1 + 100 * budget) * lists.compute_parity_weight(name) for name in lists.objectives}
    active_priorities = {name: priorities.get(name, 0.0) if priorities else 1.0 for name in lists.objectives}
    active_priorities = {
        name: priority for name, priority in active_priorities.items() if priority and _can_improve(lists, name)
    }
    if not budget or not active_priorities:
        return lambdas

    def solve_single_weight(name: str) -> float:
        budget_share = budget * active_priorities[name] / sum(active_priorities.values())
        return _find_max_feasible(
            lambda weight: lists.compute_conversion_cost({name: weight}) <= budget_share, limits[name]
        )

    single_weights = {name: solve_single_weight(name) for name in active_priorities}

    def scale_weights(scale: float) -> dict[str, float]:
        return {name: min(scale * weight, limits[name]) for name, weight in single_weights.items()}

    return lambdas | scale_weights(
        _find_max_feasible(lambda scale: lists.compute_conversion_cost(scale_weights(scale)) <= budget, 16.0)
    )


def _can_improve(lists: TuningLists, objective: str) -> bool:
    return (
        lists.compute_relative_totals({objective: FRONTIER_RATES[-1] * lists.compute_parity_weight(objective)})[
            objective
        ]
        >= 1 + MIN_GAIN
    )


def _find_max_feasible(is_feasible: Callable[[float], bool], limit: float) -> float:
    """Return the largest feasible value up to `limit`, to one part in 4,000, or 0 if `limit * 1e-7` is infeasible."""
    if is_feasible(limit):
        return limit
    low, high, best = limit * 1e-7, limit, 0.0
    for _ in range(16):
        middle = (low * high) ** 0.5
        if is_feasible(middle):
            low = best = middle
        else:
            high = middle
    return best


def compute_frontiers(lists: TuningLists, lambdas: Mapping[str, float]) -> pl.DataFrame:
    """Return each objective's trade-off with conversion on `lists` as its weight grows, and the point of `lambdas`."""
    chosen = lists.compute_relative_totals(lambdas)
    points = []
    for name in lists.objectives:
        for rate in FRONTIER_RATES:
            relative_totals = lists.compute_relative_totals({name: rate * lists.compute_parity_weight(name)})
            points.append(
                (
                    name,
                    rate * lists.compute_parity_weight(name),
                    relative_totals["conversion"],
                    relative_totals[name],
                    False,
                )
            )
        points.append((name, lambdas.get(name, 0.0), chosen["conversion"], chosen[name], True))
    return pl.DataFrame(points, FRONTIER_SCHEMA, orient="row")


def choose_weights(
    lists: TuningLists, settings: RankingSettings, scrolling_factors: tuple[float, ...] | None = None
) -> RankingWeights:
    """Return the fixed weights in `settings` for the enabled objectives, or else the weights solved on `lists`.

    `scrolling_factors` are the estimated ones, or None for the paper's.
    """
    if settings.weights is None:
        lambdas = solve_weights(lists, settings.conversion_budget, dict(settings.priorities.items()))
    else:
        lambdas = dict.fromkeys(lists.objectives, 0.0)
        lambdas |= {name: weight for name, weight in settings.weights.items() if name in lambdas}
    relative_totals = lists.compute_relative_totals(lambdas)
    return RankingWeights(
        lambdas=lambdas,
        mean_basket=lists.mean_basket,
        scrolling=scrolling_factors or PAPER_SCROLL_FACTORS,
        scrolling_estimated=scrolling_factors is not None,
        conversion_cost=1 - relative_totals["conversion"],
        gains={name: relative_totals[name] - 1 for name in lists.objectives},
    )
