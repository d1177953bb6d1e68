"""The merge of several retrievers' proposals into each user's distinct candidates."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ...features.groups.base import Indices
from ...workspace.errors import MorrowError
from ...workspace.kernels import compile_kernel
from ..day import RankingDay, UserState
from .base import Proposals, RetrievalFunction, Retriever

_NO_SCORES = np.empty(0, np.float32)


def retrieve_candidates(
    day: RankingDay,
    retrievers: Sequence[tuple[Retriever, RetrievalFunction]],
    users: UserState,
    masks: NDArray[np.bool_],
    min_count: int = 0,
) -> tuple[Indices, Indices]:
    """Return the user and item indices that the bound `retrievers` give `users` on `day`, sorted by user and item.

    `masks` says which items are eligible. Popular items are added until each user has `min_count` items that they have
    not ordered.
    """
    sources = [
        (r.name, propose(users, masks), r.max_candidates, False) for r, propose in retrievers if r.max_candidates
    ]
    if min_count:
        filler = Proposals.from_list(day.popular_items, len(users))._replace(exclude_history=True)
        sources.append(("popular", filler, min_count, True))
    history, masks = users.history_items, masks & day.is_retrievable
    item_count = masks.shape[1]
    selected = np.empty((len(users), min(sum(limit for _, _, limit, _ in sources), item_count)), np.int32)
    counts, flags = np.zeros(len(users), np.int64), np.zeros(item_count, np.uint8)
    for name, proposals, limit, is_filler in sources:
        arrays = _convert_proposals(name, proposals, len(users))
        if not _append_candidates(
            *arrays,
            min(limit, item_count),
            proposals.exclude_history,
            is_filler,
            history.offsets,
            history.column,
            masks,
            flags,
            selected,
            counts,
        ):
            raise MorrowError(f"The retriever {name!r} proposed an item index outside 0 to {item_count - 1}.")
    user, slot = np.nonzero(np.arange(selected.shape[1]) < counts[:, None])
    return user.astype(np.int32), np.sort((user << 32) + selected[user, slot]).astype(np.int32)


def _convert_proposals(name: str, proposals: Proposals, user_count: int) -> tuple[NDArray, NDArray, NDArray, NDArray]:
    """Return the arrays of `proposals` in the kernel's types. It does no bounds checks, so the ranges are checked."""
    start, stop = (np.ascontiguousarray(bounds, np.int64) for bounds in (proposals.start, proposals.stop))
    item = np.ascontiguousarray(proposals.item, np.int32)
    score = _NO_SCORES if proposals.score is None else np.ascontiguousarray(proposals.score, np.float32)
    has_valid_lengths = len(start) == len(stop) == user_count and (proposals.score is None or len(score) == len(item))
    if not has_valid_lengths or start.min(initial=0) < 0 or stop.max(initial=0) > len(item):
        raise MorrowError(f"The retriever {name!r} must give one range of `item` for each of {user_count} users.")
    return start, stop, item, score


@compile_kernel()
def _append_candidates(
    start: NDArray,
    stop: NDArray,
    item: NDArray,
    score: NDArray,
    limit: int,
    exclude_history: bool,
    is_filler: bool,
    history_offsets: NDArray,
    history_item: NDArray,
    masks: NDArray,
    is_taken: NDArray,
    selected: NDArray,
    counts: NDArray,
) -> bool:
    """Append up to `limit` proposals to each user's row of `selected`. Return False on an invalid item index.

    A filler's limit is reduced by the selected items that are not in the user's history. `is_taken` is a zeroed buffer.
    """
    for user in range(len(start)):
        mask = masks[min(user, len(masks) - 1)]
        history = history_item[history_offsets[user] : history_offsets[user + 1] if exclude_history else 0]
        is_taken[history] = 1
        remaining = limit
        for earlier in selected[user, : counts[user]]:
            remaining -= is_filler and not is_taken[earlier]
            is_taken[earlier] = 1
        proposed = item[start[user] : stop[user]]
        if len(score):
            proposed = proposed[
                _find_best(proposed, score[start[user] : stop[user]], max(remaining, 0), mask, is_taken)
            ]
        for candidate in proposed:
            if remaining <= 0:
                break
            if not 0 <= candidate < len(mask):
                return False
            if mask[candidate] and not is_taken[candidate]:
                selected[user, counts[user]], is_taken[candidate] = candidate, 1
                counts[user] += 1
                remaining -= 1
        is_taken[history] = 0
        is_taken[selected[user, : counts[user]]] = 0
    return True


@compile_kernel()
def _find_best(item: NDArray, score: NDArray, k: int, mask: NDArray, is_taken: NDArray) -> NDArray:
    """Return the offsets of the `k` eligible, untaken items of highest score. Ties keep their order."""
    best, count = np.empty(k, np.int64), 0
    for offset in range(len(item) if k else 0):
        if not 0 <= item[offset] < len(mask):
            return np.full(1, offset, np.int64)  # The caller reports it.
        if (count < k or score[offset] > score[best[-1]]) and mask[item[offset]] and not is_taken[item[offset]]:
            count = min(count + 1, k)
            rank = count - 1
            while rank and score[best[rank - 1]] < score[offset]:
                best[rank] = best[rank - 1]
                rank -= 1
            best[rank] = offset
    return best[:count]
