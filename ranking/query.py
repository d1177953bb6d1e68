"""The one request type of training, evaluation and serving."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ..events.columns import Column
from ..features.vocabulary import Vocabulary

USER_BATCH_SIZE = 256


class Exclusions(NamedTuple):
    """The item ids and the categories to leave out, and whether to leave out what the user has ordered."""

    items: pl.Series | None = None
    categories: pl.Series | None = None
    ordered: bool = False


@dataclass(frozen=True)
class Query:
    """A columnar batch of requests.

    Attributes:
        context: One row per request: `user_id` ("" for none) and any context columns, such as `hour`.
        item_id: One item per request, scored as it is, whether or not it is eligible. A user may then have many rows.
        candidates: Item ids that replace retrieval for every request. Ineligible ones are dropped.
        exclusions: What no request may be offered.
        min_count: The number of items new to the user up to which retrieval adds popular items.
        policy_only: Whether the candidates are the policy's top `min_count` items alone.
    """

    context: pl.DataFrame
    item_id: pl.Series | None = None
    candidates: pl.Series | None = None
    exclusions: Exclusions = Exclusions()  # noqa: RUF009
    min_count: int = 0
    policy_only: bool = False

    @property
    def user_id(self) -> pl.Series:
        return self.context[Column.USER_ID]


def iter_batches[Rows: (pl.Series, pl.DataFrame)](rows: Rows, size: int = USER_BATCH_SIZE) -> Iterator[Rows]:
    """Yield `rows` in slices of `size`. Empty `rows` give one empty slice, so that results keep their schema."""
    return (rows.slice(start, size) for start in range(0, max(len(rows), 1), size))


def iter_user_batches(user_ids: pl.Series) -> Iterator[tuple[pl.Series, NDArray[np.intp], NDArray[np.int32]]]:
    """Group rows by their `user_ids`, in one or more batches of sorted users.

    Yield each batch's distinct ids, the indices of its rows in user order, and each of those rows' index in the ids.
    """
    users = Vocabulary.from_values(user_ids)
    user = users.encode(user_ids)
    order = np.argsort(user, kind="stable")
    row_indices = np.split(order, np.searchsorted(user[order], range(USER_BATCH_SIZE, len(users), USER_BATCH_SIZE)))
    for batch_ids, batch_rows in zip(iter_batches(users.ids), row_indices, strict=True):
        yield batch_ids, batch_rows, user[batch_rows] % np.int32(USER_BATCH_SIZE)
