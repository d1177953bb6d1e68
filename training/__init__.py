"""Fitting of the policy, the objective models and the weights. `fit` does all of it for a table of events."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .pipeline import fit

__all__ = ["fit"]


def __getattr__(name: str) -> object:
    # Imported on demand, so that reading this package's settings does not load torch and LightGBM.
    if name == "fit":
        from .pipeline import fit

        return fit
    raise AttributeError(name)
