"""morrow run, backtest, schedule, ui"""

from datetime import date
from pathlib import Path
from typing import Annotated, Any

import typer

from . import options
from .options import console, make_date_option


def _make_port_option(flag: str) -> Any:
    return typer.Option(flag, min=0, max=65535, help="A port on 127.0.0.1; 0 takes any free one.")


def handle_run_command(
    ctx: typer.Context,
    day: Annotated[
        date | None,
        make_date_option("--date", help="Declare this day complete and run it alone. Default: each missed day."),
    ] = None,
    accept_reason: Annotated[
        str | None,
        typer.Option(
            "--accept",
            metavar="REASON",
            help="Accept the day's failed checks, its late rows or a changed mapping, and record the reason.",
        ),
    ] = None,
) -> None:
    """Train a version, evaluate it on a day, and register it.

    Exits with 3 if the data fails validation, and with 4 if the gate does not pass the version.

    Example: morrow run --date 2017-10-31
    """
    from ...workspace.errors import UsageError
    from ..orchestration import runner

    workspace = options.open_selected_workspace(ctx)
    if accept_reason is not None:
        if day is None:
            raise UsageError("--accept needs --date, to say which day is accepted.")
        runner.accept_day(workspace, day, accept_reason)
    runner.run_workspace(workspace, day)


def handle_backtest_command(
    ctx: typer.Context,
    first_day: Annotated[date, make_date_option("--from", help="The first day to evaluate.")],
    last_day: Annotated[date, make_date_option("--to", help="The last day to evaluate.")],
    output_directory: Annotated[
        Path | None,
        typer.Option(
            "--output", file_okay=False, help="A directory for the results. Default: the workspace's reports."
        ),
    ] = None,
) -> None:
    """Replay a range of days, leaving the champion as it is.

    Example: morrow backtest --from 2017-10-11 --to 2017-10-31
    """
    import json

    from ...evaluation.report.plots import save_auc_by_day
    from ...workspace.files import write_text_atomically
    from ..console import show_progress
    from ..operations.backtest import run_backtest
    from ..settings import load_settings
    from ..status_output import build_version_table

    workspace, versions = options.open_selected_workspace(ctx), []
    with show_progress("Replaying..."):
        for metadata in run_backtest(workspace, load_settings(workspace), first_day, last_day):
            versions.append(metadata)
            reason_suffix = "" if metadata.verdict == "passed" else f": {' '.join(metadata.reasons)}"
            console.print(f"{metadata.date} {metadata.verdict}{reason_suffix}")
    annotations = [f"against {metadata.rival}" if metadata.rival else "" for metadata in versions]
    console.print("", build_version_table(versions, annotations), soft_wrap=False)
    days = [
        metadata.model_dump(mode="json", include={"date", "verdict", "metrics"}) | {"reasons": metadata.reasons}
        for metadata in versions
    ]
    stem = (output_directory or workspace.root / "reports") / f"backtest-{first_day}-{last_day}"
    write_text_atomically(stem.with_suffix(".json"), json.dumps(days, indent=1))
    save_auc_by_day(days, stem.with_suffix(".png"), versions[-1].reports["evidence"]["simulated"])
    passed_count = sum(metadata.verdict == "passed" for metadata in versions)
    console.print(f"{passed_count} of {len(versions)} days passed. The plot and the figures: {stem}.png and .json")


def handle_schedule_command(
    ctx: typer.Context,
    port: Annotated[int, _make_port_option("--port")] = 4200,
    run_now: Annotated[bool, typer.Option("--now", help="Also start a run immediately.")] = False,
    health_port: Annotated[
        int | None,
        typer.Option("--health-port", min=1, max=65535, help="A port on 127.0.0.1 for the worker's GET /health."),
    ] = None,
) -> None:
    """Run the flow every night, until stopped.

    With schedule.pool, runs go through a Prefect work pool, and this command is its worker.

    Example: morrow schedule --now
    """
    from ..orchestration.services import run_scheduler

    run_scheduler(options.open_selected_workspace(ctx), port, run_now, health_port)


def handle_ui_command(
    ctx: typer.Context,
    prefect_port: Annotated[int, _make_port_option("--prefect-port")] = 4200,
    mlflow_port: Annotated[int, _make_port_option("--mlflow-port")] = 5000,
) -> None:
    """Serve Prefect's and MLflow's web interfaces, until stopped.

    Example: morrow ui --mlflow-port 5001
    """
    from ..orchestration.services import serve_web_interfaces

    serve_web_interfaces(options.open_selected_workspace(ctx), prefect_port, mlflow_port)
