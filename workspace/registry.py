"""The versions and the decisions of a workspace, read from the tip of its own git branch."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path

from .errors import UsageError
from .git import get_branch, read_blobs, read_branch_files, run_git
from .ledger import get_champion
from .paths import Workspace
from .records import Decision, VersionMetadata

_SUBJECT_PATTERN = re.compile(r"^(\w+) Version (\d+): ", re.MULTILINE)


class Registry:
    """A read-only view of the versions and the ledger of `workspace`. Each call sees the latest commit."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace

    def list_version_commits(self) -> Mapping[int, str]:
        """Return the commit hash of each version, by ascending version number."""
        return _list_version_commits(self.workspace, tip) if (tip := get_branch(self.workspace).tip) else {}

    def list_version_numbers(self) -> list[int]:
        """Return the version numbers in ascending order."""
        return list(self.list_version_commits())

    def list_versions(self) -> list[VersionMetadata]:
        """Return the metadata of every version, oldest first."""
        return read_version_metadata(self.workspace, list(self.list_version_commits().values()))

    def get_version(self, version: int) -> VersionMetadata:
        """Return the metadata of the version numbered `version`. Raise UsageError if it does not exist."""
        if (commit := self.list_version_commits().get(version)) is None:
            raise UsageError(f"There is no version {version}. `morrow status` lists the versions.")
        return read_version_metadata(self.workspace, [commit])[0]

    def get_package_directory(self, version: int) -> Path:
        """Return the directory of the MLflow model of `version`, which contains the version's files."""
        return self.workspace.state_directory / "versions" / str(version)

    def read_ledger(self) -> bytes:
        """Return the content of decisions.jsonl."""
        name = self.workspace.decisions_path.name
        return read_branch_files(self.workspace, name).get(name, b"")

    def read_decisions(self) -> list[Decision]:
        """Return the decisions in the ledger, oldest first."""
        return [Decision.model_validate_json(line) for line in self.read_ledger().splitlines()]

    def get_champion(self) -> int | None:
        """Return the version to serve, or None if none has been approved."""
        return get_champion(self.read_decisions())


def read_version_metadata(workspace: Workspace, revisions: Sequence[str]) -> list[VersionMetadata]:
    """Return the version metadata that `workspace` has committed at each of the git `revisions`."""
    contents = read_blobs(workspace, [f"{revision}:{workspace.version_metadata_path.name}" for revision in revisions])
    return [
        VersionMetadata.model_validate_json(content).model_copy(update={"commit": revision})
        for revision, content in zip(revisions, contents, strict=True)
    ]


@lru_cache(maxsize=4)
def _list_version_commits(workspace: Workspace, tip: str) -> Mapping[int, str]:
    """Parse the git log instead of the tags, which a plain `git push` does not send."""
    log = run_git(workspace, "log", "--reverse", "--format=%H %s", tip, "--", workspace.version_metadata_path.name)
    return dict(sorted({int(version): commit for commit, version in _SUBJECT_PATTERN.findall(log)}.items()))
