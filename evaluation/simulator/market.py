"""The simulated consumers and restaurants: their latent parameters, true probabilities and state."""

from datetime import UTC, date, datetime, time, timedelta

import numpy as np
import polars as pl

from ...events.columns import Column
from ...workspace.errors import UsageError
from .settings import ITEM_PREFIX, MAX_DAYS, MarketSettings

CUISINES = (
    *("bakery", "burgers", "chinese", "ethiopian", "greek", "indian"),
    *("korean", "mexican", "pizza", "salads", "sushi", "thai"),
)
CITIES = ("northport", "southport")
# At the equator, degrees of latitude and longitude are equally long.
CITY_CENTRES = np.array([[1.0, 30.0], [-1.0, 30.0]])
KM_PER_DEGREE = 111.195
WEEKDAY_MULTIPLIERS = (0.85, 0.85, 0.9, 0.95, 1.2, 1.2, 1.05)
HOUR_PROBABILITIES = np.array([1, 0, 0, 0, 0, 0, 1, 2, 3, 2, 2, 6, 10, 7, 3, 2, 3, 7, 12, 13, 10, 6, 4, 2]) / 96
USER_ARRIVAL_RATE = 0.004  # New users per day, as a fraction of the initial user count.
ITEM_TURNOVER_RATE = 0.004
LIKED_TASTE_THRESHOLD = 0.5  # Each tried cuisine with at least this taste raises the visit rate.


def compute_sigmoid(logit: np.ndarray) -> np.ndarray:
    """Return the logistic function of `logit`."""
    return 1 / (1 + np.exp(-logit))


def _compute_arrival_days(initial_count: int, daily_rate: float) -> np.ndarray:
    later_count = int(initial_count * daily_rate * MAX_DAYS)
    return np.concatenate(
        [np.full(initial_count, -MAX_DAYS), (np.arange(1, later_count + 1) / (initial_count * daily_rate)).astype(int)]
    )


class Consumers:
    """The parameters and state of `initial_count` consumers and of all who join later, sampled with `rng`."""

    def __init__(self, initial_count: int, rng: np.random.Generator) -> None:
        self.join_day = _compute_arrival_days(initial_count, USER_ARRIVAL_RATE)
        total_count = len(self.join_day)
        self.city = rng.integers(len(CITIES), size=total_count)
        self.coordinates = rng.uniform(-4, 4, (total_count, 2)).round(2)
        self.visit_rate = np.minimum(rng.lognormal(-1.6, 0.8, total_count), 1.5)
        self.conversion_intercept = rng.normal(-3.3, 0.4, total_count)
        self.price_sensitivity = rng.gamma(2, 0.2, total_count)
        self.basket_multiplier = rng.lognormal(0, 0.25, total_count)
        self.latent_factors = rng.normal(0, 0.5, (total_count, 3))
        self.taste = rng.normal(0, 0.8, (total_count, len(CUISINES)))
        # A taste affects a consumer's choices only after they have tried the cuisine.
        self.has_tried = rng.random(self.taste.shape) < compute_sigmoid(self.taste - 1)
        self.has_churned = np.zeros(total_count, bool)
        self.is_member = rng.random(total_count) < 0.25
        latitude, longitude = (CITY_CENTRES[self.city] + self.coordinates / KM_PER_DEGREE).T
        self.table = pl.DataFrame(
            {
                Column.USER_ID: pl.select(pl.format("u{}", pl.int_range(total_count))).to_series(),
                Column.CITY: pl.Series(CITIES).gather(self.city),
                Column.DEVICE: pl.Series(["ios", "android", "web"]).gather(
                    rng.choice(3, total_count, p=[0.45, 0.4, 0.15])
                ),
                Column.LANGUAGE: pl.Series(["en", "es", "fr"]).gather(rng.choice(3, total_count, p=[0.8, 0.15, 0.05])),
                Column.LATITUDE: latitude,
                Column.LONGITUDE: longitude,
            }
        )


class Restaurants:
    """The parameters of `initial_count` restaurants and of all that open later, sampled with `rng`."""

    def __init__(self, initial_count: int, rng: np.random.Generator) -> None:
        self.open_day = _compute_arrival_days(initial_count, ITEM_TURNOVER_RATE)
        total_count = len(self.open_day)
        self.close_day = np.maximum(self.open_day, 0) + 7 + rng.geometric(ITEM_TURNOVER_RATE, total_count)
        self.city = np.arange(total_count) % len(CITIES)
        self.coordinates = rng.uniform(-4, 4, (total_count, 2)).round(2)
        self.radius = rng.integers(5, 11, total_count).astype(float)
        self.cuisine = rng.integers(len(CUISINES), size=total_count)
        self.quality = rng.normal(0, 0.45, total_count)
        # The logging policy's estimate of quality: it has a permanent error, and is biased against new restaurants.
        self.reputation = self.quality + rng.normal(0, 0.35, total_count) - 0.4 * (self.open_day >= 0)
        self.latent_factors = rng.normal(0, 0.5, (total_count, 3))
        self.is_expensive = rng.random(total_count) < 0.2
        # The log of a price multiplier.
        self.log_price = rng.normal(0, 0.2, total_count) + np.where(self.is_expensive, 1.0, 0.0)
        self.reliability = rng.normal(3.0, 0.8, total_count)
        self.retention_effect = rng.normal(0, 0.8, total_count)  # Affects churn, and is not observable before an order.
        self.lunch_effect = rng.normal(0, 0.25, total_count)
        chain = np.where(rng.random(total_count) < 0.4, self.cuisine, len(CUISINES) + np.arange(total_count))
        latitude, longitude = (CITY_CENTRES[self.city] + self.coordinates / KM_PER_DEGREE).T
        self.table = pl.DataFrame(
            {
                Column.ITEM_ID: [f"{ITEM_PREFIX}{index:04}" for index in range(total_count)],
                Column.NAME: [f"{CUISINES[cuisine].title()} {index}" for index, cuisine in enumerate(self.cuisine)],
                Column.PROVIDER_ID: [f"p{index}" for index in chain],
                Column.CATEGORY: pl.Series(CUISINES).gather(self.cuisine),
                Column.LATITUDE: latitude,
                Column.LONGITUDE: longitude,
                Column.DELIVERY_RADIUS: self.radius,
            }
        )


class Market:
    """A market with `settings`, at the start of one day.

    Consumers and restaurants are identified by index, and their `table` holds their ids.
    """

    def __init__(self, settings: MarketSettings) -> None:
        self.settings = settings
        self.day_index = 0
        self.users = Consumers(settings.users, self.create_rng("users"))
        self.items = Restaurants(settings.items, self.create_rng("items"))
        self.has_ordered = np.zeros((len(self.users.join_day), len(self.items.open_day)), bool)

    @property
    def day(self) -> date:
        return self.settings.start + timedelta(self.day_index)

    @property
    def is_open(self) -> np.ndarray:
        """A mask of the restaurants that are open on the current day."""
        return (self.items.open_day <= self.day_index) & (self.day_index < self.items.close_day)

    def create_rng(self, stream_name: str) -> np.random.Generator:
        """Return the generator for the current day and `stream_name`, so that two rankers get common random numbers."""
        return np.random.default_rng([self.settings.seed, self.day_index, *stream_name.encode()])

    def build_catalog(self) -> pl.DataFrame:
        """Return the items table: every restaurant that has opened so far."""
        return self.items.table.with_columns(available=self.is_open).filter(self.items.open_day <= self.day_index)

    def visits(self) -> pl.DataFrame:
        """Return the current day's sessions in time order, with their context. A page's `session` is a row index."""
        if self.day_index >= MAX_DAYS:
            raise UsageError(f"A simulated market lasts {MAX_DAYS} days.")
        users, rng = self.users, self.create_rng("visits")
        liked_cuisine_count = (users.has_tried & (users.taste >= LIKED_TASTE_THRESHOLD)).sum(axis=1)
        rate = users.visit_rate * (0.8 + 0.15 * liked_cuisine_count) * WEEKDAY_MULTIPLIERS[self.day.weekday()]
        visit_probability = rate * ((users.join_day <= self.day_index) & ~users.has_churned) / 3
        # Up to three visits, each sampled separately, so that a consumer's draws do not depend on another's state.
        user, visit_index = np.nonzero(rng.random((len(rate), 3)) < visit_probability[:, None])
        hour = rng.choice(24, (len(rate), 3), p=HOUR_PROBABILITIES)[user, visit_index]
        second = hour * 3600 + rng.integers(3600, size=(len(rate), 3))[user, visit_index]
        visits = users.table[user].with_columns(
            user=user,
            hour=hour,
            session_id=pl.format("d{}-{}-{}", pl.lit(self.day_index), Column.USER_ID, pl.Series(visit_index)),
            timestamp=datetime.combine(self.day, time(), UTC) + pl.duration(seconds=pl.lit(second)),
        )
        return visits.sort(Column.TIMESTAMP, Column.SESSION_ID)

    def compute_true_values(self, user: np.ndarray, item: np.ndarray, hour: np.ndarray) -> dict[str, np.ndarray]:
        """Return the fees, the delivery time and each objective's true value, given that the item is examined.

        `user` and `item` are indices, and `hour` is the hour of the day. Each has one element per impression.
        """
        users, items = self.users, self.items
        cuisine, price = items.cuisine[item], items.log_price[item]
        offset = users.coordinates.take(user, axis=0) - items.coordinates.take(item, axis=0)
        distance = np.sqrt(np.einsum("ij,ij->i", offset, offset))
        is_peak_hour = (hour == 12) | (hour == 18) | (hour == 19)
        delivery_fee = np.where(users.is_member[user], 0, 1 + np.floor(distance) / 2)
        taste = users.taste[user, cuisine]
        affinity = items.quality[item] + np.einsum(
            "ij,ij->i", users.latent_factors.take(user, axis=0), items.latent_factors.take(item, axis=0)
        )
        conversion_logit = (
            users.conversion_intercept[user]
            + affinity
            + np.where(users.has_tried[user, cuisine], taste, -0.2)
            + self.has_ordered[user, item] * 0.8
            + np.where(hour < 15, 1, -1) * items.lunch_effect[item]
            - users.price_sensitivity[user] * (price + 0.2 * (delivery_fee + is_peak_hour))
            - 0.08 * (distance - 4)
        )
        is_deliverable = self.is_open[item] & (users.city[user] == items.city[item]) & (distance <= items.radius[item])
        fulfilment_probability = compute_sigmoid(items.reliability[item] - 0.12 * distance - 0.3 * is_peak_hour)
        churn_probability = compute_sigmoid(-3.4 - items.retention_effect[item] - 0.4 * (affinity + taste))
        return {
            Column.DELIVERY_FEE: delivery_fee,
            Column.BUSY_FEE: is_peak_hour * 1.0,
            Column.SERVICE_FEE: np.where(items.is_expensive[item], 3.0, 1.5),
            Column.DELIVERY_MINUTES: np.rint(18 + 3 * distance + 8 * is_peak_hour),
            "conversion": compute_sigmoid(conversion_logit) * is_deliverable,
            "basket_value": 20 * users.basket_multiplier[user] * np.exp(price),
            "service_quality": fulfilment_probability,
            # The probability of permanent churn after a fulfilled order.
            "leaves": churn_probability,
        }

    def end_day(self, user: np.ndarray, item: np.ndarray, churned_users: np.ndarray) -> None:
        """Record the orders of the index pairs (`user`, `item`), remove `churned_users`, and advance by one day."""
        self.has_ordered[user, item] = True
        self.users.has_tried[user, self.items.cuisine[item]] = True
        self.users.has_churned[churned_users] = True
        self.day_index += 1
