"""The number of threads that a stage may use."""

import os


def get_cpu_count() -> int:
    """Return `OMP_NUM_THREADS` if set, else the number of CPUs available to this process within container limits."""
    import joblib  # Deferred: it imports NumPy, which most commands do not need.

    return int(os.environ.get("OMP_NUM_THREADS") or joblib.cpu_count())
