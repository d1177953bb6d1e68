"""Reading of JSON files whose content can be recomputed."""

from functools import cache
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

_get_type_adapter = cache(TypeAdapter)


def read_json_cache[Value](path: Path, value_type: type[Value]) -> Value | None:
    """Return the `value_type` in the JSON file `path`, or None if the file is absent or corrupt.

    No checksum is needed: a truncated object is invalid JSON, and so is a NUL byte anywhere.
    """
    try:
        return _get_type_adapter(value_type).validate_json(path.read_bytes())  # type: ignore[arg-type]
    except FileNotFoundError, ValidationError:
        return None
