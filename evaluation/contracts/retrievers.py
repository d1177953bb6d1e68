"""The rules of a `Retriever`."""

import numpy as np
from numpy.typing import NDArray

from ...ranking.retrieval.base import Proposals, RetrievalFunction, Retriever
from .data import UNKNOWN_ID, ContractData
from .rules import check_rule, require_condition
from .states import RELOAD_ADVICE, check_fit, fit_with_unknown_item, reload_state

type ScoredItems = tuple[NDArray[np.integer], NDArray[np.floating]]


def check_retriever(retriever: Retriever, data: ContractData) -> None:
    """Raise AssertionError if `retriever` breaks a rule on `data`."""
    day, user_ids, (fitted, state) = data.day, data.user_ids, check_fit(retriever, data)
    mask = day.catalog.available[None]

    def propose_items(function: RetrievalFunction, ids: list[str], masks: NDArray = mask) -> list[ScoredItems]:
        return _split_proposals(function(data.create_user_batch(ids), masks.copy()), len(ids), mask.size)

    with check_rule(retriever, "valid indices"):
        function = fitted.bind(day, state)
        expected = propose_items(function, user_ids)
    with check_rule(retriever, "determinism"):
        for repeated_function in (function, fitted.bind(day, state)):
            _require_equal(propose_items(repeated_function, user_ids), expected, "Two equal calls differ.")
    with check_rule(retriever, "no users"):
        propose_items(function, [])
    with check_rule(retriever, "unknown user"):
        for ids in ([UNKNOWN_ID], [""], [user_ids[0], UNKNOWN_ID, "", user_ids[1]]):
            propose_items(function, ids)
    with check_rule(retriever, "unknown item"):
        other = fit_with_unknown_item(retriever, data)
        propose_items(other.component.bind(day, other.state), user_ids)
    with check_rule(retriever, "no candidates"):
        for row_count in (1, len(user_ids)):
            propose_items(function, user_ids, np.zeros((row_count, mask.size), np.bool_))
    with check_rule(retriever, "batch independence"):
        for user_id, proposed in zip(user_ids, expected, strict=True):
            message = f"user_id={user_id!r} gets other proposals alone than in a batch."
            _require_equal(propose_items(function, [user_id]), [proposed], message)
    with check_rule(retriever, "saved state"):
        reloaded_function = retriever.bind(day, reload_state(retriever, state))
        _require_equal(propose_items(reloaded_function, user_ids), expected, RELOAD_ADVICE)


def _split_proposals(proposals: Proposals, user_count: int, index_count: int) -> list[ScoredItems]:
    """Validate `proposals` for `user_count` users and `index_count` item indices, and return each user's part."""
    require_condition(isinstance(proposals, Proposals), f"It returned {type(proposals).__name__}, not Proposals.")
    start, stop, item = (np.asarray(array) for array in proposals[:3])
    score = np.zeros(item.shape) if proposals.score is None else np.asarray(proposals.score)
    require_condition(
        all(array.ndim == 1 and (array.dtype.kind in "iu" or not array.size) for array in (start, stop, item)),
        "start, stop and item must be one-dimensional integer arrays.",
    )
    require_condition(
        len(start) == len(stop) == user_count and ((start >= 0) & (start <= stop) & (stop <= len(item))).all(),
        f"start and stop must give one range of item for each of {user_count} users.",
    )
    require_condition(((item >= 0) & (item < index_count)).all(), f"An item is outside 0 to {index_count - 1}.")
    require_condition(score.shape == item.shape and not np.isnan(score).any(), "score needs one number per item.")
    return [(item[first:last].copy(), score[first:last].copy()) for first, last in zip(start, stop, strict=True)]


def _require_equal(actual: list[ScoredItems], expected: list[ScoredItems], message: str) -> None:
    for (item, score), (expected_item, expected_score) in zip(actual, expected, strict=True):
        require_condition(np.array_equal(item, expected_item) and np.allclose(score, expected_score), message)
