"""Detection and completion of an interrupted erasure. This module imports no data library."""

import json

from ...events.sources.paths import TOMBSTONES_FILE
from ...workspace.filesystem import path_exists
from ...workspace.git import read_branch_files
from ...workspace.paths import Workspace


def has_pending_erasure(workspace: Workspace) -> bool:
    """Return whether an erasure in `workspace` has started and not finished. This changes nothing."""
    # The two differ after an interruption between writing the file and committing it.
    contents = list(read_branch_files(workspace, TOMBSTONES_FILE).values())
    if path_exists(path := workspace.root / TOMBSTONES_FILE):
        contents.append(path.read_bytes())
    return any(json.loads(content).get("pending") for content in contents)


def finish_pending_erasure(workspace: Workspace) -> None:
    """Finish the interrupted erasure in `workspace`, if there is one."""
    if has_pending_erasure(workspace):
        from .erasure import resume_erasure

        resume_erasure(workspace)
