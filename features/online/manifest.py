"""The online store's manifest row. Writing it switches readers to a new generation."""

import secrets
from collections.abc import Sequence
from datetime import date

import polars as pl
from pydantic import BaseModel, Field, ValidationError

from ...events.columns import Column
from ..vocabulary import Vocabulary
from .errors import StoreChangedError, translate_decoding_errors
from .key_value_store import BLOBS_VIEW, KeyValueStore

MANIFEST_KEY, PENDING_KEY = "head", "pending"
# User rows encode an item or a source as its index in these append-only vocabularies.
VOCABULARY_KEYS = (Column.ITEM_ID, Column.SOURCE)
# The table of the sorted ids of the users who have a row, which distinguishes a lost row from an unknown user.
# A generation that 0.2.0 wrote does not have it.
USER_INDEX_TABLE = "user_index"


class StoreManifest(BaseModel):
    """The store's id, its current generation and the keys of that generation's blobs.

    A blob's key has its content's hash or its generation, so only an erasure changes a referenced blob.
    """

    store: int = Field(default_factory=lambda: secrets.randbits(63))
    generation: int = 0
    erasures: int = 0
    as_of: date = date.min
    users: dict[date, str] = {}
    market: dict[date, str] = {}
    tables: dict[str, str] = {}

    @property
    def blob_keys(self) -> set[str]:
        return {*self.users.values(), *self.market.values(), *self.tables.values()}


def read_store_manifest(key_value_store: KeyValueStore) -> StoreManifest | None:
    """Return the manifest in `key_value_store`, or None if no generation has been committed."""
    (packed,) = key_value_store.read_values(BLOBS_VIEW, [MANIFEST_KEY])
    with translate_decoding_errors(ValidationError):
        return StoreManifest.model_validate_json(packed) if packed else None


def write_store_manifest(key_value_store: KeyValueStore, manifest: StoreManifest) -> None:
    """Replace the manifest in `key_value_store` with `manifest`."""
    key_value_store.write_values(BLOBS_VIEW, {MANIFEST_KEY: manifest.model_dump_json().encode()})


def read_blobs(key_value_store: KeyValueStore, keys: Sequence[str]) -> list[bytes]:
    """Return the blobs at `keys` in `key_value_store`. Raise StoreChangedError if any is missing."""
    blobs = [blob for blob in key_value_store.read_values(BLOBS_VIEW, keys) if blob]
    if len(blobs) < len(keys):
        raise StoreChangedError
    return blobs


def decode_table(blobs: bytes | list[bytes]) -> pl.DataFrame:
    """Return the Parquet `blobs` as one table. Raise StoreCorruptError if one is invalid."""
    with translate_decoding_errors(pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError):
        return pl.read_parquet(blobs)


def read_user_index(key_value_store: KeyValueStore, manifest: StoreManifest) -> Vocabulary:
    """Return the ids of the users who have a row in the generation `manifest` of `key_value_store`."""
    if key := manifest.tables.get(USER_INDEX_TABLE):
        return Vocabulary(decode_table(read_blobs(key_value_store, [key])).to_series())
    return Vocabulary(pl.Series(Column.USER_ID, [], pl.String))
