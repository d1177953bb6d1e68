"""A faster import of Feast, for Morrow's CLI commands."""

import importlib
import os
import sys


def import_feast() -> None:
    """Import Feast without torch and without its run-time type checks, which take most of its import time.

    Feast cannot create tensors afterwards, so do not call this from library code that runs in a user's process.
    """
    os.environ.setdefault("TYPEGUARD_DISABLE", "1")
    torch_blocked = sys.modules.setdefault("torch", None) is None  # type: ignore[arg-type]
    try:
        importlib.import_module("feast")
    finally:
        if torch_blocked:
            del sys.modules["torch"]
