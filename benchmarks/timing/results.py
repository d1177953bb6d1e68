"""Timing results, and their Markdown tables."""

import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from .incremental_run import IncrementalRun

TOOLS = ("Prefect", "DVC", "Great Expectations", "Feast", "MLflow")


@dataclass
class TimingResults:
    """Seconds and lower bounds by row name and dataset. The regular expression `row_pattern` selects row names."""

    row_pattern: str
    timings: dict[str, dict[str, tuple[float, float]]] = field(default_factory=dict)
    incremental_runs: dict[str, IncrementalRun] = field(default_factory=dict)

    def is_selected(self, *row_names: str) -> bool:
        """Return whether any of `row_names` matches `row_pattern`."""
        return any(re.search(self.row_pattern, row_name) for row_name in row_names)

    def add_timing(self, row_name: str, dataset_name: str, seconds: float, lower_bound: Callable[[], float]) -> None:
        """If `row_name` is selected, record `seconds` on `dataset_name`, and the seconds that `lower_bound` returns."""
        if self.is_selected(row_name):
            timing = self.timings.setdefault(row_name, {})[dataset_name] = seconds, lower_bound()
            print(f"{dataset_name}: {row_name}: {_format_timing(*timing)}", file=sys.stderr, flush=True)

    def format_tables(self, dataset_names: Sequence[str]) -> Iterable[str]:
        """Yield the Markdown tables, with a timing column for each of `dataset_names`."""
        rows = [(row_name, timings) for row_name, timings in self.timings.items() if timings.keys() & {*dataset_names}]
        yield _format_table(
            ["Time / lower bound", *map(str.capitalize, dataset_names)],
            [
                [
                    f"`{row_name}`",
                    *(_format_timing(*timings[name]) if name in timings else "" for name in dataset_names),
                ]
                for row_name, timings in rows
            ],
        )
        other_rows = [
            (row_name, timing)
            for row_name, timings in self.timings.items()
            for name, timing in timings.items()
            if name not in dataset_names
        ]
        yield _format_table(
            ["Timed once", "Time / lower bound"],
            [[f"`{row_name}`", _format_timing(*timing)] for row_name, timing in other_rows],
        )
        yield _format_table(
            ["Incremental run", "Total", "In the five tools", *TOOLS],
            [[name.capitalize(), *_format_tool_times(run)] for name, run in self.incremental_runs.items()],
        )
        yield _format_table(
            ["Incremental run", "Workspace growth", "New data", "New models", "Growth by path"],
            [
                [
                    name.capitalize(),
                    *map(_format_megabytes, (run.added_bytes_by_path.total(), run.data_bytes, run.model_bytes)),
                    _format_growth_by_path(run),
                ]
                for name, run in self.incremental_runs.items()
            ],
        )


def _format_timing(seconds: float, lower_bound: float) -> str:
    scale, unit = (1000, "ms") if seconds < 0.1 else (1, "s")
    time_text, lower_bound_text = (
        f"{value * scale:.{2 if value * scale < 1 else 1}f}" for value in (seconds, lower_bound)
    )
    ratio = f"{seconds / lower_bound:.1f}x"
    return f"{time_text} / {lower_bound_text} {unit}, {f'**{ratio}**' if seconds > 2 * lower_bound else ratio}"


def _format_tool_times(run: IncrementalRun) -> list[str]:
    durations = (run.seconds, run.seconds_by_tool.total(), *(run.seconds_by_tool[tool] for tool in TOOLS))
    return [f"{seconds:.1f} s" for seconds in durations]


def _format_megabytes(byte_count: int) -> str:
    return f"{byte_count / 1e6:.1f} MB"


def _format_growth_by_path(run: IncrementalRun) -> str:
    return ", ".join(f"`{path}` {byte_count / 1e6:.1f}" for path, byte_count in run.added_bytes_by_path.most_common(3))


def _format_table(header: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:], ""]) if rows else ""
