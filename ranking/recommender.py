"""A version and a feature store, which together answer requests. Evaluation, batch scoring and the server use it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ..events.columns import Column
from ..features.context_encoder import PAGE_COLUMNS
from ..features.matrix import FeatureMatrix
from ..features.store import Store
from ..workspace.errors import UsageError
from .ids import Ids, convert_to_text, resolve_item_ids, resolve_user_ids
from .query import Exclusions, Query
from .reranking.list_builder import build_lists
from .reranking.page_builder import build_random_page, build_ranked_page
from .scoring.explanation import Explanation, explain_conversion
from .scoring.scalarization import RankingWeights
from .version import Version

if TYPE_CHECKING:
    from ..events.readers.frames import Table

MAX_K = 1000


class Recommender:
    """Ranks with `version` for the day of `store`.

    Users are one id, a collection of ids, or a Polars or pandas table of `user_id` and context columns (`hour`, `city`,
    `latitude`, ...). Absent context takes the version's fixed defaults. All ids follow the rule of `ranking.ids`.
    """

    def __init__(self, version: Version, store: Store) -> None:
        self.version, self.store = version, store
        summary = version.models.summary
        self.engine = version.create_engine(
            store.global_snapshot, summary.inputs, summary.context, version.settings.candidates, precompute=True
        )

    @classmethod
    def open(cls, workspace: str | Path, version: int | None = None) -> Self:
        """Open the champion of the directory `workspace`, or its `version`, with the online store as it is now."""
        from .opening import open_version_and_store

        return cls(*open_version_and_store(Path(workspace), version))

    def recommend(
        self,
        users: Ids | Table,
        k: int = 50,
        *,
        ranker: Literal["full", "policy"] = "full",
        exclude_ordered: bool = False,
        greedy: bool = False,
        candidates: Ids | None = None,
        exclude_items: Ids = (),
        exclude_categories: Ids = (),
        weights: RankingWeights | None = None,
        random: int | None = None,
    ) -> pl.DataFrame:
        """Return a list for each of `users`: `user_id`, `item_id`, `rank`, `score`, each objective and `propensity`.

        Args:
            users: Ids, or a table of `user_id` and context. A repeated user gets one list.
            k: The maximum number of items per user.
            ranker: `full` ranks by the objectives' score, and `policy` by the policy's probability alone.
            exclude_ordered: Whether to leave out what each user has ordered before.
            greedy: Whether to return the best `k` items, and sample none.
            candidates: Item ids to rank instead of retrieving any.
            exclude_items: Item ids to leave out.
            exclude_categories: Categories to leave out.
            weights: Objective weights that replace the version's.
            random: A seed. Lists are then uniformly random, and have a `candidates` count.
        """
        if not isinstance(k, Integral) or not 1 <= k <= MAX_K:
            raise UsageError(f"k must be between 1 and {MAX_K:,}, not {k!r}.")
        if ranker not in ("full", "policy"):
            raise UsageError(f"ranker must be 'full' or 'policy', not {ranker!r}.")
        query = Query(
            self._convert_users(users, "users"),
            candidates=self._convert_items(candidates, "candidates"),
            exclusions=self._convert_exclusions(exclude_items, exclude_categories, exclude_ordered),
            min_count=k,
            policy_only=ranker == "policy",
        )
        version = self.version if weights is None else replace(self.version, weights=weights)
        return pl.concat(
            build_lists(version, self.engine, batch, matrix, k, by_policy=query.policy_only, greedy=greedy, seed=random)
            for batch, matrix in self.engine.run(query, self.store)
        )

    def page(
        self,
        user: Ids | Table,
        rows: Mapping[str, Ids] | None = None,
        length: int = 20,
        *,
        exclude_ordered: bool = False,
        candidates: Ids | None = None,
        exclude_items: Ids = (),
        exclude_categories: Ids = (),
        weights: RankingWeights | None = None,
        random: int | None = None,
    ) -> pl.DataFrame:
        """Return the page of `user` in reading order: `row`, `slot` (from 0), `source`, `item_id`, `score`, objectives.

        The page has at most `length` rows. `rows` maps the caller's own carousels to their item ids, and replaces
        `ranking.rows`. `exclude_ordered`, `candidates`, `exclude_items`, `exclude_categories`, `weights` and `random`
        are those of `recommend`. A random page has single items only.
        """
        query = Query(
            self._convert_users(user, "user").head(1),
            candidates=self._convert_items(candidates, "candidates"),
            exclusions=self._convert_exclusions(exclude_items, exclude_categories, exclude_ordered),
            min_count=length,
        )
        version = self.version if weights is None else replace(self.version, weights=weights)
        ((batch, matrix),) = self.engine.run(query, self.store)
        if random is not None:
            return build_random_page(version, self.engine, batch, matrix, length, random)
        row_queries = None
        if rows is not None:
            row_queries = {
                name: replace(query, candidates=self._convert_items(items, f"rows[{name!r}]"))
                for name, items in rows.items()
            }
        return build_ranked_page(version, self.engine, batch, matrix, query.context, row_queries, length)

    def retrieve_candidates(self, users: Ids | Table) -> pl.DataFrame:
        """Return the `user_id` and `item_id` of every candidate that is retrieved for `users`."""
        return pl.concat(
            pl.DataFrame(
                {
                    Column.USER_ID: batch.users.user_ids[batch.candidates.user],
                    Column.ITEM_ID: self.engine.get_item_ids(batch),
                }
            )
            for batch in self.engine.iter_candidates(Query(self._convert_users(users, "users")), self.store)
        )

    def predict(self, rows: Table, *, logged_positions: bool = False) -> pl.DataFrame:
        """Return each objective for `rows` of `user_id`, `item_id` and any context, in their order.

        The columns `row` and `slot` are read only with `logged_positions`. Otherwise each item is at the top.
        """
        batches = self._iter_row_features(rows, () if logged_positions else (Column.ROW, Column.SLOT))
        return _restore_order((index, pl.DataFrame(self.version.models.predict(matrix))) for index, matrix in batches)

    def build_feature_matrix(self, rows: Table) -> pl.DataFrame:
        """Return the features that the conversion model reads for `rows`, in their order."""
        select_features = self.version.models.select_conversion_features
        batches = self._iter_row_features(rows)
        return _restore_order((index, select_features(matrix).to_frame()) for index, matrix in batches)

    def explain_predictions(self, rows: Table, top: int = 5) -> list[Explanation]:
        """Return, for each of `rows`, the `top` features that moved its log-odds of conversion most (SHAP values)."""
        if (table := self.build_feature_matrix(rows)).is_empty():
            return []
        matrix = FeatureMatrix(table.columns, table.to_numpy())
        return explain_conversion(self.version.models, matrix, int(self.engine.day.is_retrievable.sum()), top)

    def _iter_row_features(self, rows: Table, ignored: Iterable[str] = ()) -> Iterator[tuple[NDArray, FeatureMatrix]]:
        rows = _convert_table(rows, "rows", (Column.USER_ID, Column.ITEM_ID)).drop(ignored, strict=False)
        context = rows.with_columns(resolve_user_ids(rows[Column.USER_ID], "rows['user_id']", self.store))
        query = Query(context, item_id=resolve_item_ids(rows[Column.ITEM_ID], "rows['item_id']", self.store))
        return ((batch.request_index, matrix) for batch, matrix in self.engine.run(query, self.store))

    def _convert_users(self, users: Ids | Table, argument: str) -> pl.DataFrame:
        """Return one row of `user_id` and context for each distinct user."""
        is_table = hasattr(type(users), "columns")
        columns: dict[str, Any] = (
            _convert_table(users, argument, [Column.USER_ID]).to_dict() if is_table else {Column.USER_ID: users}
        )
        columns[Column.USER_ID] = resolve_user_ids(columns[Column.USER_ID], argument, self.store)
        context = pl.DataFrame([column for name, column in columns.items() if name not in PAGE_COLUMNS])
        return context.unique(Column.USER_ID, keep="first", maintain_order=True) if len(context) > 1 else context

    def _convert_items(self, items: Ids | None, argument: str) -> pl.Series | None:
        return None if items is None else resolve_item_ids(items, argument, self.store).drop_nulls()

    def _convert_exclusions(self, items: Ids, categories: Ids, exclude_ordered: bool) -> Exclusions:
        item_ids = resolve_item_ids(items, "exclude_items", self.store).drop_nulls()
        names = convert_to_text(categories, "exclude_categories")
        return Exclusions(item_ids if len(item_ids) else None, names if len(names) else None, exclude_ordered)


def _convert_table(table: Any, argument: str, required_columns: Iterable[str]) -> pl.DataFrame:
    if not isinstance(table, pl.DataFrame):
        from ..events.readers.frames import convert_table  # The server needs none of the file readers.

        table = convert_table(table, argument)
    if missing := [name for name in required_columns if name not in table.columns]:
        raise UsageError(f"{argument} needs the column {missing[0]}. Its columns are {table.columns}.")
    return table


def _restore_order(batches: Iterator[tuple[NDArray, pl.DataFrame]]) -> pl.DataFrame:
    row_indices, tables = zip(*batches, strict=True)
    return pl.concat(tables)[np.argsort(np.concatenate(row_indices))]
