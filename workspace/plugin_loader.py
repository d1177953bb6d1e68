"""Plug-ins: the user's Python files, each of which lists its components in `COMPONENTS`."""

import hashlib
import json
import linecache
import re
import sys
import threading
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from .components import Component
from .errors import UsageError
from .filesystem import path_exists

NAME_PATTERN = r"[a-z][a-z0-9_]{0,63}"
_SNAPSHOT_FILE = "plugins.json"
_IMPORT_LOCK = threading.RLock()


@dataclass(frozen=True)
class Plugins:
    """The source text of plug-ins by file name. The code is executed on first use of `components`."""

    sources: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def from_files(cls, directory: Path, file_names: Sequence[str]) -> Self:
        """Read the plug-ins `file_names` from `directory`, as they are now."""
        try:
            return cls({name: (directory / name).read_text(encoding="utf-8-sig") for name in file_names})
        except FileNotFoundError as error:
            raise UsageError(f"The setting `plugins` names {error.filename}, which does not exist.") from None

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read the snapshot that `save` wrote to `directory`."""
        path = directory / _SNAPSHOT_FILE
        return cls(json.loads(path.read_bytes()) if path_exists(path) else {})

    def save(self, directory: Path) -> None:
        """Write a snapshot of the sources to `directory`, if there are any."""
        if self.sources:
            (directory / _SNAPSHOT_FILE).write_text(json.dumps(self.sources, indent=1) + "\n", encoding="utf-8")

    def write_files(self, directory: Path) -> None:
        """Write each source to `directory` under its file name, for a run in another workspace."""
        directory.mkdir(parents=True, exist_ok=True)
        for name, source in self.sources.items():
            (directory / name).write_text(source, encoding="utf-8")

    @cached_property
    def components(self) -> list[Any]:
        """Every plug-in's components, in the order of the files."""
        with _IMPORT_LOCK:
            return [component for name, source in self.sources.items() for component in _import_plugin(name, source)]

    def extend[C: Component](self, builtins: Sequence[C]) -> dict[str, C]:
        """Return `builtins` and then the plug-in components of the same kind, by name."""
        components = {component.name: component for component in builtins}
        for component in self.components:
            if component.kind == builtins[0].kind:
                if component.name in components:
                    raise UsageError(f"Another {component.kind} is already named {component.name!r}. Rename yours.")
                components[component.name] = component
        return components


@cache
def _import_plugin(file_name: str, source: str) -> list[Component]:
    """Execute `source` as a module named after its hash, so that two versions of one file can be loaded together."""
    module = ModuleType(f"morrow_plugin_{hashlib.sha256((file_name + source).encode()).hexdigest()[:16]}")
    location = f"<{file_name} {module.__name__[-8:]}>"
    # Tracebacks then quote this snapshot, and not the file as it is now.
    linecache.cache[location] = (len(source), None, source.splitlines(keepends=True), location)
    sys.modules[module.__name__] = module
    try:
        exec(compile(source, location, "exec"), vars(module))
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == location]
        line = f", line {frames[-1].lineno}" if frames else ""
        raise UsageError(f"The plug-in {file_name}{line} cannot be loaded: {type(error).__name__}: {error}") from error
    components = getattr(module, "COMPONENTS", None)
    if not isinstance(components, list | tuple):
        raise UsageError(f"The plug-in {file_name} must define COMPONENTS, a list of component instances.")
    for component in components:
        if Component not in type(component).__mro__:
            raise UsageError(
                f"COMPONENTS of {file_name} contains {component!r}, which is not an instance of a subclass of "
                "Retriever, FeatureGroup, Objective, Carousel or GateCheck."
            )
        if not re.fullmatch(NAME_PATTERN, str(name := getattr(component, "name", None))):
            raise UsageError(f"{type(component).__name__} in {file_name} has name={name!r}. Use {NAME_PATTERN}.")
    return list(components)
