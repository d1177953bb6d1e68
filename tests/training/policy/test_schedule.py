import json
from datetime import UTC, date, datetime, timedelta

import numpy as np
import polars as pl
import pytest
import torch
from morrow.events.from_frames import write_log
from morrow.ranking.policy.model import Policy
from morrow.training.policy.schedule import fit_policies
from morrow.training.policy_pair import PolicyPair
from morrow.training.settings import PolicySettings
from morrow.workspace.errors import UsageError

ID_COLUMNS = ("user_id", "item_id")
SETTINGS = PolicySettings(device="cpu", cold_every_days=5, topics=4)


def get_date(day_index):
    return date(2024, 1, 1) + timedelta(day_index)


def generate_orders(day_count=30):
    """Return orders from four clusters of ten items. From day 20, ten new users of cluster 0 also order a new item."""
    rng = np.random.default_rng(0)
    rows = [(f"user-{u}", f"{u % 4}-{rng.integers(10)}", d) for d in range(day_count) for u in range(60)]
    rows += [(f"late-{u}", i, d) for d in range(20, day_count) for u in range(10) for i in ("new", f"0-{(u + d) % 10}")]
    noon = datetime(2024, 1, 1, 12, tzinfo=UTC)
    rows = [(user, item, noon + timedelta(day_index)) for user, item, day_index in rows]
    return pl.DataFrame(rows, schema=["user_id", "item_id", "timestamp"], orient="row")


def fit_and_save_policies(log, day_index, output_directory, parent_directory=None, settings=SETTINGS):
    parent = PolicyPair.load(parent_directory) if parent_directory else None
    fit_policies(log, get_date(day_index), get_date(day_index - 7), settings, 0, parent).save(output_directory)
    return json.loads((output_directory / "summary.json").read_text())


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return write_log(generate_orders(), None, tmp_path_factory.mktemp("policy") / "log")


@pytest.fixture(scope="module")
def first_run_directory(log, tmp_path_factory):
    directory = tmp_path_factory.mktemp("first")
    fit_and_save_policies(log, 20, directory)
    return directory


def test_first_run_is_cold_start_and_reports_unit_weights(first_run_directory):
    summary = json.loads((first_run_directory / "summary.json").read_text())
    assert (summary["lagged"]["start"], summary["current"]["start"]) == ("scratch", "scratch")
    assert "weight of 1" in summary["correction"]
    assert not any(b"user-" in content for content in read_files(first_run_directory).values())


def test_policies_are_independent_of_later_days(first_run_directory, tmp_path):
    is_later_day = pl.col("timestamp").dt.date() >= get_date(13)
    changed = generate_orders().with_columns(
        pl.when(is_later_day).then("!" + pl.col(key)).otherwise(key).alias(key) for key in ID_COLUMNS
    )
    fit_and_save_policies(write_log(changed, None, tmp_path / "changed"), 20, tmp_path / "a")
    assert read_files(tmp_path / "a/lagged") == read_files(first_run_directory / "lagged")
    assert read_files(tmp_path / "a/current") != read_files(first_run_directory / "current")
    fit_and_save_policies(
        write_log(generate_orders(20).sample(fraction=1, shuffle=True, seed=1), None, tmp_path / "short"),
        20,
        tmp_path / "b",
    )
    assert read_files(tmp_path / "b") == read_files(first_run_directory)


def test_warm_start_adds_new_item_and_is_reproducible(log, first_run_directory, tmp_path):
    before, summary = (
        read_files(first_run_directory),
        fit_and_save_policies(log, 23, tmp_path / "a", first_run_directory),
    )
    assert (summary["lagged"]["start"], summary["current"]["start"]) == ("parent", "parent")
    assert summary["current"]["born"] == str(get_date(20))
    policy, topics = Policy.load(tmp_path / "a/current"), pl.read_parquet(tmp_path / "a/topics.parquet")
    assert policy.weights["vectors"][policy.items.filter(item_id="new")["row"].item()].any()
    assert topics.filter(item_id="new")["topic"].item() == topics.filter(item_id="0-0")["topic"].item()
    assert topics.filter(pl.col("item_id") != "new").equals(pl.read_parquet(first_run_directory / "topics.parquet"))
    fit_and_save_policies(log, 23, tmp_path / "b", first_run_directory)
    assert read_files(tmp_path / "a") == read_files(tmp_path / "b")
    assert read_files(first_run_directory) == before


@pytest.mark.slow
def test_two_process_warm_start_from_single_process_parent_is_reproducible(log, first_run_directory, tmp_path):
    for name in "ab":
        summary = fit_and_save_policies(
            log, 23, tmp_path / name, first_run_directory, SETTINGS.model_copy(update={"processes": 2})
        )
    assert (summary["lagged"]["start"], summary["current"]["start"]) == ("parent", "parent")
    assert read_files(tmp_path / "a") == read_files(tmp_path / "b")
    single_process = fit_and_save_policies(log, 23, tmp_path / "c", first_run_directory)
    assert summary["current"]["log_likelihood"] == pytest.approx(single_process["current"]["log_likelihood"], abs=0.02)


@pytest.mark.parametrize(
    ("day_index", "overrides", "reason"),
    [(25, {}, "5 or more days old"), (21, {"dimensions": 8}, "policy.dimensions changed"), (19, {}, "later days")],
)
def test_unusable_parent_causes_cold_start(log, first_run_directory, tmp_path, day_index, overrides, reason):
    summary = fit_and_save_policies(
        log, day_index, tmp_path, first_run_directory, SETTINGS.model_copy(update=overrides)
    )
    assert (summary["lagged"]["start"], summary["current"]["start"]) == ("scratch", "scratch")
    assert reason in summary["lagged"]["reason"]


@pytest.mark.parametrize("day_index", [0, 1, 7, 8])
def test_fit_policies_handles_few_or_no_training_days(log, tmp_path, day_index):
    summary = fit_and_save_policies(log, day_index, tmp_path)
    assert (summary["current"]["updates"] > 0) == (day_index > 0)
    assert all(np.isfinite(values).all() for values in Policy.load(tmp_path / "lagged").weights.values())


def test_fit_policies_handles_single_user_and_item(tmp_path):
    log = write_log(
        generate_orders(14).filter(user_id="user-0").with_columns(item_id=pl.lit("a")), None, tmp_path / "log"
    )
    assert fit_and_save_policies(log, 14, tmp_path / "policy")["current"]["log_likelihood"] == 0


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_unavailable_cuda_device_raises_usage_error(log, tmp_path):
    with pytest.raises(UsageError, match="no CUDA device"):
        fit_and_save_policies(log, 20, tmp_path, settings=PolicySettings(device="cuda"))
