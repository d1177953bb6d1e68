"""The rules that every component follows, as one function that any test framework can call."""

from .suite import check_component

__all__ = ["check_component"]
