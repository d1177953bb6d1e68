"""The merge of retrievers' proposals equals a slow reference."""

from types import SimpleNamespace

import numpy as np
import pytest
from morrow.features.learned.embeddings import build_user_item_matrix
from morrow.ranking.retrieval.base import Proposals
from morrow.ranking.retrieval.candidates import retrieve_candidates

USER_COUNT, ITEM_COUNT = 12, 30


class Users(SimpleNamespace):
    def __len__(self):
        return USER_COUNT


def select_slowly(user, sources, history, is_eligible, popular_items, min_count):
    selected = []
    for proposals, limit in sources:
        offsets = range(proposals.start[user], proposals.stop[user])
        if proposals.score is not None:
            offsets = sorted(offsets, key=lambda offset: -proposals.score[offset])
        skipped = {*selected, *(history if proposals.exclude_history else ())}
        items = (proposals.item[offset] for offset in offsets)
        selected += [item for item in items if is_eligible[item] and item not in skipped][:limit]
    for item in popular_items:
        if len(set(selected) - history) < min_count and is_eligible[item] and item not in {*selected, *history}:
            selected.append(item)
    return sorted(selected)


@pytest.mark.parametrize("seed", range(30))
def test_merge_matches_reference(seed):
    rng = np.random.default_rng(seed)

    def draw_pairs():
        user, item = np.nonzero(rng.random((USER_COUNT, ITEM_COUNT)) < rng.random((USER_COUNT, 1)) - 0.2)
        order = rng.permutation(len(user))
        return user[order].astype(np.int32), item[order].astype(np.int32)

    history_user, history_item = draw_pairs()
    users = Users(history_items=build_user_item_matrix(history_user, history_item, history_item * 0, USER_COUNT))
    day = SimpleNamespace(is_retrievable=rng.random(ITEM_COUNT) < 0.9, popular_items=rng.permutation(ITEM_COUNT))
    masks = rng.random((USER_COUNT if seed % 2 else 1, ITEM_COUNT)) < 0.8
    sources = []
    for _ in range(3):
        user, item = draw_pairs()
        score = rng.integers(4, size=len(user)).astype(float) if rng.random() < 0.6 else None
        proposals = Proposals.from_pairs(user, item, USER_COUNT, score)._replace(exclude_history=rng.random() < 0.5)
        sources.append((proposals, int(rng.integers(8))))
    retrievers = [(SimpleNamespace(name="r", max_candidates=limit), lambda *_, p=p: p) for p, limit in sources]
    min_count = int(rng.integers(25))

    actual_user, actual_item = retrieve_candidates(day, retrievers, users, masks, min_count)

    for user in range(USER_COUNT):
        history, is_eligible = set(history_item[history_user == user]), masks[user % len(masks)] & day.is_retrievable
        expected = select_slowly(user, sources, history, is_eligible, day.popular_items, min_count)
        assert actual_item[actual_user == user].tolist() == expected
