"""The source spells each column name once."""

import ast

from morrow.events.columns import Column
from morrow.events.schema import INTERACTION_SCHEMA
from morrow.flows.stages.run_inputs import PACKAGE_DIRECTORY

COLUMN_NAMES = {value for name, value in vars(Column).items() if name.isupper()}
# These are also JSON keys, measures, record fields or arguments of libraries.
AMBIGUOUS_NAMES = {
    "arm",
    "candidates",
    "category",
    "date",
    "day",
    "device",
    "event",
    "name",
    "random",
    "row",
    "slot",
    "source",
    "value",
    "version",
}


def test_every_log_column_has_constant():
    assert set(INTERACTION_SCHEMA) <= COLUMN_NAMES


def test_source_has_no_column_literal():
    literals = [
        f"{path}:{node.lineno}"
        for marker in PACKAGE_DIRECTORY.glob("*/__init__.py")
        for path in marker.parent.rglob("*.py")
        if path.name != "columns.py"
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Constant) and node.value in COLUMN_NAMES - AMBIGUOUS_NAMES
    ]
    assert not literals
