"""`morrow serve`."""

from typing import Annotated

import typer

from . import options
from .options import console


def handle_serve_command(
    ctx: typer.Context,
    port: Annotated[int, typer.Option("--port", min=0, max=65535, help="The port; 0 takes any free one.")] = 8000,
    host: Annotated[
        str, typer.Option("--host", help="The address. Beyond loopback, MORROW_TOKEN must be set.")
    ] = "127.0.0.1",
) -> None:
    """Serve the champion's recommendations over HTTP.

    Impressions are logged for the next run.

    Example: morrow serve --port 8000
    """
    from ...serving.server import bind_socket, run_server
    from ..registry.publication import watch_alias
    from ..settings import load_last_valid_settings

    workspace = options.open_selected_workspace(ctx)
    settings = load_last_valid_settings(workspace)
    with bind_socket(host, port) as listener, watch_alias(workspace):
        run_server(
            workspace,
            listener,
            settings.serving,
            settings.store,
            settings.experiment,
            settings.events,
            settings.get_condition_limits(),
            console.print,
        )
