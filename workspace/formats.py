"""Workspace format versions, and reading a workspace's settings in the current format."""

import json
import logging
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from .errors import MorrowError, UsageError
from .filesystem import path_exists
from .git import get_branch, read_file_at_revision, run_git
from .paths import Workspace
from .sections import SettingsSection, read_params, validate_settings

FORMAT = 2
RETIRED_KEYS: frozenset[str] = frozenset({"gate.pool_days"})
"""Dotted keys that a released format had and the current one does not."""


def get_template_path(format_version: int) -> Path:
    """Return the default params.yaml of the older format `format_version`."""
    return Path(__file__).with_name("templates") / f"params-{format_version}.yaml"


def read_format(workspace: Workspace) -> int:
    """Return the format version of `workspace`, or raise UsageError if this release cannot read it.

    A directory without morrow.json, such as a temporary one for a backtest, has the current format.
    """
    if not path_exists(workspace.marker):
        return FORMAT
    format_version = json.loads(workspace.marker.read_bytes())["format"]
    if format_version not in range(1, FORMAT + 1):
        raise UsageError(
            f"This workspace has format {format_version}, and this Morrow reads formats 1 to {FORMAT}. Upgrade Morrow."
        )
    return format_version


def read_setting_values(workspace: Workspace) -> dict[str, Any]:
    """Return the nested values of the params.yaml of `workspace`, as they will be once it is migrated."""
    return _migrate_setting_values(workspace, read_params(workspace.params_path))


def parse_last_valid_settings[Result](workspace: Workspace, parse: Callable[[dict[str, Any]], Result]) -> Result:
    """Return `parse` of the setting values of `workspace`, or if they are unusable, of the last valid commit.

    Serving and decisions read settings in this way, so that a bad edit cannot stop them. `parse` raises UsageError for
    invalid values.
    """
    try:
        return parse(read_setting_values(workspace))
    except (UsageError, FileNotFoundError) as error:
        name, tip = workspace.params_path.name, get_branch(workspace).tip
        for commit in run_git(workspace, "rev-list", tip, "--", name).split() if tip else ():
            with suppress(MorrowError, yaml.YAMLError):
                values = yaml.safe_load(read_file_at_revision(workspace, commit, name))
                result = parse(_migrate_setting_values(workspace, values))
                _warn_once(workspace, f"{error}\nThe {name} of commit {commit[:7]} is used instead.")
                return result
        raise


def load_last_valid_section[Section: SettingsSection](
    workspace: Workspace, name: str, schema: type[Section]
) -> Section:
    """Return the section `name` of the last valid settings of `workspace` as `schema`, ignoring other sections."""
    return parse_last_valid_settings(
        workspace, lambda values: validate_settings(schema, values.get(name) or {}, f"`{name}` in params.yaml")
    )


@lru_cache(maxsize=4)
def _warn_once(_workspace: Workspace, message: str) -> None:
    logging.getLogger(__name__).warning(message)


def _migrate_setting_values(workspace: Workspace, values: dict[str, Any]) -> dict[str, Any]:
    if (format_version := read_format(workspace)) == FORMAT:
        return values
    return select_user_values(values, read_params(get_template_path(format_version)), RETIRED_KEYS)


def select_user_values(
    values: Any, old_defaults: Mapping[str, Any], retired_keys: Collection[str], prefix: str = ""
) -> Any:
    """Return `values` without the dotted `retired_keys` and without what equals `old_defaults`.

    Omitted keys then take the current defaults. `prefix` is the dotted name of the section, ending in a dot.

    >>> select_user_values({"a": {"b": 1, "c": 5, "d": 6}}, {"a": {"b": 1, "c": 2, "d": 3}}, ["a.d"])
    {'a': {'c': 5}}
    """
    if not isinstance(values, dict):
        return values
    selected = {}
    for key, value in values.items():
        if f"{prefix}{key}" in retired_keys or (key in old_defaults and value == old_defaults[key]):
            continue
        default = old_defaults.get(key, {})
        is_section = isinstance(default, dict) and default
        selected[key] = select_user_values(value, default, retired_keys, f"{prefix}{key}.") if is_section else value
    return selected
