"""The base class and the loader for the sections of params.yaml."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from .errors import UsageError


class SettingsSection(BaseModel):
    """A section of params.yaml. Unknown keys are rejected, so that a misspelled setting raises an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def read_params(path: Path) -> dict[str, Any]:
    """Parse the YAML file `path`. Raise UsageError unless it is a valid mapping."""
    advice = f"Correct it, or revert it with `git checkout {path.name}`."
    try:
        with path.open("rb") as file:
            values = yaml.load(file, yaml.CSafeLoader) or {}
    except yaml.YAMLError as error:
        raise UsageError(f"{path.name} is not valid YAML: {error}\n{advice}") from None
    if not isinstance(values, dict):
        raise UsageError(f"{path.name} cannot be used: it must consist of `key: value` lines. {advice}")
    return values


def apply_overrides(base: SettingsSection, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the nested values of `base`, with each of `overrides` set by its dotted name. They are not validated."""
    values = base.model_dump(mode="json")
    for name, value in overrides.items():
        *sections, key = name.split(".")
        target = values
        for section in sections:
            if not isinstance(target.get(section), dict):
                target[section] = {}
            target = target[section]
        target[key] = copy.deepcopy(value)
    return values


def validate_settings[S: SettingsSection](schema: type[S], values: Any, origin: str) -> S:
    """Return the nested `values` as `schema`. Raise UsageError that names `origin` and each invalid key."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        lines = [
            f"  {'.'.join(map(str, detail['loc']))}: "
            + ("there is no such setting" if detail["type"] == "extra_forbidden" else detail["msg"])
            for detail in error.errors()
        ]
        raise UsageError(
            "\n".join([f"{origin} cannot be used:", *lines, "params.yaml describes each setting."])
        ) from None
