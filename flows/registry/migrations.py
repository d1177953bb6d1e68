"""The files that define a workspace's format, and their migration from an older format."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import yaml

from ...workspace.files import write_text_atomically
from ...workspace.filesystem import path_exists
from ...workspace.formats import FORMAT, RETIRED_KEYS, get_template_path
from ...workspace.git import read_file_at_revision, run_git
from ...workspace.paths import Workspace
from ..console import error_console
from ..params import flatten_settings, render_params_file
from ..settings import Settings, load_settings
from ..stages.run_inputs import PACKAGE_DIRECTORY
from ..storage.git import commit_paths
from .format_1 import migrate_format_1_state

_STAGE_SCRIPT = """\
# Runs a stage of dvc.yaml with the Python that last ran Morrow here, whether or not its environment is active.
exec "$(cat .morrow/python 2>/dev/null || echo python3)" -P -m morrow.flows.stage_process "$@"
"""


def render_format_files(params_text: str) -> dict[str, str]:
    """Return the text of each file of the current format by name, with `params_text` as params.yaml."""
    return {
        "params.yaml": params_text,
        "dvc.yaml": (PACKAGE_DIRECTORY / "dvc.yaml").read_text(encoding="utf-8"),
        "stage.sh": _STAGE_SCRIPT,
        "plugins/.gitkeep": "",
        "morrow.json": json.dumps({"format": FORMAT}) + "\n",
    }


def migrate_workspace(workspace: Workspace) -> None:
    """Rewrite the format files of `workspace` in one commit if its format is older, and print what changed.

    Stored days and versions are not touched. The caller holds the run lock. The committed format decides, so an
    interrupted migration is repeated.
    """
    old_format = json.loads(read_file_at_revision(workspace, "HEAD", workspace.marker.name))["format"]
    if old_format >= FORMAT:
        return
    settings = load_settings(workspace)
    params_text = workspace.params_path.read_text(encoding="utf-8")
    templates = (get_template_path(old_format).read_text(encoding="utf-8"), render_params_file(settings))
    files = render_format_files(render_params_file(settings, find_user_comments(params_text, templates)))
    if params_text == files["params.yaml"]:  # An interrupted migration has rewritten it.
        params_text = read_file_at_revision(workspace, "HEAD", "params.yaml")
    changes = list(_describe_setting_changes(yaml.safe_load(params_text), settings))
    committed_names = run_git(workspace, "ls-tree", "-r", "--name-only", "HEAD", "--", *files).splitlines()
    for name, text in files.items():
        is_edited = path_exists(path := workspace.root / name) and text != path.read_text(encoding="utf-8")
        write_text_atomically(path, text)
        if name not in committed_names:
            changes.append(f"{name}: added")
        elif is_edited or run_git(workspace, "diff", "--name-only", "HEAD", "--", name):
            changes.append(f"{name}: rewritten")
    subject = f"Migrate the workspace from format {old_format} to {FORMAT}"
    migrate_format_1_state(workspace)
    commit_paths(workspace, "\n".join([subject, "", *changes]), list(files))
    error_console.print("\n  ".join([f"Migrated the workspace from format {old_format} to {FORMAT}:", *changes]))


def _describe_setting_changes(values: dict[str, Any], settings: Settings) -> Iterator[str]:
    new_values = flatten_settings(settings)
    for key in sorted(RETIRED_KEYS | new_values.keys()):
        *sections, name = key.split(".")
        section = values
        for section_name in sections:
            section = section.get(section_name, {})
        if key in RETIRED_KEYS:
            if name in section:
                yield f"{key}: retired (it was {json.dumps(section[name], default=str)})"
        elif name not in section:
            yield f"{key}: added as {json.dumps(new_values[key])}"
        elif section[name] != new_values[key] == flatten_settings(Settings())[key]:
            yield f"{key}: {json.dumps(section[name], default=str)} -> {json.dumps(new_values[key])}, the new default"


def find_user_comments(params_text: str, templates: Iterable[str]) -> dict[str, list[str]]:
    """Return the comments of `params_text` that all `templates` lack, by the dotted key at or below each.

    >>> find_user_comments("a:\\n  # Old\\n  b: '#1'  # Mine\\n", ["# Old"])
    {'a.b': ['# Mine']}
    """
    template_comments = {comment for template in templates for _, comment in _iter_comments(template)}
    keys = list(_iter_keys(yaml.compose(params_text)))
    comments = defaultdict(list)
    for line_index, comment in _iter_comments(params_text):
        if comment not in template_comments:
            comments[next((key for key_line, key in keys if key_line >= line_index), "")].append(comment)
    return dict(comments)


def _iter_comments(text: str) -> Iterator[tuple[int, str]]:
    """Yield the line index and text of each comment. A `#` inside a scalar does not start one."""
    characters = list(text)
    for token in yaml.scan(text):
        if isinstance(token, yaml.ScalarToken):
            span = slice(token.start_mark.index, token.end_mark.index)  # type: ignore[union-attr]
            characters[span] = re.sub(".", " ", text[span])
    for line_index, line in enumerate("".join(characters).split("\n")):
        if "#" in line:
            yield line_index, line[line.index("#") :].rstrip()


def _iter_keys(node: yaml.Node | None, prefix: str = "") -> Iterator[tuple[int, str]]:
    """Yield the line index and dotted name of each key, in file order."""
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        yield key.start_mark.line, prefix + key.value
        yield from _iter_keys(value, f"{prefix}{key.value}.")
