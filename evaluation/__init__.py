"""Metrics, off-policy estimators, the gate, the report, experiments and the simulator."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .lists import evaluate_lists

__all__ = ["evaluate_lists"]


def __getattr__(name: str) -> object:
    # Imported lazily, so that reading this package's settings does not import Polars and SciPy.
    if name == "evaluate_lists":
        from .lists import evaluate_lists

        return evaluate_lists
    raise AttributeError(name)
