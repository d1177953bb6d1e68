"""Checks of component names, which can be made only once the plug-ins are loaded."""

from collections.abc import Collection, Iterable

import polars as pl

from ..events.canonical_columns import EXTRA_PREFIX
from ..events.columns import Column
from ..events.schema import INTERACTION_SCHEMA
from ..workspace.errors import UsageError
from ..workspace.plugin_loader import Plugins
from .feature_groups import BUILTIN_FEATURE_GROUPS
from .reranking.carousels import BUILTIN_CAROUSELS
from .retrieval.retrievers import create_builtin_retrievers
from .scoring.models import VISIT_SIZE
from .scoring.objectives import BUILTIN_OBJECTIVES, EXPLORATION
from .settings import RankingSettings

# An objective's name is a column of the log's labels, of training rows and of responses, and a key of an arm.
_RESERVED_OBJECTIVE_NAMES = {
    *INTERACTION_SCHEMA,
    *("conversion", EXPLORATION, VISIT_SIZE, "basket", "retained", "label"),
    *("user", "item", "held_out", "rate", "size", "is_sampled", "request"),
    *(Column.RANK, Column.SCORE, "explanation", "name", "share", "weights"),
}


def validate_components(settings: RankingSettings, plugins: Plugins) -> None:
    """Raise UsageError if `plugins` cannot be loaded, a name is taken twice, or `settings` names no component."""
    plugins.extend(BUILTIN_FEATURE_GROUPS)
    for retriever in plugins.extend(create_builtin_retrievers(settings.candidates)).values():
        if not isinstance(retriever.max_candidates, int) or not 0 <= retriever.max_candidates <= 5000:
            raise UsageError(f"The retriever {retriever.name!r} needs an integer max_candidates from 0 to 5,000.")
    objectives = plugins.extend(BUILTIN_OBJECTIVES)
    for name, objective in objectives.items():
        if name in _RESERVED_OBJECTIVE_NAMES or name.startswith(EXTRA_PREFIX):
            raise UsageError(f"An objective cannot be named {name!r}, which is a column that Morrow uses. Rename it.")
        if getattr(objective, "link", None) not in ("logit", "log"):
            raise UsageError(f"The objective {name!r} needs link = 'logit' or link = 'log'.")
    _require_known("ranking.rows", (row.kind for row in settings.rows), plugins.extend(BUILTIN_CAROUSELS))
    _require_known("ranking.priorities", settings.priorities, [*objectives, EXPLORATION])
    _require_known("ranking.weights", settings.weights or (), [*objectives, EXPLORATION])
    for name, objective in objectives.items():
        label = objective.build_label()
        if name != "retention" and isinstance(label, pl.Expr) and "retained" in label.meta.root_names():
            raise UsageError(f"The objective {name!r} reads `retained`, which the training days do not have yet.")


def _require_known(setting: str, names: Iterable[str], known_names: Collection[str]) -> None:
    for name in names:
        if name not in known_names:
            raise UsageError(
                f"{setting} names {name!r}, which is neither built in nor in a file that the setting `plugins` lists. "
                f"Use one of: {', '.join(known_names)}."
            )
