"""`morrow run`: select the days to run, run them, and report the results."""

import re
from contextlib import ExitStack, suppress
from datetime import date

from ...events.dominant_users import describe_dominant_users
from ...events.log import EventLog
from ...events.sources.discovery import compute_source_hashes
from ...serving import event_log
from ...workspace.errors import DataValidationError, GateNotPassedError, MorrowError, UsageError
from ...workspace.files import write_text_atomically
from ...workspace.filesystem import path_exists
from ...workspace.git import run_git
from ...workspace.lock import acquire_lock
from ...workspace.paths import Workspace
from ...workspace.records import get_latest_version
from ...workspace.registry import Registry
from ..console import console, error_console, format_command, show_progress
from ..notifications import send_due_notices
from ..registry.checkout import check_out_decisions
from ..registry.decisions import record_decision
from ..registry.pending_erasure import finish_pending_erasure
from ..registry.publication import pick_up_alias_request, publish_decisions
from ..registry.restore import get_completion_marker_path
from ..settings import Settings, load_settings
from ..stages.executors import open_executor
from ..stages.run_inputs import compute_code_hash, hash_json_value, hash_model_settings, validate_plugins
from ..status_output import print_verdict
from ..storage.dvc_repository import GENERATED_PATHS, has_uncommitted_outputs
from ..storage.git import commit_paths, get_current_actor, require_latest_checkout
from .prefect_server import connect_to_prefect, mark_crashed_runs


def run_workspace(workspace: Workspace, day: date | None = None) -> None:
    """Run `day` in `workspace`, or if it is None every missed complete day, in order.

    Raise GateNotPassedError if the last day's version did not pass, and DataValidationError if any day failed
    validation.
    """
    settings = load_settings(workspace)
    with acquire_lock(workspace, "run", f"the run for {day or 'the missed days'}"):
        days = [day] if day else []
        try:
            check_out_decisions(workspace)
            with show_progress("Finishing an interrupted erasure..."):
                finish_pending_erasure(workspace)
            with show_progress("Looking for new data..."):
                event_log.compress_event_logs(workspace.server_log_directory)
                days = days or find_due_days(workspace, settings)
                version = _find_up_to_date_version(workspace, settings, days)
            if version:
                pick_up_alias_request(workspace)
                console.print(f"{days[0]} is done, and nothing has changed since.")
                print_verdict(workspace, version)
            else:
                validate_plugins(workspace, settings)
                version = _run_days(workspace, settings, days)
        except Exception as error:
            failure_summary = "data validation failed" if isinstance(error, DataValidationError) else "the run failed"
            date_range = f" ({days[0]}{f' to {days[-1]}' if days[1:] else ''})" if days else ""
            # The error can quote the user's files, so it stays on this machine.
            send_due_notices(
                workspace, settings, f"{failure_summary}{date_range}. `morrow status` in the workspace says why."
            )
            with suppress(OSError):  # The original error may be a full disk.
                write_text_atomically(workspace.last_error_path, f"{failure_summary}. {error}")
            raise
        workspace.last_error_path.unlink(missing_ok=True)
        send_due_notices(workspace, settings)
    if version and (verdict := Registry(workspace).get_version(version).verdict) != "passed":
        report_command = format_command(workspace, f"report {version}")
        raise GateNotPassedError(f"Version {version} did not pass ({verdict}). `{report_command}` shows why.")


def find_due_days(workspace: Workspace, settings: Settings) -> list[date]:
    """Return the complete days after the last finished run of `workspace`, up to the catch-up limit in `settings`.

    If there are none, return the latest day again, in case its inputs have changed.
    """
    from ...events.ingestion.completeness import list_complete_days

    versions = Registry(workspace).list_versions()
    with open_executor(workspace, settings) as executor:
        available_days = list_complete_days(workspace, settings.events, executor)
    if not versions and not available_days:
        raise DataValidationError("The log has no complete day yet. `morrow run --date D` declares a day complete.")
    if not versions:
        return available_days[-1:]
    latest_version = get_latest_version(versions)
    missed_days = [day for day in available_days if day > latest_version.date][-settings.schedule.catch_up_days :]
    return (
        missed_days
        if missed_days and path_exists(get_completion_marker_path(workspace, latest_version.version))
        else [latest_version.date, *missed_days]
    )


def accept_day(workspace: Workspace, day: date, reason: str) -> None:
    """Exempt `day` from the data checks of `workspace`, and record `reason` in the ledger.

    The acceptance covers the day's present rows and the present column mapping, and no later change to either.
    """
    from dvc.utils.serialize import modify_yaml

    from ...events.ingestion.stage import hash_day_inputs

    if not reason.strip():
        raise UsageError("--accept needs a reason, which is kept for the audit.")
    with acquire_lock(workspace, "run", f"accepting {day}"):
        require_latest_checkout(workspace)
        settings = load_settings(workspace)
        with show_progress("Reading the source files..."), open_executor(workspace, settings) as executor:
            inputs_hash = hash_day_inputs(workspace, day, settings.events, executor)
        accepted, accepted_inputs = settings.checks.accepted, settings.checks.accepted_inputs
        if (accepted.get(day), accepted_inputs.get(day)) != (reason, inputs_hash):
            with publish_decisions(workspace):
                record_decision(workspace, "accept", get_current_actor(workspace), reason, date=day)
            with modify_yaml(workspace.params_path) as params:  # This keeps the file's comments.
                for key, values in (
                    ("accepted", accepted | {day: reason}),
                    ("accepted_inputs", accepted_inputs | {day: inputs_hash}),
                ):
                    params["checks"][key] = {str(accepted_day): value for accepted_day, value in values.items()}
            commit_paths(workspace, f"Exempt {day} from the checks", [workspace.params_path.name])


def _run_days(workspace: Workspace, settings: Settings, days: list[date]) -> int | None:
    validation_errors, version = [], None
    with ExitStack() as stack:
        with show_progress("Starting Prefect..."):
            stack.enter_context(connect_to_prefect(workspace, settings.schedule))
            from .daily_flow import run_day

            mark_crashed_runs(run_day.name, workspace)
        for day in days:
            console.print(f"Running {day}", style="bold")
            cache_key = _compute_cache_key(workspace, settings, day)
            try:
                outcome = run_day(str(workspace.root), day)
            except DataValidationError as error:
                validation_errors.append(str(error))
                if day != days[-1]:
                    error_console.print(f"{day} failed validation. The later days are still run.")
                continue
            except UsageError:
                raise
            except MorrowError as error:
                resume_command = format_command(workspace, f"run --date {day}")
                raise MorrowError(f"{error}\nThe champion is unchanged. To resume: {resume_command}") from error
            dominant_user_lines = describe_dominant_users(EventLog(workspace.log_directory), day)
            for line in (*outcome.checks.format_lines(), *dominant_user_lines):
                console.print(line)
            if outcome.version is None:
                console.print(f"{day} has no events, so there is nothing to evaluate a version on.")
                continue
            version = outcome.version
            if not outcome.is_new:
                console.print("The data, the settings and the code are as before, so nothing was trained.")
            print_verdict(workspace, version)
            write_text_atomically(
                workspace.state_directory / "last-run", f"{cache_key} {_get_last_data_commit(workspace)} {version}\n"
            )
    if validation_errors:
        raise DataValidationError("\n\n".join(validation_errors))
    return version


def _find_up_to_date_version(workspace: Workspace, settings: Settings, days: list[date]) -> int | None:
    """Return the last run's version if running `days` would repeat it exactly, so that Prefect need not start."""
    marker_file = workspace.state_directory / "last-run"
    if len(days) > 1 or not path_exists(marker_file) or has_uncommitted_outputs(workspace):
        return None
    prefix = f"{_compute_cache_key(workspace, settings, days[0])} {_get_last_data_commit(workspace)}"
    match = re.fullmatch(rf"{prefix} (\d+)\n".encode(), marker_file.read_bytes())
    return int(match[1]) if match else None


def _compute_cache_key(workspace: Workspace, settings: Settings, day: date) -> str:
    return hash_json_value(
        [
            day,
            settings.model_dump(mode="json"),
            compute_source_hashes(workspace, settings.events),
            compute_code_hash(),
            hash_model_settings(workspace, settings),
        ]
    )


def _get_last_data_commit(workspace: Workspace) -> str:
    return run_git(workspace, "log", "-1", "--format=%H", "--", *GENERATED_PATHS).strip()
