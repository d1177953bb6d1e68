"""The connection to a workspace's MLflow, which is embedded or shared."""

import os
import shlex
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from ...workspace.databases import get_sqlite_url, is_database_intact
from ...workspace.errors import RegistryUnavailableError
from ...workspace.filesystem import path_exists
from ...workspace.formats import load_last_valid_section
from ...workspace.paths import Workspace
from ...workspace.settings import RegistrySettings

if TYPE_CHECKING:
    from mlflow import MlflowClient

COMMIT_TAG = "mlflow.source.git.commit"
DECISIONS_TAG = "morrow.decisions"


class AliasState(NamedTuple):
    """The model's DECISIONS_TAG, and the COMMIT_TAG of the version with the `champion` alias ("" if it has none).

    Each is None if that tag or alias is not set.
    """

    decisions_tag: str | None
    champion_commit: str | None


class MlflowRegistry:
    """The registered model of `workspace` in MLflow. Everything in it can be rebuilt from git and DVC."""

    def __init__(self, workspace: Workspace) -> None:
        settings = load_last_valid_section(workspace, "registry", RegistrySettings)
        self.workspace, self.model_name, self.is_shared = workspace, settings.model, bool(settings.uri)
        self.database_path = workspace.state_directory / "mlflow.db"
        self.uri = os.path.expandvars(settings.uri) if settings.uri else get_sqlite_url(self.database_path)

    @cached_property
    def client(self) -> MlflowClient:
        # MLflow's defaults of seven retries and two minutes would stall a command for minutes when its server is down.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
        # A pooled connection would keep reading a database file that `morrow restore` has replaced.
        os.environ.setdefault("MLFLOW_SQLALCHEMYSTORE_POOLCLASS", "NullPool")
        if not self.is_shared and not is_database_intact(self.database_path, "SELECT count(*) FROM sqlite_schema"):
            raise self._describe_failure("it is damaged")  # MLflow would retry for over a minute.
        from mlflow import MlflowClient

        return MlflowClient(self.uri, self.uri)

    def read_alias_state(self) -> AliasState:
        """Return what MLflow has of the decisions and the champion. Raise RegistryUnavailableError if it fails."""
        if not self.is_shared:
            return self._query_alias_state()
        with self.translate_errors():
            if not (models := self.client.search_registered_models(f"name = '{self.model_name}'")):
                return AliasState(None, None)
            model, commit = self.client.get_registered_model(models[0].name), None
            if number := model.aliases.get("champion"):
                commit = self.client.get_model_version(self.model_name, number).tags.get(COMMIT_TAG, "")
            return AliasState(model.tags.get(DECISIONS_TAG), commit)

    def _query_alias_state(self) -> AliasState:
        """Query the embedded database directly, since importing MLflow would stall a server for seconds."""
        if not path_exists(self.database_path):
            return AliasState(None, None)
        query = """SELECT
            (SELECT value FROM registered_model_tags WHERE name = :name AND key = :decisions_tag),
            (SELECT coalesce(tags.value, '') FROM registered_model_aliases AS aliases
                LEFT JOIN model_version_tags AS tags
                ON (tags.name, tags.version, tags.key) = (aliases.name, aliases.version, :commit_tag)
                WHERE aliases.name = :name AND alias = 'champion')"""
        parameters = {"name": self.model_name, "decisions_tag": DECISIONS_TAG, "commit_tag": COMMIT_TAG}
        try:
            with closing(sqlite3.connect(self.database_path, timeout=30)) as database:
                return AliasState(*database.execute(query, parameters).fetchone())
        except sqlite3.Error as error:
            raise self._describe_failure(str(error)) from None

    def relocate_paths(self) -> None:
        """Point the absolute paths in the embedded database at the workspace's current directory.

        MLflow has no API for this, so the tables are updated directly.
        """
        path_columns = [
            ("experiments", "artifact_location"),
            ("runs", "artifact_uri"),
            ("model_versions", "source"),
            ("model_versions", "storage_location"),
        ]
        new_root = self.workspace.root.as_uri()

        def relocate_path(uri: str | None) -> str | None:
            _, separator, suffix = (uri or "").rpartition("/.morrow/")
            return f"{new_root}{separator}{suffix}" if separator else uri

        with closing(sqlite3.connect(self.database_path, timeout=30)) as database, database:
            database.create_function("relocate_path", 1, relocate_path)
            for table, column in path_columns:
                database.execute(f"UPDATE {table} SET {column} = relocate_path({column})")

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Re-raise a failure of MLflow's server or database as RegistryUnavailableError."""
        from mlflow.exceptions import MlflowException
        from sqlalchemy.exc import SQLAlchemyError

        try:
            yield
        except (MlflowException, SQLAlchemyError) as error:
            # The original message contains the URI, which may contain a password. Prefect would log it.
            if "out-of-date database schema" in str(error):
                uri = "URI, with the value of registry.uri" if self.is_shared else shlex.quote(self.uri)
                raise RegistryUnavailableError(
                    f"MLflow's database has the schema of another release. Migrate it: mlflow db upgrade {uri}"
                ) from None
            cause = error.error_code if isinstance(error, MlflowException) else type(error).__name__
            raise self._describe_failure(cause) from None

    def _describe_failure(self, cause: str) -> RegistryUnavailableError:
        return RegistryUnavailableError(
            f"MLflow cannot be reached ({cause}). Check registry.uri, and any login in MLFLOW_TRACKING_USERNAME and "
            "MLFLOW_TRACKING_PASSWORD."
            if self.is_shared
            else f"MLflow's database, {self.database_path}, cannot be used ({cause}). `morrow restore` rebuilds it."
        )
