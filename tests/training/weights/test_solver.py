import numpy as np
import polars as pl
import pytest
from morrow.ranking.scoring.objectives import SIDE_OBJECTIVES
from morrow.ranking.scoring.scalarization import scalarize_predictions
from morrow.ranking.settings import RankingSettings
from morrow.training.weights.solver import TuningLists, choose_weights, compute_frontiers, solve_weights
from scipy.optimize import linprog


def generate_tuning_table(seed, request_count=60, item_count=80):
    rng, row_count = np.random.default_rng(seed), request_count * item_count
    return pl.DataFrame(
        {
            "request": np.repeat(np.arange(request_count) * 3 + 5, item_count),
            "item_id": np.tile(np.arange(item_count), request_count).astype(str),
            "conversion": rng.lognormal(-4, 0.6, row_count),
            "basket_value": rng.lognormal(3, 0.6, row_count),
            "retention": rng.uniform(0.1, 0.9, row_count),
            "service_quality": rng.uniform(0.3, 1, row_count),
            "exploration": rng.lognormal(-5, 0.7, row_count),
        }
    )


def build_linear_program(table, lists, request_count, item_count):
    """Return each total's coefficients and the equality constraints of the item-to-rank assignment problem."""
    conversion = table["conversion"].to_numpy()
    terms = {name: conversion * table[name].to_numpy() for name in lists.objectives} | {"conversion": conversion}
    if "basket_value" in terms:
        terms["basket_value"] /= lists.mean_basket
    if "exploration" in terms:
        terms["exploration"] = table["exploration"].to_numpy()
    totals = {name: np.outer(term, 1 / np.arange(1, item_count + 1)).ravel() for name, term in terms.items()}
    assignment_constraints = np.vstack(
        [np.kron(np.eye(item_count), np.ones(item_count)), np.kron(np.ones(item_count), np.eye(item_count))]
    )
    equalities = np.kron(np.eye(request_count), assignment_constraints)
    return totals, {"A_eq": equalities, "b_eq": np.ones(len(equalities))}


@pytest.mark.parametrize("objective", ["basket_value", "exploration"])
@pytest.mark.parametrize("seed", range(4))
def test_single_weight_matches_linear_program_dual(seed, objective):
    table = generate_tuning_table(seed, 12, 6).select("request", "item_id", "conversion", objective)
    lists = TuningLists(table)
    totals, equalities = build_linear_program(table, lists, 12, 6)
    max_conversion = -linprog(-totals["conversion"], **equalities).fun
    solution = linprog(-totals[objective], [-totals["conversion"]], [-0.99 * max_conversion], **equalities)
    assert solve_weights(lists, 0.01, {})[objective] == pytest.approx(-1 / solution.ineqlin.marginals[0], rel=1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_solution_is_pareto_optimal(seed):
    table = generate_tuning_table(seed, 12, 6)
    lists = TuningLists(table)
    totals, equalities = build_linear_program(table, lists, 12, 6)
    achieved = lists.compute_totals(solve_weights(lists, 0.03, {}))
    lower_bounds = [-totals[name] for name in SIDE_OBJECTIVES], [-achieved[name] for name in SIDE_OBJECTIVES]
    assert -linprog(-totals["conversion"], *lower_bounds, **equalities).fun == pytest.approx(
        achieved["conversion"], rel=1e-6
    )


@pytest.mark.parametrize("budget", [0.002, 0.01, 0.05])
def test_served_lists_cost_conversion_budget(budget):
    table = generate_tuning_table(0).sample(fraction=0.8, shuffle=True, seed=1)
    weights = choose_weights(TuningLists(table), RankingSettings(conversion_budget=budget))
    scored = table.with_columns(
        score=scalarize_predictions({name: table[name].to_numpy() for name in table.columns}, weights)
    )

    def compute_conversion(sort_column):
        ranked = scored.with_columns(rank=pl.col(sort_column).rank(descending=True).over("request")).filter(
            pl.col("rank") <= 50
        )
        return (ranked["conversion"] / ranked["rank"]).sum()

    cost = 1 - compute_conversion("score") / compute_conversion("conversion")
    assert 0.9 * budget < cost <= budget
    assert weights.conversion_cost == pytest.approx(cost)
    assert all(weight > 0 for weight in weights.lambdas.values())


def test_zero_budget_ranks_by_conversion_and_priorities_shift_weights():
    lists = TuningLists(generate_tuning_table(1))
    assert not any(solve_weights(lists, 0, {}).values())
    equal_priority = solve_weights(lists, 0.01, {"basket_value": 1, "exploration": 1})
    basket_priority = solve_weights(lists, 0.01, {"basket_value": 9, "exploration": 1})
    assert equal_priority["retention"] == 0
    assert basket_priority["basket_value"] > equal_priority["basket_value"]
    assert basket_priority["exploration"] < equal_priority["exploration"]


def test_uninformative_objectives_get_zero_weight_and_budget_is_reallocated():
    table = generate_tuning_table(2).with_columns(
        retention=0.97 + pl.col("retention") / 100, exploration=0.01, service_quality=0.0
    )
    weights = choose_weights(TuningLists(table), RankingSettings())
    assert [name for name, weight in weights.lambdas.items() if weight] == ["basket_value"]
    assert weights.conversion_cost == pytest.approx(0.01, rel=0.1)


def test_weak_objective_gets_bounded_weight():
    table = generate_tuning_table(2).select("request", "item_id", "conversion", retention=0.7 + pl.col("retention") / 3)
    assert 0 < solve_weights(TuningLists(table), 0.01, {})["retention"] < 2.5


def test_fixed_weights_skip_disabled_objectives():
    settings = RankingSettings(weights={"basket_value": 0.3, "retention": 2})
    assert choose_weights(TuningLists(generate_tuning_table(3).select(pl.nth(range(4)))), settings).lambdas == {
        "basket_value": 0.3
    }


def test_no_lists_give_no_weights():
    assert not any(choose_weights(TuningLists(generate_tuning_table(0).clear()), RankingSettings()).lambdas.values())


def test_frontiers_are_concave():
    for _, points in (
        compute_frontiers(TuningLists(generate_tuning_table(4)), {}).filter(~pl.col("chosen")).group_by("objective")
    ):
        points = points.unique("conversion").sort("weight")
        marginal_cost = -np.diff(points["conversion"]) / np.diff(points["value"])
        assert len(marginal_cost) > 5
        assert (marginal_cost > 0).all()
        assert (np.diff(marginal_cost) > 0).all()
