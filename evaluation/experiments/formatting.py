"""Format an experiment's analysis as tables for the terminal."""

from collections.abc import Iterator

import numpy as np
from rich import box
from rich.table import Table

from .analysis import ExperimentAnalysis
from .long_term import ACTIVITY_LEVELS


def format_analysis(analysis: ExperimentAnalysis) -> Iterator[str | Table]:
    """Yield the lines and tables that present `analysis`."""
    control = analysis.experiment.arms[0].name
    arm_sizes = ", ".join(f"{name} {count:,}" for name, count in analysis.users.items())
    yield f"{analysis.experiment.name}, up to {analysis.last}" + (" (simulated data)" if analysis.simulated else "")
    yield f"Users: {arm_sizes} (sample ratio p = {analysis.sample_ratio_p_value:.2g})"
    yield from (f"DO NOT TRUST THIS RESULT. {problem}" for problem in analysis.problems)
    for name, comparison in analysis.comparisons.items():
        if comparison.effects:
            yield f"\n{name} from {analysis.first}; {1 - analysis.alpha:.0%} intervals that hold over daily looks"
            table = _create_table("metric", control, name, "change", "")
            for metric, effect in comparison.effects.items():
                values = ("" if value is None else f"{value:.4g}" for value in (effect.control, effect.treatment))
                direction = effect.finding if effect.finding in ("higher", "lower") else ""
                table.add_row(metric, *values, str(effect), direction)
            yield table
        if aa_test := comparison.before:
            yield f"A/A before the start: Kolmogorov-Smirnov p = {aa_test.ks_p_value:.2g} over {aa_test.tests} tests"
    if analysis.weeks:
        yield "\nTopics that a buyer ordered in a week"
        table = _create_table("week", "arm", "buyers", "topics", "entropy")
        for week in analysis.weeks:
            means = (f"{week[name]:.3f}" for name in ("topics", "entropy"))
            table.add_row(str(week["week"]), week["arm"], f"{week['buyers']:,}", *means)
        yield table
    if analysis.transitions:
        yield "\nUsers by their level before the start, and where they are now"
        table = _create_table("before", "arm", "users", *ACTIVITY_LEVELS)
        for index, level in enumerate(ACTIVITY_LEVELS):
            for name, matrix in analysis.transitions.items():
                if user_count := sum(matrix[index]):
                    table.add_row(
                        level, name, f"{user_count:,}", *(f"{n:.1%}" for n in np.divide(matrix[index], user_count))
                    )
        yield table
    yield from analysis.notes


def _create_table(*headings: str) -> Table:
    return Table(*headings, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
