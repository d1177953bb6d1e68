"""The process that DVC starts for a stage, and the file through which it reports a failure to the flow."""

import gc
import os
import sys
import traceback
from pathlib import Path

from pydantic import BaseModel

from ..workspace.errors import MorrowError
from ..workspace.paths import Workspace
from .subprocesses import PARENT_PID_VARIABLE, exit_with_parent


class StageFailure(BaseModel):
    """A stage's error `message` and `exit_code`. `transient` is true if a retry may succeed."""

    message: str
    exit_code: int = 1
    transient: bool = False


def get_stage_log_path(workspace: Workspace, stage: str) -> Path:
    """Return the path of the log file of `stage` in `workspace`."""
    return workspace.state_directory / "logs" / f"{stage}.log"


def get_failure_path(workspace: Workspace) -> Path:
    """Return the path of the JSON file to which a failed stage of `workspace` writes its StageFailure."""
    return workspace.state_directory / "logs" / "failure.json"


def main(stage: str) -> int:
    """Run `stage` in the workspace at the working directory, and return the exit code."""
    workspace, is_in_flow = Workspace(Path.cwd()), PARENT_PID_VARIABLE in os.environ
    if is_in_flow:
        exit_with_parent()
        with get_stage_log_path(workspace, stage).open("wb") as log_stream:
            os.dup2(log_stream.fileno(), 1)
            os.dup2(log_stream.fileno(), 2)
    try:
        from .settings import load_settings
        from .stages.entrypoints import run_stage
        from .stages.run_inputs import RunInputs, reject_concurrent_edits

        # DVC hashes the dependencies after the command, so it would cache the old outputs under the edited files.
        with reject_concurrent_edits(workspace, settings := load_settings(workspace)):
            run_stage(stage, workspace, settings, RunInputs.load(workspace).date)
        return 0
    except MorrowError as error:
        print(error, file=sys.stderr)
        failure = StageFailure(message=str(error), exit_code=error.exit_code, transient=isinstance(error, OSError))
    except KeyboardInterrupt:
        failure = StageFailure(message="Interrupted.", exit_code=130)
    except Exception as error:
        traceback.print_exc()
        message = f"The {stage} stage failed: {error!r}\nThe traceback is in {get_stage_log_path(workspace, stage)}."
        failure = StageFailure(message=message, transient=isinstance(error, OSError))
    if is_in_flow:
        get_failure_path(workspace).write_text(failure.model_dump_json(), encoding="utf-8")
    return failure.exit_code


if __name__ == "__main__":
    # A stage's imports allocate millions of objects and no garbage, and its data is in arrays.
    gc.set_threshold(200_000)
    exit_code = main(sys.argv[1])
    gc.freeze()
    sys.exit(exit_code)
