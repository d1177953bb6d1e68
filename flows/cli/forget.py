"""`morrow forget`."""

from pathlib import Path
from typing import Annotated

import typer

from ...workspace.errors import UsageError
from ..console import show_progress
from . import options
from .options import console


def handle_forget_command(
    ctx: typer.Context,
    users_path: Annotated[
        Path, typer.Option("--users", metavar="FILE", help="A table with the user_id of each user to erase.")
    ],
) -> None:
    """Erase users from the stores, the history and later runs.

    This cannot be undone. If it is interrupted, the next run finishes it.

    Example: morrow forget --users requests.csv
    """
    from ...events.parsing.table_io import read_user_ids
    from ..registry.erasure import forget_users
    from ..settings import load_settings

    workspace = options.open_selected_workspace(ctx)
    user_ids = read_user_ids(users_path, load_settings(workspace).events).unique()
    if user_ids.is_empty():
        raise UsageError(f"{users_path} lists no user. Put one id on each line, under the header user_id.")
    with show_progress("Erasing..."):
        erasure = forget_users(workspace, user_ids)
    console.print(f"Erased {erasure.row_count:,} rows of {len(user_ids):,} users. Later runs leave them out.")
    if erasure.versions:
        console.print(f"These versions still serve, and no longer reproduce: {', '.join(map(str, erasure.versions))}.")
    console.print("Your source files, and other clones of this workspace, are as they were.")
