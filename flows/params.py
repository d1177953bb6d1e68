"""Generate params.yaml and docs/settings.md from the settings' definitions.

After changing a setting, run `python -m morrow.flows.params` in the checkout.
"""

import json
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from .settings import Settings

PAGE_HEADER = """\
# Settings

A workspace's settings are in its `params.yaml`, and edits apply to the next run. `morrow init --set KEY=VALUE` sets
them from the start. Unknown keys are rejected.

This page is generated from the settings' definitions by `python -m morrow.flows.params`.
"""
TABLE_HEADER = "\n| Setting | Default | Meaning |\n|---|---|---|\n"


def render_params_file(settings: Settings, comments: Mapping[str, Sequence[str]] | None = None) -> str:
    """Return `settings` as the text of params.yaml, with each setting's description as a comment above it.

    `comments` are the user's own comment lines by dotted key. Those of a key that is no setting go at the end.
    """
    comments = comments or {}
    text = "".join(_iter_yaml_lines(settings, "", comments)).lstrip()
    written = set(map(str.strip, text.splitlines()))
    return text + "".join(f"{comment}\n" for lines in comments.values() for comment in lines if comment not in written)


def flatten_settings(section: BaseModel, prefix: str = "") -> dict[str, Any]:
    """Return the JSON value of each setting of `section` by its dotted key, which starts with `prefix`."""
    values: dict[str, Any] = {}
    for name, _, value in _iter_fields(section):
        is_section = isinstance(value, BaseModel)
        values |= flatten_settings(value, f"{prefix}{name}.") if is_section else {prefix + name: value}
    return values


def render_settings_page() -> str:
    """Return the Markdown of docs/settings.md, with a table of defaults and descriptions for each section."""
    settings, page = Settings(), [PAGE_HEADER, TABLE_HEADER]
    for name, description, value in _iter_fields(settings):
        if isinstance(value, BaseModel):
            page.append(f"\n## {name}\n\n{description}\n{TABLE_HEADER}")
        page.extend(_iter_table_rows(name, description, value))
    return "".join(page)


def _iter_fields(section: BaseModel) -> Iterator[tuple[str, str, Any]]:
    json_values = section.model_dump(mode="json")
    for name, field in type(section).model_fields.items():
        value = getattr(section, name)
        yield name, field.description or "", value if isinstance(value, BaseModel) else json_values[name]


def _iter_yaml_lines(section: BaseModel, prefix: str, comments: Mapping[str, Sequence[str]]) -> Iterator[str]:
    indent = "  " * prefix.count(".")
    for name, description, value in _iter_fields(section):
        if not indent:
            yield "\n"
        yield from (f"{indent}# {line}\n" for line in textwrap.wrap(description, 116 - len(indent)))
        key, is_section = prefix + name, isinstance(value, BaseModel)
        for commented_key, lines in comments.items():
            if commented_key == key or (not is_section and commented_key.startswith(f"{key}.")):
                yield from (f"{indent}{comment}\n" for comment in lines)
        if is_section:
            yield f"{indent}{name}:\n"
            yield from _iter_yaml_lines(value, f"{key}.", comments)
        else:
            yield textwrap.indent(yaml.safe_dump({name: value}, sort_keys=False, allow_unicode=True, width=999), indent)


def _iter_table_rows(name: str, description: str, value: Any) -> Iterator[str]:
    if isinstance(value, BaseModel):
        for child, child_description, child_value in _iter_fields(value):
            yield from _iter_table_rows(f"{name}.{child}", child_description, child_value)
    else:
        cells = [f"`{name}`", f"`{json.dumps(value, ensure_ascii=False)}`", description]
        yield "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |\n"


if __name__ == "__main__":
    Path("params.yaml").write_text(render_params_file(Settings()), encoding="utf-8")
    Path("docs/settings.md").write_text(render_settings_page(), encoding="utf-8")
