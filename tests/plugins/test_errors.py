"""An invalid plug-in raises an error that names the file, the component or the setting."""

import pytest
from morrow.evaluation.gate.checks import validate_gate_settings
from morrow.evaluation.gate.settings import GateSettings
from morrow.training import fit
from morrow.workspace.errors import MorrowError, UsageError
from morrow.workspace.plugin_loader import Plugins

HEADER = """
import numpy as np
import polars as pl
from morrow.evaluation.gate.context import GateCheck
from morrow.features.groups.base import FeatureGroup
from morrow.features.matrix import build_feature_matrix
from morrow.ranking.reranking.carousels import Carousel
from morrow.ranking.retrieval.base import Proposals, Retriever
from morrow.ranking.scoring.objectives import Objective

def create(protocol, name="custom", **attributes):
    methods = dict.fromkeys(protocol.__abstractmethods__)
    return type("Custom", (protocol,), methods | {"name": name} | attributes)()

def create_objective(link, label, name="custom"):
    return create(Objective, name, link=link, build_label=lambda self: label)

def create_retriever(item, **attributes):
    propose_items = lambda users, masks: Proposals.from_list(np.array([item]), len(users))
    return create(Retriever, bind=lambda self, day, state: propose_items, **attributes)

def create_feature_group(column):
    compute_features = lambda users, candidates: [build_feature_matrix({column: 1}, len(candidates.item))]
    return create(FeatureGroup, bind=lambda self, day, state: compute_features)
"""


def build_source(components):
    return f"{HEADER}\nCOMPONENTS = [{components}]\n"


def test_missing_file(orders_log, tmp_path):
    with pytest.raises(UsageError, match=r"`plugins` names .*absent\.py, which does not exist"):
        fit(orders_log, settings={"plugins": ["absent.py"]}, plugin_directory=tmp_path)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\ndef broken(:\n", r"custom\.py cannot be loaded: SyntaxError: .*line 2"),
        ("\nimport absent_module\n", r"custom\.py, line 2 cannot be loaded: ModuleNotFoundError"),
        ("components = []\n", r"custom\.py must define COMPONENTS"),
        ("COMPONENTS = [dict]\n", r"COMPONENTS of custom\.py contains <class 'dict'>"),
    ],
)
def test_invalid_file(fit_with_plugin, source, message):
    with pytest.raises(UsageError, match=message):
        fit_with_plugin(source)


@pytest.mark.parametrize(
    ("components", "message"),
    [
        ("Carousel", "is not an instance of a subclass"),
        ("create(Carousel, 'Try these')", "has name='Try these'"),
        ("create(Carousel), create(Carousel)", "Another carousel is already named 'custom'"),
        ("create(Retriever, 'popular')", "Another retriever is already named 'popular'"),
        ("create(FeatureGroup, 'context')", "Another feature_group is already named 'context'"),
        ("create(Objective, 'retention', link='logit')", "Another objective is already named 'retention'"),
        ("create(Objective, 'conversion', link='logit')", "cannot be named 'conversion'"),
        ("create(Objective, 'extra_margin', link='log')", "cannot be named 'extra_margin'"),
        ("create(Objective)", "'custom' needs link"),
        ("create(Retriever, max_candidates=5001)", "'custom' needs an integer max_candidates"),
        ("create_retriever(0, fit=lambda self, events: {'users': events.collect()})", "returned user_id in 'users'"),
        ("create_objective('logit', pl.col('retained'))", "'custom' reads `retained`"),
        ("create_feature_group('weekday')", "Two features are named 'weekday'"),
        ("create_objective('log', -pl.col('value'))", "'custom' has .* labels that are not finite and non-negative"),
        ("create_objective('logit', pl.col('value') / 100)", "'custom' has .* labels that are not 0 or 1"),
    ],
)
def test_invalid_component(fit_with_plugin, components, message):
    with pytest.raises(UsageError, match=message):
        fit_with_plugin(build_source(components))


def test_out_of_range_proposal(fit_with_plugin):
    with pytest.raises(MorrowError, match="The retriever 'custom' proposed an item index outside 0 to 60"):
        fit_with_plugin(build_source("create_retriever(61)"))


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("ranking.rows", [{"name": "row", "kind": "absent"}]),
        ("ranking.priorities", {"absent": 1}),
        ("ranking.weights", {"absent": 1}),
    ],
)
def test_unknown_name_in_settings(fit_with_plugin, setting, value):
    source = build_source("create(Carousel), create(Objective, link='log')")
    with pytest.raises(UsageError, match=rf"{setting} names 'absent'.* Use one of: .*custom"):
        fit_with_plugin(source, {setting: value})


@pytest.mark.parametrize(
    ("components", "checks", "message"),
    [
        ("create(GateCheck)", {"absent": 1}, "names 'absent', which no plug-in defines.*: custom"),
        ("create(GateCheck)", {"exposure": 1}, "Set gate.exposure instead"),
        ("create(GateCheck, 'exposure')", {}, "Another gate check is already named 'exposure'"),
    ],
)
def test_invalid_gate_check(components, checks, message):
    with pytest.raises(UsageError, match=message):
        validate_gate_settings(GateSettings(checks=checks), Plugins({"custom.py": build_source(components)}))


def test_objective_is_disabled_without_its_column(fit_with_plugin):
    version = fit_with_plugin(build_source("create_objective('log', pl.col('service_fee'))")).version
    assert "custom" not in version.objectives
    assert version.models.summary.off["custom"].startswith("needs the columns of its label")
