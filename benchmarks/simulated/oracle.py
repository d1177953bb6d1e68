"""An upper bound on prediction accuracy: an oracle model that learns only the per-user parameters from the log."""

import numpy as np
from morrow.evaluation.simulator.behaviour import SimulatedDay
from morrow.evaluation.simulator.market import CUISINES, Market, compute_sigmoid

from .workspace import parse_indices


def build_design_matrix(
    market: Market, day: SimulatedDay, has_tried: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the user index, the design matrix row and the log-odds offset of each impression of `day` in `market`.

    The true log-odds are the offset plus the row's dot product with the user's parameters. `has_tried` is the market's
    user-by-cuisine mask at the start of `day`.
    """
    events, items = day.events, market.items
    user, item = parse_indices(events)
    cost = items.log_price[item] + 0.2 * (events["delivery_fee"] + events["busy_fee"]).to_numpy()
    cuisine = np.eye(len(CUISINES))[items.cuisine[item]] * has_tried[user]
    design_matrix = np.column_stack([np.ones(len(user)), -cost, items.latent_factors[item], cuisine])
    probability = day.truth["conversion"].to_numpy()
    return (
        user,
        design_matrix,
        np.log(probability / (1 - probability)) - (design_matrix * _get_user_parameters(market)[user]).sum(axis=1),
    )


def _get_user_parameters(market: Market) -> np.ndarray:
    users = market.users
    return np.column_stack([users.conversion_intercept, users.price_sensitivity, users.latent_factors, users.taste])


def predict_with_oracle(market: Market, days: list[tuple[SimulatedDay, np.ndarray]]) -> np.ndarray:
    """Return the oracle's order probabilities on the last of `days`, which pairs each day with its `has_tried` mask.

    The oracle is given `market`'s true formula, the latent item attributes, the masks, the examination probabilities
    and the population variance. It fits each user's 17 parameters to all earlier views, by Newton's method.
    """
    *earlier_days, (last_day, has_tried) = days
    views = [
        (SimulatedDay(*(table.filter(day.events["viewed"]) for table in day)), day_has_tried)
        for day, day_has_tried in earlier_days
    ]
    user, design_matrix, offset = map(
        np.concatenate, zip(*(build_design_matrix(market, *day) for day in views), strict=True)
    )
    ordered = np.concatenate([day.events["ordered"].to_numpy() for day, _ in views])
    true_parameters = _get_user_parameters(market)
    prior_mean = np.tile(true_parameters.mean(axis=0), (len(true_parameters), 1))
    prior_mean[:, -len(CUISINES) :] = true_parameters[:, -len(CUISINES) :][days[0][1]].mean()
    precision, fitted_parameters = 1 / true_parameters.var(axis=0), prior_mean.copy()
    order = np.argsort(user, kind="stable")
    for row_indices in np.split(order, np.flatnonzero(np.diff(user[order])) + 1):
        user_index, features = user[row_indices[0]], design_matrix[row_indices]
        for _ in range(6):
            probability = compute_sigmoid(offset[row_indices] + features @ fitted_parameters[user_index])
            gradient = features.T @ (ordered[row_indices] - probability) - precision * (
                fitted_parameters[user_index] - prior_mean[user_index]
            )
            fitted_parameters[user_index] += np.linalg.solve(
                features.T * (probability * (1 - probability)) @ features + np.diag(precision), gradient
            )
    user, design_matrix, offset = build_design_matrix(market, last_day, has_tried)
    return last_day.truth["reach"].to_numpy() * compute_sigmoid(
        offset + (design_matrix * fitted_parameters[user]).sum(axis=1)
    )
