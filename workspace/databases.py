"""The SQLite databases that other libraries keep in a workspace."""

import sqlite3
from contextlib import closing
from pathlib import Path

from .filesystem import path_exists


def get_sqlite_url(path: Path, scheme: str = "sqlite") -> str:
    """Return SQLAlchemy's URL of the database file `path`, with the driver `scheme`."""
    return f"{scheme}:///{str(path).replace('%', '%25').replace('?', '%3F')}"


def is_database_intact(path: Path, query: str = "PRAGMA integrity_check") -> bool:
    """Return whether `query` finds no corruption in the database file `path`. An absent file is intact."""
    if not path_exists(path):
        return True
    try:
        with closing(sqlite3.connect(path, timeout=30)) as database:
            (result,) = database.execute(query).fetchone()
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorname.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
            return False
        raise
    return result == "ok" or not isinstance(result, str)


def remove_damaged_database(path: Path) -> bool:
    """Rename the database file `path` to NAME.damaged if it is corrupt, and return whether it was."""
    if is_database_intact(path):
        return False
    path.replace(path.with_name(f"{path.name}.damaged"))
    for suffix in ("-wal", "-shm", "-journal"):
        path.with_name(path.name + suffix).unlink(missing_ok=True)
    return True
