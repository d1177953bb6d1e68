"""morrow recommend, features"""

from collections import Counter
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ...events.columns import Column
from .options import console, open_selected_workspace

if TYPE_CHECKING:
    import polars as pl

OutputFileOption = Annotated[
    Path, typer.Option("--output", metavar="FILE", dir_okay=False, help="A .csv or .parquet file to write.")
]


class RankerChoice(StrEnum):
    """The values of `--ranker`."""

    full = "full"
    policy = "policy"


def handle_recommend_command(
    ctx: typer.Context,
    users_path: Annotated[
        Path, typer.Option("--users", metavar="FILE", exists=True, dir_okay=False, help="A table with user_id.")
    ],
    output_path: OutputFileOption,
    k: Annotated[int, typer.Option("--k", help="Items for each user.")] = 50,
    version: Annotated[int | None, typer.Option("--version", metavar="V", help="Default: the champion.")] = None,
    ranker: Annotated[
        RankerChoice, typer.Option("--ranker", help="`policy` gives the policy's own greedy list.")
    ] = RankerChoice.full,
    exclude_ordered: Annotated[
        bool, typer.Option("--exclude-ordered", help="Leave out what each user has ordered before.")
    ] = False,
) -> None:
    """Write each user's list for the day after the latest run.

    Example: morrow recommend --users users.csv --output lists.csv --k 10
    """
    from ...events.parsing.table_io import read_user_ids, validate_output_path, write_table
    from ...features.online.feast_import import import_feast
    from ...ranking.batch import RecommendationBatch, recommend_in_batches
    from ...workspace.registry import Registry
    from ..console import show_progress
    from ..registry.packages import ensure_version_directory
    from ..settings import load_last_valid_settings
    from ..stages.executors import open_executor

    workspace = open_selected_workspace(ctx)
    validate_output_path(output_path)
    settings, counts = load_last_valid_settings(workspace), Counter[str]()
    user_ids = read_user_ids(users_path, settings.events)

    def count_batch(batch: RecommendationBatch) -> pl.DataFrame:
        counts.update(
            rows=len(batch.recommendations),
            users=batch.recommendations[Column.USER_ID].n_unique(),
            unknown_users=batch.unknown_user_count,
        )
        return batch.recommendations

    with show_progress(f"Ranking for {len(user_ids):,} users..."), open_executor(workspace, settings) as executor:
        if version is None:
            version = Registry(workspace).get_champion()
        if version is not None:
            ensure_version_directory(workspace, version)
        import_feast()
        options = {"k": k, "ranker": ranker.value, "exclude_ordered": exclude_ordered}
        write_table(
            map(count_batch, recommend_in_batches(workspace.root, version, user_ids, executor, **options)), output_path
        )
    console.print(f"Wrote {counts['rows']:,} recommendations for {counts['users']:,} users to {output_path}.")
    if unknown_user_count := counts["unknown_users"]:
        console.print(f"The log has no history for {unknown_user_count:,} of the users, so they got a new user's list.")


def handle_features_command(
    ctx: typer.Context,
    rows_path: Annotated[
        Path,
        typer.Option(
            "--rows",
            metavar="FILE",
            exists=True,
            dir_okay=False,
            help="A table of user_id, item_id, timestamp and maybe source.",
        ),
    ],
    output_path: OutputFileOption,
) -> None:
    """Write each row's features as of its day.

    Example: morrow features --rows rows.csv --output features.parquet
    """
    from datetime import timedelta

    from ...events.log import EventLog
    from ...events.parsing.table_io import read_prediction_rows, validate_output_path, write_table
    from ...features.assembly import compute_point_in_time_features
    from ...features.offline.store import OfflineStore
    from ...workspace.errors import UsageError
    from ...workspace.lock import acquire_lock
    from ...workspace.registry import Registry
    from ..console import show_progress
    from ..registry.checkout import check_out_latest_data_if_dirty
    from ..settings import load_settings

    workspace = open_selected_workspace(ctx)
    validate_output_path(output_path)
    table = read_prediction_rows(rows_path, load_settings(workspace).events)
    with (
        acquire_lock(workspace, "run", "`morrow features`"),
        show_progress(f"Computing features of {len(table):,} rows..."),
    ):
        check_out_latest_data_if_dirty(workspace)
        days = [metadata.date for metadata in Registry(workspace).list_versions()]
        if not days:
            raise UsageError("No day has been ingested yet. `morrow run` does that.")
        max_day = max(days) + timedelta(1)
        if late_row_count := (table[Column.DAY] > max_day).sum():
            raise UsageError(
                f"{late_row_count:,} rows are dated after {max_day}, the last day whose history is all ingested. "
                "Leave them out, or use `morrow run` first."
            )
        feature_table = compute_point_in_time_features(
            OfflineStore(EventLog(workspace.log_directory), workspace.aggregates_directory, max_day), table
        )
        write_table(table.drop(Column.DAY).hstack(feature_table), output_path)
    console.print(f"Wrote {feature_table.width} features of {len(table):,} rows to {output_path}.")
