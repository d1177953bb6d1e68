"""morrow audit, reproduce, prune, restore"""

import json
from datetime import date
from typing import Annotated

import typer

from ..console import show_progress
from . import options
from .options import JsonOption, VersionArgument, console, make_date_option


def handle_audit_command(
    ctx: typer.Context,
    subject: Annotated[
        str | None, typer.Argument(metavar="V", help="A version, or a day as YYYY-MM-DD. Default: the champion.")
    ] = None,
    other_subject: Annotated[
        str | None, typer.Argument(metavar="W", help="A second version or day, to compare with.")
    ] = None,
    as_json: JsonOption = False,
    show_all: Annotated[bool, typer.Option("--all", help="List every metric, setting and hash.")] = False,
) -> None:
    """Show why a version went live, or how two versions differ.

    It shows when the version was served, who approved it, how it was evaluated and what it was built from. A day
    selects the last version served on it or, if none was, the one evaluated on it.

    Example: morrow audit 2017-10-31
    """
    from ..operations.audit import diff_audits, format_audit, format_audit_diff, resolve_audit

    workspace = options.open_selected_workspace(ctx)
    result, format_result = resolve_audit(workspace, subject), format_audit
    if other_subject is not None:
        result, format_result = diff_audits(result, resolve_audit(workspace, other_subject)), format_audit_diff  # type: ignore[assignment]
    print(json.dumps(result, indent=1, default=str) if as_json else "\n".join(format_result(result, show_all)))


def handle_reproduce_command(ctx: typer.Context, version: VersionArgument) -> None:
    """Rebuild a version, and confirm that it predicts the same.

    It is trained and evaluated again from its history, in a temporary directory.

    Example: morrow reproduce 3
    """
    from ..operations.reproduce import reproduce_version

    workspace = options.open_selected_workspace(ctx)
    with show_progress("Reproducing..."):
        result = reproduce_version(workspace, version, console.print)
    console.print(
        f"Version {version} reproduces: the same verdict, and the same {result.row_count:,} recommendations for "
        f"{result.user_count:,} users (largest difference in a prediction: {result.max_difference:.2g})."
    )


def handle_prune_command(
    ctx: typer.Context,
    cutoff_date: Annotated[date, make_date_option("--before", help="Versions of earlier days are pruned.")],
    former_champion_count: Annotated[
        int | None,
        typer.Option(
            "--keep-champions",
            metavar="N",
            min=0,
            help="Keep only the N former champions that rollbacks would restore first. Default: all of them.",
        ),
    ] = None,
) -> None:
    """Free the space of old versions.

    Their data and models are deleted. Their metadata is kept. A version that is being served is never pruned.

    Example: morrow prune --before 2017-09-01
    """
    from ..operations.pruning import prune_versions

    workspace = options.open_selected_workspace(ctx)
    with show_progress("Pruning..."):
        versions, freed_bytes = prune_versions(workspace, cutoff_date, former_champion_count)
    console.print(f"Pruned versions: {', '.join(map(str, versions)) or 'none'}. Freed {freed_bytes / 1e6:,.1f} MB.")


def handle_restore_command(
    ctx: typer.Context,
    version: Annotated[int | None, typer.Argument(metavar="V", help="Also fetch this version's files.")] = None,
) -> None:
    """Repair the workspace, and synchronize it with its archive.

    It rebuilds damaged or missing model files, MLflow and the online store, also on new servers. It pulls another
    copy's commits, and sends the archive any file that it lacks.

    Example: morrow restore
    """
    from ..registry.opening import write_local_config
    from ..registry.packages import ensure_package
    from ..registry.restore import restore_workspace
    from ..status_output import print_status

    workspace = options.open_selected_workspace(ctx)
    with show_progress("Restoring..."):
        write_local_config(workspace)
        restore_workspace(workspace)
        if version is not None:
            ensure_package(workspace, version)
    print_status(workspace)
