"""Data checks. Each derives the bounds that a day must satisfy from the statistics of the previous days."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import date, timedelta
from statistics import median

from ..columns import Column
from ..ingestion.statistics import DayStatistics
from ..schema import BASE_SCHEMA
from ..settings import CheckSettings

LOOKBACK_WEEKS = 8
RECENT_DAYS = 28
# Below this many rows, sampling noise alone would fail a check.
MIN_SAMPLE_SIZE = 20
LOW_VOLUME_RATIO = 0.3
# These columns are present only during experiments, or are backfilled days later.
INTERMITTENT_COLUMNS = (
    Column.FULFILLED,
    Column.RANDOM,
    Column.PROPENSITY,
    Column.CANDIDATES,
    Column.VERSION,
    Column.ARM,
)
# A few out-of-range values are reported without failing validation.
MIN_VALID_FRACTION = 0.99
MAX_REUSED_ID_FRACTION = 0.05
MIN_FLOOD_ORDERS = 50
StatisticsByDay = Mapping[date, DayStatistics]


class QuarantinedStatistics(DayStatistics):
    """A quarantined day in a history. It is in no baseline, and is not a closed day.

    It is empty unless the day failed only the volume check, in which case it is evidence of a change in volume.
    """


@dataclass(frozen=True)
class Bound:
    """A statistic of one column of a day, and its allowed range."""

    name: str
    column: str
    statistic: str  # sum, mean or median
    observed: float  # from DayStatistics, so earlier days are checked without rereading their rows
    low: float | None
    high: float | None
    message_template: str  # a format string with one field, for the statistic

    @property
    def is_satisfied(self) -> bool:
        return (self.low is None or self.observed >= self.low) and (self.high is None or self.observed <= self.high)

    @property
    def is_shortfall(self) -> bool:
        """Whether the bound is on a row count, and the day has too few rows."""
        return self.name in ("volume", "impressions") and self.low is not None and self.observed < self.low

    def format_message(self, day: date) -> str:
        """Return a sentence that gives the observed statistic of `day`."""
        return f"{day} has {self.message_template.format(self.observed)}."


def _is_baseline(statistics: DayStatistics) -> bool:
    return not isinstance(statistics, QuarantinedStatistics)


def get_recent_statistics(day: date, history: StatisticsByDay, day_count: int = RECENT_DAYS) -> list[DayStatistics]:
    """Return the statistics in `history` of the non-empty days among the `day_count` before `day`, newest first."""
    window = (history.get(day - timedelta(lag)) for lag in range(1, day_count + 1))
    return [statistics for statistics in window if statistics and statistics.rows and _is_baseline(statistics)]


def get_accepted_statistics(day: date, history: StatisticsByDay, settings: CheckSettings) -> list[DayStatistics]:
    """Return the recent statistics in `history` before `day` of the days that `settings` accepts.

    They widen the bounds immediately, so accepting one day is enough for a lasting change.
    """
    return get_recent_statistics(day, {d: history[d] for d in settings.accepted if d in history})


def get_weekday_statistics(day: date, history: StatisticsByDay) -> list[DayStatistics]:
    """Return the statistics in `history` for the weekday of `day` in the previous LOOKBACK_WEEKS weeks.

    Days without events are included, except those before the start of the log. Quarantined days are not.
    """
    first_day = next((d for d, statistics in history.items() if statistics.rows), day)
    days = (day - timedelta(weeks=lag) for lag in range(1, LOOKBACK_WEEKS + 1))
    return list(filter(_is_baseline, (history.get(d, DayStatistics()) for d in days if d >= first_day)))


def is_usually_closed(day: date, history: StatisticsByDay) -> bool:
    """Return whether the weekday of `day` had no events in at least half of the recent weeks in `history`."""
    earlier = get_weekday_statistics(day, history)
    return bool(earlier) and 2 * sum(not statistics.rows for statistics in earlier) >= len(earlier)


def get_baseline_orders(day: date, history: StatisticsByDay) -> float:
    """Return the median order line count on the recent non-empty days in `history` with the weekday of `day`, or 0."""
    return median([statistics.orders for statistics in get_weekday_statistics(day, history) if statistics.rows] or [0])


def compute_volume_ratio(day: date, history: StatisticsByDay) -> float:
    """Return the median ratio of orders to baseline on the last three non-empty days before `day` in `history`."""
    days = [d for lag in range(1, 8) if history.get(d := day - timedelta(lag), DayStatistics()).rows][:3]
    return median([history[d].orders / baseline for d in days if (baseline := get_baseline_orders(d, history))] or [1])


def iter_volume_bounds(
    day: date, current: DayStatistics, history: StatisticsByDay, settings: CheckSettings
) -> Iterator[Bound]:
    """Yield bounds on the order line and impression counts of `day`, whose statistics are `current`.

    The baseline is the median of the non-empty days in `history` with the same weekday, and `settings` gives the
    allowed ratios to it. The order bounds adapt to a drop or a rise in volume once it has lasted two days.
    """
    weekdays = [statistics for statistics in get_weekday_statistics(day, history) if statistics.rows]
    if not weekdays or is_usually_closed(day, history):
        return
    if (baseline := get_baseline_orders(day, history)) >= MIN_SAMPLE_SIZE:
        volume_ratio = compute_volume_ratio(day, history)
        low = settings.min_volume * baseline * (volume_ratio if volume_ratio < LOW_VOLUME_RATIO else 1)
        template = f"{{:,.0f}} order lines, where a usual {day:%A} has {baseline:,.0f}"
        yield Bound(
            "volume",
            Column.ORDERED,
            "sum",
            current.orders,
            low,
            settings.max_volume * baseline * max(volume_ratio, 1),
            template,
        )
    baseline = median(statistics.exported.get(Column.SHOWN, 0) for statistics in weekdays)
    if baseline >= MIN_SAMPLE_SIZE and any(
        statistics.exported.get(Column.SHOWN) for statistics in get_recent_statistics(day, history)[:1]
    ):
        template = f"{{:,.0f}} impressions, where a usual {day:%A} has {baseline:,.0f}"
        yield Bound(
            "impressions",
            Column.SHOWN,
            "sum",
            current.filled.get(Column.SHOWN, 0),
            settings.min_volume * baseline,
            None,
            template,
        )


def iter_value_bounds(
    day: date, current: DayStatistics, history: StatisticsByDay, settings: CheckSettings
) -> Iterator[Bound]:
    """Yield a bound on the median line value of `day`, to detect a change of unit such as euros to cents.

    `current` is the day's statistics, `history` gives the baseline, and `settings` the allowed ratio to it.
    """
    medians = [statistics.median_value for statistics in get_recent_statistics(day, history) if statistics.median_value]
    if medians and current.median_value is not None and current.valued_orders >= MIN_SAMPLE_SIZE / 4:
        baseline = median(medians)
        baselines = [
            baseline,
            *(statistics.median_value or baseline for statistics in get_accepted_statistics(day, history, settings)),
        ]
        low, high = min(baselines) / settings.max_value_shift, max(baselines) * settings.max_value_shift
        template = f"a median line value of {{:,.2f}}, where recent days have {baseline:,.2f}"
        yield Bound("values", Column.VALUE, "median", current.median_value, low, high, template)


def iter_null_bounds(
    day: date, current: DayStatistics, history: StatisticsByDay, settings: CheckSettings
) -> Iterator[Bound]:
    """Yield bounds that fail if `user_id` or `value` is null on nearly all order lines of `day`.

    `current` is the day's statistics, `history` gives the baseline non-null rates, and `settings` the accepted days.
    """
    days = [statistics for statistics in get_recent_statistics(day, history) if statistics.orders]
    accepted_days = [statistics for statistics in get_accepted_statistics(day, history, settings) if statistics.orders]
    for column, canonical_column in (("known_orders", Column.USER_ID), ("valued_orders", Column.VALUE)):
        baseline = median([getattr(statistics, column) / statistics.orders for statistics in days] or [0])
        baseline = min([baseline, *(getattr(statistics, column) / statistics.orders for statistics in accepted_days)])
        if baseline * current.orders >= MIN_SAMPLE_SIZE:
            template = (
                f"{canonical_column} on {{:,.0f}} of {current.orders:,} order lines, where {baseline:.0%} is usual"
            )
            yield Bound(
                f"nulls in {canonical_column}",
                column,
                "sum",
                getattr(current, column),
                baseline * current.orders / 10,
                None,
                template,
            )


def iter_duplicate_bounds(
    day: date, current: DayStatistics, history: StatisticsByDay, settings: CheckSettings
) -> Iterator[Bound]:
    """Yield a bound on the fraction of near-duplicate rows on `day`. Exact duplicates are already dropped.

    `current` is the day's statistics, `history` gives the baseline, and `settings` the allowed excess over it.
    """
    days = get_recent_statistics(day, history)
    if days and current.rows >= MIN_SAMPLE_SIZE:
        baseline = median(statistics.duplicates for statistics in days)
        baseline = max([baseline, *(other.duplicates for other in get_accepted_statistics(day, history, settings))])
        template = f"{{:.0%}} of rows with the user, item and time of another, where {baseline:.0%} is usual"
        yield Bound(
            "duplicates", "duplicate", "mean", current.duplicates, None, baseline + settings.max_duplicates, template
        )


def iter_top_item_bounds(
    day: date,
    current: DayStatistics,
    history: StatisticsByDay,
    settings: CheckSettings,
    min_orders: int = MIN_FLOOD_ORDERS,
) -> Iterator[Bound]:
    """Yield a bound on the order lines of the most ordered item of `day`, if it has at least `min_orders`.

    `current` is the day's statistics, `history` gives the baseline share, and `settings` the allowed excess over it.
    An accepted day raises the baseline for its own top item only.
    """
    days = [statistics for statistics in get_recent_statistics(day, history) if statistics.orders]
    if days and current.top_item_orders >= min_orders:
        baseline = median(statistics.top_item_orders / statistics.orders for statistics in days)
        accepted_shares = [
            statistics.top_item_orders / statistics.orders
            for statistics in get_accepted_statistics(day, history, settings)
            if statistics.top_item == current.top_item
        ]
        high = (max([baseline, *accepted_shares]) + settings.max_item_share) * current.orders
        template = f"one item on {{:,.0f}} of {current.orders:,} order lines, where {baseline:.0%} is usual"
        yield Bound("top item", "is_top_item", "sum", current.top_item_orders, None, high, template)


def compute_bounds(day: date, history: StatisticsByDay, settings: CheckSettings) -> list[Bound]:
    """Return all bounds for `day`, from the statistics in `history` and the thresholds in `settings`."""
    current = history.get(day, DayStatistics())
    return [
        bound
        for check in (
            iter_volume_bounds,
            iter_value_bounds,
            iter_null_bounds,
            iter_duplicate_bounds,
            iter_top_item_bounds,
        )
        for bound in check(day, current, history, settings)
    ]


def get_expected_columns(day: date, history: StatisticsByDay) -> list[str]:
    """Return the columns that the source files populated on each of the last five days before `day` in `history`."""
    days = get_recent_statistics(day, history)[:5] if history[day].exported else []
    counts = days[0].exported if days else {}
    stable_columns = [
        name for name in counts if all(statistics.exported.get(name, 0) >= MIN_SAMPLE_SIZE for statistics in days)
    ]
    return [name for name in stable_columns if name in days[0].filled and name not in INTERMITTENT_COLUMNS]


def list_failed_bounds(day: date, history: StatisticsByDay, settings: CheckSettings) -> list[Bound]:
    """Return every check that the non-empty `day` fails under `settings`, from the statistics in `history` alone."""
    current = history[day]
    bounds = compute_bounds(day, history, settings)
    for name in get_expected_columns(day, history):
        if name not in BASE_SCHEMA:
            template = f"no values in {name.replace('{', '{{').replace('}', '}}')}, unlike previous days"
            bounds.append(Bound(f"schema of {name}", name, "sum", current.filled.get(name, 0), 1, None, template))
    for name, row_count in current.out_of_range.items():
        fraction, template = row_count / current.filled[name], f"an out-of-range {name} on {{:.0%}} of rows"
        bounds.append(Bound(f"range of {name}", name, "mean", fraction, None, 1 - MIN_VALID_FRACTION, template))
    template = "{:.0%} of rows with the event_id of another item's row"
    bounds.append(
        Bound("event ids", Column.EVENT_ID, "mean", current.reused_ids, None, MAX_REUSED_ID_FRACTION, template)
    )
    return [bound for bound in bounds if not bound.is_satisfied]
