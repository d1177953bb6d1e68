"""The paths in a workspace."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Workspace:
    """The layout of the workspace directory `root`."""

    root: Path

    @property
    def params_path(self) -> Path:
        return self.root / "params.yaml"

    @property
    def staging_directory(self) -> Path:
        """The output of ingest, until it is validated."""
        return self.root / "data" / "staged"

    @property
    def ingested_directory(self) -> Path:
        """Every event as it was ingested, retained after its source file is deleted."""
        return self.root / "data" / "delivered"

    @property
    def log_directory(self) -> Path:
        """The validated day partitions, and the history of the items table and the custom tables."""
        return self.root / "data" / "log"

    @property
    def aggregates_directory(self) -> Path:
        """Daily aggregates: the offline feature store."""
        return self.root / "data" / "totals"

    @property
    def models_directory(self) -> Path:
        """The candidate version, with one subdirectory for each training stage."""
        return self.root / "models"

    @property
    def plugins_directory(self) -> Path:
        """The user's plug-in files."""
        return self.root / "plugins"

    @property
    def inputs_directory(self) -> Path:
        """The run's pinned parent and champion versions."""
        return self.root / "inputs"

    @property
    def evaluation_directory(self) -> Path:
        """The rows and lists scored on the holdout day."""
        return self.root / "evidence"

    @property
    def metrics_directory(self) -> Path:
        """Small JSON files tracked by git."""
        return self.root / "metrics"

    @property
    def state_directory(self) -> Path:
        """State that neither git nor DVC tracks: MLflow's database, the online store, run history and locks."""
        return self.root / ".morrow"

    @property
    def dvc_cache_directory(self) -> Path:
        """DVC's objects: the data and the models of every version."""
        return self.root / ".dvc" / "cache"

    @property
    def server_log_directory(self) -> Path:
        """The server's log of impressions and events."""
        return self.state_directory / "served"

    @property
    def marker(self) -> Path:
        """The file that identifies `root` as a workspace and gives its format."""
        return self.root / "morrow.json"

    @property
    def run_inputs_path(self) -> Path:
        """The run's date, parent version, champion version and code hash."""
        return self.root / "run.yaml"

    @property
    def sources_path(self) -> Path:
        """The source files that the run read, with their hashes."""
        return self.root / "sources.json"

    @property
    def version_metadata_path(self) -> Path:
        """The metadata of the version in this commit."""
        return self.root / "version.json"

    @property
    def decisions_path(self) -> Path:
        """The checked-out copy of the ledger. The ledger itself is this file at the tip of the workspace's branch."""
        return self.root / "decisions.jsonl"

    @property
    def experiments_directory(self) -> Path:
        """The checked-out copy of the experiments' definitions."""
        return self.root / "experiments"

    @property
    def published_date_path(self) -> Path:
        """The online store's as-of date after the last materialization."""
        return self.state_directory / "features-as-of"

    @property
    def last_error_path(self) -> Path:
        """The error message of the last run, if it failed or its data was rejected."""
        return self.state_directory / "last-problem"
