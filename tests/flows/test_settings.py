import re

import pytest
import yaml
from morrow.flows import params
from morrow.flows.settings import Settings, compose_settings, load_settings, parse_assignments
from morrow.flows.stages import entrypoints
from morrow.flows.stages.run_inputs import PACKAGE_DIRECTORY
from morrow.workspace.errors import UsageError
from morrow.workspace.paths import Workspace


def test_generated_files_are_up_to_date():
    hint = "Run `python -m morrow.flows.params`."
    assert (PACKAGE_DIRECTORY / "params.yaml").read_text() == params.render_params_file(Settings()), hint
    assert (PACKAGE_DIRECTORY / "docs" / "settings.md").read_text() == params.render_settings_page(), hint


def test_every_setting_has_description():
    assert not [line for line in params.render_settings_page().splitlines() if line.endswith("|  |")]


@pytest.mark.parametrize("text", ["007", "no", "1e3", "a: b # c", "%d/%m", "né\n${x}", " ", "2024-03-01"])
def test_strings_round_trip_through_params_file_for_morrow_and_dvc(tmp_path, text):
    from dvc.utils.serialize import load_yaml

    settings = compose_settings({"events.columns.user_id": text, "events.path": text})
    (tmp_path / "params.yaml").write_text(params.render_params_file(settings))
    assert load_settings(Workspace(tmp_path)) == settings
    assert load_yaml(tmp_path / "params.yaml")["events"]["columns"].keys() == {"user_id"}


def test_assignments_parse_as_yaml_or_plain_text():
    assignments = ["seed=3", "policy.actionable=false", "events.timestamp_format=%d/%m/%Y", "events.separator=,"]
    settings = compose_settings(parse_assignments([*assignments, "ranking.priorities.retention=2", "gate.decay=null"]))
    assert (settings.seed, settings.policy.actionable, settings.gate.decay) == (3, False, None)
    assert (settings.events.timestamp_format, settings.events.separator) == ("%d/%m/%Y", ",")
    assert settings.ranking.priorities == {"retention": 2}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("policy: {entropi: 1}", "policy.entropi: there is no such setting"),
        ("approval: {mode: always}", "approval.mode: Input should be 'manual' or 'auto'"),
        ("ranking: {conversion_budget: .nan}", "ranking.conversion_budget"),
        ("schedule: {cron: nightly}", "schedule.cron"),
        ("seed: [", "not valid YAML"),
        ("- 1", "cannot be used"),
    ],
)
def test_errors_name_invalid_settings(tmp_path, text, message):
    (tmp_path / "params.yaml").write_text(text)
    with pytest.raises(UsageError, match=re.escape(message)):
        load_settings(Workspace(tmp_path))


def test_dvc_graph_lists_all_stages_and_every_section_that_affects_version():
    graph = yaml.safe_load((PACKAGE_DIRECTORY / "dvc.yaml").read_text())["stages"]
    assert list(graph) == list(entrypoints.STAGES)
    tracked_params = {name for stage in graph.values() for name in stage["params"] if isinstance(name, str)}
    operational = {"approval", "schedule", "store", "registry", "archive", "serving", "experiment", "cluster"}
    assert {name for name in tracked_params if "." not in name} == set(Settings.model_fields) - operational
