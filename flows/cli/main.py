"""The `morrow` command."""

import gc
import os
import sys
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from ...workspace.errors import MorrowError, PrefectUnavailableError
from ..console import error_console
from . import approval, clone, experiment, forget, history, init, recommend, report, run, serve, simulate

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": init.handle_demo_command,
    "init": init.handle_init_command,
    "run": run.handle_run_command,
    "status": approval.handle_status_command,
    "report": report.handle_report_command,
    "approve": approval.handle_approve_command,
    "reject": approval.handle_reject_command,
    "rollback": approval.handle_rollback_command,
    "recommend": recommend.handle_recommend_command,
    "features": recommend.handle_features_command,
    "serve": serve.handle_serve_command,
    "schedule": run.handle_schedule_command,
    "ui": run.handle_ui_command,
    "backtest": run.handle_backtest_command,
    "audit": history.handle_audit_command,
    "reproduce": history.handle_reproduce_command,
    "prune": history.handle_prune_command,
    "restore": history.handle_restore_command,
    "clone": clone.handle_clone_command,
    "forget": forget.handle_forget_command,
    "simulate": simulate.handle_simulate_command,
}
for name, command in _COMMANDS.items():
    app.command(name)(command)
app.add_typer(experiment.app, name="experiment")


def _print_release(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"morrow {version('morrow')}")
        raise typer.Exit


@app.callback()
def apply_global_options(
    ctx: typer.Context,
    directory: Annotated[
        Path | None, typer.Option("-C", metavar="DIR", help="The workspace. Default: the current directory.")
    ] = None,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show tracebacks and the libraries' warnings.")] = False,
    show_release: Annotated[bool, typer.Option("--version", callback=_print_release, help="Show the release.")] = False,
) -> None:
    """A recommender that is retrained every day, evaluated on the next, and promoted through a gate.

    Exit codes: 0 success, 1 crash, 2 invalid usage or settings, 3 invalid data, 4 the version did not pass the gate.

    Example: morrow -C shop run
    """
    ctx.ensure_object(dict)["verbose"] = verbose
    if not verbose:
        # A warnings filter would be overridden: Feast prepends its own on import.
        warnings.showwarning = lambda *_, **__: None
        os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")


def main() -> None:
    """Run the command line, and convert exceptions to error messages and exit codes."""
    # Imports allocate millions of objects and no garbage. Fewer collections make them a quarter faster.
    gc.set_threshold(200_000)
    options = {"verbose": False}
    try:
        app(obj=options, prog_name="morrow")
    except Exception as error:
        if options["verbose"]:
            traceback.print_exc()
        if isinstance(error, MorrowError):
            error_console.print(error)
            if isinstance(error, PrefectUnavailableError):
                # At a normal exit, Prefect would spend minutes trying to deliver its backlog of events.
                sys.stdout.flush()
                os._exit(error.exit_code)
            sys.exit(error.exit_code)
        error_console.print(
            f"Morrow failed: {type(error).__name__}: {error}\n`morrow --verbose ...` shows the traceback."
        )
        sys.exit(1)
    finally:
        gc.freeze()  # Skip garbage collection of the imported objects at interpreter exit.
