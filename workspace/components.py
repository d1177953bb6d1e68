"""What every replaceable part of the pipeline has in common."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Protocol, Self

from .filesystem import find_paths

if TYPE_CHECKING:
    import polars as pl

type State = dict[str, pl.DataFrame]
"""The tables that a component learned, by name. A version stores each as a Parquet file."""


class Component(Protocol):
    """A retriever, feature group, objective, carousel or gate check. Subclass the protocol of one of these.

    `name` is lower-case letters, digits and underscores, and unique within a `kind`. It is stored in versions and
    settings, so it is always an explicit string.
    """

    kind: ClassVar[str]
    name: str


class Trainable(Component, Protocol):
    """A component that may learn from the log."""

    def fit(self, events: pl.LazyFrame) -> State:
        """Return the tables learned from `events`, the interactions of all days before the one to be ranked.

        Training calls this twice: on the days before the training window, for the training rows, and on all days, for
        serving. The result must be deterministic, and must not contain user ids, which `morrow forget` could not erase.
        """
        return {}


@dataclass(frozen=True)
class ComponentStates:
    """What `Trainable.fit` returned, by the component's kind and name."""

    states: Mapping[tuple[str, str], State] = field(default_factory=dict)

    def get_state(self, component: Component) -> State:
        """Return the state of `component`, which is empty if it learned nothing."""
        return self.states.get((component.kind, component.name), {})

    def save(self, directory: Path) -> None:
        """Write each table to state/KIND/NAME/TABLE.parquet in `directory`."""
        for (kind, name), state in self.states.items():
            for table_name, table in state.items():
                (directory / "state" / kind / name).mkdir(parents=True, exist_ok=True)
                table.rechunk().write_parquet(directory / "state" / kind / name / f"{table_name}.parquet")

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read the tables that `save` wrote to `directory`."""
        import polars as pl

        states: dict[tuple[str, str], State] = {}
        for path in sorted(find_paths(directory, "state/*/*/*.parquet")):
            table = pl.read_parquet(path, glob=False, hive_partitioning=False)
            states.setdefault((path.parts[-3], path.parts[-2]), {})[path.stem] = table
        return cls(states)
