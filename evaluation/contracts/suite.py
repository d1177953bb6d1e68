"""The rules that all kinds of component share, and the selection of the others by kind."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ...features.groups.base import FeatureGroup
from ...ranking.components import validate_components
from ...ranking.feature_groups import BUILTIN_FEATURE_GROUPS
from ...ranking.recommender import Recommender
from ...ranking.reranking.carousels import BUILTIN_CAROUSELS, Carousel
from ...ranking.retrieval.base import Retriever
from ...ranking.retrieval.retrievers import create_builtin_retrievers
from ...ranking.scoring.objectives import BUILTIN_OBJECTIVES, Objective
from ...ranking.settings import RankingSettings
from ...workspace.components import Component
from ...workspace.plugin_loader import NAME_PATTERN, Plugins
from ..gate.checks import BUILTIN_CHECKS, collect_checks
from ..gate.context import GateCheck
from .carousels import check_carousel
from .data import ContractData, get_contract_data
from .feature_groups import check_feature_group
from .gate_checks import check_gate_check
from .objectives import check_objective
from .retrievers import check_retriever
from .rules import check_rule, require_condition

BUILTIN_COMPONENTS: tuple[Component, ...] = (
    *create_builtin_retrievers(RankingSettings().candidates),
    *BUILTIN_FEATURE_GROUPS,
    *BUILTIN_OBJECTIVES,
    *BUILTIN_CAROUSELS,
    *BUILTIN_CHECKS,
)
_CHECKS_BY_KIND: dict[str, Callable[[Any, ContractData], None]] = {
    Retriever.kind: check_retriever,
    FeatureGroup.kind: check_feature_group,
    Objective.kind: check_objective,
    Carousel.kind: check_carousel,
    GateCheck.kind: check_gate_check,
}


@dataclass(frozen=True)
class _LoadedPlugins(Plugins):
    """Plug-ins whose `components` are given as objects."""

    components: list[Any] = field(default_factory=list)


def check_component(component: Component, recommender: Recommender | None = None) -> None:
    """Raise AssertionError, naming `component` and the rule, if it breaks a rule of its kind.

    Args:
        component: An instance of a subclass of Retriever, FeatureGroup, Objective, Carousel or GateCheck.
        recommender: A result of `morrow.training.fit`, whose log and day the component is run on. The default is a
            small fit on the simulator's log, made once per process. Pass one if the component reads other columns.
    """
    require_condition(
        Component in type(component).__mro__ and getattr(component, "kind", None) in _CHECKS_BY_KIND,
        f"{component!r} is not an instance of a subclass of Retriever, FeatureGroup, Objective, Carousel or GateCheck.",
    )
    with check_rule(component, "valid name"):
        name = getattr(component, "name", None)
        require_condition(isinstance(name, str) and re.fullmatch(NAME_PATTERN, name), f"Use {NAME_PATTERN}.")
    with check_rule(component, "valid declaration"):
        plugins = _LoadedPlugins(components=[] if component in BUILTIN_COMPONENTS else [component])
        validate_components(RankingSettings(), plugins)
        collect_checks(plugins)
    _CHECKS_BY_KIND[component.kind](component, get_contract_data(recommender))
