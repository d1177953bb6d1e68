"""morrow clone"""

from pathlib import Path
from typing import Annotated

import typer


def handle_clone_command(
    remote: Annotated[str, typer.Argument(metavar="REMOTE", help="The workspace's archive.remote.")],
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty directory.")],
) -> None:
    """Rebuild a workspace from its archive alone.

    It gets the versions, the decisions and the data. S3-compatible storage is named in AWS_ENDPOINT_URL.

    Example: morrow clone s3://morrow/archive shop
    """
    from ..console import show_progress
    from ..registry.opening import open_workspace
    from ..status_output import print_status
    from ..storage.remote import clone_workspace

    with show_progress("Fetching the history and the latest data..."):
        clone_workspace(remote, directory.resolve())
    print_status(open_workspace(directory))
