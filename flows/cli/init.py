"""morrow demo, morrow init"""

from pathlib import Path
from typing import Annotated

import typer

from ..console import format_command, show_progress
from .options import console


def handle_demo_command(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A new directory.")] = Path("demo"),
) -> None:
    """Try Morrow on public grocery transactions.

    It makes a workspace, runs three days, approves what passes, and recommends.

    Example: morrow demo
    """
    from .demo import run_demo

    run_demo(directory)


def handle_init_command(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="The directory of the new workspace.")],
    events_path: Annotated[
        str, typer.Option("--events", metavar="PATH", help="The log: a file, a directory or a glob, local or s3://.")
    ],
    items_path: Annotated[str | None, typer.Option("--items", metavar="PATH", help="A table of items.")] = None,
    column_assignments: Annotated[
        list[str] | None,
        typer.Option("--column", metavar="ROLE=NAME", help="The column that plays a role. Repeatable."),
    ] = None,
    setting_assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A setting of params.yaml. Repeatable.")
    ] = None,
) -> None:
    """Make a workspace for a log, and show how it was read.

    Example: morrow init shop --events 'orders/*.csv' --column user_id=Account
    """
    from ...events.schema_inference import describe_sources, infer_settings, split_column_options
    from ..operations.create import add_anonymous_user_ids, create_workspace_atomically
    from ..settings import compose_settings, parse_assignments, split_assignments
    from ..stages.run_inputs import validate_plugins

    columns, item_columns = split_column_options(split_assignments(column_assignments or [], "--column ROLE=NAME"))
    flags = {"path": events_path, "items": items_path, "columns": columns, "item_columns": item_columns}
    settings = compose_settings(
        {f"events.{name}": value for name, value in flags.items()} | parse_assignments(setting_assignments or [])
    )
    with show_progress("Reading the log..."):
        settings = settings.model_copy(update={"events": infer_settings(settings.events, directory)})
        with create_workspace_atomically(directory, settings) as workspace:
            # The plug-in files may be written after this command. A run checks their components' names.
            if setting_assignments and not settings.plugins:
                validate_plugins(workspace, settings)
            settings, placeholder_lines = add_anonymous_user_ids(workspace, settings)
            description_lines = describe_sources(workspace, settings.events, settings.checks)
    for line in (*description_lines, *placeholder_lines):
        console.print(line)
    console.print(f"Made the workspace {directory}. Next: {format_command(workspace, 'run')}")
