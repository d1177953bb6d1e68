"""morrow report"""

from pathlib import Path
from typing import Annotated

import typer

from ..console import show_progress
from . import options


def handle_report_command(
    ctx: typer.Context,
    version: Annotated[
        int | None,
        typer.Argument(metavar="V", parser=options.parse_version_number, help="Default: the newest version."),
    ] = None,
    output_path: Annotated[
        Path | None, typer.Option("--output", dir_okay=False, help="Default: reports/version-V.html in the workspace.")
    ] = None,
) -> None:
    """Write a web page of a version's verdict and evidence.

    The page is one file that loads nothing else, so it can be mailed.

    Example: morrow report 3 --output report.html
    """
    from ...evaluation.report.rendering import render_report
    from ...workspace.errors import UsageError
    from ...workspace.files import write_text_atomically
    from ...workspace.registry import Registry
    from ..registry.packages import ensure_version_directory

    workspace = options.open_selected_workspace(ctx)
    registry = Registry(workspace)
    versions = registry.list_versions()
    if not versions:
        raise UsageError("There is no version to report on yet. `morrow run` makes one.")
    metadata = versions[-1] if version is None else registry.get_version(version)
    with show_progress("Rendering the report..."):
        directory = ensure_version_directory(workspace, metadata.version)
        html = render_report(metadata, directory, versions, registry.read_decisions(), registry.get_champion())
    output_path = output_path or workspace.root / "reports" / f"version-{metadata.version}.html"
    try:
        write_text_atomically(output_path, html)
    except OSError as error:
        raise UsageError(
            f"{output_path} cannot be written: {error.strerror}. Name another path with --output."
        ) from error
    options.console.print(
        f"Version {metadata.version} ({metadata.date}): {metadata.verdict}. Open in a browser: {output_path}"
    )
