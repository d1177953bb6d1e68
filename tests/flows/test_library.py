"""`fit` gives the pipeline's lists, and needs none of its tools."""

import json

import pandas as pd
import polars as pl
import pytest
from morrow.flows.settings import Settings
from morrow.training import fit
from morrow.training.settings import PIPELINE_SECTIONS, ModelSettings
from morrow.workspace.errors import MorrowError, UsageError
from polars.testing import assert_frame_equal
from workspace_runner import SMALL_SETTINGS, generate_orders

FIT_SCRIPT = """
import glob, json, os, sys
import pandas as pd
from morrow.training import fit

events = pd.concat(map(pd.read_csv, sorted(glob.glob(sys.argv[1] + "/*.csv"))[:21]))
os.environ["PATH"] = ""
fit(events, settings=json.loads(sys.argv[2])).recommend(json.loads(sys.argv[3]), k=5).write_parquet(sys.argv[4])
assert not {"dvc", "prefect", "mlflow", "feast", "great_expectations", "git"} & sys.modules.keys()
"""


def test_fit_matches_init_run_approve_recommend(one_day_template, empty_runner, tmp_path):
    users, output = [*(f"u{index:03}" for index in range(200)), "unknown"], tmp_path / "fit.parquet"
    settings = json.dumps(SMALL_SETTINGS | {"events.columns.timestamp": "when"})
    (temporary_directory := tmp_path / "tmp").mkdir()
    arguments = (one_day_template.root / "source", settings, json.dumps(users), output)
    empty_runner.run_python(FIT_SCRIPT, *arguments, env={"TMPDIR": str(temporary_directory)})
    assert_frame_equal(pl.read_parquet(output), one_day_template.get_recommendations(users=users), check_exact=True)
    assert not [path for directory in (empty_runner.root, temporary_directory) for path in directory.rglob("*.*")]


def test_pipeline_sections_are_those_that_fit_does_not_read():
    assert set(PIPELINE_SECTIONS) == Settings.model_fields.keys() - ModelSettings.model_fields.keys()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ranking.budget": 0}, "ranking.budget: there is no such setting"),
        ({"ranking": {"priorities": {"basket": 1}}}, "ranking.priorities names 'basket'"),
        ({"plugins": ["../margin.py"]}, "plugins.0"),
    ],
)
def test_fit_rejects_invalid_settings(settings, message):
    with pytest.raises(UsageError, match=message):
        fit(pd.DataFrame(), settings=settings)


def test_fit_rejects_short_log(empty_runner):
    with pytest.raises(MorrowError, match="14"):
        fit(generate_orders(empty_runner.get_date(0)).rename({"when": "timestamp"}))
