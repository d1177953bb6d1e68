"""Every built-in and example component follows its contract, and each rule fails on a component that breaks it."""

import copy
import itertools
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from morrow.evaluation.contracts import check_component
from morrow.evaluation.contracts.data import fit_default_recommender
from morrow.evaluation.contracts.suite import BUILTIN_COMPONENTS
from morrow.evaluation.gate.context import CheckResult, GateCheck
from morrow.features.groups.base import FeatureGroup
from morrow.features.matrix import build_feature_matrix
from morrow.flows.stages.run_inputs import PACKAGE_DIRECTORY
from morrow.ranking.reranking.carousels import Carousel
from morrow.ranking.retrieval.base import Proposals, Retriever
from morrow.ranking.scoring.objectives import Objective
from morrow.workspace.errors import UsageError
from morrow.workspace.plugin_loader import Plugins

EXAMPLE_COMPONENTS = Plugins.from_files(PACKAGE_DIRECTORY / "examples" / "plugins", ["delivery.py"]).components
CALL_COUNTER = itertools.count()


def format_component(component):
    return f"{component.kind}-{component.name}"


@pytest.mark.parametrize("component", [*BUILTIN_COMPONENTS, *EXAMPLE_COMPONENTS], ids=format_component)
def test_component_follows_contract(component):
    check_component(component)


@pytest.mark.parametrize(
    "component", [component for component in BUILTIN_COMPONENTS if component.kind != "objective"], ids=format_component
)
def test_builtin_follows_contract_on_orders_only_log(component, orders_only_recommender):
    check_component(component, orders_only_recommender)


def test_example_has_one_component_of_each_kind():
    assert sorted(component.kind for component in EXAMPLE_COMPONENTS) == sorted({c.kind for c in BUILTIN_COMPONENTS})


def create_component(protocol, **attributes):
    return type("Custom", (protocol,), {"name": "custom"} | attributes)()


def create_retriever(select_items=lambda inputs: [0, 1], **attributes):
    """Return a retriever that proposes the indices `select_items(inputs)` to every user, or those `Proposals`."""

    def bind(self, day, state):
        def propose_items(users, masks):
            result = select_items(SimpleNamespace(self=self, day=day, state=state, users=users, masks=masks))
            return Proposals.from_list(np.array(result), len(users)) if isinstance(result, list) else result

        return propose_items

    return create_component(Retriever, bind=bind, **attributes)


def create_feature_group(compute_value=lambda inputs: 1, get_names=lambda inputs: ["custom"], **attributes):
    """Return a feature group with the columns `get_names(inputs)`, each of which is `compute_value(inputs)`."""

    def bind(self, day, state):
        def compute_features(users, candidates):
            inputs = SimpleNamespace(self=self, day=day, state=state, users=users, **candidates._asdict())
            for name in get_names(inputs):
                yield build_feature_matrix({name: compute_value(inputs)}, len(candidates.item))

        return compute_features

    return create_component(FeatureGroup, **{"bind": bind} | attributes)


def create_objective(label, link="log", **attributes):
    return create_component(Objective, link=link, build_label=lambda self: label, **attributes)


def create_carousel(select_mask, names=("row",)):
    return create_component(Carousel, select_rows=lambda self, row, context: [(n, select_mask(context)) for n in names])


def create_gate_check(get_result, **attributes):
    return create_component(GateCheck, run_check=lambda self, context, _: get_result(context.evaluation), **attributes)


def create_result(is_passed):
    return CheckResult("passed" if is_passed else "rejected", "A reason.")


def fit_item_ids(self, events):
    return {"items": events.select(pl.col("item_id").unique().sort()).collect()}


def fit_renamed_user_ids(self, events):
    return {"buyers": events.select(buyer=pl.col("user_id").unique().sort()).collect()}


def fit_attribute(self, events):
    self.learned = 1
    return {}


def index_state_items(inputs):
    return [inputs.day.snapshot.items.ids.to_list().index(item_id) for item_id in inputs.state["items"]["item_id"]]


def parse_user_numbers(inputs):
    return [int(user_id.removeprefix("u")) for user_id in inputs.users.user_ids]


def create_proposals(inputs, **fields):
    return Proposals.from_list(np.array([0, 1]), len(inputs.users))._replace(**fields)


def bind_one_row(self, day, state):
    return lambda users, candidates: [build_feature_matrix({"custom": 1}, 1)]


def iter_broken_fits(create):
    yield "valid state", create(fit=lambda self, events: None)
    yield "valid state", create(fit=lambda self, events: {"users": events.select("user_id").collect()})
    yield "valid state", create(fit=lambda self, events: {"lazy": events.select("item_id")})
    yield "valid state", create(fit=fit_renamed_user_ids)
    yield "deterministic fit", create(fit=lambda self, events: {"calls": pl.DataFrame({"n": [next(CALL_COUNTER)]})})


BROKEN_COMPONENTS = [
    ("valid name", create_retriever(name="Not valid")),
    ("valid name", create_retriever(name=None)),
    ("valid declaration", create_retriever(name="popular")),
    ("valid declaration", create_retriever(max_candidates=-1)),
    ("valid declaration", create_objective(pl.col("value"), name="score")),
    ("valid declaration", create_objective(pl.col("value"), link="identity")),
    ("valid declaration", create_gate_check(lambda evaluation: create_result(False), tolerance=-1)),
    *iter_broken_fits(create_retriever),
    ("valid indices", create_retriever(lambda inputs: [-1])),
    ("valid indices", create_retriever(lambda inputs: [0, len(inputs.day.snapshot.items) + 1])),
    ("valid indices", create_retriever(lambda inputs: [0.5])),
    ("valid indices", create_retriever(lambda inputs: np.array([0]))),
    ("valid indices", create_retriever(lambda inputs: Proposals.from_list(np.array([0]), 1))),
    ("valid indices", create_retriever(lambda inputs: create_proposals(inputs, score=np.array([1, np.nan])))),
    ("determinism", create_retriever(lambda inputs: [next(CALL_COUNTER) % 2])),
    ("no users", create_retriever(lambda inputs: [0 // len(inputs.users)])),
    ("unknown user", create_retriever(lambda inputs: [sum(parse_user_numbers(inputs)) % 20])),
    ("unknown item", create_retriever(index_state_items, fit=fit_item_ids)),
    ("no candidates", create_retriever(lambda inputs: [np.flatnonzero(inputs.masks[0])[0]])),
    ("batch independence", create_retriever(lambda inputs: [len(inputs.users) % 20])),
    ("saved state", create_retriever(lambda inputs: [inputs.self.learned], fit=fit_attribute, learned=0)),
    *iter_broken_fits(create_feature_group),
    ("one row per candidate", create_feature_group(bind=bind_one_row)),
    ("distinct column names", create_feature_group(get_names=lambda inputs: ["custom", "custom"])),
    ("distinct column names", create_feature_group(get_names=lambda inputs: ["weekday"])),
    ("stable column names", create_feature_group(get_names=lambda inputs: ["custom"][: len(inputs.item)])),
    ("stable column names", create_feature_group(get_names=lambda inputs: [f"custom_{inputs.context.width}"])),
    ("determinism", create_feature_group(lambda inputs: next(CALL_COUNTER))),
    ("request context", create_feature_group(lambda inputs: inputs.context.drop("user_id").cast(pl.Float64).width)),
    ("no users", create_feature_group(lambda inputs: 0 / len(inputs.users))),
    ("no candidates", create_feature_group(lambda inputs: inputs.item.min() * 0 if len(inputs.users) else 0)),
    ("unknown user", create_feature_group(lambda inputs: np.array(parse_user_numbers(inputs))[inputs.user])),
    ("unknown item", create_feature_group(lambda inputs: np.ones(len(inputs.day.snapshot.items))[inputs.item])),
    ("unknown item", create_feature_group(lambda inputs: len(index_state_items(inputs)), fit=fit_item_ids)),
    ("batch independence", create_feature_group(lambda inputs: inputs.user)),
    ("batch independence", create_feature_group(lambda inputs: len(np.unique(inputs.item)))),
    ("batch independence", create_feature_group(lambda inputs: inputs.day.scope is None)),
    ("saved state", create_feature_group(lambda inputs: inputs.self.learned, fit=fit_attribute, learned=0)),
    ("label type", create_objective("value")),
    ("label type", create_objective(pl.col("city"))),
    ("label inputs", create_objective(pl.col("extra_margin"))),
    ("label inputs", create_objective(pl.when(pl.col("value") < 0).then(1.0))),
    ("label range", create_objective(-pl.col("value"))),
    ("label range", create_objective(pl.col("value") / 0)),
    ("label range", create_objective(pl.col("value") / 1000, link="logit")),
    ("row independence", create_objective(pl.col("value") > pl.col("value").mean(), link="logit")),
    ("row independence", create_objective(pl.col("value").shift())),
    ("one Boolean per candidate", create_carousel(lambda context: np.flatnonzero(context.ordered_before))),
    ("one Boolean per candidate", create_carousel(lambda context: context.ordered_before.astype(int))),
    ("one Boolean per candidate", create_carousel(lambda context: context.day.is_retrievable)),
    ("distinct row names", create_carousel(lambda context: context.ordered_before, names=("row", "row"))),
    ("determinism", create_carousel(lambda context: context.item % 2 == next(CALL_COUNTER) % 2)),
    ("no candidates", create_carousel(lambda context: context.item == context.item[0])),
    ("unknown item", create_carousel(lambda context: context.day.is_retrievable[:-1][context.item])),
    ("valid result with a champion", create_gate_check(lambda evaluation: True)),
    ("valid result with a champion", create_gate_check(lambda evaluation: CheckResult("ok", "A reason."))),
    ("valid result with a champion", create_gate_check(lambda evaluation: CheckResult("passed", ""))),
    ("valid result without a champion", create_gate_check(lambda e: create_result(e.estimates["champion_exposure"]))),
    ("determinism", create_gate_check(lambda evaluation: CheckResult("skipped", f"Call {next(CALL_COUNTER)}."))),
    ("no pass on NaN", create_gate_check(lambda evaluation: create_result(not evaluation["exposure"].value < 0.5))),
    ("no pass on NaN", create_gate_check(lambda evaluation: create_result(not evaluation.figures["orders"] < 5))),
    ("no pass on NaN", create_gate_check(lambda e: create_result(e.get_metrics().get("exposure", 1) > 0.5))),
]


@pytest.mark.parametrize(
    ("rule", "component"), BROKEN_COMPONENTS, ids=[f"{component.kind}-{rule}" for rule, component in BROKEN_COMPONENTS]
)
def test_broken_component_fails_its_rule(rule, component):
    prefix = f"The {component.kind} {component.name!r} breaks the rule {rule!r}: "
    with pytest.raises(AssertionError, match=f"^{re.escape(prefix)}."):
        check_component(component)


@pytest.mark.parametrize(
    "component",
    [
        create_retriever(fit=fit_item_ids),
        create_feature_group(fit=fit_item_ids),
        create_objective(pl.col("basket") > 20, link="logit"),
        create_carousel(lambda context: context.ordered_before),
        create_gate_check(lambda evaluation: create_result(evaluation.day.year > 2000)),
    ],
    ids=format_component,
)
def test_factories_create_valid_components(component):
    check_component(component)


def test_class_is_not_a_component():
    with pytest.raises(AssertionError, match="is not an instance of a subclass of Retriever"):
        check_component(type(create_retriever()))


def test_given_recommender_supplies_the_log(orders_only_recommender):
    check_component(create_objective(pl.col("extra_margin")), orders_only_recommender)


def test_recommender_without_log_is_rejected():
    recommender = copy.copy(fit_default_recommender())
    recommender.store = SimpleNamespace(global_snapshot=recommender.store.global_snapshot)
    with pytest.raises(UsageError, match=r"morrow\.training\.fit"):
        check_component(create_retriever(), recommender)


def test_suite_does_not_import_pytest():
    script = "import sys, morrow.evaluation.contracts; assert 'pytest' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
