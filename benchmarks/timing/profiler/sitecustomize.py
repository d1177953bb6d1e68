"""A sampling profiler for the main thread of `morrow run` and of each stage. Python imports it at start-up.

A sample is attributed to a tool if the innermost frame of either a tool or Morrow belongs to that tool, so a tool's
time includes its imports and the libraries that it calls. Waiting for the Prefect server is attributed to Prefect.
DVC's wait for a stage is not attributed, because the stage process is sampled separately.
"""

import atexit
import json
import os
import sys
import threading
import time
from collections import Counter
from pathlib import Path
from types import FrameType

TOOL_BY_MODULE = {
    "morrow.flows.orchestration.prefect_server": "Prefect",
    "morrow.flows.subprocesses": "Prefect",
    "morrow": None,
    "dvc.stage.run": None,
    "dvc": "DVC",
    "prefect": "Prefect",
    "great_expectations": "Great Expectations",
    "feast": "Feast",
    "mlflow": "MLflow",
}
seconds_by_tool = Counter()


def find_tool(frame: FrameType | None) -> str | None:
    """Return the tool to which the stack with the innermost `frame` is attributed, or None."""
    while frame:
        module = frame.f_globals.get("__name__", "")
        for name in (module, module.partition(".")[0]):
            if name in TOOL_BY_MODULE:
                return TOOL_BY_MODULE[name]
        frame = frame.f_back
    return None


def sample_main_thread() -> None:
    """Every 20 ms, add the elapsed seconds to the tool that the main thread is executing."""
    main_thread_id, previous_time = threading.main_thread().ident, time.perf_counter()
    while True:
        time.sleep(0.02)
        current_time = time.perf_counter()
        if tool := find_tool(sys._current_frames().get(main_thread_id)):
            seconds_by_tool[tool] += current_time - previous_time
        previous_time = current_time


if "morrow.flows.stage_process" in sys.orig_argv or Path(sys.orig_argv[1]).name == "morrow":
    threading.Thread(target=sample_main_thread, daemon=True).start()
    atexit.register(
        lambda: Path(os.environ["PROFILE_DIRECTORY"], str(os.getpid())).write_text(json.dumps(seconds_by_tool))
    )
