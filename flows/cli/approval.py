"""morrow status, approve, reject, rollback"""

import json
from typing import Annotated

import typer

from ...workspace.filesystem import path_exists
from ..console import show_progress
from . import options
from .options import JsonOption, VersionArgument, console

ReasonOption = Annotated[
    str, typer.Option("--reason", metavar="TEXT", help="The reason. It is kept in git and MLflow.", show_default=False)
]


def handle_status_command(ctx: typer.Context, as_json: JsonOption = False) -> None:
    """List the versions, the champion, and what needs attention.

    Example: morrow status --json
    """
    from ...workspace.lock import get_lock_owner
    from ..status_output import build_status_json, print_status

    workspace = options.open_selected_workspace(ctx)
    if as_json:
        print(json.dumps(build_status_json(workspace), indent=1))
        return
    print_status(workspace)
    if path_exists(workspace.last_error_path):
        console.print(f"Last time, {workspace.last_error_path.read_text('utf-8', 'replace')}", style="yellow")
    if lock_holder := get_lock_owner(workspace, "run"):
        console.print(f"In progress: {lock_holder}")


def handle_approve_command(
    ctx: typer.Context,
    version: VersionArgument,
    reason: ReasonOption = "",
    override: Annotated[
        bool, typer.Option("--override", help="Approve it regardless of the gate's verdict. Needs --reason.")
    ] = False,
) -> None:
    """Make a version the champion.

    If the champion has changed since it was evaluated, it is evaluated again.

    Example: morrow approve 3 --reason 'Read the report'
    """
    from ..registry.approval import approve_version
    from ..storage.git import get_current_actor

    workspace = options.open_selected_workspace(ctx)
    with show_progress("Approving..."):
        approve_version(workspace, version, get_current_actor(workspace), reason, override)
    console.print(f"Version {version} is the champion.")


def handle_reject_command(ctx: typer.Context, version: VersionArgument, reason: ReasonOption = "") -> None:
    """Reject a version.

    Only an override can then make it the champion.

    Example: morrow reject 4 --reason 'Trained on the pricing error'
    """
    from ..registry.approval import reject_version
    from ..storage.git import get_current_actor

    workspace = options.open_selected_workspace(ctx)
    reject_version(workspace, version, get_current_actor(workspace), reason)
    console.print(f"Version {version} is rejected.")


def handle_rollback_command(ctx: typer.Context, reason: ReasonOption = "") -> None:
    """Roll back to the previous champion.

    Example: morrow rollback --reason 'Complaints about the lists'
    """
    from ..registry.approval import roll_back_champion
    from ..storage.git import get_current_actor

    workspace = options.open_selected_workspace(ctx)
    console.print(
        f"Version {roll_back_champion(workspace, get_current_actor(workspace), reason)} is the champion again."
    )
