"""Aggregate results over seeds, and print them as tables."""

import numpy as np
import polars as pl
from rich import box
from rich.console import Console
from rich.table import Table
from scipy.stats import t

console = Console(markup=False, highlight=False, width=170)


def aggregate_over_seeds(results: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    """Return the column means of `results` by `keys`, and the half-widths of 95% t intervals as `<column>_margin`."""
    values = pl.exclude("seed", *keys)
    seed_count = results["seed"].n_unique()
    margin = values.std() * t.ppf(0.975, seed_count - 1) / np.sqrt(seed_count)
    return results.group_by(keys or [pl.lit(0)], maintain_order=True).agg(values.mean(), margin.name.suffix("_margin"))


def compute_relative_changes(results: pl.DataFrame, key: str, baseline: str) -> pl.DataFrame:
    """Return `results` as relative changes from the same seed's row whose column `key` equals `baseline`."""
    values = pl.exclude("seed", key)
    return results.with_columns((values / values.filter(pl.col(key) == baseline).first() - 1).over("seed"))


def print_summary(title: str, results: pl.DataFrame, keys: list[str], format_spec: str = ".4f") -> None:
    """Print the means and margins of `results` by `keys` under `title`, with the number format `format_spec`."""
    names = [name for name in results.columns if name not in ("seed", *keys)]
    rows = [
        [str(row[key]) for key in keys]
        + [f"{row[name]:{format_spec}} ± {row[f'{name}_margin']:{format_spec.lstrip('+')}}" for name in names]
        for row in aggregate_over_seeds(results, keys).iter_rows(named=True)
    ]
    print_table(title, [*keys, *names], rows)


def print_table(title: str, headings: list[str], rows: list[list[str]]) -> None:
    """Print `title`, then a Markdown table of `headings` and `rows`."""
    table = Table(*headings, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*row)
    console.print(title, table)
