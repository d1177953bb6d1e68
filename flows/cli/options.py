"""Shared by the commands: workspace lookup and common option types."""

from datetime import date
from pathlib import Path
from typing import Annotated, Any

import typer

from ...workspace.paths import Workspace
from ..console import console

__all__ = ["JsonOption", "VersionArgument", "console", "make_date_option", "open_selected_workspace"]


def make_date_option(*names: str, help: str) -> Any:
    """Return a Typer option that parses an ISO date, with the flags `names` and the text `help`."""
    return typer.Option(*names, parser=_parse_date, metavar="YYYY-MM-DD", help=help)


def _parse_date(text: str) -> date:
    try:
        return date.fromisoformat(text)
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a date such as 2017-10-31.") from None


def parse_version_number(text: str) -> int:
    """Parse `text` as a version number. Raise BadParameter if it is not an integer."""
    try:
        return int(text)
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a version's number. `morrow status` lists them.") from None


JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
VersionArgument = Annotated[
    int, typer.Argument(metavar="V", parser=parse_version_number, help="A version, as `morrow status` lists them.")
]


def open_selected_workspace(ctx: typer.Context) -> Workspace:
    """Open the workspace that the -C option in `ctx` names, or else the one that contains the working directory."""
    from ..registry.opening import open_workspace

    return open_workspace(ctx.find_root().params["directory"] or Path.cwd())
