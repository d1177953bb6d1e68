"""Three synthetic datasets with extreme shapes. None of Morrow's settings was tuned on them."""

from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from pathlib import Path

import numpy as np
import polars as pl

FIRST_DAY = date(2023, 2, 6)
_PREFERRED_ITEM_COUNT = 40


@dataclass(frozen=True)
class DatasetSpec:
    """The size and file layout of a synthetic dataset."""

    user_count: int
    item_count: int
    day_count: int
    sessions_per_day: int
    rows_per_session: int  # Impressions if `has_impressions`, otherwise order lines.
    has_impressions: bool = False
    files_per_day: int = 1  # 0 writes the whole history to one file.
    suffix: str = "csv"

    @property
    def last_day(self) -> date:
        """The last day of the history, which is the date of the first run."""
        return FIRST_DAY + timedelta(self.day_count - 1)

    def __str__(self) -> str:
        row_count = self.day_count * self.sessions_per_day * self.rows_per_session
        row_type = "impressions" if self.has_impressions else "order lines"
        files = (
            f"{self.day_count * self.files_per_day:,} {self.suffix} files"
            if self.files_per_day
            else f"one {self.suffix} file"
        )
        return (
            f"{row_count:,} {row_type} over {self.day_count} days in {files}, "
            f"from up to {self.user_count:,} users and {self.item_count:,} items"
        )


DATASET_SPECS = {
    "small": DatasetSpec(
        user_count=40, item_count=500, day_count=250, sessions_per_day=32, rows_per_session=10, files_per_day=8
    ),
    "medium": DatasetSpec(
        user_count=2000, item_count=150_000, day_count=90, sessions_per_day=100, rows_per_session=20, files_per_day=0
    ),
    "large": DatasetSpec(
        user_count=300_000,
        item_count=1500,
        day_count=240,
        sessions_per_day=700,
        rows_per_session=6,
        has_impressions=True,
        suffix="parquet",
    ),
}


def write_history(spec: DatasetSpec, output_directory: Path) -> list[Path]:
    """Write the items table and the events of `spec` up to its last day to `output_directory`, and return the paths."""
    (output_directory / "events").mkdir(parents=True)
    item = pl.int_range(spec.item_count)
    columns = {"item_id": pl.format("p{}", item), "category": pl.format("c{}", item % 37)}
    pl.select(**columns, provider_id=pl.format("m{}", item % 211)).write_parquet(output_directory / "items.parquet")
    days = [FIRST_DAY + timedelta(day_index) for day_index in range(spec.day_count)]
    if spec.files_per_day:
        paths = [path for day in days for path in write_day(spec, day, output_directory)]
    else:
        events = pl.concat(generate_events(spec, day) for day in days)
        paths = [_write_table(events, output_directory / "events" / f"all.{spec.suffix}")]
    return [*paths, output_directory / "items.parquet"]


def write_day(spec: DatasetSpec, day: date, output_directory: Path) -> list[Path]:
    """Write the events of `spec` on `day` to `output_directory`, and return the paths."""
    table = generate_events(spec, day)
    chunks = table.iter_slices(len(table) // max(spec.files_per_day, 1))
    return [
        _write_table(chunk, output_directory / "events" / f"{day}-part{index}.{spec.suffix}")
        for index, chunk in enumerate(chunks)
    ]


def generate_events(spec: DatasetSpec, day: date) -> pl.DataFrame:
    """Return the events of `spec` on `day`. Half are the user's preferred items; the rest follow a power law."""
    rng, row_count = np.random.default_rng([20230206, day.toordinal()]), spec.sessions_per_day * spec.rows_per_session
    session, position = np.divmod(np.arange(row_count), spec.rows_per_session)
    user = rng.integers(spec.user_count, size=spec.sessions_per_day)[session]
    is_preferred = rng.random(row_count) < 0.5
    preferred_item = (user * 7919 + rng.integers(_PREFERRED_ITEM_COUNT, size=row_count) ** 2) % spec.item_count
    item = np.where(is_preferred, preferred_item, (spec.item_count * rng.random(row_count) ** 4).astype(int))
    second = np.sort(rng.integers(86_000, size=spec.sessions_per_day))[session]
    table = pl.DataFrame({"user": user, "item": item, "session": session, "second": second, "position": position})
    columns = {
        "user_id": pl.format("u{}", "user"),
        "item_id": pl.format("p{}", "item"),
        "timestamp": datetime.combine(day, time()) + pl.duration(seconds="second", milliseconds="position"),
    }
    session_id, value = pl.format(f"{day}-{{}}", "session"), 2 + pl.col("item") % 23 / 2
    if not spec.has_impressions:
        return table.select(**columns, order_id=session_id, value=value)
    outcome_draw = pl.Series(rng.random(row_count) * (1 + position / 4) / np.where(is_preferred, 3, 1))
    return table.select(
        **columns,
        session_id=session_id,
        source=pl.when(pl.col("position") < 4).then(pl.lit("popular")).otherwise(pl.lit("single")),
        row=(pl.col("position") - 3).clip(0),
        slot=pl.when(pl.col("position") < 4).then("position").otherwise(0),
        viewed=outcome_draw < 0.15,
        ordered=outcome_draw < 0.04,
        value=pl.when(outcome_draw < 0.04).then(value),
    )


def _write_table(table: pl.DataFrame, path: Path) -> Path:
    (table.write_csv if path.suffix == ".csv" else table.write_parquet)(path)
    return path
