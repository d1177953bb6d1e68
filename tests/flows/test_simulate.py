import polars as pl
import yaml


def test_simulated_log_initializes_workspace_without_extra_flags(empty_runner):
    output = empty_runner.run_morrow("simulate", "a market", "--days", 3, "--users", 100, "--start", "2025-05-01")
    events = pl.read_parquet(empty_runner.root / "a market" / "events")
    assert f"{len(events):,} impressions and {events['ordered'].sum():,} orders" in output
    assert str(events["timestamp"].max().date()) == "2025-05-03"
    empty_runner.run_process("sh", "-c", f'"$0"/{output.split("Next: ")[1]}', empty_runner.bin_directory)
    assert yaml.safe_load((empty_runner.root / "shop" / "params.yaml").read_text())["events"]["items"].endswith(
        ".parquet"
    )


def test_simulate_rejects_invalid_user_count(empty_runner):
    assert "--users" in empty_runner.run_morrow("simulate", "market", "--users", 10**9, exit_code=2)
    assert not (empty_runner.root / "market").exists()
