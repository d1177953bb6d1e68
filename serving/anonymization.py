"""Anonymization of the log records of erased users who return."""

import hmac
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress

import orjson

from ..events.columns import Column
from ..events.parsing.tombstones import Tombstones, load_tombstones
from ..events.schema import compute_digest
from ..events.sources.paths import TOMBSTONES_FILE
from ..workspace.git import read_branch_files
from ..workspace.paths import Workspace

type Record = Mapping[str, object]

_IDENTITY_FIELDS = (Column.EVENT, Column.ITEM_ID, Column.TIMESTAMP, Column.VALUE)
# An allowlist, so that a new field is not logged for an erased user by default.
_RETAINED_FIELDS = {
    *_IDENTITY_FIELDS,
    *(Column.SOURCE, Column.ROW, Column.SLOT, Column.PROPENSITY, Column.CANDIDATES),
    *(Column.VERSION, Column.RANDOM, Column.FULFILLED),
}
_PSEUDONYMIZED_FIELDS = (Column.EVENT_ID, Column.SESSION_ID, Column.ORDER_ID)


class Anonymizer:
    """Anonymizes the records of the users in the tombstones of `workspace`, which it reloads when their file changes.

    The caller knows a record's request, order and event ids, so they would identify the user. They are replaced by
    hashes under a key that is never stored, which still join an impression with its view and an order with its lines.
    """

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._tombstones_path = workspace, workspace.root / TOMBSTONES_FILE
        self._hash_key = secrets.token_bytes(32)
        self._cache: tuple[object, Tombstones] = None, Tombstones()

    def anonymize_records(self, records: Sequence[Record]) -> Sequence[Record]:
        """Return `records`, with those of erased users anonymized.

        Raise OSError or ValueError if the tombstones are unreadable.
        """
        tombstones = self._load_tombstones()
        erased_ids = set(filter(tombstones.contains_user, {record.get(Column.USER_ID) for record in records}))
        if not erased_ids:
            return records
        return [self._anonymize_record(r) if r.get(Column.USER_ID) in erased_ids else r for r in records]

    def _load_tombstones(self) -> Tombstones:
        signature: object = "absent"
        with suppress(FileNotFoundError):
            stat = self._tombstones_path.stat()
            signature = stat.st_ino, stat.st_size, stat.st_ctime_ns
        if signature != self._cache[0]:
            # The list only grows. The file leads the branch during `forget`, and lags it in an old checkout.
            committed = map(
                Tombstones.model_validate_json, read_branch_files(self._workspace, TOMBSTONES_FILE).values()
            )
            latest = max([load_tombstones(self._workspace), *committed], key=lambda tombstones: len(tombstones.users))
            self._cache = signature, latest
        return self._cache[1]

    def _anonymize_record(self, record: Record) -> Record:
        fields = {name: value for name, value in record.items() if name in _RETAINED_FIELDS} | {Column.USER_ID: None}
        for name in _PSEUDONYMIZED_FIELDS:
            if value := record.get(name):
                fields[name] = hmac.digest(self._hash_key, str(value).encode(), "sha256").hex()[:32]
        if record[Column.EVENT] != "impression":  # A repeated delivery must get the same id from any server process.
            fields[Column.EVENT_ID] = compute_digest(orjson.dumps([record.get(name) for name in _IDENTITY_FIELDS]))
        return fields
