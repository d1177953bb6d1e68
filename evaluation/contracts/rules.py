"""The reporting of a broken rule."""

from collections.abc import Iterator
from contextlib import contextmanager

from ...workspace.components import Component
from ...workspace.errors import MorrowError


@contextmanager
def check_rule(component: Component, rule: str) -> Iterator[None]:
    """Turn any exception in the `with` block into an AssertionError that names `component` and `rule`."""
    try:
        yield
    except Exception as error:
        detail = str(error) if isinstance(error, AssertionError | MorrowError) else f"{type(error).__name__}: {error}"
        name = getattr(component, "name", type(component).__name__)
        raise AssertionError(f"The {component.kind} {name!r} breaks the rule {rule!r}: {detail}") from error


def require_condition(condition: object, message: str) -> None:
    """Raise AssertionError with `message` if `condition` is false. Unlike `assert`, it also runs under `python -O`."""
    if not condition:
        raise AssertionError(message)
