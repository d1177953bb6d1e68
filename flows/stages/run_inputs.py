"""A run's inputs, written to tracked files before its first stage so that the run is reproducible."""

import datetime as dt
import hashlib
import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from ...evaluation.gate.settings import HISTORY_DAYS
from ...workspace.errors import MorrowError
from ...workspace.files import remove_path
from ...workspace.filesystem import find_paths
from ...workspace.ledger import get_champion_stack, is_eligible
from ...workspace.paths import Workspace
from ...workspace.plugin_loader import Plugins
from ...workspace.records import Decision, VersionMetadata
from ...workspace.sections import read_params
from ..settings import Settings, load_settings

PACKAGE_DIRECTORY = Path(__file__).parents[2]
_STAGE_PACKAGES = ("events", "features", "ranking", "training", "evaluation")


class RunInputs(BaseModel):
    """The content of run.yaml.

    `date` is the holdout day and `code` is the source hash. The others are version numbers: `parent` is the warm start,
    `rival` is the champion to evaluate against, and `history` lists the earlier versions that the gate reads.
    """

    date: dt.date
    code: str
    parent: int | None = None
    rival: int | None = None
    history: list[int] = []

    @classmethod
    def load(cls, workspace: Workspace) -> RunInputs:
        """Load the run.yaml of `workspace`."""
        return cls.model_validate(read_params(workspace.run_inputs_path))

    def save(self, workspace: Workspace) -> None:
        """Write the run.yaml of `workspace`."""
        text = yaml.safe_dump(self.model_dump(mode="json"), sort_keys=False, default_flow_style=None)
        workspace.run_inputs_path.write_text(text, encoding="utf-8")


def resolve_run_inputs(day: dt.date, versions: Sequence[VersionMetadata], decisions: list[Decision]) -> RunInputs:
    """Select the parent, the champion and the gate history for `day` from `versions`, given the ledger's `decisions`.

    All are dated before `day`. A rerun keeps the selection of the first run.
    """
    for metadata in reversed(versions):
        if metadata.date == day:
            return RunInputs(
                date=day,
                code=compute_code_hash(),
                parent=metadata.parent,
                rival=metadata.rival,
                history=metadata.history,
            )
    earlier_versions = sorted(
        (metadata for metadata in versions if metadata.date < day),
        key=lambda candidate: (candidate.date, candidate.version),
    )
    version_numbers = [metadata.version for metadata in earlier_versions]
    champions = [version for version in get_champion_stack(decisions) if version in version_numbers]
    # The cause of a version's rejection may be in its policy, so it is a parent only when there is no other.
    parent_candidates = [
        candidate.version
        for candidate in earlier_versions
        if candidate.verdict == "inconclusive" or is_eligible(candidate, decisions)
    ] or version_numbers
    recent_versions = {
        metadata.date: metadata.version for metadata in earlier_versions if (day - metadata.date).days <= HISTORY_DAYS
    }
    return RunInputs(
        date=day,
        code=compute_code_hash(),
        parent=parent_candidates[-1] if parent_candidates else None,
        rival=champions[-1] if champions else None,
        history=list(recent_versions.values()),
    )


def write_inputs(
    workspace: Workspace,
    parent_directory: Path | None,
    champion_directory: Path | None,
    history: Sequence[VersionMetadata],
) -> None:
    """Write what the stages need of earlier versions to `workspace`, so that a run's commit is self-contained.

    `parent_directory` and `champion_directory` are version directories, or None. `history` is the gate history.
    """
    remove_path(workspace.inputs_directory)
    workspace.inputs_directory.mkdir(parents=True)
    # DVC would link its cache to hard links, and so to the files that are served.
    if parent_directory:
        shutil.copytree(parent_directory / "policy", workspace.inputs_directory / "parent")
    if champion_directory:
        shutil.copytree(champion_directory, workspace.inputs_directory / "rival")
    write_history(workspace.inputs_directory / "history.json", history)


def write_history(path: Path, history: Sequence[VersionMetadata]) -> None:
    """Write the gate results of the versions in `history` to `path` as JSON."""
    days = [{"date": str(metadata.date), "gate": metadata.reports["gate"]} for metadata in history]
    path.write_text(json.dumps({"days": days}), encoding="utf-8")


def read_plugins(workspace: Workspace, settings: Settings) -> Plugins:
    """Return the plug-ins that `settings` names, as they now are in `workspace`. Their code is not executed."""
    return Plugins.from_files(workspace.plugins_directory, settings.plugins)


@contextmanager
def reject_concurrent_edits(workspace: Workspace, settings: Settings) -> Iterator[None]:
    """Raise MorrowError after the block if params.yaml in `workspace` differs from `settings`, or a plug-in changed."""
    plugins = read_plugins(workspace, settings)
    yield
    if load_settings(workspace) != settings or read_plugins(workspace, settings) != plugins:
        raise MorrowError(
            "params.yaml or a plug-in was edited during the run, so the stages may be inconsistent. Run the day again."
        )


def validate_plugins(workspace: Workspace, settings: Settings) -> None:
    """Load the plug-ins of `workspace`, and raise UsageError if `settings` names a component that does not exist."""
    from ...evaluation.gate.checks import validate_gate_settings
    from ...ranking.components import validate_components

    plugins = read_plugins(workspace, settings)
    validate_components(settings.ranking, plugins)
    validate_gate_settings(settings.gate, plugins)


def hash_model_settings(workspace: Workspace, settings: Settings) -> str:
    """Return a hash of the sections of `settings`, and of the plug-ins in `workspace`, that affect the models."""
    sections = settings.model_dump(mode="json", include={"features", "policy", "objectives", "ranking"})
    sources = list(read_plugins(workspace, settings).sources.items())
    return hash_json_value(sections | ({"plugins": sources} if sources else {}))


@cache
def compute_code_hash() -> str:
    """Return a hash of the source code that the stages run, through which DVC detects an upgrade."""
    files = [
        PACKAGE_DIRECTORY / "flows" / "stages" / "entrypoints.py",
        *(
            source_path
            for package_name in _STAGE_PACKAGES
            for source_path in find_paths(PACKAGE_DIRECTORY / package_name, "**/*.py")
        ),
    ]
    return hash_json_value(
        {path.relative_to(PACKAGE_DIRECTORY).as_posix(): path.read_text(encoding="utf-8") for path in files}
    )


def hash_json_value(value: Any) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 of `value`, serialized as JSON with sorted keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]
