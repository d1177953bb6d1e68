"""`morrow experiment`."""

from datetime import date
from pathlib import Path
from typing import Annotated

import typer

from ...events.columns import Column
from ..console import show_progress
from . import options
from .options import JsonOption, console, make_date_option

app = typer.Typer(
    no_args_is_help=True,
    help="Split users between versions or weights, and compare them.\n\n"
    "Example: morrow experiment start big --arm a --arm b:basket_value=0.5",
)
ExperimentNameArgument = Annotated[
    str | None, typer.Argument(metavar="name", help="By default the running experiment, or else the latest.")
]


@app.command("start")
def handle_experiment_start_command(
    ctx: typer.Context,
    name: Annotated[
        str, typer.Argument(metavar="name", help="Lower-case letters, digits, - and _. It seeds the split.")
    ],
    arms: Annotated[
        list[str],
        typer.Option(
            "--arm",
            metavar="NAME[:KEY=VALUE,...]",
            help="Once for each arm, the control first. Keys: version, share, an objective's weight, or weights=none.",
        ),
    ],
    start_date: Annotated[date | None, make_date_option("--start", help="The first day; by default today.")] = None,
) -> None:
    """Start an experiment.

    A running server follows it within seconds.

    Example: morrow experiment start next --arm a --arm b:version=7,share=0.25
    """
    from ..registry import experiments

    experiment = experiments.start_experiment(options.open_selected_workspace(ctx), name, arms, start_date)
    console.print(f"Started {experiment}")


@app.command("stop")
def handle_experiment_stop_command(ctx: typer.Context) -> None:
    """Stop the running experiment, and give everyone the champion.

    Example: morrow experiment stop
    """
    from ..registry import experiments

    console.print(f"Stopped {experiments.stop_experiment(options.open_selected_workspace(ctx))}")


@app.command("list")
def handle_experiment_list_command(ctx: typer.Context) -> None:
    """List the experiments, and any holdback that is being served.

    Example: morrow experiment list
    """
    from ...evaluation.experiments import assignment
    from ..settings import load_settings

    workspace = options.open_selected_workspace(ctx)
    experiments, running_experiment = (
        assignment.load_experiments(workspace),
        assignment.find_active_experiment(workspace, load_settings(workspace).experiment),
    )
    experiments += [running_experiment] if running_experiment and running_experiment not in experiments else []
    console.print("\n".join(map(str, experiments)) or "There are no experiments.")


@app.command("analyse")
def handle_experiment_analyse_command(
    ctx: typer.Context, name: ExperimentNameArgument = None, as_json: JsonOption = False
) -> None:
    """Compare the arms on the days that have been run.

    It is safe to look every day.

    Example: morrow experiment analyse --json
    """
    from ...evaluation.experiments.formatting import format_analysis
    from ..registry import experiments

    workspace = options.open_selected_workspace(ctx)
    with show_progress("Analysing..."):
        result = experiments.run_experiment_analysis(workspace, name)
    for renderable in [result.model_dump_json(indent=1)] if as_json else format_analysis(result):
        console.print(renderable)


@app.command("assign")
def handle_experiment_assign_command(
    ctx: typer.Context,
    users_path: Annotated[Path, typer.Option("--users", help="A CSV or Parquet table with user_id.")],
    output_path: Annotated[Path, typer.Option("--output", help="Where to write user_id and arm, as CSV or Parquet.")],
    name: ExperimentNameArgument = None,
) -> None:
    """Write each user's arm to a file.

    This is for lists that are served by something other than `morrow serve`.

    Example: morrow experiment assign --users users.csv --output arms.csv
    """
    import polars as pl

    from ...evaluation.experiments import assignment
    from ...events.parsing.table_io import read_user_ids, write_table

    experiment, user_ids = (
        assignment.find_experiment(options.open_selected_workspace(ctx), name),
        read_user_ids(users_path),
    )
    arms = pl.Series(
        "arm", [experiment.format_arm_label(experiment.assign_arm(user_id)) for user_id in user_ids], pl.String
    )
    write_table(pl.DataFrame([user_ids.alias(Column.USER_ID), arms]), output_path)
    console.print(f"Wrote the arms of {len(user_ids):,} users to {output_path}.")
