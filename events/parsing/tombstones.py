"""Tombstones of erased users. They are salted hashes, because git retains the file permanently."""

import re
import secrets
from functools import cached_property

import polars as pl
from pydantic import BaseModel, ConfigDict

from ...workspace.files import write_text_atomically
from ...workspace.filesystem import path_exists
from ...workspace.paths import Workspace
from ..schema import compute_digest
from ..sources.paths import TOMBSTONES_FILE
from .values import ZERO_FRACTION_PATTERN

_ZERO_FRACTION = re.compile(ZERO_FRACTION_PATTERN)


class PendingErasure(BaseModel):
    """An unfinished erasure: the hashes of its `users`, and the `reason` for the versions that it affects."""

    users: list[str]
    reason: str


class Tombstones(BaseModel):
    """The salted hashes of erased user ids, and the versions that an erasure made unreproducible."""

    model_config = ConfigDict(frozen=True)

    salt: str = ""
    users: list[str] = []
    versions: dict[int, str] = {}  # unreproducible version -> reason
    pending: PendingErasure | None = None

    @cached_property
    def _user_hashes(self) -> frozenset[str]:
        return frozenset(self.users)

    def contains_user(self, user_id: object) -> bool:
        """Return whether `user_id` is the id of an erased user. An id such as 17850.0 also matches 17850."""
        if not self.users or not isinstance(user_id, str):
            return False
        spellings = {user_id, match[1]} if (match := _ZERO_FRACTION.fullmatch(user_id)) else {user_id}
        return any(compute_digest(self.salt + spelling) in self._user_hashes for spelling in spellings)

    def get_erased_mask(self, user_ids: pl.Series) -> pl.Series:
        """Return a Boolean mask of the `user_ids` that were erased."""
        if not self.users:
            return pl.repeat(False, len(user_ids), eager=True)
        return user_ids.is_in(list(filter(self.contains_user, user_ids.unique()))).fill_null(False)

    def start_erasure(self, user_ids: pl.Series, reason: str) -> Tombstones:
        """Return a copy in which `user_ids` are erased too, and their erasure is pending with `reason`."""
        salt = self.salt or secrets.token_hex(16)
        hashes = {compute_digest(salt + user_id) for user_id in user_ids.drop_nulls()}
        pending = PendingErasure(users=sorted(hashes.union(self.pending.users if self.pending else ())), reason=reason)
        return Tombstones(salt=salt, users=sorted(hashes.union(self.users)), versions=self.versions, pending=pending)

    def save(self, workspace: Workspace) -> None:
        """Write the tombstones to `workspace`."""
        write_text_atomically(workspace.root / TOMBSTONES_FILE, self.model_dump_json(indent=1, exclude_none=True))


def load_tombstones(workspace: Workspace) -> Tombstones:
    """Return the tombstones of `workspace`, which are empty if no user was erased."""
    file = workspace.root / TOMBSTONES_FILE
    return Tombstones.model_validate_json(file.read_bytes()) if path_exists(file) else Tombstones()


def load_unreproducible_versions(workspace: Workspace) -> dict[int, str]:
    """Return the reason for each version of `workspace` that an erasure made unreproducible."""
    return load_tombstones(workspace).versions
