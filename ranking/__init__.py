"""Inference with a trained version: loading, retrieval, prediction and page layout."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .recommender import Recommender

__all__ = ["Recommender"]


def __getattr__(name: str) -> object:
    # Imported lazily, so that reading this package's settings does not add a second to every command.
    if name == "Recommender":
        from .recommender import Recommender

        return Recommender
    raise AttributeError(name)
