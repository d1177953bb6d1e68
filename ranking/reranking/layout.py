"""Scalarization of the predicted objectives into one score, and page layout of carousels and single items.

The score and the row model are MOHR's R-module and H-module. Both are reconstructed from the paper's appendix.
"""

from typing import NamedTuple

import numpy as np

from ..scoring.scalarization import Predictions, RankingWeights, scalarize_predictions

SINGLE = -1


class PageLayout(NamedTuple):
    """The displayed candidates in reading order. `candidate_index` indexes the inputs; `row` and `slot` start at 0."""

    candidate_index: np.ndarray
    row: np.ndarray
    slot: np.ndarray
    score: np.ndarray
    row_score: np.ndarray


def compute_examination_probability(conversion: np.ndarray, scrolling: tuple[float, ...]) -> np.ndarray:
    """Return the probability that a user who sees a row examines each of its slots.

    The last axis of `conversion` is the slot, and `scrolling` holds each slot's scroll factor.
    """
    continuation = np.ones(conversion.shape) * scrolling[: conversion.shape[-1]]
    continuation[..., 1:] *= 1 - conversion[..., :-1]
    return continuation.cumprod(axis=-1)


def lay_out_page(
    group: np.ndarray, item: np.ndarray, predictions: Predictions, weights: RankingWeights, length: int = 20
) -> PageLayout:
    """Lay out one request's page of at most `length` rows. A single item is a row with one slot.

    Candidate i proposes `item[i]` (an item index) for the carousel `group[i]` (an index from 0), or as a single item if
    `group[i]` is SINGLE. `predictions` are the candidates' objectives, and `weights` combines them.

    Rows are filled greedily from the top. Each item appears once, so the carousels that contained a selected item are
    rescored.
    """
    score = scalarize_predictions(predictions, weights)
    conversion = np.asarray(predictions["conversion"], np.float64)
    order = np.lexsort((item, -score))
    queues = {group_id: order[group[order] == group_id] for group_id in np.unique(group).tolist()}
    unique_items, item = np.unique(item, return_inverse=True)
    # If a carousel has duplicates of an item, keep the one with the highest score.
    queues = {
        group_id: queue[np.sort(np.unique(item[queue], return_index=True)[1])] for group_id, queue in queues.items()
    }
    is_unused = np.ones(len(unique_items), bool)

    def score_group(group_id: int) -> tuple[float, np.ndarray]:
        queue = queues[group_id]
        slots = queue[is_unused[item[queue]]][: 1 if group_id == SINGLE else len(weights.scrolling)]
        # The score is linear in the objectives, so this equals the scalarization of the row's own objectives.
        return float(compute_examination_probability(conversion[slots], weights.scrolling) @ score[slots]), slots

    proposals = {group_id: score_group(group_id) for group_id in queues}
    layout_rows: list[tuple[int, int, int, float]] = []
    for row in range(length):
        if not proposals:
            break
        group_id = max(proposals, key=lambda group_id: proposals[group_id][0])
        row_score, slots = proposals[group_id] if group_id == SINGLE else proposals.pop(group_id)
        layout_rows += [(candidate, row, slot, row_score) for slot, candidate in enumerate(slots.tolist())]
        is_unused[item[slots]] = False
        proposals = {
            group_id: cached if is_unused[item[cached[1]]].all() else score_group(group_id)
            for group_id, cached in proposals.items()
        }
        proposals = {group_id: proposal for group_id, proposal in proposals.items() if len(proposal[1])}

    table = np.array(layout_rows).reshape(-1, 4)
    candidates, rows, slot_numbers = table[:, :3].T.astype(np.int32)
    return PageLayout(candidates, rows, slot_numbers, score[candidates], table[:, 3])
