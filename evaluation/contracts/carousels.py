"""The rules of a `Carousel`."""

import numpy as np

from ...features.groups.base import Indices
from ...ranking.reranking.carousels import Carousel, CarouselContext
from ...ranking.settings import CarouselSettings
from .data import ContractData
from .rules import check_rule, require_condition

_ITEM_COUNT = 25


def check_carousel(carousel: Carousel, data: ContractData) -> None:
    """Raise AssertionError if `carousel` breaks a rule on `data`."""
    day, row = data.day, CarouselSettings(name="row", kind=carousel.name)
    unknown_item = np.int32(len(day.snapshot.items))
    items = day.popular_items[day.popular_items != unknown_item][:_ITEM_COUNT]

    def select_rows(item: Indices) -> list[tuple[str, list[bool]]]:
        context = CarouselContext(day, item.copy(), ordered_before=np.arange(len(item)) % 3 == 0)
        rows = list(carousel.select_rows(row, context))
        for name, mask in rows:
            require_condition(
                isinstance(mask, np.ndarray) and mask.dtype == np.bool_ and mask.shape == item.shape,
                f"The mask of {name!r} must be a Boolean NumPy array of length {len(item)}.",
            )
        return [(name, mask.tolist()) for name, mask in rows]

    with check_rule(carousel, "one Boolean per candidate"):
        expected = select_rows(items)
    with check_rule(carousel, "distinct row names"):
        names = [name for name, _ in expected]
        require_condition(
            all(isinstance(name, str) and name for name in names) and len(set(names)) == len(names),
            f"The names {names} must be distinct, non-empty strings.",
        )
    with check_rule(carousel, "determinism"):
        require_condition(select_rows(items) == expected, "Two equal calls differ.")
    with check_rule(carousel, "no candidates"):
        select_rows(items[:0])
    with check_rule(carousel, "unknown item"):
        select_rows(np.append(items, unknown_item))
