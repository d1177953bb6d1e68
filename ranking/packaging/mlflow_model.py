"""The code of the MLflow model. MLflow copies this file into each package, so its imports are absolute."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
from mlflow.models import set_model
from mlflow.pyfunc import PythonModel, PythonModelContext
from morrow.events.columns import Column
from morrow.ranking.recommender import Recommender
from morrow.ranking.version import Version
from morrow.workspace.digests import find_changed_files
from morrow.workspace.errors import MorrowError
from morrow.workspace.filesystem import path_exists
from morrow.workspace.paths import Workspace

if TYPE_CHECKING:
    from morrow.features.online.store import OnlineStore


class MorrowModel(PythonModel):
    """An MLflow model that serves one version.

    Features come from the online store of the workspace in MORROW_WORKSPACE, or else of the workspace that contains the
    model, or else of the current directory.
    """

    def load_context(self, context: PythonModelContext) -> None:
        """Verify and load the version in the `version` artifact of `context`."""
        self.version_directory = Path(context.artifacts["version"]).resolve()
        if changed_files := find_changed_files(self.version_directory.parents[1]):
            raise MorrowError(
                f"The model's file {changed_files[0]} is damaged. `morrow restore` rebuilds a workspace's own copy."
            )
        self.version = Version.load(self.version_directory)
        self._store: OnlineStore | None = None
        self._recommender: Recommender | None = None

    def predict(self, context: PythonModelContext, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        """Return predictions if `model_input` has `user_id` and `item_id`, or 50 items per user for `user_id` alone.

        `context` and `params` are required by MLflow's interface and are unused.
        """
        rows = pd.DataFrame(model_input)
        recommender = self._get_recommender()
        return (recommender.predict(rows) if Column.ITEM_ID in rows else recommender.recommend(rows)).to_pandas()

    def _get_recommender(self) -> Recommender:
        """Return the cached recommender, or a new one if the online store's snapshot has changed."""
        if self._store is None:
            from morrow.ranking.opening import online_store

            workspace_roots = (root for root in self.version_directory.parents if path_exists(Workspace(root).marker))
            self._store = online_store(
                Workspace(Path(os.environ.get("MORROW_WORKSPACE") or next(workspace_roots, ".")).resolve())
            )
        snapshot = self._store.snapshot()
        if self._recommender is None or self._recommender.store is not snapshot:
            self._recommender = Recommender(self.version, snapshot)
        return self._recommender


set_model(MorrowModel())
