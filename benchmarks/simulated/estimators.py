"""Compare the weight solver and the off-policy estimators with reference implementations."""

from pathlib import Path

import numpy as np
import polars as pl
from morrow.evaluation.offpolicy import estimate_reward
from morrow.training.weights.solver import TuningLists, solve_weights
from scipy import sparse
from scipy.optimize import linprog

from .summaries import print_table

# Item count, then the uniform policy's IPS, SNIPS and DR by Open Bandit Pipeline 0.5.7 (q = 0.002 + 0.0001 item_id).
OPEN_BANDIT_EXPECTED = {
    "all": (80, 0.00235964, 0.00233371, 0.00237704),
    "men": (34, 0.00300863, 0.00318942, 0.00322553),
    "women": (46, 0.00743758, 0.00237305, -0.00083174),
}


def check_open_bandit(data_directory: Path) -> None:
    """Assert that Morrow's estimates on the files in `data_directory` equal Open Bandit Pipeline's, and print them."""
    rows = []
    for name, (item_count, *expected) in OPEN_BANDIT_EXPECTED.items():
        log, reward_model = pl.read_csv(data_directory / f"bts-{name}.csv.gz"), 0.002 + 0.0001 * np.arange(item_count)
        weight = 1 / item_count / log["propensity_score"].to_numpy()
        result = estimate_reward(
            log["click"].to_numpy(),
            weight,
            q_logged=reward_model[log["item_id"]],
            q_target=np.full(len(log), reward_model.mean()),
        )
        actual = [estimate.value for estimate in (result.ips, result.snips, result.dr) if estimate]
        np.testing.assert_allclose(actual, expected, rtol=0, atol=5e-9)
        rows.append(
            [name, *(f"{value:.8f}" for value in actual), f"{result.effective_size:.0f}", result.inconclusive or ""]
        )
    headings = ["file", "IPS", "SNIPS", "DR", "effective size", "inconclusive"]
    print_table("Open Bandit: equal to Open Bandit Pipeline's to eight decimal places", headings, rows)


def compare_weight_with_lp(tuning: pl.DataFrame, request_count: int = 40, item_count: int = 12) -> dict[str, float]:
    """Return the basket value weight for a 1% conversion budget, by Morrow and from HiGHS's dual. They must agree.

    The problem is the top `item_count` items of `request_count` requests in `tuning`.
    """
    tuning = tuning.filter(pl.len().over("request") >= item_count).sort("request", "conversion", descending=True)
    tuning = tuning.group_by("request", maintain_order=True).head(item_count).head(request_count * item_count)
    lists = TuningLists(tuning.select("request", "item_id", "conversion", "basket_value"))
    probabilities, basket_values = (tuning[name].to_numpy().astype(float) for name in ("conversion", "basket_value"))
    conversion, bookings = (
        np.outer(term, 1 / np.arange(1, item_count + 1)).ravel()
        for term in (probabilities, probabilities * basket_values / lists.mean_basket)
    )
    # Assignment constraints: one rank per item, and one item per rank.
    constraints = np.vstack(
        [np.kron(np.eye(item_count), np.ones(item_count)), np.kron(np.ones(item_count), np.eye(item_count))]
    )
    constraints = sparse.kron(sparse.eye(len(tuning) // item_count), constraints)
    solution = linprog(
        -bookings,
        [-conversion],
        [-0.99 * lists.baseline_totals["conversion"]],
        constraints,
        np.ones(constraints.shape[0]),
    )
    # Under this budget, Morrow caps an objective's weight at twice its parity weight.
    expected = 1 / max(-solution.ineqlin.marginals[0], 0.5 / lists.compute_parity_weight("basket_value"))
    actual = solve_weights(lists, 0.01, {})["basket_value"]
    np.testing.assert_allclose(actual, expected, rtol=1e-3)
    return {"morrow": actual, "HiGHS": expected}
