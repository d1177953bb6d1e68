"""The `Carousel` protocol and the built-in kinds of row."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ...events.columns import Column
from ...features.groups.base import Indices
from ...workspace.components import Component
from ..day import RankingDay
from ..settings import CarouselSettings

type CarouselRows = Iterator[tuple[str, NDArray[np.bool_]]]

_MAX_ITEMS = 20  # More than a row shows, since rows above it may take some.
_MIN_ITEMS = 2
_MAX_CATEGORY_ROWS = 3


class CarouselContext(NamedTuple):
    """One request's candidates on `day`, best first: each one's `item` index, and whether the user has ordered it."""

    day: RankingDay
    item: Indices
    ordered_before: NDArray[np.bool_]


class Carousel(Component, Protocol):
    """A kind of row. An entry of `ranking.rows` selects it by giving its `name` as `kind`."""

    kind: ClassVar[str] = "carousel"

    @abstractmethod
    def select_rows(self, row: CarouselSettings, context: CarouselContext) -> CarouselRows:
        """Yield the name of each row that the setting `row` makes, and a mask of the candidates in `context` for it."""


class OrderAgainCarousel(Carousel):
    """The items that the user has ordered."""

    name = "order_again"

    def select_rows(self, row: CarouselSettings, context: CarouselContext) -> CarouselRows:
        """Yield one row, named by `row`, from `context`."""
        yield row.name, context.ordered_before


class PopularCarousel(Carousel):
    """The most popular items."""

    name = "popular"

    def select_rows(self, row: CarouselSettings, context: CarouselContext) -> CarouselRows:
        """Yield one row, named by `row`, from `context`."""
        yield row.name, np.isin(context.item, context.day.popular_items[: 2 * _MAX_ITEMS])


class NewItemsCarousel(Carousel):
    """The items that appeared recently."""

    name = "new"

    def select_rows(self, row: CarouselSettings, context: CarouselContext) -> CarouselRows:
        """Yield one row, named by `row`, from `context`."""
        yield row.name, np.isin(context.item, context.day.new_items)


class CategoryCarousel(Carousel):
    """The items of one category."""

    name = "category"

    def select_rows(self, row: CarouselSettings, context: CarouselContext) -> CarouselRows:
        """Yield the category that `row` names, or else the categories of the best candidates in `context`."""
        table = context.day.catalog.table
        if Column.CATEGORY not in table.columns:
            return
        categories = table[Column.CATEGORY].gather(context.item).to_numpy()
        if row.category is not None:
            yield row.name, categories == row.category
            return
        for category in list(dict.fromkeys(filter(None, categories)))[:_MAX_CATEGORY_ROWS]:
            yield f"{row.name}:{category}", categories == category


BUILTIN_CAROUSELS: tuple[Carousel, ...] = (
    OrderAgainCarousel(),
    PopularCarousel(),
    NewItemsCarousel(),
    CategoryCarousel(),
)


def build_carousels(
    rows: Sequence[CarouselSettings], carousels: Mapping[str, Carousel], context: CarouselContext
) -> dict[str, Indices]:
    """Return the name and the item indices of each row that `rows` make from `context`, with `carousels` by kind."""
    selections = (selection for row in rows for selection in carousels[row.kind].select_rows(row, context))
    return {name: context.item[mask][:_MAX_ITEMS] for name, mask in selections if mask.sum() >= _MIN_ITEMS}
